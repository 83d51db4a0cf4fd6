"""When to plan again, and around what. It is a pure function of the findings, the last state and the time.

A finding that names a link or a switch is planned around. Most telemetry has no paths, and its findings name
no cable. But a plan makes the paths known: if a job stays slow under one, the cables that it gave to the slow
connections are suspects, and the next trial avoids them.
"""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from statistics import fmean

from laggard.schema.config.policy import Replans
from laggard.schema.replans import Concern, Effect, Release, Replan, ReplanState
from laggard.schema.wording import listed

_LIKE_SHARE = 1.5
"""A finding's factor drifts, and a change within this ratio makes no new plan."""
_RELAPSE_S = 86_400
_MOST_DOUBLINGS = 5


@dataclass(frozen=True)
class Lead:
    """What an open finding says about the fabric."""

    job: str
    share: float
    named: Sequence[str] = ()
    slowed: bool = False
    """Its job is measurably slower than before the fault, or than a plan since then predicted."""
    tried: Sequence[str] | None = None
    """For one that names nothing and has `slowed`: its slow connections' planned cables."""


@dataclass(frozen=True)
class Request:
    reason: str
    avoided: dict[str, float]
    findings: list[str]


def decide(
    state: ReplanState, leads: Mapping[str, Lead], attempts: Sequence[str], config: Replans, now_s: float
) -> tuple[ReplanState, Request | None]:
    """`leads` are by finding, and `attempts` name the running jobs. A request is for a new plan."""
    state = deepcopy(state)
    for finding, lead in leads.items():
        concern = state.concerns.setdefault(finding, Concern(lead.job, now_s))
        concern.over_s = None
        if lead.named and (not lead.share or now_s - concern.seen_s >= config.settle_s):
            _follow(concern, lead, config)
    for finding in sorted(state.concerns.keys() - leads.keys()):
        _close(state, finding, config, now_s)
    state.released = {part: one for part, one in state.released.items() if now_s - one.time_s < _RELAPSE_S}
    if not attempts or (state.planned_s is not None and now_s - state.planned_s < config.min_interval_s):
        return state, None

    reasons = [reason for name, lead in leads.items() if (reason := _trial(state, name, lead, config, now_s))]
    avoided: dict[str, float] = {}
    for concern in state.concerns.values():
        avoided |= {part: min(concern.share, avoided.get(part, 1)) for part in concern.parts}
    reasons = _changes(state, avoided) + reasons
    if not reasons and state.retry_s is not None and now_s >= state.retry_s:
        reasons = ["The last plan did not come into force."]
    if not reasons and avoided and not set(attempts) <= set(state.attempts):
        reasons = [f"A job has started while plans avoid {listed(sorted(avoided))}."]
    if not reasons:
        return state, None
    state.planned_s, state.avoided, state.attempts, state.retry_s = now_s, avoided, sorted(attempts), None
    findings = [name for name, concern in state.concerns.items() if concern.parts or concern.trials]
    return state, Request(" ".join(reasons), avoided, findings)


def came_into_force(
    state: ReplanState,
    plan: str | None,
    findings: Sequence[str],
    moved: int | None,
    jobs: Sequence[Effect] = (),
) -> ReplanState:
    """`plan` is None for one that frees every connection."""
    state = deepcopy(state)
    if state.in_force is None:
        state.hashed_s = {one.key: one.before_s for one in jobs if one.before_s}
    state.in_force = plan
    for finding in state.concerns.keys() & set(findings):
        state.concerns[finding].bypassed |= moved != 0
    return state


def withdrawn(state: ReplanState, last: Replan, config: Replans, now_s: float) -> ReplanState | None:
    """The state after giving up, if the trials have stopped and left the jobs slower than they found them.

    Those jobs get no trial for a day, since their next finding would start the same ones again.
    """
    tried = [one for one in last.jobs if one.measured_s and one.key in state.hashed_s]
    ratios = {one.job: (one.measured_s or 0) / state.hashed_s[one.key] for one in tried}
    is_trial = last.findings and not any(concern.named for concern in state.concerns.values())
    if not (is_trial and ratios and state.in_force == last.plan and now_s - last.time_s >= config.retry_s):
        return None
    if fmean(ratios.values()) < config.min_slowdown:
        return None
    released = state.released | {f"job {job}": Release(now_s, 0) for job in ratios if ratios[job] > 1}
    return ReplanState(released=released, planned_s=now_s, in_force=state.in_force)


def _follow(concern: Concern, lead: Lead, config: Replans) -> None:
    """Names only add up. Once traffic has moved, a finding's new names may be just where it was moved to."""
    new = [part for part in lead.named if part not in concern.parts]
    share = concern.share if concern.named and _alike(concern.share, lead.share) else lead.share
    if concern.named and concern.bypassed:
        if not (lead.slowed and concern.trials < config.trials and (new or share < concern.share)):
            return
        concern.trials, share = concern.trials + 1, min(share, concern.share)
    concern.parts, concern.share, concern.named = concern.parts + new, share, True


def _alike(first: float, second: float) -> bool:
    return max(first, second) <= _LIKE_SHARE * min(first, second)


def _close(state: ReplanState, finding: str, config: Replans, now_s: float) -> None:
    """A part is taken back after a wait, which doubles each time that it has gone bad again."""
    concern, released = state.concerns[finding], state.released
    concern.over_s = now_s if concern.over_s is None else concern.over_s
    relapses = max((released[part].relapses + 1 for part in concern.parts if part in released), default=0)
    wait_s = config.hold_s if concern.bypassed or relapses else config.settle_s
    if not concern.parts or now_s - concern.over_s >= wait_s * 2 ** min(relapses, _MOST_DOUBLINGS):
        del state.concerns[finding]
        held = {part for other in state.concerns.values() for part in other.parts}
        released |= {part: Release(now_s, relapses) for part in concern.parts if part not in held}


def _trial(state: ReplanState, finding: str, lead: Lead, config: Replans, now_s: float) -> str:
    concern = state.concerns[finding]
    if (
        lead.tried is None
        or concern.named
        or concern.trials >= config.trials
        or f"job {lead.job}" in state.released
    ):
        return ""
    new = sorted(set(lead.tried) - set(concern.parts))
    if now_s - concern.seen_s < config.settle_s or (concern.trials and not new):
        return ""
    concern.trials, concern.parts, concern.share = concern.trials + 1, concern.parts + new, lead.share
    if new:
        return f"Job {lead.job} is slow on its planned paths. Suspects: {listed(new)}."
    return f"The network slows job {lead.job}, and no cable is named. A plan avoids it, or narrows it down."


def _changes(state: ReplanState, avoided: Mapping[str, float]) -> list[str]:
    named = sorted({part for concern in state.concerns.values() if concern.named for part in concern.parts})
    news = [
        part for part in named if part not in state.avoided or not _alike(avoided[part], state.avoided[part])
    ]
    groups = {
        "Down": [part for part in news if not avoided[part]],
        "Slow": [part for part in news if avoided[part]],
        "Back in use": sorted(state.avoided.keys() - avoided.keys()),
    }
    return [f"{title}: {listed(parts)}." for title, parts in groups.items() if parts]
