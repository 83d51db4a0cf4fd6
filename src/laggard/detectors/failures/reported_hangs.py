"""Turns `waiting` events into findings: a log or NCCL's RAS says that the job hangs, and perhaps for whom."""

from dataclasses import replace

import polars as pl

from laggard.detectors import wording
from laggard.detectors.failures.signs import Signs
from laggard.schema.attribution import attribute, with_attribution
from laggard.schema.exit_reasons import brief
from laggard.schema.findings import Evidence, Finding
from laggard.schema.wording import rank_list

_STACK_ADVICE = "Look at its stack (py-spy dump). If the same rank hangs on another node, it is the code."
_DUMPS_ADVICE = "Collect the output or the Flight Recorder dumps of every rank."


def reported_hangs(waiting: pl.DataFrame, signs: Signs) -> list[Finding]:
    layout = signs.layout
    waiting = waiting.sort("time_ns")
    message = brief(waiting["message"][0] or "A collective timed out")
    named = waiting.filter(pl.col("peer").is_not_null() | pl.col("node").is_not_null())
    awaited = sorted(set(named["peer"].drop_nulls()))
    if len(awaited) > max(2, layout.size / 2) and "peer_lost" not in named["reason"]:
        return [_went_ahead(awaited, message)]
    by_place: dict[str, list[dict[str, object]]] = {}
    for row in named.iter_rows(named=True):
        by_place.setdefault(row["node"] or layout.place(row["peer"]), []).append(row)
    if by_place:
        return [_hung(pl.DataFrame(rows, schema=named.schema), signs) for rows in by_place.values()]
    if ranks := signs.ranks_of_faulty_node():
        return [_hung(waiting.head(1).with_columns(peer=pl.lit(ranks)).explode("peer"), signs)]
    summary = f"{message}. The logs do not show who held the job up."
    return [Finding(kind="stall", action="watch", summary=summary, evidence=Evidence(advice=_DUMPS_ADVICE))]


def _hung(events: pl.DataFrame, signs: Signs) -> Finding:
    """For the events that name the ranks of one node."""
    layout, first = signs.layout, events.row(0, named=True)
    ranks = sorted(set(events["peer"].drop_nulls()))
    nodes = layout.nodes_of(ranks) or ([first["node"]] if first["node"] else [])
    fault, inferred = signs.fault_of(ranks), first["reason"] is None
    # A chore keeps a rank out of a collective, and not from answering.
    may_be_a_chore = first["reason"] != "peer_lost" and bool({0, layout.size - 1}.intersection(ranks))
    attribution = attribute(replace(signs.observations("hang", ranks), first_or_last=may_be_a_chore))
    who = wording.culprit(layout, ranks) if ranks else f"A process on {nodes[0]}"
    what = "printed nothing while its peers timed out" if inferred else "holds the job up"
    message = brief(first["message"] or "a wait timed out")
    finding = Finding(
        kind="rank_hang",
        cause=fault.cause if fault else "unknown",
        ranks=ranks,
        devices=layout.gpu_names(ranks),
        inferred=inferred,
        confidence=0.99 if fault else 0.7 if inferred else 0.95,
        action="restart_now",
        summary=f"{who} {what}: {message}{f'; {fault.text}' if fault else ''}.",
        evidence=Evidence(advice="Look at the node's kernel log." if fault else _STACK_ADVICE),
    )
    return with_attribution(finding, attribution, nodes)


def _went_ahead(awaited: list[int], message: str) -> Finding:
    return Finding(
        kind="collective_mismatch",
        cause="software",
        summary=f"A few ranks wait in a call that {rank_list(awaited)} never make: {message}. "
        "This is a bug in the job.",
        evidence=Evidence(advice="Make every rank issue the same collectives in the same order."),
    )
