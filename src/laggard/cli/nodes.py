"""`laggard nodes`, `node ...` and `breaker ...`."""

import getpass
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated, Any

import typer

from laggard.cli.common import (
    DEFAULT_DB,
    ConfigOption,
    DbOption,
    JsonFlag,
    UrlOption,
    plain,
    print_json,
    print_table,
    warn,
)
from laggard.schema.errors import LaggardError
from laggard.schema.findings import FORMAT, timestamp
from laggard.schema.incidents import number
from laggard.schema.node_health import Breaker, Entry, Node, Order, Overview
from laggard.schema.offenders import Offender

NodeArgument = Annotated[str, typer.Argument(metavar="NODE", help="The node's name in the scheduler.")]
Reason = Annotated[str, typer.Option("--reason", help="Why; it goes into the log.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show what would be logged, and change nothing.")]

_HOST_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
_REPEATS_SHOWN = 3
_DRAINS = {"none": "no", "asked": "pending", "ours": "by us", "theirs": "by others"}


def nodes(
    node: Annotated[str | None, typer.Argument(metavar="[NODE]", help="Show this node's history.")] = None,
    exclude_list: Annotated[
        bool,
        typer.Option("--exclude-list", help="Print only the nodes out of service, for sbatch --exclude."),
    ] = False,
    show_all: Annotated[bool, typer.Option("--all", help="List the healthy nodes too.")] = False,
    db: DbOption = DEFAULT_DB,
    url: UrlOption = None,
    as_json: JsonFlag = False,
    worst: Annotated[
        bool, typer.Option("--worst", help="List repeat offenders over all stored jobs, replays included.")
    ] = False,
    since: Annotated[
        str | None, typer.Option(help="With --worst, only jobs since: 12h, 30d, or a UTC date or time.")
    ] = None,
) -> None:
    """Show the nodes' states, one node's history, or the repeat offenders.

    Example: sbatch --exclude="$(laggard nodes --exclude-list)" train.sbatch
    """
    from laggard.api import health

    if worst and (node is not None or exclude_list or show_all):
        raise LaggardError("--worst is a list of its own: leave out NODE, --exclude-list and --all")
    if since is not None and not worst:
        raise LaggardError("--since needs --worst")
    if worst:
        _print_offenders(health.worst(db, url, since), since, as_json)
        return
    fleet = health.overview(db, url, node)
    if exclude_list:
        _print_exclude_list(fleet.nodes, as_json)
    elif as_json:
        print_json({"format": FORMAT, **asdict(fleet)})
    else:
        _print_fleet(fleet, show_all or node is not None)
        if node is not None and fleet.history:
            print()
            _print_entries(fleet.history)
        in_service = {one.name for one in fleet.nodes if not one.out}
        _print_repeats([one for one in health.worst(db, url) if one.node in in_service and one.marks > 1])


def quarantine(
    node: NodeArgument,
    reason: Reason,
    dry_run: DryRun = False,
    db: DbOption = DEFAULT_DB,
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
    reason: Reason,
    force: Annotated[
        bool, typer.Option("--force", help="Even if it failed its sweep, or is retired.")
    ] = False,
    dry_run: DryRun = False,
    db: DbOption = DEFAULT_DB,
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
    db: DbOption = DEFAULT_DB,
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
    db: DbOption = DEFAULT_DB,
    url: UrlOption = None,
    config: ConfigOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Say whether a node was really at fault, so that the model learns. Its state stays as it is.

    Example: laggard node label gpu-041 --unhealthy --reason "loose heat sink"
    """
    _order(Order("label", _user(), reason, node, healthy=healthy, dry_run=dry_run), as_json, db, url, config)


def status(db: DbOption = DEFAULT_DB, url: UrlOption = None, as_json: JsonFlag = False) -> None:
    """Show whether the breaker has stopped automatic action, and why.

    Example: laggard breaker status
    """
    from laggard.api.health import overview

    breaker = overview(db, url).breaker
    if as_json:
        print_json({"format": FORMAT, **asdict(breaker)})
    else:
        print(plain(_breaker_line(breaker)))


def reset(
    reason: Reason = "reset by hand",
    db: DbOption = DEFAULT_DB,
    url: UrlOption = None,
    config: ConfigOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Let automatic action go on.

    Example: laggard breaker reset --reason "leaf 3 is replaced"
    """
    _order(Order("reset", _user(), reason), as_json, db, url, config)


def _order(order: Order, as_json: bool, *target: Any) -> None:
    from laggard.api.health import apply_order

    entries = apply_order(order, *target)
    if as_json:
        print_json({"format": FORMAT, "dry_run": order.dry_run, "entries": [asdict(one) for one in entries]})
        return
    _print_entries(entries)
    if order.dry_run:
        print("A dry run: nothing has changed.")


def _user() -> str:
    try:
        return os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):
        return f"uid {os.getuid()}"


def _print_exclude_list(known: Sequence[Node], as_json: bool) -> None:
    names = [node.name for node in known if node.out]
    if as_json:
        print_json({"format": FORMAT, "exclude": names})
        return
    # Slurm would read a comma or brackets as more nodes, and a shell may get this line unquoted.
    for name in names:
        if not _HOST_NAME.fullmatch(name):
            warn(f"left out, as it is no host name: {name!r}")
    print(",".join(filter(_HOST_NAME.fullmatch, names)))


def _print_fleet(fleet: Overview, everything: bool) -> None:
    if fleet.breaker.tripped:
        print(plain(_breaker_line(fleet.breaker)), end="\n\n")
    for incident in fleet.incidents:
        print(plain(f"Incident {incident.id[:8]}, since {_time(incident.since_s)}: {incident.summary}\n"))
    work = {action.node: action.kind for action in fleet.pending}
    rows = [
        (
            node.name,
            node.state,
            _time(node.since_s),
            _DRAINS[node.drain],
            "a person" if node.held else work.get(node.name),
            node.reason,
        )
        for node in fleet.nodes
        if everything or node.state != "healthy"
    ]
    if rows:
        print_table(["node", "state", "since (UTC)", "drained", "waits for", "why"], rows)
    if len(fleet.nodes) != 1 or not rows:
        counts = Counter(node.state for node in fleet.nodes).most_common()
        print(", ".join(f"{count:,} {state}" for state, count in counts) or "No node is known yet.")


def _print_offenders(offenders: Sequence[Offender], since: str | None, as_json: bool) -> None:
    if as_json:
        print_json({"format": FORMAT, "nodes": [asdict(one) for one in offenders]})
        return
    if not offenders:
        within = "" if since is None else f" within --since {since}"
        print(f"No stored job{within} blames a node, and none is suspected or slow in more than one.")
        return
    rows = [
        (one.node, f"{one.score:.1f}", one.record, number(one.hours), one.pace, number(one.gpu_hours_lost))
        for one in offenders
    ]
    print_table(["node", "score", "record", "hours run", "pace", "GPU-hours lost"], rows)
    print("\nScore: its blames and weaker signs, over those of an average node that ran as long.")
    print("Pace: the own time of its slowest rank, over the peers'.")


def _print_repeats(offenders: Sequence[Offender]) -> None:
    for one in offenders[:_REPEATS_SHOWN]:
        print(plain(f"{one.node} is in service, and was {one.record}."))
    if offenders:
        print("For all repeat offenders: laggard nodes --worst")


def _print_entries(entries: Sequence[Entry]) -> None:
    rows = [
        (_time(one.time_s), one.who, one.event.replace("_", " "), one.state, one.reason) for one in entries
    ]
    print_table(["time (UTC)", "who", "event", "state", "why"], rows)


def _breaker_line(breaker: Breaker) -> str:
    if not breaker.tripped:
        return "The breaker is not tripped."
    return (
        f"The breaker tripped at {_time(breaker.since_s)} UTC: {breaker.reason}. "
        "Nothing is drained, restarted or repaired until `laggard breaker reset`."
    )


def _time(unix_s: float) -> str | None:
    stamp = timestamp(round(unix_s * 1e9))
    return stamp and stamp[:-1].replace("T", " ")


def register(app: typer.Typer) -> None:
    app.command()(nodes)
    groups = (
        (
            "node",
            "Quarantine, release, adopt or label a node.",
            "quarantine gpu-041 --reason fan",
            (quarantine, release, adopt, label),
        ),
        ("breaker", "See or reset the stop on automatic action.", "status", (status, reset)),
    )
    for name, summary, example, commands in groups:
        help_text = f"{summary}\n\nExample: laggard {name} {example}"
        group = typer.Typer(help=help_text, no_args_is_help=True, rich_markup_mode=None)
        for command in commands:
            group.command()(command)
        app.add_typer(group, name=name)
