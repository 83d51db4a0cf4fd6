"""`laggard railx allocate`."""

import shlex
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from laggard.cli.common import JsonFlag, plain, print_json, print_table
from laggard.cli.railx.options import Mesh, Ports, Radix, number_pair, railx_hardware, spans
from laggard.schema.errors import LaggardError

if TYPE_CHECKING:
    from laggard.fabric import RailXSettings
    from laggard.planner.railx.allocation import Allocation
    from laggard.planner.railx.layout import Site
    from laggard.planner.railx.rewiring import Rewiring


def allocate(
    tp: Annotated[int, typer.Option(help="Tensor parallelism.")] = 16,
    cp: Annotated[int, typer.Option(help="Context parallelism.")] = 4,
    ep: Annotated[int, typer.Option(help="Expert parallelism.")] = 8,
    dp: Annotated[int, typer.Option(help="Data parallelism, on top of EP.")] = 8,
    pp: Annotated[int, typer.Option(help="Pipeline stages.")] = 4,
    layers: Annotated[int, typer.Option(help="Transformer layers.")] = 80,
    hidden: Annotated[int, typer.Option(help="The model's width.")] = 8192,
    sequence_length: Annotated[int, typer.Option(help="Tokens in a sequence.")] = 32768,
    microbatches: Annotated[int, typer.Option(help="Sequences per pipeline and step.")] = 16,
    experts: Annotated[int | None, typer.Option(help="By default, one per EP rank.")] = None,
    mesh: Mesh = 4,
    ports: Ports = 9,
    radix: Radix = 128,
    link_gbps: Annotated[float, typer.Option(help="Of one optical port.")] = 400,
    mesh_speedup: Annotated[float, typer.Option(help="k: a mesh link over a chip edge's optical ports.")] = 2,
    chip_tflops: Annotated[float, typer.Option(help="Sustained in training.")] = 500,
    reconfigure_ms: Annotated[float, typer.Option(help="How long the circuit switches take to change.")] = 1,
    gap_ms: Annotated[
        float | None,
        typer.Option(help="Measured time between CP and EP traffic. By default it is estimated."),
    ] = None,
    failed: Annotated[
        list[str] | None,
        typer.Option(metavar="NODE", help="Failed nodes by name, or one as ROW,COLUMN. May be repeated."),
    ] = None,
    repaired: Annotated[
        list[str] | None, typer.Option(metavar="NODE", help="One that the previous wiring left out.")
    ] = None,
    grid: Annotated[
        str | None,
        typer.Option(
            metavar="ROWSxCOLUMNS", help="What is installed. Default: the job's, and one more of each."
        ),
    ] = None,
    hosts: Annotated[
        str | None, typer.Option(help="The grid's nodes row by row, as in 'n[001-064]'.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="Folder for the fabric file, rank order, port maps and scenario.")
    ] = None,
    previous: Annotated[
        Path | None, typer.Option(help="The fabric file that changes count from. Default: the one in --out.")
    ] = None,
    split: Annotated[
        Literal["static", "reconfigured"] | None, typer.Option(help="Which to wire. Default: the quicker.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Split the rails over TP, CP, EP, DP and PP for the shortest step.

    The circuits bypass --failed nodes. --json also prints every switch's port map, and its changes.

    Example: laggard railx allocate --tp 16 --cp 8 --ep 8 --dp 4 --pp 4 --failed 3,5 --out wiring
    """
    from laggard.planner.railx import allocation, layout
    from laggard.planner.railx.rewiring import port_maps
    from laggard.planner.workload import Workload
    from laggard.schema.settings import parse_settings

    hardware = railx_hardware(
        mesh=mesh, ports=ports, radix=radix, link_gbps=link_gbps, mesh_speedup=mesh_speedup
    )
    sizes = {"tp": tp, "cp": cp, "ep": ep, "dp": dp, "pp": pp, "layers": layers, "hidden": hidden}
    batch = {"sequence_length": sequence_length, "microbatches": microbatches, "experts": experts}
    job = parse_settings(Workload, sizes | batch, "options")
    speeds = {"chip_tflops": chip_tflops, "reconfigure_ms": reconfigure_ms, "gap_ms": gap_ms}
    timing = parse_settings(allocation.Timing, speeds, "options")

    size = None if grid is None else number_pair("--grid", grid, "x", 1, hardware.radix // 2)
    site = _site(layout.Site(size, hosts, failed or (), repaired or ()), hardware, previous, out)
    room = site.room(site.grid) if site.grid else [(radix, radix)]

    found, wirings, why_not = {}, {}, None
    for name in ("static", "reconfigured"):
        try:
            one = allocation.allocate(hardware, job, timing, name != "static", partial(layout.fits, room))
            if out or site != layout.Site():
                if not one.shares:
                    raise LaggardError(f"{job.layout} fits one node, and needs no circuits")
                wirings[name] = site.wire(one.settings)
            found[name] = one
        except LaggardError as error:
            if name in ("static", split):
                raise
            why_not = str(error)
    best = min(found, key=lambda name: found[name].step_s)
    wiring = wirings.get(split or best)
    written = layout.write_files(out, wiring, job, timing) if out and wiring else []
    if as_json:
        documents = {
            name: one.document()
            | (layout.wiring_document(wirings[name]) if wirings else {"switches": port_maps(one.settings)})
            for name, one in found.items()
        }
        print_json({"best": best, "static": None, "reconfigured": None} | documents)
        return
    print(f"{job.ranks:,} chips ({job.layout}), {hardware.rails} rails in each of X and Y.\n")
    for name, one in found.items():
        _print_allocation("Static" if name == "static" else "CP and EP in turn", one)
    print(plain(f"Not reconfigured: {why_not}.") if why_not else f"The {best} split is quicker.")
    if wiring:
        _print_wiring(split or best, wiring, bool(site.previous or site.failed))
    if out:
        fabric, jobs, scenario = (
            shlex.quote(str(out / f"{name}.toml")) for name in ("fabric", "jobs", "scenario")
        )
        print(plain(f"\nWrote {', '.join(written)} in {out}. To run the job on them:"))
        print(plain(f"  laggard plan {fabric} --jobs {jobs}"))
        print(plain(f"  laggard simulate {scenario} --out run"))


def _site(site: "Site", hardware: "RailXSettings", previous: Path | None, out: Path | None) -> "Site":
    from laggard.fabric.railx import RailX
    from laggard.planner.railx.layout import FABRIC_FILE
    from laggard.planner.topology import load_fabric

    if previous is None and out and (out / FABRIC_FILE).exists():
        previous = out
    if previous is None:
        if site.hosts and not site.grid:
            raise LaggardError("--hosts needs --grid, which says how the nodes stand")
        if site.repaired:
            raise LaggardError("--repaired needs the wiring that left the node out, in --previous or --out")
        return site
    previous = previous / FABRIC_FILE if previous.is_dir() else previous
    fabric = load_fabric(previous)
    try:
        if not isinstance(fabric, RailX):
            raise LaggardError("it is not a RailX")
        return site.after(fabric, hardware)
    except LaggardError as error:
        raise LaggardError(f"the previous wiring, {previous}, is of another machine: {error}") from None


def _print_wiring(name: str, wiring: "Rewiring", with_changes: bool) -> None:
    from laggard.schema.wording import listed

    settings = wiring.settings
    height, width = settings.grid or (0, 0)
    print(
        f"\nThe {name} split is wired on rows {spans(settings.rows or [])} and columns "
        f"{spans(settings.columns or [])} of the {height} x {width} grid."
    )
    if settings.failed_nodes:
        print(plain(f"It bypasses {listed(settings.failed_nodes)}."))
    if with_changes:
        print(wiring.summary())


def _print_allocation(title: str, found: "Allocation") -> None:
    waiting = f", {found.reconfiguring_s:.4g} s waiting for the switches" if found.reconfiguring_s else ""
    print_table(
        ["kind", "axis", "nodes", "rails", "shape", "communication, s"],
        (
            [*(row[name] for name in ("name", "axis", "size", "rails", "shape")), f"{row['seconds']:.3g}"]
            for row in found.dimensions()
        ),
        f"{title}: {found.step_s:.4g} s a step, with {found.compute_s:.4g} s of compute{waiting}",
    )
    bubbles = f" Pipeline bubbles add {found.bubbles_s:.3g} s to the step." if found.bubbles_s else ""
    print(f"Traffic takes {sum(found.traffic_s.values()):.4g} s in all.{bubbles}")
    print()
