"""Group-by on arrays, for a window's rows.

polars takes several times as long when nearly every row is a group of its own, and a millisecond however few
rows there are.
"""

import numpy as np
import polars as pl

from laggard.detectors.stats.arrays import Ints, Mask, order_by_label

MISSING, NEVER = np.iinfo(np.int64).min, np.iinfo(np.int64).max
"""They stand for null among integers, below and above all others."""

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_MOST_NAME_BITS = 16


def ints(column: pl.Series, null: int = MISSING) -> Ints:
    return (column.fill_null(null) if column.has_nulls() else column).to_numpy()


def nullable(values: Ints) -> pl.Series:
    """With null for `MISSING`."""
    missing = values == MISSING
    return pl.Series(values).set(pl.Series(missing), None) if missing.any() else pl.Series(values)


def factorize(keys: Ints, most_bits: int = 32) -> tuple[Ints, Ints]:
    """A dense label for each 64-bit key, in no particular order, and for each label one of its positions.

    Keys go into a hash table all at once (Fibonacci hashing). Those that lose their slot to another key try
    again in a new table. The first has at most `2 ** most_bits` slots.
    """
    every = np.arange(keys.size)
    leaders, waiting, hashes = every, every, keys.view(np.uint64)
    while waiting.size:
        hashes, is_first = hashes * _GOLDEN, waiting is every
        bits = min(waiting.size.bit_length() + 1, most_bits if is_first else 32)
        slots = (hashes >> np.uint64(64 - bits)).view(np.int64)
        table = np.empty(1 << bits, np.int32)
        table[slots] = every[: waiting.size]
        winners = table.take(slots).astype(np.int64)
        if is_first:
            leaders = winners
        else:
            leaders[waiting] = waiting[winners]
        lost = np.flatnonzero(hashes.take(winners) != hashes)
        waiting, hashes = waiting[lost], hashes[lost]
    positions = np.flatnonzero(leaders == every)
    labels = np.empty(keys.size, np.int64)
    labels[positions] = every[: positions.size]
    return labels.take(leaders), positions


def places_in(known: Ints, keys: Ints) -> Ints:
    """Each key's place in `known`, whose keys are distinct; or -1."""
    labels, positions = factorize(np.concatenate([known, keys]))
    places = np.full(positions.size, -1)
    places[labels[: known.size]] = np.arange(known.size)
    return places[labels[known.size :]]


def coded(column: pl.Series) -> tuple[Ints, pl.Series]:
    """Each value's place among the distinct ones, and those in order. Null comes first."""
    labels, positions = factorize(column.hash().to_numpy(), _MOST_NAME_BITS)
    names = column.gather(positions)
    if positions.size < 2:
        return labels, names
    order = names.arg_sort().to_numpy()
    places = np.empty(order.size, np.int64)
    places[order] = np.arange(order.size)
    return places.take(labels), names.gather(order)


def sums_by(values: Ints, labels: Ints, size: int) -> Ints:
    """Exact, for each of `size` labels."""
    return _folded(np.add, values, labels, np.zeros(size, np.int64))


def least_by(values: Ints, labels: Ints, size: int) -> Ints:
    """`NEVER` for a label that has no other value."""
    return _folded(np.minimum, values, labels, np.full(size, NEVER))


def largest_by(values: Ints | Mask, labels: Ints, size: int) -> Ints:
    """`MISSING` for a label that has no other value."""
    return _folded(np.maximum, values, labels, np.full(size, MISSING))


def _folded(pick: np.ufunc, values: Ints | Mask, labels: Ints, result: Ints) -> Ints:
    pick.at(result, labels, values.astype(np.int64, copy=False))
    return result


def running_max(values: Ints, labels: Ints) -> Ints:
    """Within each run of equal labels, by a Hillis-Steele scan. It ends at once if the values only rise."""
    most, reach = values.copy(), 1
    while (behind := (labels[reach:] == labels[:-reach]) & (most[reach:] < most[:-reach])).any():
        np.copyto(most[reach:], most[:-reach].copy(), where=behind)
        reach *= 2
    return most


def rows_by_step(index: Ints, steps: int) -> list[Ints]:
    """For each of `steps` steps, the positions of the rows whose `index` it is."""
    return np.split(order_by_label(index), np.cumsum(np.bincount(index, minlength=steps))[:-1])
