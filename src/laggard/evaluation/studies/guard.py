"""Guard's four configurations, and an oracle."""

from statistics import fmean, pstdev

from laggard.evaluation.studies._fleet import assumptions as assumed
from laggard.evaluation.studies._fleet.assumptions import HOUR_S
from laggard.evaluation.studies._fleet.episodes import healthy_mfu, healthy_step_s
from laggard.evaluation.studies._fleet.faults import draw
from laggard.evaluation.studies._fleet.management import BURN_IN_S, NODE_SWEEP_S, Management
from laggard.evaluation.studies._fleet.operation import RunTotals, operate
from laggard.evaluation.studies._report import Column, Experiment, Plot, Row, Study
from laggard.schema.progress import OnProgress

_WAYS = (
    Management("burn_in", "burn_in", "people"),
    Management("sweep", "node", "people"),
    Management("monitoring", "node", "detectors"),
    Management("full", "enhanced", "detectors"),
    Management("oracle", "perfect", "perfect"),
)
_COLUMNS = (
    Column("name", "configuration"),
    Column("goodput", "goodput", ".1%"),
    Column("goodput_sd", "sd", ".1%"),
    Column("recovered", "of the gap", ".1%"),
    Column("mttf_hours", "MTTF h", ".0f"),
    Column("human_hours_per_incident", "human h", ".2f"),
    Column("mfu", "MFU", ".1%"),
    Column("step_seconds", "step s", ".2f"),
    Column("run_to_run", "run to run", ".1%"),
    Column("wrong_evictions", "wrong evictions", ".1f"),
    Column("wrongly_left_out", "wrongly left out", ".1f"),
    Column("wrong_eviction_gpu_hours", "their GPU-h", ",.0f"),
)


def run(quick: bool, on_progress: OnProgress) -> Study:
    days, seeds, cases = (10, 1, 1) if quick else (90, 3, assumed.CASES_PER_KIND)
    tallies = operate([draw(seed, days, cases, slowdowns=True) for seed in range(seeds)], _WAYS, on_progress)
    rows = [_row(name, runs) for name, runs in tallies.items()]
    worst, best = rows[0]["goodput"], rows[-1]["goodput"]
    for row in rows:
        row["recovered"] = (row["goodput"] - worst) / (best - worst)
    gpus = assumed.NODES_PER_JOB * assumed.GPUS_PER_NODE
    experiment = Experiment(
        "guard",
        "Goodput as the loop is closed",
        rows,
        _COLUMNS,
        Plot("name", ["goodput"], "work kept, over that of a faultless cluster"),
        setup=f"{assumed.JOBS} jobs of {gpus} GPUs and {assumed.SPARES} spare nodes; means over {seeds} x "
        f"{days} emulated days. burn_in: people find the nodes, and a {BURN_IN_S / 60:g} min test fails "
        f"only those under half speed. sweep: adds a {NODE_SWEEP_S / 60:g} min single-node sweep. "
        "monitoring: adds the detectors and the policy, at their defaults. full: the sweep lasts an hour "
        "and pairs nodes. oracle: knows every fault at once, and pays only for restarts. MTTF is one job's "
        "running time between failures. Human time is per failure or restart. Run to run is the standard "
        "deviation of a job's daily step time over its mean. A wrong eviction drains a node with no lasting "
        "fault. A node that is wrongly left out misses one job's restart, and stays in service. Their "
        f"GPU-hours are the drained nodes' time and the restarts made for either. {assumed.failures()} "
        f"{assumed.slowdowns()} {assumed.ordinary_events()} {assumed.costs()}",
        paper="From burn-in to the full system, MTTF goes 6.6, 8.1, 9.2, 16.7 h; human time 5.6, 2.0, 1.2, "
        "0.5 h; MFU 5, 10, 14, 17%. Step time falls from 17 s to 10 s, and run-to-run variance from 20% to "
        "1%.",
        differences="The paper's cluster fails far more often than the published rates used here. "
        f"{assumed.shortcuts(cases)} Faults of switches and congestion are left out.",
    )
    return Study("Guard", [experiment])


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
