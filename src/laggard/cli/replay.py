"""`laggard replay`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from laggard.cli.common import (
    EXIT_CANNOT_TELL,
    EXIT_WRONG,
    ConfigOption,
    DetectorOption,
    JsonFlag,
    ModelOption,
    plain,
    progress_bar,
    warn,
)
from laggard.schema.errors import LaggardError

if TYPE_CHECKING:
    from laggard.schema.queries import Report

_RESTART_ANSWERS = {
    "yes": (0, "likely to help"),
    "no": (EXIT_WRONG, "no"),
    "unknown": (EXIT_CANNOT_TELL, "cannot tell"),
    "without_nodes": (4, "likely to help on other nodes"),
}

PathsArgument = Annotated[
    list[Path],
    typer.Argument(metavar="PATH", help="Files, folders or archives of logs; - for standard input."),
]
JobOption = Annotated[
    str | None, typer.Option(help="The job's name, for logs that have none. Default: the folder's name.")
]
HostsOption = Annotated[Path | None, typer.Option(help="File of host names, one per rank or per node.")]
FabricOption = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="The fabric, as for `laggard plan`. With it, a slow switch can be named."
    ),
]
NodelistOption = Annotated[str | None, typer.Option(help="The job's nodes in rank order: 'gpu-[001-064]'.")]


def replay(
    paths: PathsArgument,
    db: Annotated[Path | None, typer.Option(help="Also store the results in this database.")] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Exit 1 if a job is not healthy, and 3 if the logs cannot tell.")
    ] = False,
    restart_check: Annotated[
        bool,
        typer.Option(
            "--restart-check",
            help="Exit 0 if a plain restart is likely to help, 4 if one without the nodes printed after "
            "`Exclude:` is, 1 if not, and 3 if the logs cannot tell.",
        ),
    ] = False,
    job: JobOption = None,
    hosts: HostsOption = None,
    nodelist: NodelistOption = None,
    config: ConfigOption = None,
    model: ModelOption = None,
    detector: DetectorOption = None,
    fabric: FabricOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Read a job's logs, and say why it died, hung or slowed.

    Takes Laggard's own recordings and other tools' logs, and recognises them by content.

    Example: laggard replay dumps/ --nodelist 'gpu-[001-064]' --db laggard.duckdb
    """
    from laggard.api.replay import diagnose
    from laggard.cli.render import explain_hint, print_report

    if check and restart_check:
        raise LaggardError("give --check or --restart-check, not both")
    with progress_bar() as on_progress:
        report = diagnose(
            paths,
            db=db,
            job=job,
            hosts=hosts,
            nodelist=nodelist,
            config=config,
            model=model,
            detectors=detector or (),
            fabric=fabric,
            on_progress=on_progress,
        )
    print_report(report, as_json, explain_hint(db))
    if restart_check:
        raise typer.Exit(_advise_restart(report, as_json))
    verdicts = {summary.verdict for summary in report.jobs}
    if check and verdicts != {"healthy"}:
        raise typer.Exit(EXIT_WRONG if verdicts - {"healthy", "unknown"} else EXIT_CANNOT_TELL)


def _advise_restart(report: "Report", as_json: bool) -> int:
    """About the job's last attempt."""
    from laggard.schema.restarts import restart_advice

    if len({job.job for job in report.jobs}) != 1:
        warn("Restart: cannot tell, as these are not the logs of one job.")
        return EXIT_CANNOT_TELL
    last = report.jobs[-1]
    findings = [each for each in report.findings if (each.job, each.attempt) == (last.job, last.attempt)]
    advice = restart_advice(last, findings)
    status, words = _RESTART_ANSWERS[advice.answer]
    stream = sys.stderr if as_json else sys.stdout
    print(plain(f"Restart: {words}. {advice.why}"), file=stream)
    if advice.leave_out:
        print(plain(f"Exclude: {','.join(advice.leave_out)}"), file=stream)
    return status


def register(app: typer.Typer) -> None:
    app.command()(replay)
