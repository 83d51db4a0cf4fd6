"""`laggard sweep`."""

import sys
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

from laggard.cli.common import (
    EXIT_CANNOT_TELL,
    EXIT_WRONG,
    ConfigOption,
    JsonFlag,
    UrlOption,
    print_json,
    print_table,
    warn,
)


def sweep(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(metavar="PATH", help="Check these nccl-tests logs or saved results; measure nothing."),
    ] = None,
    seconds: Annotated[
        float | None, typer.Option(min=0.1, max=86400, help="How long to measure. Default: an hour.")
    ] = None,
    reference: Annotated[
        Path | None, typer.Option(help="Compare with these saved results or nccl-tests logs of good nodes.")
    ] = None,
    plan: Annotated[
        bool, typer.Option("--plan", help="Print which nodes would be paired in each round; measure nothing.")
    ] = False,
    nodelist: Annotated[
        str | None, typer.Option(envvar="SLURM_JOB_NODELIST", help="The nodes for --plan: 'gpu-[001-064]'.")
    ] = None,
    fabric: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The fabric, to pair nodes under one leaf and tell them from it."),
    ] = None,
    python: Annotated[
        str, typer.Option(help="A Python that has PyTorch.", show_default=False)
    ] = sys.executable,
    db: Annotated[
        Path | None, typer.Option(help="Compare with the fleet in this database, and record the verdicts.")
    ] = None,
    url: UrlOption = None,
    config: ConfigOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Stress-test idle nodes, and say which are slow or broken.

    Start one process for each GPU, on three or more nodes, with srun or torchrun.

    Exit status: 0 all pass, 1 a node fails, 3 it cannot tell.

    Example: srun -N 4 --ntasks-per-node 8 --gpus-per-node 8 laggard sweep --seconds 600
    """
    from laggard.health.sweep import launch, parse
    from laggard.health.sweep.probe import FORMAT
    from laggard.schema.config import load_config

    leaves = _leaves_by_rail(fabric)
    leaf_of = {node: rails[0] for node, rails in leaves.items()}
    if plan:
        _print_plan(nodelist, leaf_of, as_json)
        return
    # Bad input should show before an hour of measuring.
    rules = load_config(config).policy.sweep
    good = parse.read_files([reference]).measurements if reference else []
    try:
        readings = (
            parse.read_files(paths) if paths else launch.measure(python, seconds or rules.seconds, leaf_of)
        )
    except launch.ProbeError as error:
        warn(f"cannot tell: {error}")
        raise typer.Exit(EXIT_CANNOT_TELL) from None
    if not paths and not readings.measurements:
        return  # Rank 0 reports for all.

    from laggard.api.health import accept_sweep

    for note in readings.notes:
        warn(note)
    verdicts = accept_sweep(replace(readings, reference=good, leaves=leaves), db, url, config)
    counts = Counter(verdict.verdict for verdict in verdicts)
    if as_json:
        measurements = [asdict(one) for one in readings.measurements]
        print_json(
            {"format": FORMAT, "nodes": [asdict(one) for one in verdicts], "measurements": measurements}
        )
    else:
        print_table(["node", "verdict", "why"], [(one.node, one.verdict, one.reason) for one in verdicts])
        print(", ".join(f"{count} {verdict}" for verdict, count in sorted(counts.items())))
    raise typer.Exit(EXIT_WRONG if counts["fail"] else EXIT_CANNOT_TELL if counts["inconclusive"] else 0)


def _leaves_by_rail(fabric: Path | None) -> dict[str, list[str]]:
    if fabric is None:
        return {}
    from laggard.planner.topology import load_switches

    switches = load_switches(fabric)
    return switches.leaves_by_rail() if switches else {}


def _print_plan(nodelist: str | None, leaf_of: dict[str, str], as_json: bool) -> None:
    from laggard.fabric.build import expand_hosts
    from laggard.health.sweep.probe import pair_rounds
    from laggard.schema.errors import LaggardError
    from laggard.schema.wording import listed

    nodes = list(dict.fromkeys(expand_hosts(nodelist or "")))
    if len(nodes) < 3:
        raise LaggardError("--plan needs three or more nodes: give --nodelist, or run it in an allocation")
    if leaf_of and (missing := [node for node in nodes if node not in leaf_of]):
        warn(f"The fabric does not have {listed(missing)}.")
    schedule = pair_rounds(nodes, leaf_of)
    if as_json:
        print_json({"rounds": schedule})
        return
    rows = [(number, *pair) for number, pairs in enumerate(schedule, 1) for pair in pairs]
    print_table(["round", "node", "partner"], rows)
    print("Each round is run rail by rail, and then on all rails at once.")


def register(app: typer.Typer) -> None:
    app.command()(sweep)
