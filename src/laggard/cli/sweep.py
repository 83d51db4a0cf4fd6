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
        typer.Argument(
            metavar="[PATH]...", help="Check these nccl-tests logs or saved results; measure nothing."
        ),
    ] = None,
    seconds: Annotated[
        float | None, typer.Option(min=0.1, max=86400, help="How long to measure. Default: an hour.")
    ] = None,
    reference: Annotated[
        Path | None, typer.Option(help="Compare with these saved results or nccl-tests logs of good nodes.")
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
    """Qualify idle nodes. Start one process for each GPU, on three or more nodes, with srun or torchrun.

    Exit status: 0 all pass, 1 a node fails, 3 it cannot tell.

    Example: srun -N 4 --ntasks-per-node 8 --gpus-per-node 8 laggard sweep --seconds 600
    """
    from laggard.health.sweep import launch, parse
    from laggard.health.sweep.probe import FORMAT
    from laggard.schema.config import load_config

    # Bad input should show before an hour of measuring.
    rules = load_config(config).policy.sweep
    good = parse.read_files([reference]).measurements if reference else []
    try:
        readings = parse.read_files(paths) if paths else launch.measure(python, seconds or rules.seconds)
    except launch.ProbeError as error:
        warn(f"cannot tell: {error}")
        raise typer.Exit(EXIT_CANNOT_TELL) from None
    if not paths and not readings.measurements:
        return  # Rank 0 reports for all.

    from laggard.api.health import accept_sweep

    for note in readings.notes:
        warn(note)
    verdicts = accept_sweep(replace(readings, reference=good), db, url, config)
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


def register(app: typer.Typer) -> None:
    app.command()(sweep)
