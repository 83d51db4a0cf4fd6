"""`laggard nodes`."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated

import typer

from laggard.cli.common import (
    DEFAULT_DB,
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
from laggard.schema.node_health import Breaker, Entry, Node, Overview
from laggard.schema.offenders import Offender

_HOST_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
_REPEATS_SHOWN = 3
_DRAINS = {"none": "no", "asked": "pending", "ours": "by us", "theirs": "by others"}


def nodes(
    node: Annotated[str | None, typer.Argument(metavar="NODE", help="Show this node's history.")] = None,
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
            print_entries(fleet.history)
        in_service = {one.name for one in fleet.nodes if not one.out}
        _print_repeats([one for one in health.worst(db, url) if one.node in in_service and one.marks > 1])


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
        print(plain(breaker_line(fleet.breaker)), end="\n\n")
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


def print_entries(entries: Sequence[Entry]) -> None:
    rows = [
        (_time(one.time_s), one.who, one.event.replace("_", " "), one.state, one.reason) for one in entries
    ]
    print_table(["time (UTC)", "who", "event", "state", "why"], rows)


def breaker_line(breaker: Breaker) -> str:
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
