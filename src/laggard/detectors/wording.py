"""Phrases that findings share."""

from collections.abc import Iterable, Sequence

from laggard.detectors.signals.layout import Layout
from laggard.schema.wording import rank_runs, span

LISTED = 64
"""Evidence lists at most this many ranks, links or suspects."""


def some(names: Sequence[object], most: int = 4) -> str:
    shown = ", ".join(map(str, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def rank_list(ranks: Iterable[int]) -> str:
    """`rank 3`, or `ranks 0-7, 12`."""
    ordered = sorted(ranks)
    spans = [span(run) for run in rank_runs(ordered)]
    return f"rank{'s' if len(ordered) > 1 else ''} {some(spans, 6)}"


def culprit(layout: Layout, ranks: Sequence[int]) -> str:
    """The subject of a summary, for ranks of one node."""
    node, gpu = layout.nodes[ranks[0]], layout.gpus[ranks[0]]
    if node is None:
        return rank_list(ranks).capitalize()
    if len(ranks) == 1 and gpu is not None:
        return f"GPU {gpu} of {node} (rank {ranks[0]})"
    return f"{node} ({rank_list(ranks)})"


def duration(nanoseconds: float) -> str:
    seconds = nanoseconds / 1e9
    if seconds < 1:
        return f"{seconds * 1e3:.3g} ms"
    return f"{seconds:.3g} s" if seconds < 600 else f"{seconds / 60:.0f} min"
