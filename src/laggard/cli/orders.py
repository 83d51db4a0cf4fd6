"""`laggard node ...`, `finding ...` and `breaker ...`: an operator's orders."""

import getpass
import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from laggard.cli.common import (
    DEFAULT_DB,
    ConfigOption,
    DbOption,
    JsonFlag,
    UrlOption,
    plain,
    print_json,
    warn,
)
from laggard.cli.nodes import breaker_line, print_entries
from laggard.schema.findings import FORMAT
from laggard.schema.node_health import Order

NodeArgument = Annotated[str, typer.Argument(metavar="NODE", help="The node's name in the scheduler.")]
FindingArgument = Annotated[str, typer.Argument(metavar="ID", help="A finding's id, or the start of it.")]
Reason = Annotated[str, typer.Option("--reason", help="Why; it goes into the log.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show what would be logged, and change nothing.")]
WholeIncident = Annotated[bool, typer.Option("--whole-incident", help="Also the others of its incident.")]
GivenDb = Annotated[
    Path | None, typer.Option("--db", help=f"The results database.  [default: {DEFAULT_DB}, if it exists]")
]


def quarantine(
    node: NodeArgument,
    reason: Reason = "quarantined by hand",
    dry_run: DryRun = False,
    db: GivenDb = None,
    url: UrlOption = None,
    config: ConfigOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Take a node out of service, and hold it there until you release or adopt it.

    Example: laggard node quarantine gpu-041 --reason "fan alarm"
    """
    _order(Order("quarantine", _user(), reason, node, dry_run=dry_run), as_json, db, url, config)


def release(
    node: NodeArgument,
    reason: Reason = "released by hand",
    force: Annotated[
        bool, typer.Option("--force", help="Even if it failed its sweep, or is retired.")
    ] = False,
    dry_run: DryRun = False,
    db: GivenDb = None,
    url: UrlOption = None,
    config: ConfigOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Return a node to service, on probation, and cancel any sweep or repair of it.

    Example: laggard node release gpu-041 --reason "fan replaced"
    """
    _order(Order("release", _user(), reason, node, force, dry_run=dry_run), as_json, db, url, config)


def adopt(
    node: NodeArgument,
    reason: Reason,
    dry_run: DryRun = False,
    db: GivenDb = None,
    url: UrlOption = None,
    config: ConfigOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Hand over a node that is new, held, or drained by someone else. It returns if it passes a sweep.

    Example: laggard node adopt gpu-041 --reason "back from the vendor"
    """
    _order(Order("adopt", _user(), reason, node, dry_run=dry_run), as_json, db, url, config)


def label(
    node: NodeArgument,
    reason: Reason,
    healthy: Annotated[bool | None, typer.Option("--healthy/--unhealthy", help="What you found.")] = None,
    dry_run: DryRun = False,
    db: GivenDb = None,
    url: UrlOption = None,
    config: ConfigOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Say whether a node was really at fault, so that the model learns. Its state stays as it is.

    Example: laggard node label gpu-041 --unhealthy --reason "loose heat sink"
    """
    _order(Order("label", _user(), reason, node, healthy=healthy, dry_run=dry_run), as_json, db, url, config)


def acknowledge(
    finding: FindingArgument,
    reason: Reason = "",
    db: GivenDb = None,
    url: UrlOption = None,
    config: ConfigOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Show everyone that you are working on its incident, which stays open.

    Example: laggard finding acknowledge 9f2c41d0 --reason "asked the vendor"
    """
    _order(Order("acknowledge", _user(), reason, finding=finding), as_json, db, url, config)


def wrong(
    finding: FindingArgument,
    reason: Reason,
    whole_incident: WholeIncident = False,
    dry_run: DryRun = False,
    db: GivenDb = None,
    url: UrlOption = None,
    config: ConfigOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Withdraw a finding: its alert ends, a node taken out for it returns, and the model learns.

    Example: laggard finding wrong 9f2c41d0 --reason "a profiler ran on that rank"
    """
    order = Order("wrong", _user(), reason, dry_run=dry_run, finding=finding, whole_incident=whole_incident)
    _order(order, as_json, db, url, config)


def undo(
    finding: FindingArgument,
    reason: Reason = "",
    whole_incident: WholeIncident = False,
    db: GivenDb = None,
    url: UrlOption = None,
    config: ConfigOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Take back an `acknowledge` or a `wrong`.

    Example: laggard finding undo 9f2c41d0
    """
    order = Order("undo", _user(), reason, finding=finding, whole_incident=whole_incident)
    _order(order, as_json, db, url, config)


def status(db: DbOption = DEFAULT_DB, url: UrlOption = None, as_json: JsonFlag = False) -> None:
    """Show whether the breaker has stopped automatic action, and why.

    Example: laggard breaker status
    """
    from laggard.api.health import overview

    breaker = overview(db, url).breaker
    if as_json:
        print_json({"format": FORMAT, **asdict(breaker)})
    else:
        print(plain(breaker_line(breaker)))


def reset(
    reason: Reason = "reset by hand",
    db: GivenDb = None,
    url: UrlOption = None,
    config: ConfigOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Let automatic action go on.

    Example: laggard breaker reset --reason "leaf 3 is replaced"
    """
    _order(Order("reset", _user(), reason), as_json, db, url, config)


def _order(order: Order, as_json: bool, db: Path | None, url: str | None, config: Path | None) -> None:
    """An order in a database that nobody reads would look as if it had worked, so only --db makes one."""
    from laggard.api.health import apply_order

    answer = apply_order(order, db or DEFAULT_DB, url, config, may_create=db is not None)
    if as_json:
        print_json({"format": FORMAT, "dry_run": order.dry_run, **asdict(answer)})
    else:
        print_entries(answer.entries)
        print(plain(f"\n{answer.summary}"), flush=True)
    for warning in answer.warnings:
        warn(f"warning: {warning}")


def _user() -> str:
    try:
        return os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):
        return f"uid {os.getuid()}"


def register(app: typer.Typer) -> None:
    groups = (
        (
            "node",
            "Quarantine, release, adopt or label a node.",
            "quarantine gpu-041 --reason fan",
            (quarantine, release, adopt, label),
        ),
        (
            "finding",
            "Acknowledge a finding, or mark it wrong.",
            "acknowledge 9f2c41d0",
            (acknowledge, wrong, undo),
        ),
        ("breaker", "See or reset the stop on automatic action.", "status", (status, reset)),
    )
    for name, summary, example, commands in groups:
        help_text = f"{summary}\n\nExample: laggard {name} {example}"
        group = typer.Typer(help=help_text, no_args_is_help=True, rich_markup_mode=None)
        for command in commands:
            group.command()(command)
        app.add_typer(group, name=name)
