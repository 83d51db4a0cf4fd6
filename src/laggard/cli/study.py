"""`laggard study`."""

import textwrap
from pathlib import Path
from typing import Annotated

import typer

from laggard.cli.common import JsonFlag, print_json, print_table, progress_bar, warn
from laggard.evaluation.studies import run_study, study_names

_WIDTH = 110


def study(
    name: Annotated[str, typer.Argument(metavar="|".join(study_names()), help="The paper, or its part.")],
    quick: Annotated[bool, typer.Option("--quick", help="Fewer seeds and smaller cases.")] = False,
    out: Annotated[Path | None, typer.Option(help="Also write the tables and their plots, as HTML.")] = None,
    history: Annotated[Path | None, typer.Option(help="For c4d: a real fault history, as JSON.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Run a paper's experiments on the emulator, and show its figures beside ours.

    Example: laggard study c4p --quick --out c4p.html
    """
    from laggard.evaluation.studies._report import CAVEAT

    with progress_bar() as on_progress:
        found = run_study(name, quick, on_progress, history)
    if as_json:
        print_json(found.document())
    else:
        print(f"{found.title}\n{textwrap.fill(CAVEAT, _WIDTH)}")
        for each in found.experiments:
            print(f"\n\n{each.title}\n{'=' * len(each.title)}\n{textwrap.fill(each.setup, _WIDTH)}\n")
            print_table([column.heading for column in each.columns], each.cells())
            for text in (f"The paper: {each.paper}", f"Differences: {each.differences}"):
                print(f"\n{textwrap.fill(text, _WIDTH)}")
    if out:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(found.html(), encoding="utf-8")
        warn(f"Wrote {out}")
    elif not as_json:
        print(f"\nFor the plots, add --out {name}.html")


def register(app: typer.Typer) -> None:
    app.command()(study)
