"""How RailX's circuit switches are set for a torus, a HyperX, a Dragonfly, or split dimensions.

One switch serves one rail of one row or column. Its setting says, for each node, whose minus port the node's
plus port is joined to.
"""

import math
from collections.abc import Sequence

import numpy as np

from laggard.fabric.arrays import Ints
from laggard.fabric.rings import rail_rings
from laggard.fabric.settings import Dimension, RailXSettings
from laggard.schema.errors import LaggardError

UNUSED = -1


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


def grid_circuits(settings: RailXSettings) -> tuple[Ints, Ints]:
    """For X, by row, rail and column; and for Y, by column, rail and row."""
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
    if (used := sum(dimension.rails for dimension in dimensions)) > settings.rails:
        raise LaggardError(f"{axis} needs {used} rails, and a node has {settings.rails} (mesh x ports)")
    for dimension in dimensions:
        if dimension.shape == "all_to_all" and dimension.rails % (dimension.size - 1):
            raise LaggardError(
                f"{axis}: an all-to-all of {dimension.size} nodes needs a multiple of {dimension.size - 1} "
                f"rails, not {dimension.rails}"
            )
    circuits = np.full((settings.rails, length), UNUSED)
    first_rail, stride = 0, 1
    for dimension in dimensions:
        circuits[first_rail : first_rail + dimension.rails] = dimension_circuits(dimension, stride, length)
        first_rail, stride = first_rail + dimension.rails, stride * dimension.size
    return circuits
