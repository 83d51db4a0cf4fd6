"""`laggard demo`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from laggard.cli.common import JsonFlag, plain, print_json, print_table, progress_bar
from laggard.cli.managed import print_log, print_paces
from laggard.cli.simulate import emulated, truth_cells

if TYPE_CHECKING:
    from laggard.api.demo import Demo
    from laggard.evaluation.matching import Comparison, Match


def demo(
    out: Annotated[Path, typer.Option(help="Folder for the recording, the results and report.html.")] = Path(
        "demo-out"
    ),
    as_json: JsonFlag = False,
) -> None:
    """Emulate a faulty cluster, diagnose it, drain and re-plan, and write report.html.

    Example: laggard demo --out demo-out
    """
    from laggard.api.demo import run_demo
    from laggard.store.job_history import ACTED

    with progress_bar() as on_progress:
        result = run_demo(out, on_progress)
    if as_json:
        _print_json(result)
        return
    print(
        plain(
            f"{emulated(result.recording)} in {result.recording.path}. The detectors saw no ground truth.\n"
        )
    )
    _print_comparison(result.comparison)
    print()
    print_log(
        [
            entry
            for entry in result.recording.log
            if (entry.job and entry.event in ACTED) or entry.event == "probation"
        ]
    )
    print()
    print_paces(result.recording.paces)
    print(f"\nPlanned paths for eight other jobs, scattered over a Clos fabric.\n{result.plan.summary()}")
    print(plain(f"\nFor the findings in full: {shlex.join(['laggard', 'findings', '--db', str(result.db)])}"))
    print(plain(f"Open the report in a browser; each job has its chart: {result.page}"))


def _print_json(result: "Demo") -> None:
    from dataclasses import asdict

    from laggard.schema.findings import document

    report, comparison = result.report, result.comparison
    injected = [
        {**match.truth.public(), "outcome": match.outcome, "finding": match.finding and match.finding.id}
        for match in comparison.matches
    ]
    print_json(
        document(report.jobs, report.findings, report.input)
        | {"injected": injected, "wrongly_blamed": [finding.id for finding in comparison.wrongly_blamed]}
        | {"log": [*map(asdict, result.recording.log)], "paces": [*map(asdict, result.recording.paces)]}
        | {"plan_seconds": asdict(result.plan.seconds), "report": str(result.page)}
    )


def _print_comparison(comparison: "Comparison") -> None:
    from laggard.schema.wording import counted, culprits

    faults = [match for match in comparison.matches if match.truth.has_culprit]
    # A restarted job brings its look-alikes along.
    look_alikes = [one for one in comparison.matches if not one.truth.has_culprit and not one.truth.attempt]
    rows = [[*truth_cells(match.truth), _outcome(match)] for match in faults + look_alikes]
    rows += [[f.job, "nothing", "", "", f"WRONG: blames {culprits([f])}"] for f in comparison.wrongly_blamed]
    rows += [[f.job, "nothing", "", "", f"also reports {f.kind}"] for f in comparison.unexpected]
    print_table(["job", "injected", "where", "steps", "result"], rows, "Found against injected")
    found, recognised = (sum(match.outcome == "found" for match in part) for part in (faults, look_alikes))
    wrong = counted(len(comparison.wrongly_blamed), "wrong blame")
    print(
        f"\nFound {found} of {counted(len(faults), 'fault')}, recognised {recognised} of "
        f"{counted(len(look_alikes), 'look-alike')}, with {wrong}."
    )


def _outcome(match: "Match") -> str:
    finding = match.finding
    if finding is None:
        return "MISSED" if match.truth.has_culprit else "not reported"
    if not match.truth.has_culprit:
        return "recognised; nobody blamed"
    if match.outcome == "partly":
        return (
            "seen, but no culprit named"
            if finding.kind == match.truth.kind
            else f"named, but as {finding.kind}"
        )
    when = "" if finding.detected_step is None else f" at step {finding.detected_step}"
    return f"found{when}: {finding.cause}" + (f", {finding.factor:.3g}x" if finding.factor else "")


def register(app: typer.Typer) -> None:
    app.command()(demo)
