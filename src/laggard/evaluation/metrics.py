"""Rates per node and run. An alarm before a node's fault began is a false positive; nothing is adjusted."""

from typing import Any

import numpy as np
import polars as pl

from laggard.detectors.stats.arrays import Floats

_RUN = ("recording", "job", "attempt")
_RESAMPLES = 2000
_PREVALENCE = 0.01
_SEVERITIES = (0.05, 0.10, 0.20, 0.50)
_CURVE_POINTS = 40


def summarise(nodes: pl.DataFrame, at_fpr: float | None) -> dict[str, Any]:
    """One detector's figures. `at_fpr` asks also for its misses at the threshold that gives that rate."""
    nodes = nodes.with_columns(found=pl.col("alarm_step").is_not_null())
    faulty, healthy = pl.col("unhealthy"), ~pl.col("unhealthy")
    by_run = (
        nodes.group_by(_RUN)
        .agg(
            false=pl.col("false_alarm").sum(),
            healthy=healthy.sum(),
            missed=(faulty & ~pl.col("found")).sum(),
            faulty=faulty.sum(),
            days=pl.col("seconds").sum() / 86_400,
        )
        .sort(_RUN)
    )
    fpr, fpr_interval = _rate(by_run["false"], by_run["healthy"])
    fnr, fnr_interval = _rate(by_run["missed"], by_run["faulty"])
    clean = by_run.filter(faulty=0)
    clean_days = float(clean["days"].sum())
    found = nodes.filter("found")
    told = found.filter("cause_shown", pl.col("cause").is_not_null())
    true_alarms = None if fnr is None else _PREVALENCE * (1 - fnr)
    return {
        "name": nodes["detector"][0],
        "fpr": fpr,
        "fnr": fnr,
        "fpr_interval": fpr_interval,
        "fnr_interval": fnr_interval,
        "false_positives": int(by_run["false"].sum()),
        "false_negatives": int(by_run["missed"].sum()),
        "precision_at_1_percent": true_alarms / (true_alarms + (1 - _PREVALENCE) * fpr)
        if true_alarms and fpr is not None
        else None,
        "false_alarms_per_1000_node_days": 1000 * int(clean["false"].sum()) / clean_days
        if clean_days
        else None,
        "fault_free_node_days": round(clean_days, 2),
        "median_delay_steps": (found["alarm_step"] - found["first_step"]).clip(0).median(),
        "median_delay_timed_steps": found["timed_delay"].median(),
        "healthy_suspected": nodes.filter(healthy, "suspected", ~pl.col("false_alarm")).height,
        "missed_but_suspected": nodes.filter(faulty, "suspected", ~pl.col("found")).height,
        "cause_accuracy": (told["cause"] == told["true_cause"]).mean(),
        "fnr_at_default_fpr": None if at_fpr is None or fnr is None else fnr_at(nodes, at_fpr)[0],
        "recall_by_fault": _recall(
            nodes, pl.concat_str("fault", "true_cause", separator="/", ignore_nulls=True)
        ),
        "recall_by_severity": _recall(nodes.sort("factor"), _severity()),
        "curve": _curve(nodes),
    }


def _rate(events: pl.Series, trials: pl.Series) -> tuple[float | None, list[float] | None]:
    """With a 95% percentile bootstrap interval (Efron, 1979) over runs, as a run's nodes are correlated."""
    hits, totals = events.to_numpy(), trials.to_numpy()
    if not totals.sum():
        return None, None
    picks = np.random.default_rng(0).integers(hits.size, size=(_RESAMPLES, hits.size))
    rates = np.minimum(hits[picks].sum(axis=1) / np.maximum(totals[picks].sum(axis=1), 1), 1)
    low, high = np.quantile(rates, [0.025, 0.975]).tolist()
    if not hits.sum():
        # With no events the bootstrap has no width, so the rule of three gives the upper limit.
        high = min(1.0, 3 / int(totals.sum()))
    return min(1.0, float(hits.sum() / totals.sum())), [low, high]


def _severity() -> pl.Expr:
    slowdown, label = (pl.col("factor") - 1).round(4), pl.lit(f"{_SEVERITIES[-1]:.0%} or more")
    for low, high in reversed(list(zip((0.0, *_SEVERITIES), _SEVERITIES, strict=False))):
        label = pl.when(slowdown < high).then(pl.lit(f"{low:.0%} to {high:.0%}")).otherwise(label)
    return pl.when(slowdown.is_null()).then(pl.lit("not given")).otherwise(label)


def _recall(nodes: pl.DataFrame, label: pl.Expr) -> list[dict[str, Any]]:
    grouped = nodes.filter("unhealthy").group_by(name=label, maintain_order=True)
    return grouped.agg(nodes=pl.len(), recall=pl.col("found").mean()).to_dicts()


def _scores(nodes: pl.DataFrame) -> tuple[Floats, Floats, int]:
    """Scores while healthy, highest first; scores while faulty; and the number of healthy nodes."""
    while_healthy = np.sort(nodes["healthy_score"].drop_nulls().to_numpy())[::-1]
    while_faulty = nodes.filter("unhealthy")["faulty_score"].fill_null(-np.inf).to_numpy()
    return while_healthy, while_faulty, nodes.height - while_faulty.size


def fnr_at(nodes: pl.DataFrame, fpr: float) -> tuple[float, float]:
    """The fewest misses with at most this false positive rate, and the threshold that gives them."""
    while_healthy, while_faulty, healthy = _scores(nodes)
    allowed = int(fpr * healthy + 1e-9)
    bar = while_healthy[allowed] if allowed < while_healthy.size else -np.inf
    return float((while_faulty <= bar).mean()), float(np.nextafter(bar, np.inf))


def _curve(nodes: pl.DataFrame) -> list[dict[str, float]]:
    while_healthy, while_faulty, healthy = _scores(nodes)
    if not healthy or not while_faulty.size:
        return []
    counts = np.unique(np.geomspace(1, while_healthy.size + 1, _CURVE_POINTS).round().astype(int) - 1)
    return [
        {"fpr": n / healthy, "fnr": fnr_at(nodes, n / healthy)[0]} for n in counts.tolist() if n <= healthy
    ]
