"""Array helpers. NaN means "not measured" throughout."""

from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Mask = NDArray[np.bool_]

MAD_TO_SIGMA = 1.4826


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
    known = np.sort(values[np.isfinite(values)])
    return float(known[(known.size - 1) // 2] + known[known.size // 2]) / 2 if known.size else np.nan


def mean(values: Floats) -> float:
    known = values[np.isfinite(values)]
    return float(known.mean()) if known.size else np.nan


def largest(values: Floats) -> float:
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


def _sorted_by_label(values: Floats, labels: Ints) -> tuple[Ints, Ints, Ints]:
    """The measured positions ordered by label and value, and each label's start and count in that order."""
    known = np.flatnonzero(np.isfinite(values))
    known = known[np.argsort(values[known])]
    narrow = np.uint16 if labels.size and labels.max() < 1 << 16 else np.int64  # NumPy radix-sorts 16 bits
    order = known[np.argsort(labels[known].astype(narrow), kind="stable")]
    counts = np.bincount(labels[order], minlength=int(labels.max(initial=-1)) + 1)
    return order, np.cumsum(counts) - counts, counts


def medians_by(values: Floats, labels: Ints) -> Floats:
    """The median for each label, indexed by label."""
    order, starts, counts = _sorted_by_label(values, labels)
    result, some = np.full(counts.size, np.nan), counts > 0
    starts, counts = starts[some], counts[some]
    result[some] = (values[order[starts + (counts - 1) // 2]] + values[order[starts + counts // 2]]) / 2
    return result


def lower_quartiles_by(values: Floats, labels: Ints) -> Floats:
    """The first quartile for each label, without interpolation, indexed by label."""
    order, starts, counts = _sorted_by_label(values, labels)
    result, some = np.full(counts.size, np.nan), counts > 0
    result[some] = values[order[(starts + (counts - 1) // 4)[some]]]
    return result


def extremes_by(pick: np.ufunc, values: Floats, labels: Ints) -> Floats:
    """With `np.fmin` or `np.fmax`, the least or the greatest for each label, indexed by label."""
    result = np.full(int(labels.max(initial=-1)) + 1, np.nan)
    pick.at(result, labels, values)
    return result


def medians_of_others(values: Floats, labels: Ints) -> Floats:
    """Leave-one-out medians: for each value, the median of the other values with its label."""
    order, starts, counts = _sorted_by_label(values, labels)
    start, others = starts[labels[order]], counts[labels[order]] - 1
    place = np.arange(order.size) - start
    low, high = (others - 1) // 2, others // 2
    low, high = low + (low >= place), high + (high >= place)
    some, result = others > 0, np.full(values.size, np.nan)
    ordered = values[order]
    result[order[some]] = (ordered[(start + low)[some]] + ordered[(start + high)[some]]) / 2
    return result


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
