import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from laggard.fabric import finish_times, max_min_rates
from laggard.fabric.arrays import link_loads, padded
from tests.fabric.reference import simgrid_finish_times


def random_network(seed):
    """Half of them have few distinct capacities and sizes, so that ties are common."""
    random = np.random.default_rng(seed)
    link_count, flow_count = random.integers(1, 40), random.integers(1, 80)
    hops = random.integers(1, min(link_count, 5) + 1, flow_count)
    links = padded([random.choice(link_count, count, replace=False) for count in hops])
    levels = 3 if seed % 2 else 1000
    capacity = 1e9 * random.integers(1, levels, link_count)
    sizes = 1e8 * random.integers(1, levels, flow_count)
    starts = random.integers(0, 4, flow_count) * 0.05 * (seed % 3 > 0)
    return links, capacity, sizes, starts


@given(st.integers(0, 10**6), st.booleans())
def test_no_link_is_over_capacity_and_every_flow_has_a_bottleneck(seed, limited):
    links, capacity, sizes, _ = random_network(seed)
    limits = sizes if limited else np.full(len(links), np.inf)
    rates = max_min_rates(links, capacity, limits)
    load = link_loads(links, rates, len(capacity))
    assert (load <= capacity * (1 + 1e-9)).all()
    assert (rates <= limits).all()
    for row, rate, limit in zip(links, rates, limits, strict=True):
        full = [link for link in row[row >= 0] if load[link] >= capacity[link] * (1 - 1e-9)]
        largest_on_one = any(rate >= rates[(links == link).any(axis=1)].max() * (1 - 1e-9) for link in full)
        assert largest_on_one or rate == limit


def test_finish_times_agree_with_simgrid(simgrid_python):
    cases = [random_network(seed) for seed in range(60)]
    theirs, _ = simgrid_finish_times(simgrid_python, cases)
    ours = np.concatenate([finish_times(*case) for case in cases])
    np.testing.assert_allclose(ours, theirs, rtol=1e-6)


@given(st.integers(0, 10**6))
def test_a_limit_acts_like_a_link_of_the_flows_own(seed):
    links, capacity, sizes, starts = random_network(seed)
    limits = np.random.default_rng(seed).uniform(1e8, 1e10, len(links))
    own = np.column_stack([links, len(capacity) + np.arange(len(links))])
    expected = finish_times(own, np.append(capacity, limits), sizes, starts)
    np.testing.assert_allclose(finish_times(links, capacity, sizes, starts, limits), expected, rtol=1e-9)


def test_dead_links_empty_paths_and_empty_flows_neither_hang_nor_slow_the_rest():
    links = padded([[0, 1], [1], [], [1], [1]])
    ends = finish_times(
        links, np.array([0.0, 10]), np.array([5.0, 20, 5, 0, 10]), np.array([0.0, 0, 3, 1, 7])
    )
    assert ends.tolist() == pytest.approx([np.inf, 2, 3, 1, 8])
    assert finish_times(padded([]), np.ones(1), np.zeros(0)).size == 0
