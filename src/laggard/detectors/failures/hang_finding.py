"""Turns wait chains into findings: who hangs the job, or that the job itself is at fault."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from laggard.detectors import wording
from laggard.detectors.failures.wait_chains import Chains
from laggard.detectors.signals.layout import Layout, gpu_name
from laggard.schema.findings import Cause, Evidence, Finding
from laggard.schema.wording import listed

# Silence from more of the job than this says more about the telemetry than about the ranks.
_MOST_INFERRED = 0.25


@dataclass
class Signs:
    """Evidence from outside the heartbeats."""

    gpu_faults: dict[str, str]
    dead_nics: dict[str, str]
    transfers: pl.DataFrame
    """Of the step that does not end."""
    connections: pl.DataFrame
    """`src_rank`, `dst_rank` and the usual `bytes` of a step."""
    silent: set[int]
    exited: set[int]

    def fault_of(self, layout: Layout, ranks: list[int]) -> tuple[Cause, str, str] | None:
        """The cause, the device and the event, if the ranks' own hardware reported one."""
        for rank in ranks:
            for device in (*layout.gpu_names([rank]), gpu_name(layout.nodes[rank], None)):
                if device in self.gpu_faults:
                    return "gpu", device, self.gpu_faults[device]
            if layout.gpus[rank] is None:
                for device, text in self.gpu_faults.items():
                    if device.rsplit("/", 1)[0] == layout.nodes[rank]:
                        return "gpu", device, text
            if (nic := layout.nic_name(rank)) in self.dead_nics:
                return "nic", nic, self.dead_nics[nic]
        return None


def hang_findings(chains: Chains, signs: Signs, layout: Layout) -> tuple[list[Finding], bool]:
    """The findings if this is a hang, and whether the evidence is such that no grace period is needed."""
    if chains.mismatches:
        return [_mismatch(chains, layout, f"Ranks made different calls: {chains.mismatches[0]}.")], False
    if left := sorted(signs.exited & (chains.roots.keys() | chains.unheard.keys())):
        chains.mismatched = set(left)
        text = f"{wording.rank_list(left).capitalize()} finished and left while the others still wait."
        return [_mismatch(chains, layout, text)], True

    involved = sorted(
        chains.roots.keys() | chains.unheard.keys() or {r for g in chains.stuck.values() for r in g}
    )
    hit = [ranks for ranks in layout.by_place(involved) if signs.fault_of(layout, ranks)]
    everyone = sorted(chains.waiting | set(involved))
    unplugged = [r for r in everyone if layout.nic_name(r) in signs.dead_nics] if signs.dead_nics else []
    if (
        unplugged
        and len(layout.nodes_of(unplugged)) <= 2
        and (chains.stuck or set(unplugged) & set(involved))
    ):
        return [_network_hang(chains, signs, layout, ranks) for ranks in layout.by_place(unplugged)], True

    culprits, inferred = chains.roots, False
    if not culprits and len(layout.by_place(chains.unheard)) <= max(
        1, _MOST_INFERRED * np.unique(layout.host).size
    ):
        culprits, inferred = chains.unheard, True
    if not culprits and hit:
        faulty = (rank for ranks in hit for rank in ranks if signs.fault_of(layout, [rank]))
        culprits, inferred = dict.fromkeys(faulty, "has enqueued work that never runs"), False
    if len(layout.by_place(culprits)) > max(2, np.unique(layout.host).size / 2):
        # Most of the job is outside any collective: a few went ahead, and no hardware fails that way.
        chains.mismatched = chains.waiting
        return [
            _mismatch(chains, layout, "A few ranks wait in a call that most of the job never makes.")
        ], False
    if culprits:
        found = [
            _rank_hang(chains, signs, layout, r, culprits[r[0]], inferred) for r in layout.by_place(culprits)
        ]
        return found, bool(hit) or bool(signs.silent & culprits.keys())
    if chains.stuck and not chains.unheard:
        return [_network_hang(chains, signs, layout, _dried_up(signs, layout))], False
    return [], False


def _evidence(chains: Chains, ranks: list[int], advice: str, facts: list[str]) -> Evidence:
    waiting = sorted(chains.waiting.difference(ranks))
    chain = chains.leading_to(ranks)
    return Evidence(
        facts, waiting=waiting[: wording.LISTED], waiting_count=len(waiting), chain=chain, advice=advice
    )


def _rank_hang(
    chains: Chains, signs: Signs, layout: Layout, ranks: list[int], why: str, inferred: bool
) -> Finding:
    fault = signs.fault_of(layout, ranks)
    who = wording.culprit(layout, ranks)
    summary = f"{who} sent nothing, and {why}" if inferred else f"{who} {why}"
    facts = [] if inferred else ["It waits for nobody, so the wait chains end here."]
    if signs.silent.intersection(ranks):
        facts.append("Its heartbeat stopped when the job did.")
    advice = (
        "Look at its stack (py-spy dump) and the kernel log."
        " If the same rank hangs on another node, it is the code."
    )
    return Finding(
        kind="rank_hang",
        cause=fault[0] if fault else "unknown",
        nodes=layout.nodes_of(ranks),
        ranks=ranks,
        devices=layout.gpu_names(ranks),
        inferred=inferred,
        confidence=0.99 if fault else 0.7 if inferred else 0.95,
        action="restart_now",
        summary=f"{summary}; {fault[2]}." if fault else f"{summary}.",
        evidence=_evidence(chains, ranks, advice, facts),
    )


def _network_hang(chains: Chains, signs: Signs, layout: Layout, ranks: list[int]) -> Finding:
    # Groups queued behind the stuck one look the same, so those whose members wait nowhere else lead.
    groups = sorted(chains.stuck, key=lambda name: (len(layout.nodes_of(chains.stuck[name])) == 1, name))
    groups = [name for name in groups if set(ranks) & set(chains.stuck[name])] or groups
    summary = (
        f"All members entered, and nothing finishes, in {listed(groups, 3)}" if groups else "The job hangs"
    )
    nics = [name for name in dict.fromkeys(map(layout.nic_name, ranks)) if "/" in name]
    dead = [nic for nic in nics if nic in signs.dead_nics]
    if ranks:
        summary += (
            f"; {dead[0]} is down" if dead else f"; the bytes of {layout.nic_name(ranks[0])} stopped first"
        )
    members = {rank for name in groups for rank in chains.stuck[name]}
    return Finding(
        kind="network_hang",
        cause="nic" if ranks else "unknown",
        nodes=layout.nodes_of(ranks),
        ranks=ranks,
        devices=nics,
        suspects=[] if ranks else layout.places(members)[: wording.LISTED],
        confidence=0.99 if dead else 0.8,
        action="restart_now",
        summary=f"{summary}.",
        evidence=_evidence(
            chains, ranks, "Check the links of these nodes (ibstat) and their kernel logs.", []
        ),
    )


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


def _mismatch(chains: Chains, layout: Layout, text: str) -> Finding:
    return Finding(
        kind="collective_mismatch",
        cause="software",
        suspects=[f"rank {rank}" for rank in sorted(chains.mismatched)[: wording.LISTED]],
        summary=f"{text} This is a bug in the job; no node is at fault.",
        evidence=_evidence(
            chains, [], "Make every rank issue the same collectives in the same order.", chains.mismatches[:8]
        ),
    )
