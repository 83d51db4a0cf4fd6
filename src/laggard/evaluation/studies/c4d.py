"""C4D: the downtime that errors cause, with timeouts and people against our detectors and policy."""

import math
from pathlib import Path
from statistics import fmean

from laggard.evaluation.studies._fleet import assumptions as assumed
from laggard.evaluation.studies._fleet.assumptions import FAST_PEOPLE, Conditions
from laggard.evaluation.studies._fleet.faults import draw, read_history
from laggard.evaluation.studies._fleet.management import Management
from laggard.evaluation.studies._fleet.operation import RunTotals, operate
from laggard.evaluation.studies._report import Column, Experiment, Plot, Row, Study
from laggard.schema.progress import OnProgress

_FAST = Conditions(FAST_PEOPLE)
# Each of ours follows the baseline that it is compared with.
_WAYS = (
    Management("manual", "enhanced", "people"),
    Management("laggard", "enhanced", "detectors"),
    Management("manual_fast", "enhanced", "people", conditions=_FAST),
    Management("laggard_fast", "enhanced", "detectors", conditions=_FAST),
)
_PARTS = {
    "detection": "detection",
    "diagnosis": "diagnosis",
    "queue": "no spare",
    "restart": "restart",
    "lost_work": "lost work",
}


def run(quick: bool, on_progress: OnProgress, history: Path | None = None) -> Study:
    days, seeds, cases = (30, 1, 1) if quick else (90, 3, assumed.CASES_PER_KIND)
    if history:
        runs = [read_history(history, days if quick else math.inf, cases)]
        source = (
            f"The {len(runs[0].faults)} faults of {runs[0].days:g} days come from {history.name}, and each "
            "stops its job: those of a GPU as a crash, those of a NIC or cable as a hung network, and the "
            "rest as a silent host. Nodes that never failed are not in the file, so the cluster is smaller "
            "than the real one. Its repair times are not used."
        )
    else:
        runs = [draw(seed, days, cases, slowdowns=False) for seed in range(seeds)]
        source = f"Means over {seeds} x {days} emulated days. {assumed.failures()}"
    rows = [_row(way.name, tallies) for way, tallies in operate(runs, _WAYS, on_progress).items()]
    for manual, ours in zip(rows[::2], rows[1::2], strict=True):
        ours["cut"] = 1 - ours["downtime"] / manual["downtime"] if manual["downtime"] else None
    experiment = Experiment(
        "c4d",
        "Downtime from errors, as a share of job time",
        rows,
        [
            Column("name", "handling"),
            Column("failures", "failures", ".0f"),
            *(Column(key, heading, ".2%") for key, heading in _PARTS.items()),
            Column("downtime", "downtime", ".2%"),
            Column("cut", "cut", ".0%"),
        ],
        Plot("name", list(_PARTS), "share of job time"),
        setup=f"{runs[0].jobs} jobs of {assumed.NODES_PER_JOB * assumed.GPUS_PER_NODE} GPUs. manual: the "
        "job times out, and a person finds the node. laggard: the detectors and the policy restart it, and "
        "a person steps in where they do not. In the _fast rows a person needs only "
        f"{FAST_PEOPLE.hang_s / 60:g} / {FAST_PEOPLE.crash_s / 60:g} min. All rows have the same "
        f"checkpoints, sweeps and repairs. {source} {assumed.costs()}",
        paper="C4 cuts error-induced overhead by about 30%, and reports downtime going from 31.19% to "
        "1.16% of job time, partly through more frequent checkpoints.",
        differences="The cut depends on how long people are assumed to take, which the _fast rows show. "
        + assumed.shortcuts(cases),
    )
    return Study("C4D", [experiment])


def _row(name: str, runs: list[RunTotals]) -> Row:
    parts = {part: fmean(tally.share(part) for tally in runs) for part in _PARTS}
    failures = fmean(tally.failures for tally in runs)
    return {"name": name, "failures": failures, **parts, "downtime": sum(parts.values()), "cut": None}
