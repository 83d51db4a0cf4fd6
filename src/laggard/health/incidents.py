"""Joins findings, across jobs, that point to something shared: a switch, the cooling, the storage."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from laggard.health.draft import Draft, stable_id
from laggard.health.evidence import began_s, is_fatal
from laggard.schema.config.policy import PolicyConfig
from laggard.schema.findings import Finding
from laggard.schema.node_health import Incident, Observation
from laggard.schema.wording import counted, listed


def track_incidents(draft: Draft, findings: Sequence[Finding], seen: Observation) -> set[str]:
    """Opens, widens and resolves incidents. Returns the ids of their findings, which take no node out."""
    by_id = {finding.id: finding for finding in findings}
    known = draft.memory.incidents
    groups = [{name for name in incident.findings if name in by_id} for incident in known]
    groups += [*_at_once(findings, seen, draft.policy), *_on_one_switch(findings)]
    incidents = []
    for group in _merged(groups):
        before = next((old for old in known if group.intersection(old.findings)), None)
        # Findings of one incident stay together, because the incident is itself one of the groups.
        incidents.append(_describe(draft, [by_id[name] for name in sorted(group)], before))
    for old in known:
        if all(old.id != incident.id for incident in incidents):
            draft.log("incident", f"over, or part of another: {old.summary}", alert=old.id, resolved=True)
    draft.memory.incidents = incidents
    return {name for incident in incidents for name in incident.findings}


def _describe(draft: Draft, findings: list[Finding], before: Incident | None) -> Incident:
    nodes = sorted({node for finding in findings for node in finding.nodes})
    jobs = sorted({finding.job for finding in findings})
    links = sorted({link for finding in findings for link in finding.links})
    parts = [counted(len(names), noun) for names, noun in ((nodes, "node"), (links, "link")) if names]
    summary = (
        f"{' and '.join(parts)} in {counted(len(jobs), 'job')} went wrong together: {listed(links or nodes)}"
    )
    ids = tuple(finding.id for finding in findings)
    incident = Incident(
        before.id if before else stable_id(ids),
        before.since_s if before else draft.now_s,
        summary,
        ids,
        tuple(jobs),
        tuple(nodes),
    )
    if before is None:
        advice = "Look for what they share; no node is drained for it."
        draft.log("incident", f"{summary}. {advice}", alert=incident.id)
    for finding in findings:
        for node in finding.nodes:
            if before is None or finding.id not in before.findings:
                reason = f"part of incident {incident.id[:8]}, so not drained: {finding.summary}"
                draft.log("shared", reason, node, job=finding.job, finding=finding.id)
    return incident


def _at_once(findings: Sequence[Finding], seen: Observation, policy: PolicyConfig) -> Iterator[set[str]]:
    families = defaultdict(list)
    for finding in sorted(findings, key=began_s):
        if finding.nodes or finding.links:
            families["fatal" if is_fatal(finding) else finding.kind].append(finding)
    for family, members in families.items():
        for burst in _bursts(members, policy.together_s):
            needed: float = policy.shared_nodes
            if family == "rank_slow":
                job_nodes = sum(seen.jobs[job].nodes for job in {one.job for one in burst} & seen.jobs.keys())
                needed = max(needed, policy.shared_compute_share * job_nodes)
            if len({node for finding in burst for node in finding.nodes}) >= needed:
                yield {finding.id for finding in burst}


def _bursts(findings: list[Finding], gap_s: float) -> list[list[Finding]]:
    bursts: list[list[Finding]] = []
    for finding in findings:
        if not bursts or began_s(finding) - began_s(bursts[-1][-1]) > gap_s:
            bursts.append([])
        bursts[-1].append(finding)
    return bursts


def _on_one_switch(findings: Sequence[Finding]) -> Iterator[set[str]]:
    """Within one job the detectors have already joined them."""
    by_switch = defaultdict(list)
    for finding in findings:
        for link in finding.links:
            for end in set(link.split(">")).difference(finding.nodes):
                by_switch[end].append(finding)
    for members in by_switch.values():
        # A finding that names its node may be that node's own cable.
        fabric = [finding for finding in members if not finding.nodes]
        if fabric and len({finding.job for finding in members}) > 1:
            yield {finding.id for finding in members}


def _merged(groups: list[set[str]]) -> list[set[str]]:
    merged: list[set[str]] = []
    for group in filter(None, groups):
        touching = [other for other in merged if other & group]
        merged = [other for other in merged if not other & group] + [group.union(*touching)]
    return merged
