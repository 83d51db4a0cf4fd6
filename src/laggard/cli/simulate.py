"""`laggard simulate`."""

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from laggard.cli.common import ConfigOption, JsonFlag, plain, print_json, print_table, progress_bar
from laggard.cli.managed import print_log, print_paces
from laggard.cli.serve import (
    DEFAULT_TOPIC,
    MaybeKafkaOption,
    TopicOption,
    publishing,
    send_and_report,
    start_logging,
)
from laggard.schema.errors import LaggardError

if TYPE_CHECKING:
    from laggard.api.simulate import Recording
    from laggard.schema.truth import Truth

_LINKS_SHOWN = 2
_SLOWEST = 0.01


def simulate(
    scenario: Annotated[
        str | None,
        typer.Argument(metavar="SCENARIO", help="A TOML file, or the name of a built-in scenario."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="Folder for the recording: new, empty, or an earlier emulation.")
    ] = None,
    kafka: MaybeKafkaOption = None,
    topic: TopicOption = DEFAULT_TOPIC,
    speed: Annotated[
        float | None, typer.Option(help="With --kafka: times real time. Default: as fast as it can.")
    ] = None,
    unique_jobs: Annotated[
        bool, typer.Option("--unique-jobs", help="With --kafka: add the time to job names, for a second run.")
    ] = False,
    managed: Annotated[
        bool,
        typer.Option(
            "--managed",
            help="Drain, restart and re-plan: with --out in this process, with --kafka by the server.",
        ),
    ] = False,
    plan: Annotated[
        Path | None, typer.Option(help="Output of `laggard plan --json`: connections take its paths.")
    ] = None,
    config: ConfigOption = None,
    seed: Annotated[int | None, typer.Option(help="The same seed gives the same telemetry.")] = None,
    nodes: Annotated[int | None, typer.Option(help="Nodes in the cluster.")] = None,
    steps: Annotated[int | None, typer.Option(help="Steps of each job.")] = None,
    show_list: Annotated[bool, typer.Option("--list", help="List the built-in scenarios.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Emulate a cluster, and write its telemetry with the ground truth, or send it to Kafka.

    Example: laggard simulate mixed --out run/ --seed 7
    """
    from laggard.api.simulate import run_managed, run_scenario
    from laggard.schema.config import load_config
    from laggard.sim import built_in_scenarios, load_scenario

    if show_list:
        _print_list(built_in_scenarios(), as_json)
        return
    if scenario is None:
        raise LaggardError("give a SCENARIO: a TOML file, or a name from `laggard simulate --list`")
    if not kafka and (speed is not None or unique_jobs):
        raise LaggardError("--speed and --unique-jobs go with --kafka")
    if speed is not None and not speed >= _SLOWEST:
        raise LaggardError(f"--speed must be at least {_SLOWEST}")
    chosen = load_scenario(scenario, seed, nodes, steps).following(plan)
    if kafka and out is None:
        from laggard.kafka.broker import Broker
        from laggard.service.emulator_feed import emulated_batches
        from laggard.service.managed.emulator_side import obey_server

        broker = Broker(kafka, topic, load_config(config).kafka)
        if managed:
            start_logging()
            with publishing(broker, as_json) as publisher:
                obey_server(broker, publisher, chosen, speed, unique_jobs)
        else:
            send_and_report(broker, emulated_batches(chosen, speed, unique_jobs), as_json)
        return
    if kafka or out is None:
        raise LaggardError("say where to write: either --out DIR or --kafka B")
    with progress_bar() as on_progress:
        if managed:
            recording = run_managed(chosen, out, load_config(config), on_progress)
        else:
            recording = run_scenario(chosen, out, on_progress)
    _print_recording(recording, as_json)


def _print_list(scenarios: dict[str, str], as_json: bool) -> None:
    if as_json:
        print_json({"scenarios": [{"name": name, "description": text} for name, text in scenarios.items()]})
    else:
        print_table(["scenario", "what happens"], scenarios.items())


def _print_recording(recording: "Recording", as_json: bool) -> None:
    if as_json:
        sizes = {"gpus": recording.gpus, "seconds": round(recording.seconds, 3), "rows": recording.rows}
        truth = [truth.public() for truth in recording.truth]
        managed = {
            "db": str(recording.db),
            "log": [*map(asdict, recording.log)],
            "paces": [*map(asdict, recording.paces)],
            "notes": recording.notes,
        }
        print_json(
            {"path": str(recording.path), **sizes, "truth": truth, **(managed if recording.db else {})}
        )
        return
    print(plain(f"{emulated(recording)} in {recording.path}.\n"))
    if recording.truth:
        print_table(["job", "injected", "where", "steps"], map(truth_cells, recording.truth))
        print()
    if recording.db:
        print_log(recording.log)
        print()
        print_paces(recording.paces)
        if recording.notes:
            print(plain("\n".join(["", *(f"Not mended: {note}" for note in recording.notes)])))
            print("For a run that mends its faults: laggard demo")
        print(plain(f"\nFor its charts: {shlex.join(['laggard', 'report', '--db', str(recording.db)])}"))
        return
    print(plain(f"To diagnose it: {shlex.join(['laggard', 'replay', str(recording.path)])}"))


def emulated(recording: "Recording") -> str:
    seconds = recording.seconds
    length = f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:,.0f} minutes"
    return f"Emulated {recording.gpus:,} GPUs for {length}: {sum(recording.rows.values()):,} rows"


def truth_cells(truth: "Truth") -> list[str]:
    """Job, what, where and when."""
    from laggard.schema.wording import rank_list

    what = (
        truth.kind
        + (f", {truth.cause}" if truth.cause else "")
        + (f", {truth.factor:.3g}x" if truth.factor else "")
    )
    where = " ".join(filter(None, [truth.node, rank_list(truth.ranks) if truth.ranks else ""]))
    if truth.links:
        more = len(truth.links) - _LINKS_SHOWN
        where = ", ".join(truth.links[:_LINKS_SHOWN]) + (f" and {more} more" if more > 0 else "")
    last = "" if truth.last_step is None else truth.last_step
    return [truth.job, what, where or "nobody", f"{truth.first_step or 0}-{last}"]


def register(app: typer.Typer) -> None:
    app.command()(simulate)
