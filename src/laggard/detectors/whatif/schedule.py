"""Who waits for whom in a step: blocks of ranks that meet in every layer, in the stages of pipelines."""

import numpy as np

from laggard.detectors.signals.layout import Layout
from laggard.detectors.stats.arrays import Floats, Ints, extremes_by, linked_labels, pair_labels

IN_LAYERS = ("tp", "cp", "ep")
"""The kinds of group that compute waits for in every layer."""

_FORWARD_SHARE = 1 / 3


class PipelineGrid:
    """Gives each rank a pipeline and a stage. Without pipelining, each block is a pipeline of one stage."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.stage = _stages(layout)
        self.stages = int(self.stage.max(initial=0)) + 1
        if self.stages > 1 and "pp" not in layout.kinds:
            # Nothing says which blocks form a pipeline. Launchers number the stages alike.
            self.pipeline = _places(_joined(layout, IN_LAYERS), self.stage)
        else:
            self.pipeline = _joined(layout, (*IN_LAYERS, "pp"))
        self.pipelines = int(self.pipeline.max(initial=0)) + 1
        self.block: Ints = self.pipeline * self.stages + self.stage
        self._order = np.argsort(self.block, kind="stable")
        self._filled, self._starts = np.unique(self.block[self._order], return_index=True)

    def by_block(self, times: Floats) -> Floats:
        """From ... x ranks to ... x pipelines x stages. A block takes as long as its slowest rank."""
        outer = times.shape[:-1]
        blocks = np.full((*outer, self.pipelines * self.stages), np.nan)
        blocks[..., self._filled] = np.fmax.reduceat(times[..., self._order], self._starts, axis=-1)
        return blocks.reshape(*outer, self.pipelines, self.stages)


def fill_unknown(blocks: Floats) -> Floats:
    """A block that did not report gets its stage's mean time, or else that of all blocks."""
    for axis in (-2, (-2, -1)):
        known = np.isfinite(blocks)
        if known.all():
            break
        total = np.where(known, blocks, 0).sum(axis=axis, keepdims=True)
        blocks = np.where(known, blocks, total / known.sum(axis=axis, keepdims=True))
    return blocks


def pipeline_times(blocks: Floats, microbatches: Floats | float) -> Floats:
    """How long the 1F1B schedule takes, from ... x stages of each stage's time for all its microbatches.

    The longest path runs through one stage. That stage waits for the first microbatch to reach it, does all
    its work, and idles twice: until the first backward pass returns, and until the last does. It fills those
    two gaps with as many passes as there are stages after it. An interleaved schedule counts each chunk of a
    microbatch as one. `microbatches` broadcasts against `blocks`.
    """
    stages = blocks.shape[-1]
    if stages == 1:
        return blocks[..., 0]
    each = blocks / microbatches
    through = np.cumsum(each, axis=-1)
    round_trip = through[..., -1:] - through
    later_stages = np.arange(stages)[::-1]
    filler = np.minimum(later_stages, microbatches - 1) * each
    first_gap = np.maximum(round_trip - filler * _FORWARD_SHARE, 0)
    last_gap = np.maximum(round_trip - filler * (1 - _FORWARD_SHARE), 0)
    # With few microbatches all forward passes come first, and the two gaps are one.
    idle = np.where(microbatches > later_stages + 1, first_gap + last_gap, first_gap)
    longest: Floats = (through - each + blocks + idle).max(axis=-1)
    return longest


def _joined(layout: Layout, kinds: tuple[str, ...]) -> Ints:
    rows = layout.groups.filter(layout.groups["kind"].is_in(kinds))
    return linked_labels(layout.size, rows["rank"].to_numpy(), rows["group"].rank("dense").to_numpy())


def _stages(layout: Layout) -> Ints:
    """Stages follow each other in rank order."""
    ranks = np.arange(layout.size)
    in_pipelines = layout.groups.filter(kind="pp")["rank"]
    if in_pipelines.len() and in_pipelines.is_unique().all():
        return _places(ranks, _joined(layout, ("pp",)))
    # Ranks that were not traced have no role, and roles of unequal size are not the stages of a pipeline.
    named = layout.ranks["role"].is_not_null().to_numpy()
    counted = named if named.any() else np.ones(layout.size, bool)
    roles, first_rank, sizes = np.unique(layout.role[counted], return_index=True, return_counts=True)
    stage_of_role = np.zeros(int(layout.role.max(initial=0)) + 1, np.int64)
    if np.unique(sizes).size == 1:
        stage_of_role[roles[np.argsort(first_rank)]] = np.arange(roles.size)
    return stage_of_role[layout.role]


def _places(labels: Ints, within: Ints) -> Ints:
    """Numbers the distinct labels from 0, separately for each value of `within`."""
    pairs = pair_labels(within, labels)
    first = extremes_by(np.fmin, pairs.astype(np.float64), within)
    return pairs - first[within].astype(np.int64)
