"""Options, exit statuses and output that all commands share."""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from laggard.schema.progress import OnProgress, no_progress

if TYPE_CHECKING:
    from rich.console import Console

EXIT_WRONG = 1
EXIT_BAD_INPUT = 2
EXIT_CANNOT_TELL = 3

DEFAULT_DB = Path("laggard.duckdb")

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
ConfigOption = Annotated[Path | None, typer.Option("--config", help="TOML file of thresholds and policy.")]
ModelOption = Annotated[Path | None, typer.Option("--model", help="A model written by `laggard train`.")]
DetectorOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="MODULE:CLASS", help="Also run your own detector, which raises suspects; may be repeated."
    ),
]
DbOption = Annotated[Path, typer.Option("--db", help="The results database.")]
UrlOption = Annotated[str | None, typer.Option("--url", help="Ask this running server, not the database.")]

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plain(text: object) -> str:
    """Text from logs with its control characters made visible, so that it cannot drive the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", str(text))


def warn(message: str) -> None:
    print(plain(message), file=sys.stderr)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def console() -> "Console":
    """Standard output. Markup is off, because names come from users' logs."""
    from rich.console import Console

    width = None if sys.stdout.isatty() else 120
    return Console(markup=False, highlight=False, emoji=False, width=width)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> None:
    from rich import box
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in header:
        table.add_column(name, overflow="fold")
    for row in rows:
        table.add_row(*("-" if cell is None else plain(cell) for cell in row))
    out = console()
    if title:
        out.print(plain(title), style="bold")
    out.print(table)


@contextmanager
def progress_bar() -> Iterator[OnProgress]:
    """A bar on standard error while the block runs, if that is a terminal."""
    if not sys.stderr.isatty():
        yield no_progress
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=None)
        yield lambda stage, done, total: bar.update(task, description=stage, completed=done, total=total)
