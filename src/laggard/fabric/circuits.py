"""How RailX's circuit switches are set for a torus, a HyperX, a Dragonfly, or split dimensions.

One switch serves one rail of one row or column. Its setting says, for each node, whose minus port the node's
plus port is joined to. Where two dimensions take turns, a switch has two settings: the second is listed as a
further set of rails, so rail r has the slots r and `rails` + r.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from laggard.fabric.arrays import Ints
from laggard.fabric.rings import rail_rings
from laggard.fabric.settings import Dimension, RailXSettings
from laggard.schema.errors import LaggardError

UNUSED = -1
MAX_NODES = 128 * 128
"""The table of distances between nodes then takes 512 MB."""


def dimension_circuits(dimension: Dimension, stride: int, length: int) -> Ints:
    """By rail and position, the next position, where a group's members are `stride` apart."""
    position = np.arange(length)
    rings = _next_on_rings(dimension.size, dimension.shape)
    digit = position // stride % dimension.size
    return position + (rings[np.arange(dimension.rails) % len(rings)][:, digit] - digit) * stride


def _next_on_rings(size: int, shape: str) -> Ints:
    rings = np.array(rail_rings(size)) if shape == "all_to_all" else np.arange(size)[None]
    following = np.empty_like(rings)
    np.put_along_axis(following, rings, np.roll(rings, -1, axis=1), axis=1)
    return following


@dataclass(frozen=True)
class Circuits:
    x: Ints
    """By row, slot and column, the next column."""
    y: Ints
    """By column, slot and row, the next row."""
    rows: Ints
    columns: Ints
    """Those that are wired, in the topology's order."""


def grid_circuits(settings: RailXSettings) -> Circuits:
    """The topology on the wired rows and columns. The switches skip all others."""
    x, y = _topology_circuits(settings)
    if settings.grid is None:
        if settings.rows or settings.columns:
            raise LaggardError("rows and columns need grid, the size of what is installed")
        return Circuits(x, y, np.arange(len(x)), np.arange(len(y)))
    height, width = settings.grid
    if max(height, width) > settings.radix // 2:
        raise LaggardError(
            f"grid is {height} x {width}, and a switch of radix {settings.radix} serves {settings.radix // 2}"
        )
    if height * width > MAX_NODES:
        raise LaggardError(f"{height * width:,} nodes is too large; the limit is {MAX_NODES:,}")
    rows = _wired("rows", settings.rows, len(x), height)
    columns = _wired("columns", settings.columns, len(y), width)
    return Circuits(
        _spread(x, rows, columns, height, width), _spread(y, columns, rows, width, height), rows, columns
    )


def _wired(name: str, given: Sequence[int] | None, needed: int, installed: int) -> Ints:
    if needed > installed:
        raise LaggardError(f"the topology needs {needed} {name}, and grid has {installed}")
    lines = range(needed) if given is None else given
    if not len(lines) == len(set(lines)) == needed or not all(0 <= line < installed for line in lines):
        raise LaggardError(f"{name} must be {needed} different numbers from 0 to {installed - 1}")
    return np.array(lines)


def _spread(circuits: Ints, lines: Ints, positions: Ints, all_lines: int, all_positions: int) -> Ints:
    spread = np.full((all_lines, circuits.shape[1], all_positions), UNUSED)
    wired = np.ix_(lines, np.arange(circuits.shape[1]), positions)
    spread[wired] = np.where(circuits == UNUSED, UNUSED, positions[circuits])
    return spread


def _topology_circuits(settings: RailXSettings) -> tuple[Ints, Ints]:
    rails, most = settings.rails, settings.radix // 2
    if settings.topology != "split" and (settings.x or settings.y):
        raise LaggardError(f'x and y are for topology = "split", not "{settings.topology}"')
    if settings.topology == "split":
        x, y = settings.x, settings.y
    elif settings.topology == "torus":
        x = y = [Dimension(size=settings.size or most, rails=rails)]
    elif settings.topology == "hyperx":
        x = y = [_all_to_all(settings.size or min(rails + 1, most), rails)]
    else:
        x, y = [_all_to_all(min(rails + 1, most), rails)], []
    along_x, along_y = _axis_circuits("x", x, settings), _axis_circuits("y", y, settings)
    width = along_x.shape[1]
    if settings.topology == "dragonfly":
        columns = _between_groups(settings.size or min(width * rails + 1, most), width, settings)
    else:
        columns = np.broadcast_to(along_y, (width, *along_y.shape))
    return np.broadcast_to(along_x, (columns.shape[2], *along_x.shape)), columns


def _all_to_all(size: int, rails: int) -> Dimension:
    """Rails that do not make up another full set of rings stay unused."""
    return Dimension(size=size, rails=max(1, rails // (size - 1)) * (size - 1), shape="all_to_all")


def _between_groups(groups: int, width: int, settings: RailXSettings) -> Ints:
    """A row is a group, and the Y rails of all its nodes together reach every other group."""
    if groups > min(width * settings.rails + 1, settings.radix // 2):
        raise LaggardError(
            f"a Dragonfly of {groups} groups is too large for {width * settings.rails} rails per group "
            f"and switches of radix {settings.radix}"
        )
    rings = _next_on_rings(groups, "all_to_all")
    return rings[np.arange(width * settings.rails).reshape(width, settings.rails) % len(rings)]


def _axis_circuits(axis: str, dimensions: Sequence[Dimension], settings: RailXSettings) -> Ints:
    """The first dimension's members are next to each other."""
    length = math.prod(dimension.size for dimension in dimensions)
    if length > settings.radix // 2:
        raise LaggardError(
            f"{axis} has {length} nodes, and a switch of radix {settings.radix} serves {settings.radix // 2}"
        )
    first_slots, used = _first_slots(axis, dimensions, settings.rails)
    if used > settings.rails:
        raise LaggardError(f"{axis} needs {used} rails, and a node has {settings.rails} (mesh x ports)")
    for dimension in dimensions:
        if dimension.shape == "all_to_all" and dimension.rails % (dimension.size - 1):
            raise LaggardError(
                f"{axis}: an all-to-all of {dimension.size} nodes needs a multiple of {dimension.size - 1} "
                f"rails, not {dimension.rails}"
            )
    turns = 1 + any(dimension.in_turn for dimension in (*settings.x, *settings.y))
    circuits, stride = np.full((turns * settings.rails, length), UNUSED), 1
    for first, dimension in zip(first_slots, dimensions, strict=True):
        circuits[first : first + dimension.rails] = dimension_circuits(dimension, stride, length)
        stride *= dimension.size
    return circuits


def _first_slots(axis: str, dimensions: Sequence[Dimension], rails: int) -> tuple[list[int], int]:
    """Each dimension's first slot, and the rails that they use together."""
    firsts: list[int] = []
    used = 0
    for at, dimension in enumerate(dimensions):
        if dimension.in_turn and (not at or dimensions[at - 1].in_turn):
            raise LaggardError(f"{axis}: a dimension with in_turn must follow one without it")
        first = firsts[-1] if dimension.in_turn else used
        firsts.append(first + rails * dimension.in_turn)
        used = max(used, first + dimension.rails)
    return firsts, used


def slot_names(axis: str, settings: RailXSettings) -> dict[int, str | None]:
    """By slot, the name of the dimension that has it."""
    dimensions = settings.x if axis == "x" else settings.y
    firsts, _ = _first_slots(axis, dimensions, settings.rails)
    return {
        first + rail: dimension.name
        for first, dimension in zip(firsts, dimensions, strict=True)
        for rail in range(dimension.rails)
    }
