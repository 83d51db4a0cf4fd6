"""`laggard report`."""

from pathlib import Path
from typing import Annotated

import typer

from laggard.cli.common import DEFAULT_DB, DbOption, JsonFlag, UrlOption, plain, print_json


def report(
    out: Annotated[Path, typer.Option(metavar="FILE", help="Where to write.")] = Path("report.html"),
    db: DbOption = DEFAULT_DB,
    url: UrlOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Write the dashboard's views as one HTML file that works offline.

    Example: laggard report --out night.html
    """
    from laggard.api.report import write_report

    write_report(out, db, url)
    size = out.stat().st_size
    if as_json:
        print_json({"path": str(out), "bytes": size})
    else:
        print(plain(f"Wrote {out} ({size / 1e6:.1f} MB). Open it in a browser; it needs no network."))


def register(app: typer.Typer) -> None:
    app.command()(report)
