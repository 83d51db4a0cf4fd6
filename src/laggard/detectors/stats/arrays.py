"""Array helpers. NaN means "not measured" throughout."""

from collections.abc import Callable
from functools import lru_cache
from math import isfinite, nan
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Mask = NDArray[np.bool_]

MAD_TO_SIGMA = 1.4826
# NumPy sorts rows of up to this many values in registers. For more, selection is faster than a sort.
_SORTED_MOST = 256
# Up to this many values, plain Python takes less time than NumPy's calls alone.
_FEW = 48


def no_floats() -> Floats:
    return np.zeros(0)


def no_ints() -> Ints:
    return np.zeros(0, np.int64)


def floats(column: pl.Series) -> Floats:
    return column.cast(pl.Float64).to_numpy()


def grown(array: NDArray[Any], size: int, fill: Any) -> NDArray[Any]:
    """`array` with its last axis padded to `size`."""
    if array.shape[-1] >= size:
        return array
    wider = np.full((*array.shape[:-1], size), fill, array.dtype)
    wider[..., : array.shape[-1]] = array
    return wider


def zeroed(values: Floats) -> Floats:
    """With 0 for NaN. `np.nan_to_num` takes ten times as long on a small array."""
    return np.where(np.isnan(values), 0, values)


def median(values: Floats) -> float:
    if values.size <= _FEW and values.dtype == np.float64:
        return median_of_list(list(filter(isfinite, values.ravel().tolist())))
    known = values[np.isfinite(values)]
    if not known.size:
        return np.nan
    low, high = (known.size - 1) // 2, known.size // 2
    known.partition(high)
    return float((known[high] if low == high else known[:high].max()) + known[high]) / 2


def median_of_list(values: list[float]) -> float:
    ordered = sorted(values)
    return (ordered[(len(ordered) - 1) // 2] + ordered[len(ordered) // 2]) / 2 if ordered else nan


def mean(values: Floats) -> float:
    if values.size <= _FEW:
        few = list(filter(isfinite, values.ravel().tolist()))
        return sum(few) / len(few) if few else nan
    known = values[np.isfinite(values)]
    return float(known.mean()) if known.size else np.nan


def largest(values: Floats) -> float:
    if values.size <= _FEW:
        return float(max(filter(isfinite, values.ravel().tolist()), default=nan))
    known = values[np.isfinite(values)]
    return float(known.max()) if known.size else np.nan


def row_maxima(table: Floats) -> Floats:
    maxima: Floats = np.fmax.reduce(table, axis=1, initial=np.nan)
    return maxima


def spread(values: Floats) -> float:
    """The median absolute deviation (MAD), scaled to estimate a normal standard deviation."""
    return MAD_TO_SIGMA * median(np.abs(values - median(values)))


def column_means(table: Floats) -> Floats:
    known = np.isfinite(table)
    count = known.sum(axis=0)
    return np.where(count > 0, np.where(known, table, 0).sum(axis=0) / np.maximum(count, 1), np.nan)


def column_medians(table: Floats) -> Floats:
    if not len(table):
        return np.full(table.shape[1], np.nan)
    count = np.isfinite(table).sum(axis=0)
    ordered, columns = np.sort(table, axis=0), np.arange(table.shape[1])
    middle: Floats = (ordered[np.maximum(count - 1, 0) // 2, columns] + ordered[count // 2, columns]) / 2
    return middle


def order_by_label(labels: Ints) -> Ints:
    """The stable order of labels that are not negative."""
    narrow = np.uint16 if labels.max(initial=0) < 1 << 16 else np.int64  # NumPy radix-sorts 16 bits
    return labels.astype(narrow).argsort(kind="stable")


def _order_statistics(values: Floats, labels: Ints, places: Callable[[Ints], list[Ints]]) -> Floats:
    """By place and label, the label's measured value at that place in their order. NaN beyond the last.

    `places` gives them from each label's count of measured values.
    """
    if 0 < values.size <= _FEW:
        return _order_statistics_of_few(values, labels.tolist(), places)
    size, known = int(labels.max(initial=-1)) + 1, np.isfinite(values)
    if not known.all():
        values, labels = values[known], labels[known]
    counts, order = np.bincount(labels, minlength=size), order_by_label(labels)
    values, wanted = values[order], np.maximum(places(counts), 0)
    large = counts > _SORTED_MOST
    few = np.where(large, 0, counts)
    # The labels with few values are the rows of one table. Its last column is never filled.
    table = np.full((size, few.max(initial=0) + 1), np.nan, np.result_type(values, np.float16))
    table[np.arange(table.shape[1]) < few[:, None]] = values[~large.repeat(counts)]
    table.sort()
    found: Floats = table[np.arange(size), np.minimum(wanted, few)]
    ends = counts.cumsum()
    for label in large.nonzero()[0]:
        own = values[ends[label] - counts[label] : ends[label]]
        found[:, label] = _selected(own, wanted[:, label])
    return found


def _order_statistics_of_few(
    values: Floats, labels: list[int], places: Callable[[Ints], list[Ints]]
) -> Floats:
    by_label: list[list[float]] = [[] for _ in range(max(labels) + 1)]
    for label, value in zip(labels, values.tolist(), strict=True):
        if isfinite(value):
            by_label[label].append(value)
    found = []
    for own in by_label:
        ordered = [*sorted(own), nan]
        found.append([ordered[place] for place in _places_among(places, len(own))])
    return np.array(found, np.result_type(values.dtype, np.float16)).T


@lru_cache(maxsize=4 * _FEW)
def _places_among(places: Callable[[Ints], list[Ints]], count: int) -> list[int]:
    wanted: list[int] = np.clip(places(np.array([count])), 0, count).ravel().tolist()
    return wanted


def _middles(counts: Ints) -> list[Ints]:
    return [(counts - 1) // 2, counts // 2]


def _lower_quartile(counts: Ints) -> list[Ints]:
    return [(counts - 1) // 4]


def _middles_of_one_fewer(counts: Ints) -> list[Ints]:
    low, high = np.maximum(counts - 2, 0) // 2, (counts - 1) // 2
    return [low, low + 1, high, high + 1]


def _selected(values: Floats, places: Ints) -> Floats:
    """The values at `places` in their order, which lie close together. It reorders `values`."""
    first, last = places.min(), places.max()
    values.partition(first)
    for place in range(first + 1, last + 1):
        least = place + values[place:].argmin()
        values[place], values[least] = values[least], values[place]
    return values[places]


def medians_by(values: Floats, labels: Ints) -> Floats:
    """The median for each label, indexed by label."""
    low, high = _order_statistics(values, labels, _middles)
    return np.asarray((low + high) / 2, np.float64)


def lower_quartiles_by(values: Floats, labels: Ints) -> Floats:
    """The first quartile for each label, without interpolation, indexed by label."""
    return np.asarray(_order_statistics(values, labels, _lower_quartile)[0], np.float64)


def extremes_by(pick: np.ufunc, values: Floats, labels: Ints) -> Floats:
    """With `np.fmin` or `np.fmax`, the least or the greatest for each label, indexed by label."""
    result = np.full(int(labels.max(initial=-1)) + 1, np.nan)
    pick.at(result, labels, values.astype(np.float64, copy=False))  # With a cast, `at` is 20 times slower.
    return result


def medians_of_others(values: Floats, labels: Ints) -> Floats:
    """Leave-one-out medians: for each value, the median of the other values with its label."""
    # Leaving a value out moves those from its place on down by one.
    found = _order_statistics(values, labels, _middles_of_one_fewer)
    low, after_low, high, after_high = found.take(labels, axis=1)
    middle = (np.where(values <= low, after_low, low) + np.where(values <= high, after_high, high)) / 2
    return np.asarray(np.where(np.isfinite(values), middle, np.nan), np.float64)


def pair_labels(first: Ints, second: Ints) -> Ints:
    """One dense label for each distinct pair."""
    pairs = first.astype(np.int64) * (int(second.max(initial=0)) + 1) + second
    return np.unique(pairs, return_inverse=True)[1]


def linked_labels(size: int, members: Ints, groups: Ints) -> Ints:
    """Connected components by label propagation: a dense label for each item, joined through its groups."""
    labels = np.arange(size)
    while members.size:
        lowest = np.full(int(groups.max()) + 1, size)
        np.minimum.at(lowest, groups, labels[members])
        merged = labels.copy()
        np.minimum.at(merged, members, lowest[groups])
        merged = merged[merged]
        if (merged == labels).all():
            break
        labels = merged
    return np.unique(labels, return_inverse=True)[1]


def step_slices(row_steps: Ints, steps: Ints) -> list[slice]:
    """For rows sorted by step, the rows of each of `steps`."""
    starts, ends = np.searchsorted(row_steps, steps), np.searchsorted(row_steps, steps, side="right")
    return [slice(start, end) for start, end in zip(starts, ends, strict=True)]
