"""The differences between two runs."""

import math

import numpy as np

from laggard.comparison.intervals import margin
from laggard.detectors.stats.arrays import Floats, Mask, median, spread
from laggard.detectors.whole_job.step_parts import mean_parts, ordinary_steps, timed_steps
from laggard.schema.errors import LaggardError
from laggard.schema.runs import (
    DEFAULT_THRESHOLD,
    FunctionChange,
    PartChange,
    RankChange,
    RunComparison,
    SettingChange,
    StoredRun,
)
from laggard.schema.time_use import PARTS

_LISTED = 10
_MIN_FUNCTION_SHARE = 0.01
_FUNCTION_SIGMAS = 3.0
_MIN_RANK_SHARE = 0.08
_RANK_SIGMAS = 4.0
_MIN_TOKEN_CHANGE = 0.05


def compare_runs(first: StoredRun, second: StoredRun, threshold: float = DEFAULT_THRESHOLD) -> RunComparison:
    """A regression is a step longer by more than the share `threshold`, with its interval above zero."""
    if not 0 <= threshold < 1:
        raise LaggardError(f"threshold {threshold:g}: give a share of the step below 1, such as 0.05 for 5%")
    names = _names(first, second)
    (before, long_before), (after, long_after) = _seconds(first), _seconds(second)
    totals = np.nansum(before, axis=1), np.nansum(after, axis=1)
    before_s, after_s = float(totals[0].mean()), float(totals[1].mean())
    interval = _interval(after_s - before_s, margin(*totals))
    changes = _part_changes(before, after)
    typical_rank_seconds, ranks = _rank_changes(first, second)
    nodes_before, nodes_after = set(first.nodes.values()), set(second.nodes.values())
    return RunComparison(
        jobs=names,
        steps=(len(before), len(after)),
        step_seconds=(_rounded(before_s), _rounded(after_s)),
        seconds=_rounded(after_s - before_s),
        interval=interval,
        threshold=threshold,
        regression=None if interval is None else after_s > before_s * (1 + threshold) and interval[0] > 0,
        changes=changes,
        functions=_function_changes(first.samples, second.samples, before_s, after_s),
        typical_rank_seconds=typical_rank_seconds,
        ranks=ranks,
        settings=_setting_changes(first, second),
        nodes_removed=sorted(nodes_before - nodes_after) if nodes_after else [],
        nodes_added=sorted(nodes_after - nodes_before) if nodes_before else [],
        notes=[
            *_long_step_notes(long_before, long_after),
            *_part_notes(before, after),
            *_notes(first, second),
        ],
    )


def _seconds(run: StoredRun) -> tuple[Floats, Floats]:
    """Steps x parts: the steps that count, and the rare long ones."""
    parts_ns = np.array(run.parts_ns, np.float64)
    ordinary = ordinary_steps(parts_ns)
    return parts_ns[ordinary] / 1e9, parts_ns[~ordinary] / 1e9


def _part_changes(before: Floats, after: Floats) -> list[PartChange]:
    """They add up to the change of the step. A part that only one run knows counts as `other` in both."""
    known = np.asarray(np.isfinite(before).any(axis=0) & np.isfinite(after).any(axis=0))
    before, after = _only(before, known), _only(after, known)
    changes = []
    means = mean_parts(before).tolist(), mean_parts(after).tolist()
    for index, (part, before_s, after_s) in enumerate(zip(PARTS, *means, strict=True)):
        if known[index]:
            by_step = (np.nan_to_num(steps[timed_steps(steps), index]) for steps in (before, after))
            change = after_s - before_s
            interval = _interval(change, margin(*by_step))
            changes.append(
                PartChange(part, _rounded(change), interval, _rounded(before_s), _rounded(after_s))
            )
    return sorted(changes, key=lambda change: -abs(change.seconds))


def _only(steps: Floats, known: Mask) -> Floats:
    kept = np.where(known, steps, np.nan)
    kept[:, PARTS.index("other")] += np.nansum(np.where(known, 0, steps), axis=1)
    return kept


def _function_changes(
    before: dict[str, int], after: dict[str, int], before_s: float, after_s: float
) -> list[FunctionChange]:
    """A function's time is its share of the samples, times the step. Sampling noise is left out."""
    if not (before and after):
        return []
    sample_before_s, sample_after_s = before_s / sum(before.values()), after_s / sum(after.values())
    changes = []
    for function in sorted(before.keys() | after.keys()):
        was_s, is_s = before.get(function, 0) * sample_before_s, after.get(function, 0) * sample_after_s
        poisson_error = math.sqrt(was_s * sample_before_s + is_s * sample_after_s)
        if abs(is_s - was_s) >= max(_FUNCTION_SIGMAS * poisson_error, _MIN_FUNCTION_SHARE * before_s):
            changes.append(FunctionChange(function, _rounded(is_s - was_s), _rounded(was_s), _rounded(is_s)))
    return sorted(changes, key=lambda change: -abs(change.seconds))[:_LISTED]


def _rank_changes(first: StoredRun, second: StoredRun) -> tuple[float | None, list[RankChange]]:
    """The median rank's change, and the ranks that stand out from it."""
    ranks = sorted(first.own_ns.keys() & second.own_ns.keys())
    if not ranks or first.ranks != second.ranks:
        return None, []
    before, after = (np.array([run.own_ns[rank] for rank in ranks]) / 1e9 for run in (first, second))
    changes = after - before
    # The lower middle one, so that half of the ranks can stand out as slower.
    typical = float(np.sort(changes)[(changes.size - 1) // 2])
    noise = spread(changes[changes <= typical])
    apart = np.abs(changes - typical)
    standing_out = np.flatnonzero(apart >= max(_RANK_SIGMAS * noise, _MIN_RANK_SHARE * median(before)))
    listed = []
    for index in standing_out[np.argsort(-apart[standing_out], kind="stable")]:
        nodes = first.nodes.get(ranks[index]), second.nodes.get(ranks[index])
        listed.append(RankChange(ranks[index], _rounded(changes[index]), nodes))
    return _rounded(typical), listed


def _setting_changes(first: StoredRun, second: StoredRun) -> list[SettingChange]:
    changes = []
    if first.ranks and second.ranks and first.ranks != second.ranks:
        changes.append(SettingChange("ranks", str(first.ranks), str(second.ranks)))
    if first.tokens and second.tokens and abs(second.tokens / first.tokens - 1) > _MIN_TOKEN_CHANGE:
        changes.append(SettingChange("tokens a rank and step", f"{first.tokens:.0f}", f"{second.tokens:.0f}"))
    if first.settings and second.settings:
        for name in sorted(first.settings.keys() | second.settings.keys()):
            if first.settings.get(name) != second.settings.get(name):
                changes.append(SettingChange(name, first.settings.get(name), second.settings.get(name)))
    return changes


def _long_step_notes(before: Floats, after: Floats) -> list[str]:
    if not (before.size or after.size):
        return []
    first, second = (
        f"{len(steps):,} ({np.nansum(steps):,.1f} s in all)" if steps.size else "none"
        for steps in (before, after)
    )
    return [f"Rare long steps are left out as checkpoints: {first} in the first run, {second} in the second."]


def _part_notes(before: Floats, after: Floats) -> list[str]:
    known = np.stack([np.isfinite(steps).any(axis=0) for steps in (before, after)])
    if not known[:, PARTS.index("compute")].all():
        return ["The parts of the step need own times or collectives in both runs."]
    one_sided = [PARTS[index] for index in np.flatnonzero(known[0] != known[1])]
    return [f"Only one run records `{part}`, so it counts as `other`." for part in one_sided]


def _notes(first: StoredRun, second: StoredRun) -> list[str]:
    """What could not be compared."""
    notes = []
    if not (first.samples and second.samples):
        notes.append("Functions need `stacks` in both runs; laggard.recorder writes them.")
    if not (first.settings and second.settings):
        notes.append("Versions and settings need `settings` in both runs; laggard.recorder writes them.")
    return notes


def _interval(change: float, half_width: float | None) -> tuple[float, float] | None:
    return None if half_width is None else (_rounded(change - half_width), _rounded(change + half_width))


def _names(first: StoredRun, second: StoredRun) -> tuple[str, str]:
    """A job's name alone stands for its latest attempt."""
    two_attempts = first.job == second.job and first.attempt != second.attempt
    one, other = (
        f"{run.job}@{run.attempt}" if run.attempt or two_attempts else run.job for run in (first, second)
    )
    return one, other


def _rounded(seconds: float) -> float:
    # Adding zero turns -0.0 into 0.0.
    return round(float(seconds), 6) + 0.0
