"""Array types and the few array idioms that the fabric and the planner share."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

NO_LINK = -1


def mix(*parts: Ints | int) -> Ints:
    """A well-spread, non-negative hash of several integers, element by element (SplitMix64's finaliser)."""
    state = np.zeros(1, np.uint64)
    for part in parts:
        state = state + np.asarray(part).astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return (state >> np.uint64(1)).astype(np.int64)


def pick(allowed: Flags, hashes: Ints, rows: Ints | slice = slice(None)) -> Ints:
    """In each of `rows`, the column of the true cell that the hash selects; -1 where there is none."""
    counts = np.count_nonzero(allowed, axis=1)
    cells = np.append(np.flatnonzero(allowed), 0)
    firsts, counts = (np.cumsum(counts) - counts)[rows], counts[rows]
    places = firsts + hashes % np.maximum(counts, 1)
    return np.where(counts > 0, cells[places] % max(allowed.shape[1], 1), -1)


def pack(links: Ints) -> Ints:
    """The same rows with their padding moved to the right, and no column of padding alone."""
    used = links != NO_LINK
    lengths = used.sum(axis=1)
    width = int(lengths.max(initial=0))
    packed = np.full((len(links), width), NO_LINK)
    packed[np.arange(width) < lengths[:, None]] = links[used]
    return packed


def widen(links: Ints, width: int) -> Ints:
    return np.pad(links, ((0, 0), (0, width - links.shape[1])), constant_values=NO_LINK)


def stack(parts: Sequence[Ints]) -> Ints:
    """Padded rows of different widths, one part below the other."""
    width = max(part.shape[1] for part in parts)
    return np.concatenate([widen(part, width) for part in parts])


def padded(rows: Sequence[Sequence[int]]) -> Ints:
    links = np.full((len(rows), max(map(len, rows), default=0)), NO_LINK)
    for index, row in enumerate(rows):
        links[index, : len(row)] = row
    return links


def link_loads(links: Ints, amounts: Floats, link_count: int) -> Floats:
    """For each link, the sum of the amounts of the rows that cross it."""
    rows, hops = np.nonzero(links != NO_LINK)
    return np.bincount(links[rows, hops], amounts[rows], link_count).astype(np.float64)


def occurrences(keys: Ints) -> Ints:
    """For each key, how many equal ones come before it."""
    order = np.argsort(keys, kind="stable")
    ordered = keys[order]
    earlier = np.empty(len(keys), np.int64)
    earlier[order] = np.arange(len(keys)) - np.searchsorted(ordered, ordered)
    return earlier


def components(count: int, item: Ints, shared: Ints) -> Ints:
    """Connected components: a label for each of `count` items, joined by (item, shared) pairs."""
    # SciPy takes a while to load, and a replay imports this module without needing it.
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    vertices = count + int(shared.max(initial=-1)) + 1
    graph = coo_array((np.ones(len(item), bool), (item, count + shared)), shape=(vertices, vertices))
    return np.asarray(connected_components(graph, directed=False)[1][:count], np.int64)
