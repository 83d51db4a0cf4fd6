"""Findings in plain words, for every view of them."""

from collections.abc import Iterable, Sequence
from itertools import groupby, takewhile

from laggard.schema.findings import Finding, JobSummary
from laggard.schema.kinds import KINDS
from laggard.schema.time_use import Breakdown, LostTime

_SHOWN_SHARE = 0.005

_LISTED = 12
_FRAMES_SHOWN = 8


def title(finding: Finding) -> str:
    return KINDS[finding.kind].title


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[str], most: int = _LISTED) -> str:
    more = len(names) - most
    return ", ".join(names[:most]) + (f" and {more:,} more" if more > 0 else "")


def rank_runs(ordered: Sequence[int]) -> list[list[int]]:
    """Splits sorted ranks where they are not consecutive."""
    return [[rank for _, rank in run] for _, run in groupby(enumerate(ordered), lambda at: at[1] - at[0])]


def span(run: Sequence[int]) -> str:
    return f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0])


def rank_list(ranks: Iterable[int], count: int = 0, most: int = _LISTED) -> str:
    """`ranks 0-7, 12`. `count` is the whole number, where `ranks` is only the start."""
    ordered = sorted(set(ranks))
    runs = rank_runs(ordered)
    text = ", ".join(map(span, runs[:most]))
    count = max(count, len(ordered))
    if not ordered:
        return counted(count, "rank")
    more = count - sum(map(len, runs[:most]))
    return f"{'rank' if count == 1 else 'ranks'} {text}" + (f" and {more:,} more" if more else "")


def diverging_frames(stacks: Sequence[str]) -> list[list[str]]:
    """Folded stacks as lines, outermost first, without the outer frames that all of them share."""
    split = [stack.split(";") for stack in stacks]
    levels = zip(*(frames[:-1] for frames in split), strict=False)
    shared = len(list(takewhile(lambda level: len(set(level)) == 1, levels))) if len(split) > 1 else 0
    return [_without_middle(frames[shared:]) for frames in split]


def _without_middle(frames: list[str]) -> list[str]:
    left_out, half = len(frames) - _FRAMES_SHOWN, _FRAMES_SHOWN // 2
    return frames if left_out < 2 else [*frames[:half], f"({left_out} more)", *frames[-half:]]


def culprits(findings: Sequence[Finding]) -> str:
    """Whom the findings blame, or nothing."""
    nodes = sorted({node for finding in findings for node in finding.nodes})
    ranks = [rank for finding in findings for rank in finding.ranks]
    links = sorted({link for finding in findings for link in finding.links})
    if nodes:
        return listed(nodes) + (f" ({rank_list(ranks)})" if ranks else "")
    if ranks:
        return rank_list(ranks)
    if switches := sorted({name for finding in findings if finding.links for name in finding.devices}):
        return f"{'switch' if len(switches) == 1 else 'switches'} {listed(switches)}"
    return f"{'link' if len(links) == 1 else 'links'} {listed(links)}" if links else ""


def conclusion(finding: Finding) -> list[str]:
    """What the evidence points at, then the reasons. Empty for a finding that weighed none."""
    attribution = finding.evidence.attribution
    if attribution is None:
        return []
    headlines = {
        "machine": f"The machine ({listed(finding.nodes)})." if finding.nodes else "The machine.",
        "job": "The job.",
        "neither": "Neither the machine nor the job for certain.",
    }
    return [headlines[attribution.points_at], *attribution.reasons]


def cost(findings: Sequence[Finding]) -> str:
    """What one incident costs. Each finding has its share of the hours."""
    slowdown = max(finding.job_slowdown or 0 for finding in findings)
    hours = sum(finding.gpu_hours_lost or 0 for finding in findings)
    parts = [f"steps take {slowdown:.2f}x as long"] if slowdown >= 1.005 else []
    if hours > 0:
        amount = f"{hours:,.0f}" if hours >= 10 else f"{hours:.2g}" if hours >= 0.01 else "under 0.01"
        parts.append(f"{amount} GPU-hour{'' if amount == '1' else 's'} lost")
    return "; ".join(parts)


def steps_done(job: JobSummary) -> str:
    """`45 steps of 4.6 s`. The step is the one that the job's parts add up to."""
    seconds = job.breakdown.step_seconds if job.breakdown else job.step_seconds
    return counted(job.steps, "step") + (f" of {seconds:.3g} s" if seconds else "")


def step_parts(job: JobSummary) -> str:
    """`2.1 s = 1.9 compute + 0.2 input`, without the parts that are too small to matter."""
    if job.breakdown is None or job.breakdown.compute is None:
        return ""
    total = job.breakdown.step_seconds
    parts = [f"{seconds:.3g} {part}" for part, seconds in _largest_first(job.breakdown, _SHOWN_SHARE * total)]
    return f"{total:.3g} s = {' + '.join(parts)}"


def goodput(job: JobSummary) -> str:
    if job.goodput is None or job.lost_time is None:
        return ""
    causes = [f"{share:.0%} {name}" for name, share in _largest_first(job.lost_time, _SHOWN_SHARE)]
    return f"{job.goodput:.0%}" + (f" (lost: {', '.join(causes)})" if causes else "")


def time_use(job: JobSummary) -> str:
    """Where the job's time goes, in one line."""
    said = {
        "step": step_parts(job),
        "slowdown": job.slowdown and f"{job.slowdown:.2f}x",
        "goodput": goodput(job),
    }
    line = "; ".join(f"{name} {text}" for name, text in said.items() if text)
    return line[:1].upper() + line[1:]


def _largest_first(record: Breakdown | LostTime, least: float) -> list[tuple[str, float]]:
    shown = [(name.replace("_", " "), value) for name, value in vars(record).items() if (value or 0) > least]
    return sorted(shown, key=lambda item: -item[1])


def period(finding: Finding) -> str:
    first, last = finding.first_step, finding.last_step
    parts = []
    if first is not None and last is None:
        parts.append(f"since step {first}")
    elif first is not None:
        parts.append(f"step {first}" if last == first else f"steps {first} to {last}")
    if finding.started_at:
        parts.append(f"began {finding.started_at.replace('T', ' ').replace('Z', ' UTC')}")
    if finding.detected_step is not None:
        parts.append(f"found at step {finding.detected_step}")
    return ", ".join(parts)


def review(finding: Finding) -> str:
    """Who acknowledged it or marked it wrong, when and why. Empty if nobody has."""
    if finding.review is None:
        return ""
    said = "Marked wrong" if finding.review == "wrong" else "Acknowledged"
    when = f" at {finding.reviewed_at.replace('T', ' ').replace('Z', ' UTC')}" if finding.reviewed_at else ""
    why = f": {finding.review_reason}" if finding.review_reason else ""
    return f"{said} by {finding.reviewed_by}{when}{why}"


def next_step(findings: Sequence[Finding], job: JobSummary | None) -> str:
    """The action of an incident's first finding as an instruction, or nothing."""
    lead = findings[0]
    # A stall's advice says what to do.
    if lead.status != "open" or lead.action == "none" or lead.kind == "stall":
        return ""
    target = _to_leave_out(findings)
    over = job is not None and (job.ended or job.verdict == "failed")
    if lead.action == "watch":
        if over:
            return f"Watch {target} in its next job." if target else ""
        return f"Watch {target or 'it'}; no restart is needed yet."
    if lead.kind == "hardware_warning":
        return f"Take {target} out of service."
    if over and target:
        return f"Leave {target} out when you restart."
    if over:
        return "" if lead.restart_helps or lead.quotes else "Fix this before you restart."
    when = "now" if lead.action == "restart_now" else "at the next checkpoint"
    return f"Restart {when}, without {target}." if target else f"Restart {when}."


def _to_leave_out(findings: Sequence[Finding]) -> str:
    lead, attribution = findings[0], findings[0].evidence.attribution
    if nodes := sorted({node for finding in findings for node in finding.nodes}):
        return listed(nodes)
    if attribution and attribution.points_at == "job":
        return ""
    # A slow network calls for a restart only where its suspects are few.
    narrowed = lead.kind == "network_slow" and lead.action != "watch"
    if (attribution or narrowed) and lead.suspects:
        return listed(sorted({name for finding in findings for name in finding.suspects}))
    ranks = [rank for finding in findings for rank in finding.ranks]
    # The logs may not say which nodes run the ranks.
    is_a_bug = lead.kind == "rank_crash" or lead.cause == "software"
    if ranks and (attribution.points_at == "machine" if attribution else not is_a_bug):
        return f"{'the node' if len(ranks) == 1 else 'the nodes'} of {rank_list(ranks)}"
    return ""
