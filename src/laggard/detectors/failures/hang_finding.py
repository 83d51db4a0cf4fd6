"""Turns wait chains into findings: who hangs the job, or that the job itself is at fault."""

from dataclasses import replace

import numpy as np
import polars as pl

from laggard.detectors import wording
from laggard.detectors.failures.heartbeats import Standstill
from laggard.detectors.failures.signs import Signs
from laggard.detectors.failures.wait_chains import Chains
from laggard.detectors.signals.layout import Layout
from laggard.detectors.stacks.difference import StackDifference
from laggard.schema.attribution import Observations, attribute, with_attribution
from laggard.schema.findings import Attribution, Evidence, Finding
from laggard.schema.wording import listed

# Silence from more of the job than this says more about the telemetry than about the ranks.
_MOST_INFERRED = 0.25
# Comparing stacks takes a pass over all ranks, so it is done for only this many nodes.
_STACKS_COMPARED = 8


def hang_findings(
    chains: Chains, signs: Signs, stop: Standstill, finished: set[int]
) -> tuple[list[Finding], bool]:
    """The findings if this is a hang, and whether the evidence is such that no grace period is needed."""
    layout = signs.layout
    if chains.odd_calls and stop.late >= chains.odd_calls.keys():
        # The odd call came long after the job had stopped, as a signal handler's does.
        chains.roots = dict.fromkeys(chains.odd_calls, "held its peers up, and then made another call")
    elif chains.mismatches:
        return [_mismatch(chains, signs, f"Ranks made different calls: {chains.mismatches[0]}.")], False
    if left := sorted(finished & (chains.roots.keys() | chains.unheard.keys())):
        chains.mismatched = set(left)
        text = f"{wording.rank_list(left).capitalize()} finished and left while the others still wait."
        return [_mismatch(chains, signs, text)], not stop.phases

    involved = sorted(
        chains.roots.keys() | chains.unheard.keys() or {r for g in chains.stuck.values() for r in g}
    )
    everyone = sorted(chains.waiting | set(involved))
    unplugged = [r for r in everyone if layout.nic_name(r) in signs.bad_links] if signs.bad_links else []
    if (
        unplugged
        and len(layout.nodes_of(unplugged)) <= 2
        and (chains.stuck or set(unplugged) & set(involved))
    ):
        return [_network_hang(chains, signs, ranks) for ranks in layout.by_place(unplugged)], True

    culprits, inferred = _culprits(chains, signs, involved)
    places = layout.by_place(culprits)
    is_most_ranks = not inferred and len(culprits) > max(2, layout.size / 2)
    if is_most_ranks or len(places) > max(2, np.unique(layout.host).size / 2):
        # Most of the job is outside any collective: a few went ahead, and no hardware fails that way.
        chains.mismatched = chains.waiting
        text = "A few ranks wait in a call that most of the job never makes."
        return [_mismatch(chains, signs, text)], False
    if culprits:
        found, conclusive = [], False
        for index, ranks in enumerate(places):
            stacks = signs.stacks(ranks) if index < _STACKS_COMPARED else StackDifference()
            attribution = attribute(_observations(chains, signs, stop, ranks, stacks))
            finding = _rank_hang(chains, signs, ranks, culprits[ranks[0]], inferred, attribution)
            stacks.add_to(finding)
            if stacks.differs and not attribution.conclusive:
                finding.evidence.advice = f"Find what it waits for in {stacks.place}."
            found.append(finding)
            conclusive |= attribution.conclusive
        return found, conclusive
    if chains.stuck and not chains.unheard:
        return [_network_hang(chains, signs, _dried_up(signs, layout))], False
    return [], False


def phase_of(stop: Standstill, ranks: list[int]) -> str:
    """The labelled phase that these ranks are in. Silent ranks, or none, get the phase that others report."""
    if ranks and not stop.silent.intersection(ranks):
        return min((stop.phases[rank] for rank in ranks if rank in stop.phases), default="")
    return min(stop.phases.values(), default="")


def _culprits(chains: Chains, signs: Signs, involved: list[int]) -> tuple[dict[int, str], bool]:
    """The ranks that hold the job up and why, and whether that is inferred from their silence."""
    layout = signs.layout
    if chains.roots:
        return chains.roots, False
    if 0 < len(layout.by_place(chains.unheard)) <= max(1, _MOST_INFERRED * np.unique(layout.host).size):
        return chains.unheard, True
    hit = (rank for ranks in layout.by_place(involved) if signs.fault_of(ranks) for rank in ranks)
    faulty = [rank for rank in hit if signs.fault_of([rank])]
    return dict.fromkeys(faulty, "has enqueued work that never runs"), False


def _observations(
    chains: Chains, signs: Signs, stop: Standstill, ranks: list[int], stacks: StackDifference
) -> Observations:
    layout = signs.layout
    on_the_node = layout.ranks_on.get(layout.nodes[ranks[0]] or "", [])
    outside = set(ranks) - chains.inside
    seen = signs.observations("hang", ranks)
    if seen.node_silent and stacks.groups and stacks.groups[0].count < len(ranks):
        # A dead node's last stacks are wherever its ranks happened to be. What blocks them all is one place.
        stacks = StackDifference()
    return replace(
        seen,
        stack_differs=stacks.place if stacks.differs else chains.odd_calls.get(ranks[0], ""),
        same_stack=stacks.same,
        phase=phase_of(stop, ranks),
        first_or_last=bool(outside & {0, layout.size - 1}),
        whole_node=len(ranks) > 1 and ranks == on_the_node,
    )


def _evidence(chains: Chains, ranks: list[int], advice: str, facts: list[str]) -> Evidence:
    waiting = sorted(chains.waiting.difference(ranks))
    chain = chains.leading_to(ranks)
    return Evidence(
        facts, waiting=waiting[: wording.LISTED], waiting_count=len(waiting), chain=chain, advice=advice
    )


def _rank_hang(
    chains: Chains, signs: Signs, ranks: list[int], why: str, inferred: bool, attribution: Attribution
) -> Finding:
    layout, fault = signs.layout, signs.fault_of(ranks)
    who = wording.culprit(layout, ranks)
    summary = f"{who} sent nothing, and {why}" if inferred else f"{who} {why}"
    facts = [] if inferred else ["It waits for nobody, so the wait chains end here."]
    if signs.stop and signs.stop.silent.intersection(ranks):
        facts.append("Its heartbeat stopped when the job did.")
    advice = (
        "Look at the node's kernel log."
        if attribution.conclusive
        else "Look at its stack (py-spy dump). If the same rank hangs on another node, it is the code."
    )
    finding = Finding(
        kind="rank_hang",
        cause=fault.cause if fault else "unknown",
        ranks=ranks,
        devices=layout.gpu_names(ranks),
        inferred=inferred,
        confidence=0.99 if fault else 0.7 if inferred else 0.95,
        action="restart_now",
        summary=f"{summary}; {fault.text}." if fault else f"{summary}.",
        evidence=_evidence(chains, ranks, advice, facts),
    )
    return with_attribution(finding, attribution, layout.nodes_of(ranks))


def _network_hang(chains: Chains, signs: Signs, ranks: list[int]) -> Finding:
    layout = signs.layout
    # Groups queued behind the stuck one look the same, so those whose members wait nowhere else lead.
    groups = sorted(chains.stuck, key=lambda name: (len(layout.nodes_of(chains.stuck[name])) == 1, name))
    groups = [name for name in groups if set(ranks) & set(chains.stuck[name])] or groups
    summary = (
        f"All members entered, and nothing finishes, in group {listed(groups, 3)}"
        if groups
        else "The job hangs"
    )
    if not ranks:
        members = {rank for name in groups for rank in chains.stuck[name]}
        advice = "Look in these nodes' kernel logs for an Xid, and check their links (ibstat)."
        finding = Finding(
            kind="network_hang",
            suspects=layout.places(members)[: wording.LISTED],
            confidence=0.8,
            action="restart_now",
            summary=f"{summary}. A GPU that is stuck in a kernel and a broken link both look like this.",
            evidence=_evidence(chains, [], advice, []),
        )
        signs.stacks([]).add_to(finding)
        return finding
    nics = [name for name in dict.fromkeys(map(layout.nic_name, ranks)) if "/" in name]
    bad = next((nic for nic in nics if nic in signs.bad_links), None)
    sign = (
        f"{bad} is {signs.bad_links[bad].removeprefix('link ')}"
        if bad
        else f"the bytes of {layout.nic_name(ranks[0])} stopped first"
    )
    finding = Finding(
        kind="network_hang",
        cause="nic",
        ranks=ranks,
        devices=nics,
        confidence=0.99 if bad else 0.8,
        action="restart_now",
        summary=f"{summary}; {sign}.",
        evidence=_evidence(chains, ranks, "Check the node's links (ibstat) and its kernel log.", []),
    )
    attribution = attribute(Observations(symptom="hang", bad_link=sign))
    return with_attribution(finding, attribution, layout.nodes_of(ranks))


def _dried_up(signs: Signs, layout: Layout) -> list[int]:
    """The ranks of the one NIC whose connections got less far into the step than all the others."""
    if signs.transfers.is_empty() or signs.connections.is_empty():
        return []
    pair = ["src_rank", "dst_rank"]
    moved = signs.transfers.group_by(pair).agg(moved=pl.col("bytes").sum())
    usual = signs.connections.group_by(pair).agg(pl.col("bytes").sum())
    rows = usual.join(moved, on=pair, how="left").with_columns(
        share=pl.col("moved").fill_null(0) / pl.col("bytes")
    )
    share = rows["share"].to_numpy()
    least = rows.filter(share <= share.min() + 0.01)
    ends = [{layout.nic[src], layout.nic[dst]} for src, dst in least.select(pair).iter_rows()]
    common = set.intersection(*ends) if least.height < rows.height / 2 else set()
    return np.flatnonzero(layout.nic == common.pop()).tolist() if len(common) == 1 else []


def _mismatch(chains: Chains, signs: Signs, text: str) -> Finding:
    finding = Finding(
        kind="collective_mismatch",
        cause="software",
        suspects=[f"rank {rank}" for rank in sorted(chains.mismatched)[: wording.LISTED]],
        summary=f"{text} This is a bug in the job.",
        evidence=_evidence(
            chains, [], "Make every rank issue the same collectives in the same order.", chains.mismatches[:8]
        ),
    )
    signs.stacks([]).add_to(finding)
    return finding
