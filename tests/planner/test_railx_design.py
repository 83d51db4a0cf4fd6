import math
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from laggard.fabric import RailXSettings, build_fabric
from laggard.planner.railx.allocation import Timing, allocate
from laggard.planner.railx.availability import largest_grid, pack_jobs, random_failures
from laggard.planner.railx.needs import needs_of
from laggard.planner.workload import Workload
from laggard.schema.errors import LaggardError


def test_counts_and_five_costs_match_the_paper_and_the_sixth_is_not_fitted(cli):
    rows = cli("railx", "cost", "--json").json["rows"]
    assert [
        (row["chips"], row["switches"], row["transceivers"], round(row["cost_usd"] / 1e6, 1)) for row in rows
    ] == [
        (2048, 3456, 294_912, 415.9),
        (3072, 2880, 294_912, 395.7),
        (196_608, 774_144, 56_623_104, 83_718.1),  # The paper rounds this one to 83,718.
        (65_536, 4608, 589_824, 751.1),
        (200_704, 8064, 1_032_192, 1314.4),
        (4096, 288, 36_864, 54.6),
    ]
    relative = [
        round(row[name], 2) for row in rows[3:5] for name in ("cost_per_injection", "cost_per_global")
    ]
    assert relative == [0.06, 0.45, 0.03, 0.45]


def test_prices_can_be_edited_and_the_count_is_that_of_the_built_fabric(cli, write):
    write("prices.toml", "transceiver = 1", "circuit_switch = 0")
    ran = cli("railx", "cost", "--prices", "prices.toml", "--mesh", 2, "--ports", 3, "--radix", 10, "--json")
    fabric = build_fabric(RailXSettings(mesh=2, ports=3, radix=10, topology="torus"))
    assert ran.json["rows"][-1]["cost_usd"] == len(fabric.capacity) - fabric.mesh_links


def step_by_brute_force(hardware, job, timing, reconfigure):
    """Every axis and every number of rails for every kind."""
    needs = needs_of(hardware, job)
    places = list(product("xy", range(1, hardware.rails + 1)))
    compute_s, best = job.step_flops / timing.chip_tflops / 1e12, math.inf
    for choice in product(*(places if need.nodes > 1 else [("mesh", 0)] for need in needs)):
        on = dict(zip((need.kind for need in needs), choice, strict=True))
        if reconfigure and (on.get("cp", ("mesh",))[0] == "mesh" or on["cp"] != on.get("ep")):
            continue
        counted = [on[kind] for kind in on if not (reconfigure and kind == "ep")]
        if all(
            sum(rails for at, rails in counted if at == axis) <= hardware.rails
            and math.prod(need.nodes for need in needs if on[need.kind][0] == axis) <= hardware.radix // 2
            for axis in "xy"
        ):
            times = {need.kind: need.seconds[on[need.kind][1]] for need in needs}
            hidden_s = times.pop("dp", 0) + times.pop("pp", 0)
            hidden_s += sum(need.gradients_s[on[need.kind][1]] for need in needs)
            best = min(best, 0.9 * compute_s + max(0.1 * compute_s, hidden_s) + sum(times.values()))
    return best + reconfigure * 4 * job.layer_passes * (timing.reconfigure_ms - timing.gap_ms) / 1e3


@given(st.tuples(*[st.integers(1, 5)] * 4), st.sampled_from([512, 8192, 65536]), st.sampled_from([16, 64]))
def test_the_allocation_equals_brute_force(degrees, length, radix):
    hardware, timing = RailXSettings(mesh=2, ports=2, radix=radix), Timing(reconfigure_ms=0.3, gap_ms=0.2)
    job = Workload(tp=4, **dict(zip(("cp", "ep", "dp", "pp"), degrees, strict=True)), sequence_length=length)
    for reconfigure in (False, True):
        expected = step_by_brute_force(hardware, job, timing, reconfigure)
        if expected == math.inf:
            with pytest.raises(LaggardError):
                allocate(hardware, job, timing, reconfigure)
        else:
            assert allocate(hardware, job, timing, reconfigure).step_s == pytest.approx(expected, rel=1e-8)


def test_the_predicted_all_to_all_time_is_what_the_built_fabric_carries():
    hardware, job = RailXSettings(mesh=1, ports=4), Workload(ep=5)
    _, dimension = allocate(hardware, job, Timing(), False).dimensions()
    wiring = {name: dimension[name] for name in ("size", "rails", "shape")}
    fabric = build_fabric(RailXSettings(mesh=1, ports=4, topology="split", x=[wiring]))
    to_one_peer = fabric.capacity[fabric.find_links("node0>node3")].sum()
    assert dimension["seconds"] == pytest.approx(job.exchanges()["ep"].size_bytes / 5 / to_one_peer)


def test_port_maps_use_each_port_once_and_join_every_pair_of_experts(cli):
    printed = cli("railx", "allocate", "--json").json
    assert printed["best"] == "static"
    for switch in printed["static"]["switches"] + printed["reconfigured"]["switches"]:
        assert sorted(port for pair in switch["ports"] for port in pair) == list(
            range(2 * len(switch["ports"]))
        )
    rails = [(switch["axis"], switch["rail"]) for switch in printed["static"]["switches"]]
    assert len(set(rails)) == len(rails) <= 72
    assert (
        len({each["ports"][0][1] for each in printed["static"]["switches"] if each["dimension"] == "ep"}) == 7
    )
    assert "reconfigured split is quicker" in cli("railx", "allocate", "--gap-ms", 6).out


@given(st.integers(1, 8), st.floats(0, 0.6), st.integers(0, 10**6))
def test_the_largest_grid_equals_brute_force(size, rate, seed):
    for failed in random_failures(size, rate, 4, seed):
        best = max(
            sum(kept) * (size - len({column for row, column in failed if kept[row]}))
            for kept in product((0, 1), repeat=size)
        )
        grid, exact = largest_grid(size, failed)
        assert exact and grid.nodes == best
        assert not set(product(grid.rows, grid.columns)) & set(failed)


def test_too_many_failures_give_a_healthy_grid_that_is_not_called_exact():
    [failed] = random_failures(64, 0.2, 1, seed=0)
    grid, exact = largest_grid(64, failed)
    assert not exact and grid.nodes > 64 and not set(product(grid.rows, grid.columns)) & set(failed)


def test_availability_at_one_failure_in_a_thousand_is_over_90_percent(cli):
    printed = cli("railx", "availability", "--json").json
    assert printed["exact"] and 0.93 < printed["availability"] < 0.95


@given(st.integers(0, 10**6))
def test_packed_jobs_share_no_node_and_use_no_failed_one(seed):
    [failed] = random_failures(12, 0.05, 1, seed)
    shapes = np.random.default_rng(seed).integers(1, 8, (8, 2)).tolist()
    used = list(failed)
    for shape, grid in zip(shapes, pack_jobs(12, failed, shapes), strict=True):
        if grid:
            assert [len(grid.rows), len(grid.columns)] == shape
            used += product(grid.rows, grid.columns)
    assert len(set(used)) == len(used) > len(failed)


def test_small_jobs_get_the_row_that_the_large_one_gave_up(cli):
    ran = cli(
        "railx",
        "availability",
        "--size",
        8,
        "--failed",
        "2,5",
        "--job",
        "7x8",
        "--job",
        "1x7",
        "--job",
        "1x1",
    )
    assert "98.4% of the nodes" in ran.out and ran.out.count("no room found") == 1


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("allocate --dp 128", "cp 4, ep 8, dp 128, pp 4"),
        ("allocate --mesh 7", "do not fill nodes of 49"),
        ("allocate --tp 1 --mesh 1 --ports 1", "1 rails"),
        ("allocate --tp 0", "tp: Input should be greater"),
        ("allocate --experts 12", "ep = 8 ranks cannot share 12"),
        ("availability --failed 64,1", "from 0 to 63"),
        ("availability --job 8", "joined by 'x'"),
        ("availability --failure-rate nan", "from 0 to 1"),
        ("cost --prices absent.toml", "absent.toml"),
    ],
)
def test_what_is_impossible_is_exit_2_with_the_names(cli, arguments, said):
    ran = cli("railx", *arguments.split())
    assert ran.status == 2 and said in ran.err
