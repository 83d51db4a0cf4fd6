"""The largest healthy grid, and smaller jobs around it.

A job takes any set of rows and any set of columns, since the circuit switches skip the others. So a failed
node costs a job its row or its column, and the choice is what makes the problem hard.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from laggard.fabric.arrays import Flags

MAX_BRANCHES = 3000
"""Enough to be exact up to about 2.5% of a 64 x 64 grid."""
_MAX_DEPTH = 100

Failures = frozenset[tuple[int, int]]
Options = dict[int, tuple[int, frozenset[int]]]
"""By the number of rows given up: the fewest columns that must go too, and those rows."""


@dataclass(frozen=True)
class Grid:
    rows: list[int]
    columns: list[int]

    @property
    def nodes(self) -> int:
        return len(self.rows) * len(self.columns)


def largest_grid(size: int, failed: Iterable[tuple[int, int]]) -> tuple[Grid, bool]:
    """The grid, and whether it is proven to be the largest.

    This is the maximum edge biclique problem, which is NP-hard (Peeters, 2003).
    """
    search = _Search()
    grid = max(healthy_grids(size, size, frozenset(failed), search), key=lambda grid: grid.nodes)
    return grid, search.branches <= MAX_BRANCHES


def healthy_grids(height: int, width: int, failures: Failures, search: "_Search | None" = None) -> list[Grid]:
    """For each number of rows given up, the grid with the most columns."""
    grids = []
    for _, dropped in (search or _Search()).options(failures).values():
        lost = {column for row, column in failures if row not in dropped}
        grids.append(Grid([r for r in range(height) if r not in dropped], sorted({*range(width)} - lost)))
    return grids


class _Search:
    """Exact branching search. Connected components of the failures are solved apart, and then combined."""

    def __init__(self) -> None:
        self.branches = 0
        self._known: dict[Failures, Options] = {}

    def options(self, failures: Failures) -> Options:
        total: Options = {0: (0, frozenset())}
        for cluster in _clusters(failures):
            if cluster not in self._known:
                self._known[cluster] = self._branch(cluster)
            total = _fewest(
                (columns + more_columns, rows | more_rows)
                for columns, rows in total.values()
                for more_columns, more_rows in self._known[cluster].values()
            )
        return total

    def _branch(self, cluster: Failures) -> Options:
        """Either the row with the most failures is dropped, or all the columns where they are."""
        counts = Counter(row for row, _ in cluster)
        self.branches += len(counts) > 1
        if self.branches > MAX_BRANCHES or len(counts) > _MAX_DEPTH:
            self.branches += MAX_BRANCHES
            return _fewest(_greedy(cluster))
        row = max(sorted(counts), key=counts.__getitem__)
        columns = {column for at, column in cluster if at == row}
        without_row = self.options(frozenset(node for node in cluster if node[0] != row))
        without_columns = self.options(frozenset(node for node in cluster if node[1] not in columns))
        return _fewest(
            [
                *((lost, rows | {row}) for lost, rows in without_row.values()),
                *((lost + len(columns), rows) for lost, rows in without_columns.values()),
            ]
        )


def _fewest(found: Iterable[tuple[int, frozenset[int]]]) -> Options:
    best: Options = {}
    for columns, rows in found:
        if len(rows) not in best or columns < best[len(rows)][0]:
            best[len(rows)] = (columns, rows)
    return best


def _greedy(cluster: Failures) -> Iterator[tuple[int, frozenset[int]]]:
    """Starts with every row given up, and takes back the one that costs the fewest new columns."""
    dropped = defaultdict(set)
    for row, column in sorted(cluster):
        dropped[row].add(column)
    lost: set[int] = set()
    yield 0, frozenset(dropped)
    while dropped:
        lost |= dropped.pop(min(dropped, key=lambda row: len(dropped[row] - lost)))
        yield len(lost), frozenset(dropped)


def _clusters(failures: Failures) -> Iterator[Failures]:
    on_line = defaultdict(list)
    for node in failures:
        for line in enumerate(node):
            on_line[line].append(node)
    for first in sorted(failures):
        cluster, lines = set(), [(0, first[0])]
        while lines:
            for node in on_line.pop(lines.pop(), ()):
                cluster.add(node)
                lines += enumerate(node)
        if cluster:
            yield frozenset(cluster)


def random_failures(size: int, rate: float, samples: int, seed: int) -> list[list[tuple[int, int]]]:
    """In each draw, every node fails independently with this probability."""
    random = np.random.default_rng(seed)
    draws = (np.argwhere(random.random((size, size)) < rate).tolist() for _ in range(samples))
    return [[(row, column) for row, column in draw] for draw in draws]


def pack_jobs(
    size: int, failed: Iterable[tuple[int, int]], shapes: Sequence[tuple[int, int]]
) -> list[Grid | None]:
    """A grid of its own for each (rows, columns) shape, or None where none was found. It is a heuristic."""
    free = np.ones((size, size), bool)
    for node in failed:
        free[node] = False
    placed: list[Grid | None] = [None] * len(shapes)
    for index in sorted(range(len(shapes)), key=lambda index: -shapes[index][0] * shapes[index][1]):
        rows, columns = shapes[index]
        grid = _fit(free, rows, columns) or _turned(_fit(free.T, columns, rows))
        if grid:
            free[np.ix_(grid.rows, grid.columns)] = False
            placed[index] = grid
    return placed


def _turned(grid: Grid | None) -> Grid | None:
    return grid and Grid(grid.columns, grid.rows)


def _fit(free: Flags, height: int, width: int) -> Grid | None:
    """Best fit: starts from the fullest row that will do, so that empty rows are left for later jobs."""
    room = free.sum(axis=1)
    for first in sorted(np.flatnonzero(room >= width).tolist(), key=room.__getitem__):
        rows, columns = [first], free[first].copy()
        while len(rows) < height and columns.sum() >= width:
            kept = np.count_nonzero(free & columns, axis=1) - room / (1 + room.max())
            kept[rows] = -np.inf
            rows.append(int(kept.argmax()))
            columns &= free[rows[-1]]
        if len(set(rows)) == height and columns.sum() >= width:
            tightest = sorted(np.flatnonzero(columns).tolist(), key=lambda column: free[:, column].sum())
            return Grid(sorted(rows), sorted(tightest[:width]))
    return None
