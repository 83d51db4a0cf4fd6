"""The `progress` rows."""

from collections.abc import Sequence

from laggard.recorder.backlog import Backlog, FlightRecorder
from laggard.recorder.clocks import now_ns
from laggard.recorder.files import Row
from laggard.recorder.groups import Group
from laggard.recorder.host_waits import awaited_groups


class Heartbeat:
    def __init__(self) -> None:
        self._flight_recorders = {backend: FlightRecorder(backend) for backend in ("gloo", "nccl")}
        self._entered: list[int] = []
        self._waiting: list[Row] = []

    def beat(
        self, groups: list[Group], step: int, phase: str | None, overdue_thread: int | None = None
    ) -> list[Row]:
        """`overdue_thread` is the training thread, if its step is overdue."""
        # Read first, so that an operation issued in between is not counted as finished.
        entered = {group: count for group in groups if (count := group.entered()) is not None}
        backlogs: dict[str, Backlog] = {}
        for backend, flight_recorder in self._flight_recorders.items():
            if own := [group for group in entered if group.backend == backend]:
                backlogs |= flight_recorder.backlogs(own, overdue_thread is not None) or {}
        if overdue_thread is not None:
            backlogs |= self._host_waits(entered, overdue_thread)

        rows = []
        moment = {"time_ns": now_ns(), "step": step, "phase": phase}
        for group, count in entered.items():
            backlog = backlogs.get(group.torch_name, Backlog())
            rows.append(
                moment | self._as_started(group, _counters(group, count, backlog.collectives, p2p=False))
            )
            if group.p2p_entered:
                unfinished = backlog.p2p or group.open_p2p()
                rows.append(moment | _counters(group, group.p2p_entered, unfinished, p2p=True))
        self._remember(rows)
        return rows

    def timed_out(self) -> list[Row]:
        """The wait that a timeout has just ended. Gloo's counters would call it finished."""
        moment = {"time_ns": now_ns()}
        return [row | moment | {"timed_out": _is_waiting(row)} for row in self._waiting]

    def _host_waits(self, entered: dict[Group, int], thread_id: int) -> dict[str, Backlog]:
        """The collective in which the training thread is blocked, if no Flight Recorder has counted it."""
        if any(group.open_p2p() for group in entered):
            return {}
        backlogs = {}
        for group in awaited_groups(thread_id, list(entered)) or ():
            flight_recorder = self._flight_recorders.get(group.backend)
            if flight_recorder is None:
                backlogs[group.torch_name] = Backlog([None])
            elif not flight_recorder.has_counted(group, entered[group]):
                backlogs[group.torch_name] = Backlog([None] * (flight_recorder.unfinished(group) + 1))
        return backlogs

    def _as_started(self, group: Group, row: Row) -> Row:
        """A GPU that is stuck in a kernel has not entered the collectives that its host enqueued after it."""
        started = self._flight_recorders["nccl"].last_started(group, row["entered_seq"])
        if started is None:
            return row
        return row | {"entered_seq": max(row["finished_seq"], min(row["entered_seq"], started))}

    def _remember(self, rows: list[Row]) -> None:
        entered = [row["entered_seq"] for row in rows]
        if any(map(_is_waiting, rows)):
            self._waiting = rows
        elif rows and entered != self._entered:
            self._waiting = []
        self._entered = entered


def _counters(group: Group, entered: int, unfinished: Sequence[str | None], *, p2p: bool) -> Row:
    return {
        "group": group.name,
        "entered_seq": entered,
        "finished_seq": max(0, entered - len(unfinished)),
        "p2p": p2p,
        "op": unfinished[0] if unfinished else None,
    }


def _is_waiting(row: Row) -> bool:
    return bool(row["finished_seq"] < row["entered_seq"])
