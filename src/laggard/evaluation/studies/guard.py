"""Guard's four configurations and an oracle, and how the gain depends on what is assumed."""

from dataclasses import replace
from statistics import fmean, pstdev

from laggard.evaluation.studies._fleet import assumptions as assumed
from laggard.evaluation.studies._fleet.assumptions import FAST_PEOPLE, HOUR_S, MINUTE_S, Conditions, People
from laggard.evaluation.studies._fleet.episodes import healthy_mfu, healthy_step_s
from laggard.evaluation.studies._fleet.faults import draw
from laggard.evaluation.studies._fleet.management import BURN_IN_S, NODE_SWEEP_S, Management
from laggard.evaluation.studies._fleet.operation import RunTotals, operate
from laggard.evaluation.studies._report import Column, Experiment, Plot, Row, Study
from laggard.schema.progress import OnProgress

# The policy was developed on seeds 0 to 2, and `--quick` uses the first of them.
_SEEDS = (101, 102)
_BASELINE = Management("burn_in", "burn_in", "people")
_FULL = Management("full", "enhanced", "detectors")
_ORACLE = Management("oracle", "perfect", "perfect")
_WAYS = (
    _BASELINE,
    Management("sweep", "node", "people"),
    Management("monitoring", "node", "detectors"),
    _FULL,
    Management("full_with_transfers", "enhanced", "detectors", transfers=True),
    _ORACLE,
)
_ALERT = {"notices_slowdown": 1.05, "notices_after_s": HOUR_S, "slowdown_s": HOUR_S}
_VARIED = {
    "as assumed above": Conditions(),
    "people notice 1.05x": Conditions(People(notices_slowdown=1.05)),
    "people are fast and alert": Conditions(replace(FAST_PEOPLE, **_ALERT)),
    "a quarter of the slowdowns": Conditions(lasting_share=0.25),
    "a restart takes 30 min": Conditions(restart_s=30 * MINUTE_S),
    "a checkpoint every 2 h": Conditions(checkpoint_s=2 * HOUR_S),
}
_COLUMNS = (
    Column("name", "configuration"),
    Column("goodput", "goodput", ".1%"),
    Column("recovered", "of gap", ".0%"),
    Column("mttf_hours", "MTTF h", ".0f"),
    Column("human_hours_per_incident", "human h", ".2f"),
    Column("mfu", "MFU", ".1%"),
    Column("step_seconds", "step s", ".2f"),
    Column("run_to_run", "spread", ".1%"),
    Column("wrong_evictions", "evicted", ".1f"),
    Column("wrongly_left_out", "left out", ".1f"),
)
Tallies = dict[Management, list[RunTotals]]


def run(quick: bool, on_progress: OnProgress) -> Study:
    days, seeds, cases = (10, (0,), 1) if quick else (90, _SEEDS, assumed.CASES_PER_KIND)
    varied = [way for conditions in _VARIED.values() for way in _compared(conditions)]
    runs = [draw(seed, days, cases, slowdowns=True) for seed in seeds]
    tallies = operate(runs, [*_WAYS, *varied], on_progress)
    return Study("Guard", [_closing(tallies, f"{len(seeds)} x {days}", cases), _sensitivity(tallies)])


def _compared(conditions: Conditions) -> list[Management]:
    return [replace(way, conditions=conditions) for way in (_BASELINE, _FULL, _ORACLE)]


def _recovered(worst: float, reached: float, best: float) -> float | None:
    return (reached - worst) / (best - worst) if best > worst else None


def _sensitivity(tallies: Tallies) -> Experiment:
    rows = []
    for name, conditions in _VARIED.items():
        by_way = [[tally.goodput for tally in tallies[way]] for way in _compared(conditions)]
        by_seed = [share for seed in zip(*by_way, strict=True) if (share := _recovered(*seed)) is not None]
        worst, reached, best = map(fmean, by_way)
        goodputs = {"burn_in": worst, "full": reached, "oracle": best, "gain_points": 100 * (reached - worst)}
        shares = {"least": min(by_seed, default=None), "most": max(by_seed, default=None)}
        rows.append({"name": name, **goodputs, "recovered": _recovered(worst, reached, best), **shares})
    return Experiment(
        "assumptions",
        "How the gain depends on the assumptions",
        rows,
        [
            Column("name", "assumption"),
            *(Column(way.name, way.name, ".1%") for way in _compared(Conditions())),
            Column("gain_points", "gain, points", ".1f"),
            Column("recovered", "of gap", ".0%"),
            Column("least", "worst seed", ".0%"),
            Column("most", "best seed", ".0%"),
        ],
        Plot("name", ["burn_in", "full", "oracle"], "goodput"),
        setup="Goodput in the same runs, with one assumption changed in each row. Fast and alert people need "
        f"{FAST_PEOPLE.hang_s / 60:g} / {FAST_PEOPLE.crash_s / 60:g} min for a hang / crash, notice 1.05x "
        "after an hour, and find its node in another.",
        paper="It reports one cluster.",
        differences="Most of the gain is slowdowns that people would have left in place.",
    )


def _closing(tallies: Tallies, length: str, cases: int) -> Experiment:
    rows = [_row(way.name, tallies[way]) for way in _WAYS]
    for row in rows:
        row["recovered"] = _recovered(rows[0]["goodput"], row["goodput"], rows[-1]["goodput"])
    gpus = assumed.NODES_PER_JOB * assumed.GPUS_PER_NODE
    return Experiment(
        "guard",
        "Goodput as the loop is closed",
        rows,
        _COLUMNS,
        Plot("name", ["goodput"], "work kept, over that of a faultless cluster"),
        setup=f"{assumed.JOBS} jobs of {gpus} GPUs and {assumed.SPARES} spare nodes; means over {length} "
        f"emulated days. burn_in: people find the nodes, and a {BURN_IN_S / 60:g} min test fails "
        f"only those under half speed. sweep: adds a {NODE_SWEEP_S / 60:g} min single-node sweep. "
        "monitoring: adds the detectors and the policy, at their defaults, on the telemetry of a default "
        "install: sampled steps, and no `transfers`. full: the sweep lasts an hour and pairs nodes. "
        "full_with_transfers: adds that table, which takes an NCCL profiler plugin. oracle: knows every "
        "fault at once, and pays only for restarts. The gap is that from burn_in to the oracle. MTTF is one "
        "job's running time between failures. Human time is per failure or restart. The spread is the "
        "standard deviation of a job's daily step time over its mean. The last two columns count mistakes: "
        "nodes with no lasting fault that were drained, or that were left out of one job's restart and "
        f"stayed in service. {assumed.failures()} "
        f"{assumed.slowdowns()} {assumed.ordinary_events()} {assumed.costs()}",
        paper="From burn-in to the full system, MTTF goes 6.6, 8.1, 9.2, 16.7 h; human time 5.6, 2.0, 1.2, "
        "0.5 h; MFU 5, 10, 14, 17%. Step time falls from 17 s to 10 s, and run-to-run variance from 20% to "
        "1%.",
        differences="The paper's cluster fails far more often than the published rates used here. "
        f"{assumed.shortcuts(cases)} Faults of switches and congestion are left out.",
    )


def _row(name: str, runs: list[RunTotals]) -> Row:
    goodputs = [tally.goodput for tally in runs]
    days = [day for tally in runs for job in tally.jobs for day in job.days.values() if day[1]]
    running_s, work_s = (sum(part) for part in zip(*days, strict=True))
    slowdowns = [ran_s / worked_s for ran_s, worked_s in days]
    incidents = sum(tally.incidents for tally in runs)
    return {
        "name": name,
        "goodput": fmean(goodputs),
        "goodput_sd": pstdev(goodputs) if len(runs) > 1 else None,
        "goodput_by_seed": goodputs,
        "mttf_hours": running_s / HOUR_S / max(sum(tally.failures for tally in runs), 1),
        "human_hours_per_incident": sum(tally.human_s for tally in runs) / HOUR_S / max(incidents, 1),
        "mfu": healthy_mfu() * fmean(goodputs),
        "step_seconds": healthy_step_s() * running_s / work_s,
        "run_to_run": pstdev(slowdowns) / fmean(slowdowns),
        "evictions": fmean(tally.evictions for tally in runs),
        "wrong_evictions": fmean(tally.wrong_evictions for tally in runs),
        "wrongly_left_out": fmean(tally.wrongly_left_out for tally in runs),
        "wrong_eviction_gpu_hours": fmean(tally.wrong_gpu_s for tally in runs) / HOUR_S,
    }
