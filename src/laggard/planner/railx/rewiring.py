"""New circuits that bypass failed nodes, and the circuit switches' port maps."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from laggard.fabric.build import build_railx
from laggard.fabric.circuits import UNUSED, grid_circuits, slot_names
from laggard.fabric.railx import RailX
from laggard.fabric.settings import RailXSettings
from laggard.planner.railx.availability import Failures, healthy_grids
from laggard.schema.errors import LaggardError
from laggard.schema.wording import counted, listed

Ports = tuple[tuple[int, int], ...]
"""A switch's circuits, each a plus port and a minus port. Position p has the ports 2p and 2p + 1."""
_Setting = tuple[str, int, int]
"""Axis, slot and line."""


@dataclass(frozen=True)
class Rewiring:
    settings: RailXSettings
    moves: dict[str, str]
    """For each node that loses its circuits, the one that takes its place."""
    changes: list[dict[str, Any]]

    def summary(self) -> str:
        if not self.changes:
            return "No circuit changes."
        switches = {(one["axis"], one["rail"], line) for one in self.changes for line in one["lines"]}
        made, broken = (
            sum(len(one[key]) * len(one["lines"]) for one in self.changes)
            for key in ("connect", "disconnect")
        )
        moved = f"; the ranks of {counted(len(self.moves), 'node')} move" if self.moves else ""
        return f"{made:,} circuits are made and {broken:,} broken, on {len(switches):,} switches{moved}."


def bypass(fabric: RailX, failed: Iterable[str]) -> Rewiring:
    """The same topology without these nodes, which are all that are out. As few nodes move as it finds."""
    names = sorted(set(failed), key=fabric.node_number)
    failures = frozenset(divmod(fabric.node_number(name), fabric.width) for name in names)
    before = fabric.circuits
    lines = healthy_lines(
        (fabric.height, fabric.width), before.rows.tolist(), before.columns.tolist(), failures
    )
    if lines is None:
        raise LaggardError(
            f"no {len(before.rows)} rows and {len(before.columns)} columns of the {fabric.height} x "
            f"{fabric.width} grid avoid {listed(names)}: a failed node costs its row or its column"
        )
    update = {"rows": lines[0], "columns": lines[1], "failed_nodes": names}
    rewired = build_railx(fabric.settings.model_copy(update=update | {"failed": [], "slow": {}}))
    settings = fabric.settings.model_copy(update=update | lasting_damage(fabric.settings, rewired))
    places = zip(fabric.wired.ravel().tolist(), rewired.wired.ravel().tolist(), strict=True)
    moves = {fabric.nodes[old]: fabric.nodes[new] for old, new in places if old != new}
    return Rewiring(settings, moves, changes(fabric.settings, settings))


def lasting_damage(settings: RailXSettings, rewired: RailX) -> dict[str, Any]:
    """`failed` and `slow`, without the circuits that no longer exist."""

    def exists(link: str) -> bool:
        start, _, end = link.partition(">")
        return bool(rewired.links_between(start.strip(), end.strip()))

    return {
        "failed": list(filter(exists, settings.failed)),
        "slow": {link: share for link, share in settings.slow.items() if exists(link)},
    }


def healthy_lines(
    grid: tuple[int, int], rows: Sequence[int], columns: Sequence[int], failures: Failures
) -> tuple[list[int], list[int]] | None:
    """As many rows and columns, with no failure where they cross. Those that stay keep their places."""
    if failures.isdisjoint((row, column) for row in rows for column in columns):
        return list(rows), list(columns)
    best, most_kept = None, -1
    for healthy in healthy_grids(*grid, failures):
        if len(healthy.rows) < len(rows) or len(healthy.columns) < len(columns):
            continue
        new_rows, new_columns = _refilled(rows, healthy.rows), _refilled(columns, healthy.columns)
        # A failure in a line that is not wired after all costs nothing.
        for at, row in enumerate(rows):
            if failures.isdisjoint((row, column) for column in new_columns):
                new_rows[at] = row
        for at, column in enumerate(columns):
            if failures.isdisjoint((row, column) for row in new_rows):
                new_columns[at] = column
        kept = len({*rows} & {*new_rows}) * len({*columns} & {*new_columns})
        if kept > most_kept:
            best, most_kept = (new_rows, new_columns), kept
    return best


def _refilled(lines: Sequence[int], healthy: Sequence[int]) -> list[int]:
    spare = (line for line in healthy if line not in lines)
    return [line if line in healthy else next(spare) for line in lines]


def port_maps(settings: RailXSettings) -> list[dict[str, Any]]:
    """Every switch's setting. `lines` are the rows (X) or columns (Y) that have it on that rail."""
    return _grouped(settings, {setting: {"ports": ports} for setting, ports in _settings(settings)})


def changes(before: RailXSettings, after: RailXSettings) -> list[dict[str, Any]]:
    """The circuits to break and to make, for the switches that have any."""
    old, new = dict(_settings(before)), dict(_settings(after))
    steps = {}
    for setting in sorted(old.keys() | new.keys()):
        was, now = set(old.get(setting, ())), set(new.get(setting, ()))
        if was != now:
            steps[setting] = {"disconnect": tuple(sorted(was - now)), "connect": tuple(sorted(now - was))}
    return _grouped(after, steps)


def _settings(settings: RailXSettings) -> Iterator[tuple[_Setting, Ports]]:
    circuits = grid_circuits(settings)

    @cache
    def ports(following: bytes) -> Ports:
        ends = enumerate(np.frombuffer(following, np.int64).tolist())
        return tuple((2 * at, 2 * to + 1) for at, to in ends if to != UNUSED)

    for axis, following in (("x", circuits.x), ("y", circuits.y)):
        for slot, line in np.argwhere((following != UNUSED).any(axis=2).T).tolist():
            yield (axis, slot, line), ports(following[line, slot].tobytes())


def _grouped(settings: RailXSettings, by_switch: dict[_Setting, dict[str, Ports]]) -> list[dict[str, Any]]:
    names = {axis: slot_names(axis, settings) for axis in "xy"}
    alike = defaultdict(list)
    for (axis, slot, line), content in by_switch.items():
        alike[axis, slot, tuple(content.items())].append(line)
    return [
        {"axis": axis, "rail": slot % settings.rails, "turn": slot // settings.rails}
        | {"dimension": names[axis].get(slot), "lines": lines}
        | {key: [list(pair) for pair in ports] for key, ports in content}
        for (axis, slot, content), lines in alike.items()
    ]
