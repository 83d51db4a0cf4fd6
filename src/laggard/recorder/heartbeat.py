"""The `progress` rows."""

from collections.abc import Sequence

from laggard.recorder.backlog import Backlog, FlightRecorder
from laggard.recorder.clocks import now_ns
from laggard.recorder.files import Row
from laggard.recorder.groups import Group
from laggard.recorder.host_waits import awaited_groups


class Heartbeat:
    def __init__(self, training_thread: int = 0) -> None:
        self._training_thread = training_thread
        self._finished: dict[tuple[str, bool], int] = {}
        self._flight_recorders = {backend: FlightRecorder(backend) for backend in ("gloo", "nccl")}
        self._entered: list[int] = []
        self._waiting: list[Row] = []

    def beat(self, groups: list[Group], step: int, phase: str | None, is_overdue: bool = False) -> list[Row]:
        # Read first, so that an operation issued in between is not counted as finished.
        entered = {group: count for group in groups if (count := group.entered()) is not None}
        backlogs: dict[str, Backlog] = {}
        for backend, flight_recorder in self._flight_recorders.items():
            if own := [group for group in entered if group.backend == backend]:
                backlogs |= flight_recorder.backlogs(own, is_overdue) or {}
        backlogs |= self._host_waits(entered)

        rows: list[Row] = []
        moment = {"time_ns": now_ns(), "step": step, "phase": phase}
        for group, count in entered.items():
            backlog = backlogs.get(group.torch_name, Backlog())
            rows.append(
                moment | self._as_started(group, _counters(group, count, backlog.collectives, p2p=False))
            )
            if group.p2p_entered:
                unfinished = backlog.p2p or group.open_p2p()
                rows.append(moment | _counters(group, group.p2p_entered, unfinished, p2p=True))
        for row in rows:
            # A reader takes a row whose counters are lower than before for an old one.
            key = row["group"], row["p2p"]
            row["finished_seq"] = self._finished[key] = max(row["finished_seq"], self._finished.get(key, 0))
        self._remember(rows)
        return rows

    def timed_out(self) -> list[Row]:
        """The wait that a timeout has just ended. Gloo's counters would call it finished."""
        moment = {"time_ns": now_ns()}
        return [row | moment | {"timed_out": _is_waiting(row)} for row in self._waiting]

    def _host_waits(self, entered: dict[Group, int]) -> dict[str, Backlog]:
        """The collective in which the training thread is blocked, if no Flight Recorder has counted it."""
        earlier = {}
        for group, count in entered.items():
            flight_recorder = self._flight_recorders.get(group.backend)
            if count and not (flight_recorder and flight_recorder.has_counted(group, count)):
                earlier[group] = flight_recorder.unfinished(group) if flight_recorder else 0
        if not earlier or any(group.open_p2p() for group in entered):
            return {}
        awaited = awaited_groups(self._training_thread, list(entered)) or []
        return {g.torch_name: Backlog([None] * (earlier[g] + 1)) for g in awaited if g in earlier}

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
