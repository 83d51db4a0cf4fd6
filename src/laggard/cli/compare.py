"""`laggard compare`."""

from collections.abc import Sequence
from typing import Annotated

import typer

from laggard.cli.common import (
    DEFAULT_DB,
    EXIT_CANNOT_TELL,
    EXIT_WRONG,
    DbOption,
    JsonFlag,
    UrlOption,
    console,
    plain,
    print_json,
    print_table,
)
from laggard.schema.runs import DEFAULT_THRESHOLD, RunComparison

_RUN_HELP = "A recording, logs, or a stored job's name; add @ATTEMPT for an earlier attempt."
_RANKS_SHOWN = 8


def compare(
    a: Annotated[str, typer.Argument(metavar="A", help=f"The run to compare with. {_RUN_HELP}")],
    b: Annotated[str, typer.Argument(metavar="B", help="The newer run, given in the same way.")],
    check: Annotated[
        bool, typer.Option("--check", help="Exit 1 on a regression, and 3 if the steps are too few to tell.")
    ] = False,
    threshold: Annotated[
        float, typer.Option(help="The share by which the step must grow to count as a regression.")
    ] = DEFAULT_THRESHOLD,
    job: Annotated[str | None, typer.Option(help="The job to take from logs that hold several.")] = None,
    db: DbOption = DEFAULT_DB,
    url: UrlOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Say how one run's steps differ from another's, and where.

    Example: laggard compare last-week/ today/ --check
    """
    from laggard.api import compare as api

    result = api.compare(a, b, db=db, url=url, job=job, threshold=threshold)
    if as_json:
        print_json(result.public())
    else:
        _print_comparison(result)
    if check and result.regression is not False:
        raise typer.Exit(EXIT_WRONG if result.regression else EXIT_CANNOT_TELL)


def _print_comparison(result: RunComparison) -> None:
    from laggard.comparison import wording

    first, second = result.jobs
    style = "bold red" if result.regression else "bold"
    _say(f"{first} -> {second}: {wording.verdict(result).upper()}", style)
    _say(wording.headline(result))
    parts = [
        (
            one.part,
            f"{one.before:.3f} s",
            f"{one.after:.3f} s",
            wording.signed(one.seconds),
            wording.interval(one.interval),
        )
        for one in result.changes
    ]
    _table(["part of the step", first, second, "change", "95% interval"], parts if len(parts) > 1 else [])
    functions = [
        (one.function, f"{one.before:.3f} s", f"{one.after:.3f} s", wording.signed(one.seconds))
        for one in result.functions
    ]
    _table(["function", first, second, "change"], functions)
    if line := wording.ranks(result):
        _say(f"\n{line}")
    ranks = [(one.rank, *one.nodes, wording.signed(one.seconds)) for one in result.ranks[:_RANKS_SHOWN]]
    _table(["rank", f"node in {first}", f"node in {second}", "own time"], ranks)
    _table(["setting", first, second], [(one.name, one.before, one.after) for one in result.settings])
    if line := wording.nodes(result):
        _say(f"\n{line}")
    for note in result.notes:
        _say(f"Note: {note}", "dim")


def _table(header: list[str], rows: Sequence[Sequence[object]]) -> None:
    if rows:
        _say("")
        print_table([plain(name) for name in header], rows)


def _say(text: str, style: str | None = None) -> None:
    console().print(plain(text), style=style, soft_wrap=True)


def register(app: typer.Typer) -> None:
    app.command()(compare)
