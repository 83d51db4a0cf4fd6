"""The array group-bys, against plain Python."""

import statistics

import numpy as np
import polars as pl
import pytest

from laggard.detectors.signals.collective_waits import group_cells
from laggard.detectors.signals.layout import Layout
from laggard.detectors.stats.arrays import lower_quartiles_by, median, medians_by, medians_of_others
from laggard.detectors.stats.grouping import coded, factorize
from laggard.schema.tables import TABLES


def middle(values):
    return statistics.median(values) if values else np.nan


@pytest.mark.parametrize("sizes", [[], [1], [2, 0, 3, 1, 8], [256, 257, 4], [700]])
def test_order_statistics_by_label_hold_for_small_and_large_groups_with_ties_and_gaps(sizes):
    rng = np.random.default_rng(len(sizes))
    labels = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    values = np.append(rng.integers(0, 200, labels.size).astype(float), [np.nan, np.inf])
    labels = np.append(labels, [0, len(sizes)])
    known = [sorted(values[:-2][labels[:-2] == label]) for label in range(len(sizes) + 1)]
    others = [middle(np.delete(values, [at, -1, -2])[np.delete(labels, [at, -1, -2]) == label].tolist())
              for at, label in enumerate(labels[:-2])]  # fmt: skip
    quartiles = [own[(len(own) - 1) // 4] if own else np.nan for own in known]
    np.testing.assert_equal(median(values), middle(values[:-2].tolist()))
    np.testing.assert_equal(medians_by(values, labels), [middle(own) for own in known])
    np.testing.assert_equal(lower_quartiles_by(values, labels), quartiles)
    np.testing.assert_equal(medians_of_others(values, labels), [*others, np.nan, np.nan])


@pytest.mark.parametrize("most_bits", [1, 32])
@pytest.mark.parametrize("count", [0, 1, 5000])
def test_equal_keys_and_no_others_share_a_label(count, most_bits):
    rng = np.random.default_rng(0)
    keys = rng.choice(np.append(rng.integers(-(2**63), 2**63 - 1, 2000), np.arange(2000) << 40), count)
    labels, positions = factorize(keys, most_bits)
    assert (keys[positions][labels] == keys).all() and positions.size == len(set(keys.tolist()))


def test_text_is_coded_in_order():
    codes, names = coded(pl.Series(["b", None, "a long name, kept out of line", "b", ""]))
    assert names.to_list() == [None, "", "a long name, kept out of line", "b"]
    assert codes.tolist() == [3, 0, 2, 3, 1]


@pytest.mark.parametrize("jump_ns", [0, 1 << 61])
def test_time_in_which_a_ranks_operations_overlap_counts_once(jump_ns):
    rng, rows = np.random.default_rng(1), 300
    start_ns = rng.integers(0, 400, rows) + jump_ns * rng.integers(0, 2, rows)
    duration_ns = rng.choice([0, 1, 3, 5, 90], rows, p=[0.1, 0.3, 0.3, 0.25, 0.05])
    rank = rng.integers(0, 4, rows)
    columns = {"rank": rank, "start_ns": start_ns, "end_ns": start_ns + duration_ns, "step": 0}
    what = {"group": [f"g{row}" for row in range(rows)], "op": "all_reduce", "duration_ns": duration_ns}
    layout = Layout(TABLES["ranks"].frame(), TABLES["groups"].frame(), 4)
    cells = group_cells(TABLES["collectives"].frame(columns | what), np.array([0]), layout)
    covered = [
        {at for start, length in zip(start_ns[rank == one], duration_ns[rank == one], strict=True)
         for at in range(start, start + length)}
        for one in range(4)
    ]  # fmt: skip
    assert np.bincount(cells.rank, cells.busy_ns).tolist() == [len(times) for times in covered]
