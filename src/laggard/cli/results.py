"""`laggard findings`, `explain` and `export`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from laggard.cli.common import DEFAULT_DB, DbOption, JsonFlag, UrlOption, print_json, print_table


class FileFormat(StrEnum):
    csv = "csv"
    parquet = "parquet"
    jsonl = "jsonl"


def findings(
    job: Annotated[str | None, typer.Option(help="Only this job's.")] = None,
    node: Annotated[str | None, typer.Option(help="Only those that blame or suspect this node.")] = None,
    since: Annotated[
        str | None, typer.Option(help="Only those updated since: 90m, 12h, 7d, or a UTC date or time.")
    ] = None,
    only_open: Annotated[bool, typer.Option("--open", help="Only open ones of jobs that still run.")] = False,
    db: DbOption = DEFAULT_DB,
    url: UrlOption = None,
    as_json: JsonFlag = False,
) -> None:
    """List stored verdicts and findings.

    Example: laggard findings --node gpu-041 --since 7d
    """
    from laggard.api.results import result_source
    from laggard.cli.render import explain_hint, print_report
    from laggard.schema.queries import Selection

    with result_source(db, url) as source:
        report = source.report(Selection(job, node, since, only_open))
    print_report(report, as_json, explain_hint(db, url))


def explain(
    finding_id: Annotated[str, typer.Argument(metavar="ID", help="A finding's id, or the start of it.")],
    db: DbOption = DEFAULT_DB,
    url: UrlOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Show a finding's evidence, who only waits, and what to do next.

    Example: laggard explain 9f2c41d0
    """
    from dataclasses import asdict

    from laggard.api.results import result_source
    from laggard.cli.render import print_explanation
    from laggard.schema.findings import FORMAT
    from laggard.schema.queries import Selection

    with result_source(db, url) as source:
        finding = source.finding(finding_id)
        if as_json:
            print_json({"format": FORMAT, **asdict(finding)})
        else:
            print_explanation(finding, source.report(Selection(job=finding.job)))


def export(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to write; made if missing.")],
    file_format: Annotated[FileFormat, typer.Option("--format", help="The files' format.")] = FileFormat.csv,
    db: DbOption = DEFAULT_DB,
    url: UrlOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Write the stored results as one file per table.

    Example: laggard export out/ --format parquet
    """
    from laggard.api import results

    written = results.export(results.open_results(db, url=url), folder, file_format.value)
    if as_json:
        print_json({"files": [{"path": str(path), "rows": rows} for path, rows in written.items()]})
    else:
        print_table(["file", "rows"], [(path, f"{rows:,}") for path, rows in written.items()])


def register(app: typer.Typer) -> None:
    for command in (findings, explain, export):
        app.command()(command)
