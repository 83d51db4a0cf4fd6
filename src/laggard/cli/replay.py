"""`laggard replay`."""

from pathlib import Path
from typing import Annotated

import typer

from laggard.cli.common import EXIT_CANNOT_TELL, EXIT_WRONG, ConfigOption, JsonFlag, ModelOption, progress_bar

PathsArgument = Annotated[list[Path], typer.Argument(metavar="PATH...", help="Files or folders of logs.")]
JobOption = Annotated[
    str | None, typer.Option(help="The job's name, for logs that have none. Default: the folder's name.")
]
HostsOption = Annotated[Path | None, typer.Option(help="File of host names, one per rank or per node.")]
NodelistOption = Annotated[str | None, typer.Option(help="The job's nodes in rank order: 'gpu-[001-064]'.")]


def replay(
    paths: PathsArgument,
    db: Annotated[Path | None, typer.Option(help="Also store the results in this database.")] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Exit 1 if a job is not healthy, and 3 if the logs cannot tell.")
    ] = False,
    job: JobOption = None,
    hosts: HostsOption = None,
    nodelist: NodelistOption = None,
    config: ConfigOption = None,
    model: ModelOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Read a job's logs and name what slows or hangs it.

    Takes Laggard's own recordings and other tools' logs, and recognises them by content.

    Example: laggard replay dumps/ --nodelist 'gpu-[001-064]' --db laggard.duckdb
    """
    from laggard.api.replay import diagnose
    from laggard.cli.render import explain_hint, print_report

    with progress_bar() as on_progress:
        report = diagnose(
            paths,
            db=db,
            job=job,
            hosts=hosts,
            nodelist=nodelist,
            config=config,
            model=model,
            on_progress=on_progress,
        )
    print_report(report, as_json, explain_hint(db))
    verdicts = {summary.verdict for summary in report.jobs}
    if check and verdicts != {"healthy"}:
        raise typer.Exit(EXIT_WRONG if verdicts - {"healthy", "unknown"} else EXIT_CANNOT_TELL)


def register(app: typer.Typer) -> None:
    app.command()(replay)
