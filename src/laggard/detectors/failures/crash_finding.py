"""Turns a job's first death into a finding, and weighs whose fault it was."""

from collections import Counter
from dataclasses import dataclass, replace

import polars as pl

from laggard.detectors import wording
from laggard.detectors.failures.crashes import Crashes
from laggard.detectors.failures.signs import Signs
from laggard.schema.attribution import Observations, attribute, with_attribution
from laggard.schema.exit_reasons import Reason, brief
from laggard.schema.findings import Cause, Evidence, Finding, timestamp
from laggard.schema.restarts import OWN_ERROR_ADVICE, is_transient
from laggard.schema.wording import counted, listed

_CAUSES: dict[Reason, Cause] = {"gpu_hardware": "gpu", "out_of_memory": "software", "software": "software"}
_ADVICE: dict[Reason, str] = {
    "node_failure": "Look at the node's console and at the scheduler's log.",
    "gpu_hardware": "Run dcgmi diag on the node.",
    "cuda": "Look for an Xid in the node's kernel log. If the rank fails elsewhere too, it is the code.",
    "network": "Check the links of these nodes (ibstat) and their kernel logs.",
    "killed": "Look in that node's kernel log for the out-of-memory killer or a reboot.",
    "terminated": "Find what sent the signal: a launcher, an eviction or a person.",
    "peer_lost": "Look for the rank that ended first, in the output of the other nodes.",
    "collective_timeout": "Collect the output or the Flight Recorder dumps of every rank.",
    "out_of_memory": "Nothing points to the hardware: use less memory.",
}
_MAY_BE_HARDWARE = ("gpu_hardware", "cuda", "network", "killed", "peer_lost", "collective_timeout")


@dataclass(frozen=True)
class Death:
    ranks: list[int]
    reason: Reason
    time_ns: int | None
    message: str = ""
    """The error, if they left one. For an inferred death, what it is inferred from."""
    inferred: bool = False
    """The ranks only fell silent."""
    node: str | None = None
    """Where it happened, or the peer that was lost, if no rank is known."""

    @classmethod
    def of(cls, events: pl.DataFrame) -> "Death":
        first = events.row(0, named=True)
        ranks, message = sorted(set(events["rank"].drop_nulls())), brief(first["message"] or "")
        return cls(ranks, first["reason"], first["time_ns"], message, node=None if ranks else first["node"])


def crash_finding(death: Death, crashes: Crashes, signs: Signs) -> Finding:
    if death.reason == "mismatch":
        return _mismatch(death)
    if death.reason in ("software", "out_of_memory") and "CUDA error" not in death.message:
        # A job often fails at its start, when no step can yet show that an old fault is over.
        signs = replace(signs, undated=False)
    layout, ranks = signs.layout, death.ranks
    if not ranks and death.reason in _MAY_BE_HARDWARE:
        ranks = signs.ranks_of_faulty_node()
    on_one_node = len(layout.by_place(ranks)) == 1
    seen = signs.observations("crash", ranks) if on_one_node else Observations(symptom="crash")
    seen = _with_error(seen, death)
    nodes, fault = layout.nodes_of(ranks), signs.fault_of(ranks) if on_one_node else None
    if (named := _named_nodes(crashes, death)) and not fault:
        nodes, ranks = list(named), [rank for rank in ranks if layout.nodes[rank] in named]
        if death.reason == "network":
            seen = replace(seen, named_by_peers=counted(max(named.values()), "error"))
    elif death.node and not nodes:
        nodes = [death.node]
        if death.reason == "peer_lost":
            seen = replace(seen, named_by_peers="they lost their connections to it")
    attribution = attribute(seen)
    if len(nodes) > 1 and attribution.conclusive and not named:
        # Hardware does not fail on several nodes at once, and the errors do not say which came first.
        attribution = replace(attribution, points_at="neither", conclusive=False)

    cause = fault.cause if fault else _CAUSES.get(death.reason, "unknown")
    has_lead = bool(seen.ambiguous_error or seen.named_by_peers) and attribution.points_at == "neither"
    others = len(crashes.ranks_that("crashed").difference(death.ranks))
    finding = Finding(
        kind="rank_crash",
        cause="software" if attribution.points_at == "job" else cause,
        ranks=ranks,
        devices=layout.gpu_names(ranks) if cause == "gpu" else [],
        inferred=death.inferred,
        started_at=timestamp(death.time_ns),
        detected_at=timestamp(death.time_ns),
        action="restart_now" if attribution.conclusive or has_lead else "none",
        summary=f"{_what_happened(death, signs, nodes, others)}{f'; {fault.text}' if fault else ''}.",
        evidence=Evidence(
            facts=[f"{counted(others, 'other rank')} then died too."] if others else [],
            advice=_ADVICE.get("gpu_hardware" if cause == "gpu" else death.reason)
            or OWN_ERROR_ADVICE[is_transient(death.message)],
        ),
    )
    return with_attribution(finding, attribution, nodes[: wording.LISTED])


def _mismatch(death: Death) -> Finding:
    return Finding(
        kind="collective_mismatch",
        cause="software",
        started_at=timestamp(death.time_ns),
        summary=f"Ranks made different calls: {death.message}. This is a bug in the job.",
        evidence=Evidence(
            advice="Make every rank issue the same collectives, with tensors of the same size."
        ),
    )


def _with_error(seen: Observations, death: Death) -> Observations:
    if death.reason == "node_failure":
        return replace(seen, scheduler_report=death.message or "node failure")
    if death.reason == "gpu_hardware":
        return replace(seen, hardware_error=seen.hardware_error or death.message or "a GPU error")
    if death.reason in ("cuda", "network") and not seen.own_error:
        return replace(seen, ambiguous_error=death.message or f"a {death.reason} error")
    if death.reason in ("software", "out_of_memory") and not death.inferred:
        return replace(seen, own_error=death.message or death.reason.replace("_", " "))
    return seen


def _named_nodes(crashes: Crashes, death: Death) -> dict[str, int]:
    """The nodes that the scheduler names, or that most of the network errors do, and how often."""
    if death.reason not in ("node_failure", "network"):
        return {}
    counts = Counter(crashes.with_reason(death.reason)["node"].drop_nulls())
    most = max(counts.values(), default=0) if death.reason == "network" else 0
    return {node: count for node, count in sorted(counts.items()) if count >= most}


def _what_happened(death: Death, signs: Signs, nodes: list[str], others: int) -> str:
    if death.reason == "node_failure":
        failed = listed(nodes, 4) or "a node"
        return f"The scheduler reports that {failed} failed{f': {death.message}' if death.message else ''}"
    who = wording.rank_list(death.ranks).capitalize() if death.ranks else "The job"
    if hosts := signs.layout.nodes_of(death.ranks):
        who += f" on {listed(hosts, 4)}"
    elif death.reason == "network" and nodes:
        way = "to or from" if len(nodes) == 1 else "between"
        return f"Connections {way} {listed(nodes, 4)} failed: {death.message}"
    elif death.reason == "peer_lost":
        who = f"The job lost {f'its connections to {death.node}' if death.node else 'a rank'} and"
    elif death.node:
        who = f"A process on {death.node}"
    if death.inferred:
        return f"{who} vanished without a word, and {death.message}"
    return f"{who} died{' first' if others else ''}: {death.message or 'it left no message'}"
