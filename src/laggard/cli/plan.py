"""`laggard plan` and `laggard place`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from laggard.cli.common import DEFAULT_DB, DbOption, JsonFlag, UrlOption, plain, print_json, print_table, warn

if TYPE_CHECKING:
    from laggard.schema.plans import Plan

_ROWS_SHOWN = 12
FABRIC_FILES = (
    "A TOML file, ibnetdiscover's output, Slurm's topology.conf or .yaml, or a host-to-switch CSV file."
)

FabricArgument = Annotated[
    Path,
    typer.Argument(metavar="FABRIC", help=FABRIC_FILES),
]


def plan(
    fabric: FabricArgument,
    flows: Annotated[Path | None, typer.Option(help="CSV of connections: src, dst, bytes.")] = None,
    jobs: Annotated[Path | None, typer.Option(help="TOML file of jobs' layouts.")] = None,
    probes: Annotated[Path | None, typer.Option(help="CSV of the path that each source port takes.")] = None,
    emulate_probes: Annotated[
        bool, typer.Option("--emulate-probes", help="Find source ports with the emulator's hash.")
    ] = False,
    avoid: Annotated[
        list[str] | None,
        typer.Option(metavar="LINK", help="Treat this link or switch as failed. May be repeated."),
    ] = None,
    replan: Annotated[
        bool, typer.Option("--replan", help="Change the newest stored plan as little as possible.")
    ] = False,
    previous: Annotated[Path | None, typer.Option(help="Re-plan from this output of `plan --json`.")] = None,
    db: DbOption = DEFAULT_DB,
    url: UrlOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Give every connection a path, so that links are loaded evenly.

    Without --flows or --jobs, it plans the traffic in the database. The plan is stored there.

    Example: laggard plan fabric.toml --flows flows.csv
    """
    from laggard.api import plan as api

    made = api.plan(
        fabric,
        flows,
        jobs=jobs,
        db=db,
        url=url,
        probes=probes,
        emulate_probes=emulate_probes,
        previous=previous,
        replan=replan,
        avoid=avoid or (),
    )
    if as_json:
        print_json(made.document())
    else:
        _print_plan(made)


def _print_plan(made: "Plan") -> None:
    from laggard.schema.wording import counted

    print(made.summary())
    if made.moved is not None:
        reweighted = int((made.flows["weight"] != 1).sum())
        print(f"{counted(made.moved, 'connection')} moved, and {reweighted:,} reweighted.")
    if made.phases:
        print(
            plain(
                f"In turn: {', '.join(f'{name} {seconds:.3g} s' for name, seconds in made.phases.items())}."
            )
        )
    for note in made.notes:
        print(plain(note))
    if made.flows.is_empty():
        return
    # A connection inside a node has no path to show.
    shown = made.flows.sort(made.flows["src"] == made.flows["dst"], maintain_order=True).head(_ROWS_SHOWN)
    varied = [name for name in ("job", "source_port") if made.flows[name].is_not_null().any()]
    varied += [
        name
        for name, usual in (("src_nic", 0), ("dst_nic", 0), ("weight", 1))
        if (made.flows[name] != usual).any()
    ]
    rows = (
        [
            ">".join(row["path"]),
            f"{row['bytes']:,}",
            *(round(row[name], 3) if name == "weight" else row[name] for name in varied),
        ]
        for row in shown.iter_rows(named=True)
    )
    print()
    print_table(["path", "bytes", *varied], rows)
    if more := made.flows.height - shown.height:
        print(f"and {more:,} more; --json prints them all")


def place(
    fabric: FabricArgument,
    nodes: Annotated[int, typer.Option(min=1, help="How many nodes the job needs.")],
    among: Annotated[str | None, typer.Option(help="Choose from these, as in 'gpu-[001-064]'.")] = None,
    exclude: Annotated[str, typer.Option(help="Skip these too.")] = "",
    tasks_per_node: Annotated[int, typer.Option(min=1, max=1024, help="Lines to print for each node.")] = 1,
    db: DbOption = DEFAULT_DB,
    url: UrlOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Print a Slurm host file that keeps a job under as few switches as possible.

    It skips nodes that are out of service, are blamed by an open finding, or have a bad link. It avoids
    weak leaves, suspects and running jobs where it can.

    Example: laggard place topology.conf --nodes 32 > hosts
    """
    from laggard.api import plan as api
    from laggard.schema.wording import counted, listed

    placed = api.place(fabric, nodes, among, exclude, db, url)
    if as_json:
        print_json(asdict(placed))
        return
    for node in placed.nodes:
        print(f"{plain(node)}\n" * tasks_per_node, end="")
    skipped = f" Skipped: {listed(placed.skipped)}." if placed.skipped else ""
    spread = f"{counted(placed.leaves, 'leaf group')} and {counted(placed.pods, 'pod')}"
    warn(f"{counted(nodes, 'node')} in {spread}.{skipped}")
    for note in placed.notes:
        warn(note)


def register(app: typer.Typer) -> None:
    app.command()(plan)
    app.command()(place)
