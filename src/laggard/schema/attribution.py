"""Decides whether the evidence about some ranks points at their machine, at the job, or at neither.

Waiting shows which ranks hold a job up. It does not show that their machine is bad, so slowdowns, hangs and
crashes all ask `attribute` before they blame a node.
"""

from dataclasses import dataclass, replace
from typing import Literal

from laggard.schema.findings import Attribution, Finding

Symptom = Literal["slowdown", "hang", "crash"]


@dataclass(frozen=True, kw_only=True)
class Observations:
    """What is known about the ranks of one node. Each text is a short phrase, or empty."""

    symptom: Symptom
    doubt: str = ""
    """Why the symptom is too weak to blame anything on. The node is then at most a suspect."""

    # Against the node.
    hardware_error: str = ""
    """A fatal Xid or a hardware error from that time: `Xid 79 on n1/gpu0`."""
    throttling: str = ""
    """`91 C, clock 1200 MHz against 1980`. It explains only a slowdown."""
    bad_link: str = ""
    """`n1/nic0 is down`."""
    node_silent: bool = False
    """Every process on the node fell silent at once, and there are at least two."""
    agent_silent: bool = False
    """Those include the agent, which is no part of the job."""
    scheduler_report: str = ""
    """The scheduler's own words, where they name this node as failed."""

    # Leads, which make the node a suspect.
    odd_counters: str = ""
    """Counters that differ from the peers' and state no fault: `GPU busy 60% of the time against 95%`."""
    named_by_peers: str = ""
    """`3 hosts exhausted their retries to it`."""
    ambiguous_error: str = ""
    """An error that hardware and programs both cause: `CUDA error: unspecified launch failure`."""

    # For the job.
    own_error: str = ""
    stack_differs: str = ""
    """Where the rank is and its peers are not: `save (train.py:88)`."""
    phase: str = ""
    """A labelled phase other than `train`."""
    shared_storage: str = ""
    """Who else waits for storage at the same time: `4 other nodes`."""
    earlier_node: str = ""
    """Another node on which the same rank went wrong in the same way."""
    first_or_last: bool = False
    """The ranks include the job's first or last, which do its chores, such as logging and saving."""

    # These rule out a chore.
    same_stack: bool = False
    """Stacks show the rank in the same code as its peers."""
    whole_node: bool = False
    """The node has several ranks, and all are affected alike."""


def attribute(seen: Observations) -> Attribution:
    """Hardware evidence comes first, then whatever in the job explains the symptom."""
    for_job, leads = _for_the_job(seen), _leads(seen)
    against = _against_the_node(seen)
    if seen.node_silent:
        # A checkpoint can block all of a job's processes on a healthy node.
        is_explained = bool(for_job) and not seen.agent_silent
        (leads if is_explained else against).append("Every process on the node fell silent at once.")
    chores = "It is the job's first or last rank, which often logs, saves or reads for the others."
    if seen.doubt:
        reasons = [*for_job, *[chores] * seen.first_or_last, *against, *leads, f"{seen.doubt}."]
        return Attribution("job" if for_job and not (against or leads) else "neither", reasons)
    if against:
        return Attribution("machine", [*against, *leads], conclusive=True)
    if for_job:
        return Attribution("neither" if leads else "job", [*for_job, *leads])
    if seen.symptom == "crash":
        return Attribution("neither", leads or ["It left no error of its own, and no hardware reported one."])
    if seen.first_or_last and not (seen.same_stack or seen.whole_node or seen.odd_counters):
        return Attribution("neither", [chores, *leads])
    return Attribution("machine", [_unexplained(seen), *leads])


def with_attribution(finding: Finding, attribution: Attribution, nodes: list[str]) -> Finding:
    """Makes `nodes` the finding's blamed nodes, its suspects or neither, and gives it the reasons."""
    suspects = nodes if attribution.points_at == "neither" else []
    return replace(
        finding,
        nodes=nodes if attribution.points_at == "machine" else [],
        suspects=list(dict.fromkeys([*suspects, *finding.suspects])),
        evidence=replace(finding.evidence, attribution=attribution),
    )


def _against_the_node(seen: Observations) -> list[str]:
    return _sentences(
        ("Its hardware reported an error at that time: {}", seen.hardware_error),
        ("It is throttled: {}", seen.throttling if seen.symptom == "slowdown" else ""),
        ("Its link failed: {}", seen.bad_link),
        ("The scheduler reports that the node failed: {}", seen.scheduler_report),
    )


def _leads(seen: Observations) -> list[str]:
    return _sentences(
        ("Its counters stand out: {}", seen.odd_counters),
        ("Its peers' errors name it: {}", seen.named_by_peers),
        ("Both hardware and programs cause this error: {}", seen.ambiguous_error),
    )


def _for_the_job(seen: Observations) -> list[str]:
    return _sentences(
        ("It failed with an error of its own: {}", seen.own_error),
        ("It is in {}, where its peers are not", seen.stack_differs),
        ("The job says that it is in its {} phase", seen.phase),
        ("Others wait for storage at the same time: {}", seen.shared_storage),
        ("The same rank went wrong in the same way on {}", seen.earlier_node),
    )


def _unexplained(seen: Observations) -> str:
    who = "Every rank of the node" if seen.whole_node else "It"
    work = "runs the same code as its peers" if seen.same_stack else "has the same work as its peers"
    outcome = "is slower at it" if seen.symptom == "slowdown" else "has stopped"
    return f"{who} {work} and {outcome}, and nothing in the job explains that."


def _sentences(*forms: tuple[str, str]) -> list[str]:
    return [form.format(detail.rstrip(".")) + "." for form, detail in forms if detail]
