"""The `progress` rows."""

from collections.abc import Sequence

from laggard.recorder.backlog import Backlog, FlightRecorder
from laggard.recorder.clocks import now_ns
from laggard.recorder.files import Row
from laggard.recorder.groups import Group


class Heartbeat:
    def __init__(self) -> None:
        self._flight_recorders = {backend: FlightRecorder(backend) for backend in ("gloo", "nccl")}
        self._entered: list[int] = []
        self._waiting: list[Row] = []

    def beat(self, groups: list[Group], step: int, phase: str | None) -> list[Row]:
        # Read first, so that an operation issued in between is not counted as finished.
        entered = {group: count for group in groups if (count := group.entered()) is not None}
        backlogs: dict[str, Backlog] = {}
        for backend, flight_recorder in self._flight_recorders.items():
            if own := [group for group in entered if group.backend == backend]:
                backlogs |= flight_recorder.backlogs(own) or {}
                # A first operation is counted before it is recorded, while NCCL connects.
                flight_recorder.check_enabled(any(entered[group] > 1 for group in own))

        rows = []
        moment = {"time_ns": now_ns(), "step": step, "phase": phase}
        for group, count in entered.items():
            backlog = backlogs.get(group.torch_name, Backlog())
            rows.append(moment | _counters(group, count, backlog.collectives, p2p=False))
            if group.p2p_entered:
                unfinished = backlog.p2p or group.open_p2p()
                rows.append(moment | _counters(group, group.p2p_entered, unfinished, p2p=True))
        self._remember(rows)
        return rows

    def timed_out(self) -> list[Row]:
        """The wait that a timeout has just ended. Gloo's counters would call it finished."""
        moment = {"time_ns": now_ns()}
        return [row | moment | {"timed_out": _is_waiting(row)} for row in self._waiting]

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
