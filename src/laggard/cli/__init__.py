"""The `laggard` command.

Each module here with a `register(app)` function adds its commands, and `help.SECTIONS` says where
`--help` lists them. Modules import what is heavy inside the command that needs it, so that `--help` is quick.
"""

import io
import pkgutil
import sys
from importlib import import_module
from typing import Annotated

import typer

from laggard import __version__
from laggard.cli.common import EXIT_BAD_INPUT, warn
from laggard.cli.help import lay_out_help
from laggard.schema.errors import LaggardError


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"laggard {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Name the node that slows or hangs a distributed training job.

    Start with `laggard replay slurm-123.out` on a job's output, or with `laggard demo`.
    `laggard COMMAND --help` gives a command's options and an example.
    """


def build_app() -> typer.Typer:
    app = typer.Typer(
        no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
    )
    app.callback()(_root)
    for found in pkgutil.iter_modules(__path__):
        module = import_module(f"{__name__}.{found.name}")
        if hasattr(module, "register"):
            module.register(app)
    lay_out_help(app)
    return app


def main(args: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Findings quote logs, which may hold characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        build_app()(args=args, prog_name="laggard")
    except LaggardError as error:
        warn(f"error: {error}")
        sys.exit(EXIT_BAD_INPUT)
    except OSError as error:
        warn(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
        sys.exit(EXIT_BAD_INPUT)
