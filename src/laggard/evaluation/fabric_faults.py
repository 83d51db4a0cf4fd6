"""Scores the faults that belong to no node: a link, a switch, or congestion."""

from collections.abc import Iterable
from typing import Any

import polars as pl

from laggard.schema.findings import Finding
from laggard.schema.truth import Truth

SCHEMA = pl.Schema(
    {
        "detector": pl.String,
        "name": pl.String,
        **dict.fromkeys(("noticed", "located", "cause_right"), pl.Boolean),
    }
)


def outcomes(detector: str, truths: Iterable[Truth], findings: list[Finding]) -> pl.DataFrame:
    """A row for each such fault. It is noticed by a slow network that began no earlier and blames no node."""
    rows = []
    for truth in truths:
        if truth.kind != "network_slow" or truth.node or not truth.links:
            continue
        later = [
            one for one in findings if (one.detected_step or 0) >= (truth.first_step or 0) and not one.nodes
        ]
        naming = [one for one in later if set(one.links) & set(truth.links)]
        cause_right = any(one.cause == truth.cause for one in naming)
        rows.append((detector, _name(truth), bool(later), bool(naming), cause_right))
    return pl.DataFrame(rows, SCHEMA, orient="row")


def _name(truth: Truth) -> str:
    """A cable is two links, one each way."""
    return "switch" if len(truth.links) > 2 else truth.cause or "link"


def summarise(rows: pl.DataFrame) -> list[dict[str, Any]]:
    counts = rows.group_by("name").agg(pl.len().alias("faults"), pl.col(pl.Boolean).sum())
    return counts.sort("name").to_dicts()
