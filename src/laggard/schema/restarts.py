"""Whether a plain restart, with nothing changed and no node left out, is likely to help."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from laggard.schema.exit_reasons import CHAIN_LINK, Reason
from laggard.schema.findings import Finding, JobSummary
from laggard.schema.kinds import KINDS

Answer = Literal["yes", "without_nodes", "no", "unknown"]

# Errors of storage and other services, which pass by themselves.
_TRANSIENT = re.compile(
    r"(?i)time(d )?-?out|Connection ?(Error|reset|refused|aborted|closed)|EndpointConnection|IncompleteRead"
    r"|temporar(y|ily)|Stale file handle|Input/output error|Transport endpoint|Too Many Requests|SlowDown"
    r"|Service ?Unavailable|Bad Gateway|\b50[0234] Server Error|Address already in use|EADDRINUSE"
)
_BY_REASON: dict[Reason, bool] = {
    # The scheduler does not hand out a node that has failed.
    "node_failure": True,
    "network": True,
    "peer_lost": True,
    "cuda": True,
    "out_of_memory": False,
}
# For an error of the job's own, by whether a restart helps.
OWN_ERROR_ADVICE = {
    False: "Nothing points to the hardware: fix the error.",
    True: "Nothing points to the hardware, and this kind of error often passes by itself.",
}
ENDINGS: dict[str | None, tuple[Answer, str]] = {
    "time_limit": ("yes", "The job reached its time limit."),
    "preempted": ("yes", "The job was preempted."),
    "cancelled": ("no", "The job was cancelled."),
    "finished": ("no", "The job finished."),
}


def is_transient(message: str) -> bool:
    return bool(_TRANSIENT.search(message.partition(CHAIN_LINK)[0]))


def restart_helps(finding: Finding, reason: Reason | None, message: str) -> bool | None:
    """`reason` and `message` are those of the job's first error. None means that the logs cannot tell."""
    if finding.kind == "rank_crash" and reason == "node_failure":
        return True
    if finding.nodes or finding.kind == "collective_mismatch":
        return False
    if finding.kind == "rank_crash":
        if reason == "software":
            return is_transient(message)
        return _BY_REASON.get(reason) if reason else None
    if finding.kind == "rank_hang" and finding.ranks == [0]:
        # A chore that outlasts the timeout does so again.
        return None
    if KINDS[finding.kind].stops_job or finding.kind == "stall":
        return True
    if finding.kind == "hardware_warning" or finding.cause in ("workload", "software"):
        return False
    return None


def with_restart_answer(finding: Finding, helps: bool | None) -> Finding:
    """A site's own rule may overrule ours, and the advice must not contradict it."""
    evidence = finding.evidence
    if helps is not None and evidence.advice in OWN_ERROR_ADVICE.values():
        evidence = replace(evidence, advice=OWN_ERROR_ADVICE[helps])
    return replace(finding, restart_helps=helps, evidence=evidence)


def restart_sentence(finding: Finding) -> str:
    if finding.restart_helps and _suspected_nodes(finding):
        return "A plain restart may help, and one without the suspects is safer."
    if finding.restart_helps:
        return "A plain restart is likely to help."
    if finding.restart_helps is None:
        return "The logs cannot tell whether a plain restart would help." if finding.quotes else ""
    if finding.nodes or finding.kind == "hardware_warning":
        return "A plain restart may get the same node, and is unlikely to help."
    return "A plain restart is unlikely to help."


def _suspected_nodes(finding: Finding) -> list[str]:
    """Suspects that a lead points to, and not all the members of a group."""
    return finding.suspects if finding.evidence.attribution and finding.action == "restart_now" else []


@dataclass(frozen=True)
class RestartAdvice:
    answer: Answer
    why: str
    leave_out: list[str] = field(default_factory=list)


def restart_advice(job: JobSummary, findings: Sequence[Finding]) -> RestartAdvice:
    """For a requeue script. `findings` are those of this attempt."""
    standing = [finding for finding in findings if finding.status == "open"]
    stoppers = [each for each in standing if KINDS[each.kind].stops_job or each.kind == "stall"]
    if not stoppers or job.verdict not in ("failed", "hung"):
        return RestartAdvice(
            *ENDINGS.get(job.end_reason, ("unknown", "The logs do not show how the job ended."))
        )
    first = stoppers[0]
    if first.restart_helps is False and not first.nodes:
        return RestartAdvice("no", first.summary)
    if nodes := sorted({node for finding in stoppers for node in finding.nodes}):
        return RestartAdvice("without_nodes", first.summary, nodes)
    if first.restart_helps and (suspects := _suspected_nodes(first)):
        return RestartAdvice("without_nodes", first.summary, suspects)
    return RestartAdvice("yes" if first.restart_helps else "unknown", first.summary)
