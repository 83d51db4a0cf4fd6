"""`laggard railx rings`, `cost`, `allocate` and `availability`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from laggard.cli.common import JsonFlag, print_json, print_table
from laggard.cli.railx.allocation import allocate
from laggard.cli.railx.options import Ports, Radix, number_pair, railx_hardware, spans
from laggard.schema.errors import LaggardError


def rings(
    nodes: Annotated[int, typer.Argument(metavar="K", help="2 to 129.")], as_json: JsonFlag = False
) -> None:
    """Print K-1 rings that join every ordered pair of K nodes once.

    Example: laggard railx rings 9
    """
    from laggard.fabric.rings import rail_rings

    found = rail_rings(nodes)
    if as_json:
        print_json({"rings": found})
        return
    for rail, ring in enumerate(found):
        print(f"rail {rail}: {' > '.join(map(str, (*ring, ring[0])))}")


def cost(
    prices: Annotated[
        Path | None,
        typer.Option(help="TOML file with any of copper_cable, transceiver, packet_switch, circuit_switch."),
    ] = None,
    mesh: Annotated[
        int | None, typer.Option(help="Add a RailX whose nodes are this many chips wide.")
    ] = None,
    ports: Ports = 9,
    radix: Radix = 128,
    as_json: JsonFlag = False,
) -> None:
    """Count the parts of RailX, fat-trees and TPUv4, and price them.

    Example: laggard railx cost --prices prices.toml --mesh 5
    """
    from laggard.planner.railx.cost import Prices, cost_rows
    from laggard.schema.settings import load_settings

    chosen = load_settings(Prices, prices) if prices else Prices()
    rows = cost_rows(chosen, None if mesh is None else railx_hardware(mesh=mesh, ports=ports, radix=radix))
    if as_json:
        print_json({"rows": rows, "prices": chosen.model_dump()})
        return
    print_table(
        ["network", "chips", "switches", "transceivers", "$M", "paper's $M", "per injection", "per global"],
        (
            [
                row["name"],
                *(f"{row[name]:,}" for name in ("chips", "switches", "transceivers")),
                *(row[name] and f"{row[name] / 1e6:,.1f}" for name in ("cost_usd", "paper_cost_usd")),
                *(f"{row[name]:.2f}" for name in ("cost_per_injection", "cost_per_global")),
            ]
            for row in rows
        ),
    )
    print("\nThe last two columns are cost per bandwidth, relative to the 2-tier fat-tree's.")
    print("The paper's cost for TPUv4 does not follow from its own counts and prices.")


def availability(
    size: Annotated[int, typer.Option(min=1, max=256, help="Nodes in a row and in a column.")] = 64,
    failed: Annotated[
        list[str] | None, typer.Option(metavar="ROW,COLUMN", help="A failed node, from 0. May be repeated.")
    ] = None,
    failure_rate: Annotated[
        float, typer.Option(help="Without --failed: each node's chance to fail.")
    ] = 0.001,
    samples: Annotated[int, typer.Option(min=1, max=100_000, help="Draws of random failures.")] = 200,
    seed: Annotated[int, typer.Option(min=0, help="For the random failures.")] = 0,
    job: Annotated[
        list[str] | None, typer.Option(metavar="ROWSxCOLUMNS", help="A smaller job to pack. May be repeated.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Find the largest healthy grid, and pack smaller jobs around the failures.

    Example: laggard railx availability --failed 3,5 --failed 3,40 --job 32x32 --job 16x63
    """
    from laggard.planner.railx import availability as grids

    if not 0 <= failure_rate <= 1:
        raise LaggardError(f"--failure-rate {failure_rate}: give a share from 0 to 1, such as 0.001")
    shapes = [number_pair("--job", text, "x", 1, size) for text in job or ()]
    if failed:
        draws = [sorted({number_pair("--failed", text, ",", 0, size - 1) for text in failed})]
    else:
        draws = grids.random_failures(size, failure_rate, samples, seed)
    found = [grids.largest_grid(size, failures) for failures in draws]
    shares = [grid.nodes / size**2 for grid, _ in found]
    packed = grids.pack_jobs(size, draws[0], shapes)
    result = {
        "availability": sum(shares) / len(shares),
        "lowest": min(shares),
        "samples": len(shares),
        "exact": all(exact for _, exact in found),
        "failed": draws[0],
        "grid": asdict(found[0][0]),
        "jobs": [grid and asdict(grid) for grid in packed],
    }
    if as_json:
        print_json(result)
        return
    if not failed:
        print(
            f"With {100 * failure_rate:g}% of nodes failed, one job gets {result['availability']:.1%} of "
            f"{size} x {size} on average over {samples:,} draws, and {min(shares):.1%} at worst.\n"
            "In the first draw:"
        )
    grid = found[0][0]
    rows, columns = ([line for line in range(size) if line not in kept] for kept in (grid.rows, grid.columns))
    print(
        f"{len(draws[0]):,} failed; the largest healthy grid is {len(grid.rows)} x {len(grid.columns)} "
        f"({shares[0]:.1%}). Rows left out: {spans(rows)}. Columns left out: {spans(columns)}."
    )
    if not result["exact"]:
        print("With this many failures the search was cut short, so a larger grid may exist.")
    if shapes:
        used = sum(grid.nodes for grid in packed if grid) / size**2
        cells = (
            [spans(grid.rows), spans(grid.columns)] if grid else ["no room found", None] for grid in packed
        )
        print()
        print_table(
            ["job", "rows", "columns"],
            ([name, *where] for name, where in zip(job or (), cells, strict=True)),
            f"Packed in its place, these jobs use {used:.1%} of the nodes",
        )


def register(app: typer.Typer) -> None:
    group = typer.Typer(
        no_args_is_help=True,
        rich_markup_mode=None,
        help="Design a RailX network.\n\nExample: laggard railx cost",
    )
    for command in (rings, cost, allocate, availability):
        group.command()(command)
    app.add_typer(group, name="railx")
