"""Fits the classifier with scikit-learn."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression

from laggard.detectors.model import BIAS, Model, Weights
from laggard.detectors.model.online import Labelled
from laggard.detectors.slow_rank import counters
from laggard.evaluation.examples import ABOUT

_TREES = 300
_MIN_RUNS, _MIN_NODES = 5, 30
# After a node's first candidates the others are much alike, and one in this many is kept.
_FIRST_CANDIDATES, _THINNING = 12, 4
# Shares of the harmless examples that are repeated with misleading counters, and without their input timer.
_MISLEADING_COUNTERS, _UNTIMED_INPUT = 0.01, 0.15

# Monotonic constraints: more of these never makes a fault less likely, and more of those never more likely.
_FOR_FAULT = (
    *("margin", "z", "unexplained_z", "own_z", "scatter_z"),
    *("host_z", "level_z", "lately_z", "bounded_z", "excess"),
    *(f"{view}_{name}" for view in ("peers", "replica") for name in ("change", "host_change", "level")),
    *("length", "span", "slow_span", "current_span"),
    *("duty", "latest", "median", "quartile", "own_rise", "over_peers"),
    *("outside_burst_z", "outside_turn_z"),
    *("tokens", "throttled", "power", "clock_rise", "heat_rise", "power_rise"),
)
_AGAINST_FAULT = (
    *("end_rank", "replica_far", "replica_shaped", "input_elsewhere"),
    *("precedents", "precedent_share", "handover", "rival_16"),
)
# Every training job without roles has a heavy stage, so trees would doubt any fault in such a job.
_ONLY_IN_PATTERNS = ("knows_roles",)
_HARMLESS_FEATURES = (
    *("z", "excess", "height", "own_z", "scatter_z", "lately_z", "bounded_z", "length", "span", "duty"),
    *("current_span", "chronic", "replica_shaped", "end_rank", "crowd", "input", "precedents"),
)
_CAUSE_FEATURES = ("heat", "clock", "power", "idle", "whole_node", "height")


def enough_to_fit(examples: pl.DataFrame) -> bool:
    """With fewer, trees only learn the examples by heart."""
    is_fault = pl.col("label") == "fault"
    kinds = (examples.filter(chosen) for chosen in (is_fault, ~is_fault))
    return all(
        kind["run"].n_unique() >= _MIN_RUNS and kind.select("run", "node").n_unique() >= _MIN_NODES
        for kind in kinds
    )


def strongest(examples: pl.DataFrame, model: Model) -> pl.DataFrame:
    """Of each node's examples of a fault, and of its harmless ones, the one with the highest `log_odds`."""
    features = {name: examples[name].to_numpy() for name in examples.columns if name not in ABOUT}
    scored = examples.with_columns(log_odds=model.log_odds(features), faulty=pl.col("label") == "fault")
    best = scored.drop_nulls("label").sort("log_odds", descending=True, maintain_order=True)
    return best.unique(["run", "node", "faulty"], keep="first", maintain_order=True)


def as_labels(examples: pl.DataFrame, model: Model) -> list[Labelled]:
    """One for each node, as an operator would give them."""
    rows = strongest(examples, model).sort("run", "step", "node").drop(*ABOUT, "log_odds")
    return [Labelled(row, row.pop("faulty")) for row in rows.iter_rows(named=True)]


def fit(examples: pl.DataFrame, base: Model, left_out: Sequence[str] = ()) -> Model:
    """Gradient boosting (Friedman, 2001) for fault or not, and logistic regressions for the other classes."""
    place = pl.int_range(pl.len()).over("run", "node", "label")
    kept = examples.drop_nulls("label").filter((place < _FIRST_CANDIDATES) | (place % _THINNING == 0))
    rows = _with_harder_cases(kept)
    names = [name for name in rows.columns if name not in (*ABOUT, *_ONLY_IN_PATTERNS, *left_out)]
    boosted = HistGradientBoostingClassifier(
        max_iter=_TREES,
        max_leaf_nodes=12,
        max_features=0.2,
        max_bins=63,
        l2_regularization=1,
        monotonic_cst=[_direction(name) for name in names],
        early_stopping=False,
        random_state=0,
    )
    boosted.fit(rows.select(names).to_numpy(), (rows["label"] == "fault").to_numpy())
    harmless = _multinomial(kept.filter(pl.col("label") != "fault"), _HARMLESS_FEATURES, "label")
    return replace(
        base,
        alarm={},
        trees=trees_of(boosted, names),
        harmless=harmless or base.harmless,
        causes=_fit_causes(kept) or base.causes,
    )


def _direction(name: str) -> int:
    return -1 if name in _AGAINST_FAULT or name.startswith("like_") else int(name in _FOR_FAULT)


def _with_harder_cases(rows: pl.DataFrame) -> pl.DataFrame:
    """Real counters also stand out on sound GPUs, and the recorder cannot time every kind of data loader."""
    faults, harmless = rows.filter(label="fault"), rows.filter(pl.col("label") != "fault")
    misled = harmless.sample(fraction=_MISLEADING_COUNTERS, seed=0)
    misled = misled.with_columns(
        faults.select(counters.FEATURES).sample(misled.height, with_replacement=True, seed=0)
    )
    waiting = harmless.filter(pl.col("input") > 0.5, pl.col("input_elsewhere") > 0)
    untimed = waiting.sample(fraction=_UNTIMED_INPUT, seed=0).with_columns(
        pl.col("input", "input_elsewhere") * 0
    )
    return pl.concat([rows, misled, untimed])


def trees_of(boosted: HistGradientBoostingClassifier, names: Sequence[str]) -> list[str]:
    """scikit-learn has no public way to read these trees, so a test compares the predictions."""

    def words(nodes: Any, index: int) -> list[str]:
        node = nodes[index]
        if node["is_leaf"]:
            return [f"{node['value']:.4f}"]
        split = f"{names[node['feature_idx']]}<={node['num_threshold']:.5g}"
        return [split, *words(nodes, node["left"]), *words(nodes, node["right"])]

    prior = f"{boosted._baseline_prediction.item():.4f}"
    return [prior, *(" ".join(words(tree.nodes, 0)) for (tree,) in boosted._predictors)]


def _fit_causes(examples: pl.DataFrame) -> dict[Any, Weights]:
    """On the faults whose GPUs were sampled. A slow GPU that no counter shows is labelled `unknown`."""
    shown = examples.filter(pl.col("cause").is_in(["thermal", "power", "cpu", "gpu"]), pl.col("sampled") > 0)
    signs = pl.col("heat", "clock", "power", "idle").clip(0)
    return _multinomial(
        shown.with_columns(signs, pl.col("cause").replace("gpu", "unknown")), _CAUSE_FEATURES, "cause"
    )


def _multinomial(rows: pl.DataFrame, names: Sequence[str], target: str) -> dict[Any, Weights]:
    """Empty unless the rows hold three classes or more."""
    if rows[target].n_unique() < 3:
        return {}
    fitted = LogisticRegression(max_iter=1000).fit(rows.select(names).to_numpy(), rows[target].to_numpy())
    weights = np.column_stack([fitted.intercept_, fitted.coef_]).astype(float).round(4).tolist()
    return {
        label: dict(zip((BIAS, *names), row, strict=True))
        for label, row in zip(fitted.classes_.tolist(), weights, strict=True)
    }
