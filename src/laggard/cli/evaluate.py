"""`laggard evaluate` and `laggard train`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from laggard.cli.common import (
    DEFAULT_DB,
    ConfigOption,
    DbOption,
    JsonFlag,
    ModelOption,
    print_json,
    print_table,
    progress_bar,
)
from laggard.schema.errors import LaggardError

Recordings = Annotated[
    list[Path] | None, typer.Argument(metavar="PATH", help="Folders of telemetry, each with a truth.jsonl.")
]


def register(app: typer.Typer) -> None:
    app.command()(evaluate)
    app.command()(train)


def evaluate(
    paths: Recordings = None,
    detector: Annotated[
        list[str] | None, typer.Option(help="A built-in name or module:Class; may be repeated. Default: all.")
    ] = None,
    suite: Annotated[int, typer.Option(help="Which built-in suite: 1 or 2.")] = 2,
    part: Annotated[
        str,
        typer.Option(
            help="test, quiet, fault-free, train or tune; in suite 2 also small, transfers or strange."
        ),
    ] = "test",
    jobs: Annotated[int | None, typer.Option(min=1, help="Only the first N jobs of the suite.")] = None,
    ablation: Annotated[
        bool, typer.Option("--ablation", help="Also score ours without each of its parts.")
    ] = False,
    scores: Annotated[
        Path | None, typer.Option(help="Write each node's scores to a .csv or .parquet file.")
    ] = None,
    write_suite: Annotated[
        Path | None, typer.Option(help="Only write the suite here, as recordings.")
    ] = None,
    db: DbOption = DEFAULT_DB,
    config: ConfigOption = None,
    model: ModelOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Score detectors against ground truth.

    With no folder, on the built-in emulated suite, which takes several minutes.

    Example: laggard evaluate --jobs 20 --detector default --detector nvidia-style
    """
    from laggard.api import evaluate as api
    from laggard.api import results
    from laggard.evaluation import cases, registry

    if scores and (scores.suffix not in (".csv", ".parquet") or not scores.parent.is_dir()):
        raise LaggardError(f"{scores}: give a name that ends in .csv or .parquet, in a folder that exists")
    with progress_bar() as on_progress:
        if write_suite:
            written = cases.write_suite(suite, part, jobs, write_suite, on_progress)
            print(f"Wrote {written} recordings to {write_suite}.")
            return
        names = [*(detector or registry.built_in_names()), *(registry.ABLATIONS if ablation else ())]
        evaluation = api.evaluate(
            paths or (),
            detectors=names,
            suite=suite,
            part=part,
            jobs=jobs,
            db=db,
            config=config,
            model=model,
            on_progress=on_progress,
        )
    if scores:
        results.write_frame(evaluation.nodes, scores)
    (print_json if as_json else _show)(evaluation.summary)


def _percent(value: float | None, digits: int = 1) -> str | None:
    return None if value is None else f"{value:.{digits}%}"


def _with_interval(each: dict[str, Any], key: str, digits: int) -> str | None:
    if each[key] is None:
        return None
    low, high = (100 * bound for bound in each[f"{key}_interval"])
    return f"{each[key]:.{digits}%} ({low:.{digits}f}-{high:.{digits}f})"


def _show(summary: dict[str, Any]) -> None:
    source = f"Emulated suite {summary['suite']}" if summary["suite"] else "Recordings"
    counts = "{runs} runs, {healthy_nodes:,} healthy and {unhealthy_nodes:,} unhealthy nodes".format(
        **summary
    )
    detectors = summary["detectors"]
    print_table(
        ["Detector", "FPR (95%)", "FNR (95%)", "FNR at our FPR", "Precision", "Delay", "Cause"],
        (
            [
                each["name"],
                _with_interval(each, "fpr", 2),
                _with_interval(each, "fnr", 1),
                _percent(each["fnr_at_default_fpr"]),
                _percent(each["precision_at_1_percent"], 0),
                each["median_delay_timed_steps"],
                _percent(each["cause_accuracy"], 0),
            ]
            for each in detectors
        ),
        f"{source}: {counts}",
    )
    print("Precision is for a fleet with 1% of its nodes unhealthy. Delay is the median, in timed steps.")
    first = detectors[0]
    for key, heading in (("recall_by_fault", "Fault"), ("recall_by_severity", "Slowdown")):
        if first[key]:
            print()
            rows = (
                first[key] if key == "recall_by_severity" else sorted(first[key], key=lambda row: row["name"])
            )
            print_table(
                [heading, "Nodes", f"Found by {first['name']}"],
                ([r["name"], r["nodes"], _percent(r["recall"])] for r in rows),
            )
    if first["fabric_faults"]:
        print()
        print_table(
            ["Fault in the fabric", "Faults", "Noticed", "Located", "Cause right"],
            (list(row.values()) for row in first["fabric_faults"]),
        )
    if first["healthy_suspected"] or first["missed_but_suspected"]:
        print(
            f"\nSuspects of {first['name']}, never blamed: {first['missed_but_suspected']} unhealthy"
            f" and {first['healthy_suspected']} healthy nodes."
        )
    if (rate := first["false_alarms_per_1000_node_days"]) is not None:
        days = first["fault_free_node_days"]
        print(
            f"\nFalse alarms of {first['name']} per 1,000 node-days: {rate:,.1f},"
            f" over {days:g} fault-free node-days."
        )


def train(
    out: Annotated[Path, typer.Option(help="The model file to write.")],
    paths: Recordings = None,
    db: Annotated[Path | None, typer.Option(help="Also learn from the labels in this database.")] = None,
    config: ConfigOption = None,
    model: Annotated[Path | None, typer.Option(help="Start from this model, not the shipped one.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Fit the classifier to your own labels.

    Example: laggard train labelled-runs/ --out ours-1.json
    """
    from laggard.api import train as api

    with progress_bar() as on_progress:
        done = api.train(paths or (), db, out, config, model, on_progress)
    if as_json:
        print_json(
            {"model": done.model.name, "slow": done.slow, "healthy": done.healthy, "refitted": done.refitted}
        )
        return
    how = "Fitted" if done.refitted else "Too few to fit afresh, so moved the base model towards"
    print(f"{how}{' to' * done.refitted} {done.slow} slow and {done.healthy} healthy examples.")
    if done.adapted.labels:
        print(f"Progressive validation: {done.adapted.text()}.")
    print(
        f"Wrote {done.model.name} to {out}. Use it with --model, after checking it with `laggard evaluate`."
    )
