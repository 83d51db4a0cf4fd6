"""Phrases that findings share."""

from collections.abc import Iterable, Sequence

from laggard.detectors.signals.layout import Layout
from laggard.schema import wording

LISTED = 64
"""Evidence lists at most this many ranks, links or suspects."""


def rank_list(ranks: Iterable[int]) -> str:
    """Short enough for a summary."""
    return wording.rank_list(ranks, most=6)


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
