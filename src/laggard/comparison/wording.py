"""A comparison in words, for the terminal and the page alike."""

from laggard.schema.runs import RunComparison
from laggard.schema.wording import listed, rank_list


def signed(seconds: float) -> str:
    # Adding zero turns a rounded -0.0 into 0.0.
    return f"{round(seconds, 3) + 0.0:+.3f} s" if abs(seconds) < 100 else f"{seconds:+.0f} s"


def interval(bounds: tuple[float, float] | None) -> str:
    return "too few steps" if bounds is None else f"{signed(bounds[0])[:-2]} to {signed(bounds[1])}"


def verdict(result: RunComparison) -> str:
    if result.regression is None or result.interval is None:
        return "Cannot tell"
    if result.regression:
        return "Regression"
    faster = -result.seconds > result.threshold * result.step_seconds[0] and result.interval[1] < 0
    return "Faster" if faster else "No regression"


def headline(result: RunComparison) -> str:
    before, after = result.step_seconds
    change = f"{signed(result.seconds)}, or {result.seconds / before:+.1%}"
    sure = f"95% interval {interval(result.interval)}" if result.interval else "too few steps for an interval"
    return f"Steps went from {before:.4g} s to {after:.4g} s: {change} ({sure})."


def ranks(result: RunComparison) -> str:
    if result.typical_rank_seconds is None:
        return ""
    typical = signed(result.typical_rank_seconds)
    if not result.ranks:
        return f"No rank stands out: own time changed by about {typical} on each."
    stand = "stands" if len(result.ranks) == 1 else "stand"
    named = rank_list((one.rank for one in result.ranks), most=8).capitalize()
    return f"{named} {stand} out. Own time changed by about {typical} on the others."


def nodes(result: RunComparison) -> str:
    sides = zip(result.jobs, (result.nodes_removed, result.nodes_added), strict=True)
    return " ".join(f"Only {job} ran on {listed(names, 6)}." for job, names in sides if names)
