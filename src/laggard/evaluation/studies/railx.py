"""RailX's experiments: cost, all-to-all, all-reduce, the split of the rails, and availability."""

import numpy as np

from laggard.evaluation.studies._report import Column, Experiment, Plot, Row, Study
from laggard.fabric import RailXSettings, railx_traffic
from laggard.fabric.arrays import link_loads
from laggard.fabric.build import build_railx
from laggard.fabric.railx_traffic import HOP_LATENCY_S, collective_seconds
from laggard.fabric.settings import BYTES_PER_GBIT
from laggard.planner.railx.allocation import Timing, allocate
from laggard.planner.railx.availability import largest_grid, random_failures
from laggard.planner.railx.cost import Prices, cost_rows
from laggard.planner.workload import Workload
from laggard.schema.progress import OnProgress


def run(quick: bool, on_progress: OnProgress) -> Study:
    parts = [_cost, _all_to_all, _all_reduce, _rail_split, _availability]
    return Study.of("RailX: a reconfigurable network of meshes", parts, quick, on_progress)


def _cost(quick: bool) -> Experiment:
    rows = cost_rows(Prices())
    for row in rows:
        row |= {f"{whose}usd_per_chip": row[f"{whose}cost_usd"] / row["chips"] for whose in ("", "paper_")}
    return Experiment(
        "cost",
        "Cost",
        rows,
        [
            Column("name", "network"),
            Column("chips", "chips", ","),
            Column("usd_per_chip", "$ per chip", ",.0f"),
            Column("paper_usd_per_chip", "paper's $ per chip", ",.0f"),
            Column("cost_per_injection", "per injection", ".2f"),
            Column("cost_per_global", "per global", ".2f"),
        ],
        Plot("name", ["usd_per_chip", "paper_usd_per_chip"], "$ per chip"),
        setup="Counted switches, transceivers and cables at the paper's prices, for chips with 36 ports. "
        "The last two columns are cost per bandwidth, relative to the 2-tier fat-tree's.",
        paper="RailX costs 0.06 (m = 4) and 0.03 (m = 7) per injection bandwidth, and 0.45 per global "
        "bandwidth.",
        differences="The paper gives $185.7M for TPUv4, and its own counts and prices give $54.6M. At m = "
        "4, 65,536 chips is more than the 21,904 of a HyperX, whose global bandwidth the paper credits it "
        "with.",
    )


def _all_to_all(quick: bool) -> Experiment:
    settings = RailXSettings(mesh=2 if quick else 4, ports=2, mesh_speedup=1)
    fabric = build_railx(settings)
    chips = np.arange(len(fabric.nodes) * fabric.nics_per_node)
    flows = np.zeros(len(fabric.capacity))
    for senders in chips.reshape(fabric.height, -1):
        links = fabric.route(senders[:, None], chips).links
        flows += link_loads(links, np.ones(len(links)), len(flows))
    limit = 2 * settings.ports / settings.mesh * settings.link_gbps * BYTES_PER_GBIT
    # Minimal routes do not depend on speeds, so one count serves every k.
    on_mesh, on_rails = (
        (len(chips) - 1) / part.max() / limit
        for part in np.split(flows / fabric.capacity, [fabric.mesh_links])
    )
    rows = [
        {"name": f"k = {k:g}", "k": k, "throughput": min(k * on_mesh, on_rails), "paper_throughput": 0.8}
        | {"limited_by": "mesh" if k * on_mesh < on_rails else "rails"}
        for k in (0.5, 1, 1.5, 2, 3, 4)
    ]
    return Experiment(
        "all_to_all",
        "All-to-all throughput against mesh bandwidth",
        rows,
        [
            Column("k", "mesh speed k", "g"),
            Column("throughput", "throughput", ".2f"),
            Column("limited_by", "limited by"),
            Column("paper_throughput", "paper's best", ".2f"),
        ],
        Plot("k", ["throughput", "paper_throughput"], "throughput per chip, over 2n/m ports", "lines"),
        setup=f"A HyperX of {len(chips):,} chips (m = {settings.mesh}, n = 2). Every chip sends to every "
        "other at one rate, on minimal routes, until the first link is full.",
        paper="0.8 of the limit at 1.3K chips, and k = 2 is nearly enough.",
        differences="Flows have no buffers to fill and no packets to block one another, so we reach what "
        "the links allow. That can pass 1, since 2n/m leaves out that some pairs share a row or a column.",
    )


def _all_reduce(quick: bool) -> Experiment:
    m, n, k, p = 4, 2, 4, 4 if quick else 16
    settings = RailXSettings(topology="torus", mesh=m, ports=n, mesh_speedup=k, size=p)
    fabric = build_railx(settings)
    algorithms = {
        "ring_1d_ms": railx_traffic.ring_1d_all_reduce,
        "ring_2d_ms": railx_traffic.ring_2d_all_reduce,
        "hierarchical_ms": railx_traffic.mesh_first_all_reduce,
    }
    # The time on the wire is in proportion to the size, so each runs once.
    per_gb = {key: collective_seconds(fabric, phases(fabric, 1e9)) for key, phases in algorithms.items()}
    rows: list[Row] = []
    for size in (1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10):
        ring_s = size / (2 * n * settings.link_gbps * BYTES_PER_GBIT)
        rows.append(
            {"name": f"{size / 1e6:g} MB", "bytes": size}
            | {
                key: 1e3 * (moving_s * size / 1e9 + latency_s)
                for key, (moving_s, latency_s) in per_gb.items()
            }
            | {"paper_ring_2d_ms": 1e3 * (4 * m * p * HOP_LATENCY_S + ring_s)}
            | {"target_hierarchical_ms": 1e3 * (4 * p * HOP_LATENCY_S + (2 / k + 1 / m) * ring_s)}
        )
    series = [
        Column("ring_1d_ms", "1D ring", ".4g"),
        Column("ring_2d_ms", "2D ring", ".4g"),
        Column("paper_ring_2d_ms", "paper's 2D ring", ".4g"),
        Column("hierarchical_ms", "hierarchical", ".4g"),
        Column("target_hierarchical_ms", "its formula", ".4g"),
    ]
    return Experiment(
        "all_reduce",
        "All-reduce algorithms against size",
        rows,
        [Column("bytes", "bytes", ",.0f"), *series],
        Plot("bytes", [column.key for column in series], "ms", "lines", log_x=True, log_y=True),
        setup=f"Milliseconds on a torus of {p} x {p} nodes (m = {m}, n = {n}, k = {k}), with 300 ns for "
        "each rail.",
        paper="About 4mpa + V/(2nB) for the 2D ring. The hierarchical one's formula, 4pa + (2/k + "
        "1/m)V/(2nB), has not been checked against the paper's text.",
        differences="The formulas are limits for large rings. A ring of s members takes s - 1 steps and "
        "moves (s - 1)/s of the data, so ours are a little quicker, most of all inside a small mesh.",
    )


def _rail_split(quick: bool) -> Experiment:
    hardware = RailXSettings(mesh=4, ports=9)
    rows = []
    for length in 2 ** np.arange(11, 21, 3 if quick else 1):
        job = Workload(tp=16, cp=4, ep=8, dp=8, pp=4, sequence_length=int(length))
        static = allocate(hardware, job, Timing(), reconfigure=False)
        row: Row = {"name": f"{length:,} tokens", "sequence_length": int(length), "static_s": static.step_s}
        row |= {f"{kind}_rails": static.rails(kind) for kind in ("cp", "ep", "dp", "pp")}
        for key, delay_ms in (("in_turn_10us_s", 0.01), ("in_turn_1ms_s", 1)):
            row[key] = allocate(hardware, job, Timing(reconfigure_ms=delay_ms), reconfigure=True).step_s
        rows.append(row)
    rails = [Column(f"{kind}_rails", kind.upper()) for kind in ("cp", "ep", "dp", "pp")]
    return Experiment(
        "rail_split",
        "The split of the rails against sequence length",
        rows,
        [
            Column("sequence_length", "sequence length", ","),
            *rails,
            Column("static_s", "static, s", ".3f"),
            Column("in_turn_10us_s", "in turn, 10 us switch", ".3f"),
            Column("in_turn_1ms_s", "in turn, 1 ms switch", ".3f"),
        ],
        Plot("sequence_length", [column.key for column in rails], "rails, of 72", "lines", log_x=True),
        setup="16,384 chips (TP 16 on the mesh, CP 4, EP 8, DP 8, PP 4), with 36 rails in each of X and Y, "
        "and 16 sequences per pipeline. The last two columns are step times with CP and EP taking turns on "
        "one axis.",
        paper="Short sequences favour DP, and long ones CP. CP and EP can each have a whole dimension in "
        "turn, when reconfiguring fits the gap between their traffic.",
        differences="The paper's gap is milliseconds. Ours is the one projection between attention and the "
        "experts, which is that long only for very long sequences; until then, the delay of a 1 ms switch "
        "outweighs the gain.",
    )


def _availability(quick: bool) -> Experiment:
    samples, size = 30 if quick else 300, 64
    rows = []
    for rate in (0.0005, 0.001, 0.002, 0.005, 0.01):
        draws = random_failures(size, rate, samples, seed=0)
        largest = [largest_grid(size, failed)[0].nodes for failed in draws]
        # The worst that a failure can do is to have a row and a column to itself.
        lines = np.array([len(failed) for failed in draws])
        apart = (size - lines // 2) * (size - (lines + 1) // 2)
        rows.append(
            {"name": f"{rate:.2%} failed", "failure_rate": rate, "availability": np.mean(largest) / size**2}
            | {"no_line_shared": apart.mean() / size**2, "paper_availability": 0.9 if rate == 0.001 else None}
        )
    series = [
        Column("availability", "largest grid", ".1%"),
        Column("no_line_shared", "a line for every failure", ".1%"),
        Column("paper_availability", "paper's floor", ".0%"),
    ]
    return Experiment(
        "availability",
        "Availability",
        rows,
        [Column("failure_rate", "failed nodes", ".2%"), *series],
        Plot(
            "failure_rate", [column.key for column in series], "share of the nodes that one job gets", "lines"
        ),
        setup=f"One job on {size} x {size} nodes, which fail independently; the mean of {samples} draws.",
        paper="Above 90% with 0.1% of nodes failed.",
        differences="None: the paper gives a floor, and this is each draw's largest grid.",
    )
