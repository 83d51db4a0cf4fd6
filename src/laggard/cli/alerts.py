"""`laggard alerts`."""

from pathlib import Path
from typing import Annotated

import typer

from laggard.cli.common import EXIT_WRONG, JsonFlag, print_json, print_table
from laggard.schema.errors import LaggardError


def test(
    config: Annotated[Path, typer.Option(help="The server's TOML file, with its [[alerts]].")],
    as_json: JsonFlag = False,
) -> None:
    """Send a test message to each destination, and say which accepted it.

    It passes every filter, so it pages whoever is on call. Exits 1 if a destination did not accept it.

    Example: laggard alerts test --config laggard.toml
    """
    import socket
    import uuid
    from concurrent.futures import ThreadPoolExecutor

    from laggard.schema.alerts import Letter
    from laggard.schema.config import load_config
    from laggard.schema.findings import FORMAT
    from laggard.service.alerts.sending import Destination, destinations, send

    settings = load_config(config)
    if not settings.alerts:
        raise LaggardError(f'{config}: it has no [[alerts]]; add one with url = "an Apprise URL"')
    body = f"`laggard alerts test` sent this from {socket.gethostname()}. Nothing is wrong."
    letter = Letter(
        uuid.uuid4().hex[:16], "warning", "Test from Laggard", body, settings.service.public_url or ""
    )

    def error_of(destination: Destination) -> str | None:
        try:
            send(destination, letter)
        except LaggardError as error:
            return str(error)
        return None

    targets = destinations(settings.alerts)
    with ThreadPoolExecutor(len(targets)) as threads:
        errors = dict(zip((one.name for one in targets), threads.map(error_of, targets), strict=True))
    if as_json:
        rows = [{"name": name, "sent": not error, "error": error} for name, error in errors.items()]
        print_json({"format": FORMAT, "destinations": rows})
    else:
        print_table(
            ["destination", "result"],
            [(name, f"failed: {error}" if error else "sent") for name, error in errors.items()],
        )
    if any(errors.values()):
        raise typer.Exit(EXIT_WRONG)


def register(app: typer.Typer) -> None:
    group = typer.Typer(
        no_args_is_help=True,
        rich_markup_mode=None,
        help="Test where the server's alerts go.\n\nExample: laggard alerts test --config laggard.toml",
    )
    group.command()(test)
    app.add_typer(group, name="alerts")
