"""Which pipeline sends have slowed, from their durations at both ends, which hold mostly waiting."""

from dataclasses import dataclass, field

import numpy as np
import polars as pl

from laggard.detectors.context import Context
from laggard.detectors.contract import ClosedSteps, JobDetector, Step
from laggard.detectors.signals.layout import Layout
from laggard.detectors.stats.arrays import (
    MAD_TO_SIGMA,
    Floats,
    Ints,
    Mask,
    column_medians,
    extremes_by,
    floats,
    median,
    no_floats,
    no_ints,
)
from laggard.detectors.stats.grouping import factorize, ints, rows_by_step
from laggard.schema.tables import MAX_RANKS

IN_LAYERS = ["tp", "cp", "ep"]
"""The kinds of groups that meet in every layer."""
_DEPTH = 32
_MIN_STEPS = 4
SURE = 8.0
"""The largest log likelihood ratio that one send is given."""
_SLOW = 3.0
# Over the standard error of a mean: a median is noisier, and waits drift over tens of steps.
_ERROR_SCALE, _WAIT_ERROR_SCALE = 2.0, 3.0
_MODEL_ERROR = 0.2
# With more of the sends than this slower than their neighbours' all along, flows collide in this fabric.
_USUAL_SHARE = 0.05


@dataclass
class SendSample:
    """One step's rows. `key` names the pair, and `end` is 0 for its first rank and 1 for the other."""

    key: Ints
    end: Ints
    message_ns: Floats
    message_bytes: Floats


@dataclass
class SendTimes(JobDetector):
    """Keeps the latest steps' time per message between nodes. It posts no finding."""

    keys: Ints = field(default_factory=no_ints)
    """Sorted. A key packs the sender, the receiver, and whether its rows sum both directions."""
    steps: Ints = field(default_factory=lambda: np.full(_DEPTH, -1))
    length: int = 0
    message_ns: Floats = field(default_factory=lambda: np.zeros((2, _DEPTH, 0), np.float32))
    """By end, slot and pair."""
    message_bytes: Floats = field(default_factory=no_floats)
    _samples: list[SendSample] = field(default_factory=list, init=False)

    def read(self, context: Context, closed: ClosedSteps) -> None:
        self._samples = []
        collectives = closed.window.collectives
        if collectives["peer"].null_count() == collectives.height or closed.window.transfers.height:
            return
        host, rank, peer = context.layout.host, ints(collectives["rank"]), ints(collectives["peer"])
        rows = np.flatnonzero((peer >= 0) & (peer < host.size) & (ints(collectives["duration_ns"]) >= 0))
        rows = rows[host[rank[rows]] != host[peer[rows]]]
        rank, peer = rank[rows], peer[rows]
        receives, sends = (collectives["op"].eq_missing(op).to_numpy()[rows] for op in ("recv", "send"))
        both_ways = ~receives & ~sends
        second = np.where(both_ways, rank > peer, receives)
        src, dst = np.where(second, peer, rank), np.where(second, rank, peer)
        ends = 2 * (2 * (src * MAX_RANKS + dst) + both_ways) + second
        label, one = factorize(ends)
        order = np.argsort(ends[one])
        ends = ends[one][order]
        columns = [floats(collectives[name])[rows] for name in ("count", "duration_ns", "bytes")]
        index = np.searchsorted(closed.steps, ints(collectives["step"])[rows])
        for part in rows_by_step(index, closed.steps.size):
            labels = label[part]
            heard = np.flatnonzero(np.bincount(labels, minlength=one.size)[order])
            messages, total_ns, total_bytes = (
                np.bincount(labels, column[part], one.size)[order[heard]] for column in columns
            )
            self._samples.append(
                SendSample(ends[heard] >> 1, ends[heard] & 1, total_ns / messages, total_bytes / messages)
            )

    def update(self, context: Context, step: Step) -> None:
        if not step.sample.training or not self._samples or not self._samples[step.index].key.size:
            return
        sample, slot = self._samples[step.index], self.length % _DEPTH
        pair = np.searchsorted(self.keys, sample.key)
        if (np.append(self.keys, -1)[pair] != sample.key).any():
            self._add(sample.key)
            pair = np.searchsorted(self.keys, sample.key)
        self.steps[slot], self.message_ns[:, slot] = context.step, np.nan
        self.message_ns[sample.end, slot, pair] = sample.message_ns
        self.message_bytes[pair] = sample.message_bytes
        self.length += 1

    def _add(self, keys: Ints) -> None:
        merged = np.union1d(self.keys, keys)
        old = np.searchsorted(merged, self.keys)
        times, sizes = np.full((2, _DEPTH, merged.size), np.nan, np.float32), np.full(merged.size, np.nan)
        times[..., old], sizes[old] = self.message_ns, self.message_bytes
        self.keys, self.message_ns, self.message_bytes = merged, times, sizes

    def remembers(self, steps: Ints) -> bool:
        return bool(np.isin(self.steps, steps).sum() >= _MIN_STEPS)

    def weigh(
        self, layout: Layout, slow_steps: Ints, calm_steps: Ints, extra_ns_per_byte: float, waits_moved: bool
    ) -> pl.DataFrame:
        """For each send, the log likelihood ratio that a fault slowed it by about `extra_ns_per_byte`.

        Two tests are made. Ranks that meet in every layer call at the same moment, so what one takes longer
        than the quickest of them is time on the wire. That misses a fault that slows them all, which shows,
        with more noise, at the end that waited less, unless the waits have moved too.
        """
        weight: Floats = np.zeros(self.keys.size)
        if self.remembers(slow_steps):
            slow, calm = np.isin(self.steps, slow_steps), np.isin(self.steps, calm_steps)
            shorter = np.fmin(*self.message_ns)
            # Half, because a ring that was held up elsewhere makes a NIC look slower than it is.
            expected_ns = extra_ns_per_byte * self.message_bytes / 2
            if not np.isfinite(expected_ns).any():
                expected_ns = np.full(self.keys.size, np.nanmin(column_medians(shorter[slow])) / 4)
            labels = self._between_blocks(layout)
            beside = self._over_neighbours(labels)
            if self.remembers(calm_steps):
                weight = _log_ratio(beside, slow, calm, expected_ns)
                shift = _log_ratio(shorter, slow, calm, expected_ns, _WAIT_ERROR_SCALE)
                floor = _floor_log_ratio(shorter, slow, calm, expected_ns)
                alone = np.where(floor < 0, floor, np.where(floor > 0, np.maximum(shift, floor), shift)) * (
                    not waits_moved
                )
                # A pair that keeps up with its neighbours may still have slowed together with them.
                weight = np.where(alone <= -_SLOW, weight, np.maximum(weight, -1))
                # The pairs between two blocks wait together, so they count as one observation.
                alone /= np.bincount(labels)[labels]
                any_sign = (weight >= _SLOW) | (alone > 0)
                weight = np.where(any_sign, np.maximum(weight, alone), np.minimum(weight, alone))
            else:
                weight = _log_ratio(beside, slow, None, expected_ns)
                weight *= (weight >= _SLOW).sum() <= max(_USUAL_SHARE * weight.size, 2)
        return self.connections(weight)

    def connections(self, weight: Floats) -> pl.DataFrame:
        src, dst = np.divmod(self.keys // 2, MAX_RANKS)
        one_way = pl.DataFrame(
            {"src_rank": src, "dst_rank": dst, "weight": weight, "mixed": self.keys % 2 == 1}
        )
        one_way = one_way.with_columns(exchange=pl.format("sends {}>{}", "src_rank", "dst_rank"))
        back = one_way.filter("mixed").with_columns(src_rank="dst_rank", dst_rank="src_rank")
        return pl.concat([one_way, back]).select("exchange", "src_rank", "dst_rank", "weight")

    def in_order(self, layout: Layout) -> tuple[Ints, Floats, float]:
        """The steps, oldest first; each pair's time over its neighbours' in each; and a message's wire time.

        The last is that of the pair that waits least, and so an upper bound.
        """
        slots = np.arange(max(self.length - _DEPTH, 0), self.length) % _DEPTH
        shortest_ns = np.fmin.reduce(column_medians(np.fmin(*self.message_ns)[slots]))
        return (
            self.steps[slots],
            self._over_neighbours(self._between_blocks(layout))[slots],
            float(shortest_ns),
        )

    def _between_blocks(self, layout: Layout) -> Ints:
        """By pair, a label for the pairs that join the same two blocks in the same direction."""
        src, dst = layout.blocks[np.stack(np.divmod(self.keys // 2, MAX_RANKS))]
        return np.unique(2 * (src * MAX_RANKS + dst) + self.keys % 2, return_inverse=True)[1]

    def _over_neighbours(self, labels: Ints) -> Floats:
        """By slot and pair, the time over that of the quickest pair between the same two blocks of ranks."""
        over = np.empty_like(self.message_ns)
        for end, slot in np.ndindex(2, _DEPTH):
            times = self.message_ns[end, slot]
            over[end, slot] = times - extremes_by(np.fmin, times, labels)[labels]
        alone = np.bincount(labels)[labels] == 1
        return np.where(alone, np.nan, np.fmin(*over))


def _log_ratio(
    times: Floats, slow: Mask, calm: Mask | None, expected_ns: Floats, scale: float = _ERROR_SCALE
) -> Floats:
    """Of a shift by `expected_ns` against none, under normal noise. Without `calm` steps the base is 0."""
    shift, variance = np.zeros(times.shape[1]), np.zeros(times.shape[1])
    for sign, steps in ((1, slow), (-1, calm)):
        if steps is not None:
            level = column_medians(times[steps])
            sigma = MAD_TO_SIGMA * column_medians(np.abs(times[steps] - level))
            # A few steps can agree by chance, so no pair counts as much quieter than the typical one.
            sigma = np.fmax(sigma, median(sigma) / 2)
            shift += sign * level
            variance += (scale * sigma) ** 2 / np.isfinite(times[steps]).sum(axis=0)
    ratio = (shift - expected_ns / 2) * expected_ns / (variance + (_MODEL_ERROR * expected_ns) ** 2)
    return np.asarray(np.nan_to_num(ratio).clip(-SURE, SURE))


def _floor_log_ratio(times: Floats, slow: Mask, calm: Mask, expected_ns: Floats) -> Floats:
    """For pairs whose ends take turns to wait. A step with no waiting shows the wire time itself.

    A slow pair cannot reach that floor again. A sound one stays off it only by chance.
    """
    floors = np.fmin.reduce(times[calm], axis=0)
    line = np.fmin.reduce(floors) + expected_ns / 2
    share = (times[calm] < line).sum(axis=0) / (np.isfinite(times[calm]).sum(axis=0) + 1)
    # Waits drift, so only about one step in three is a new draw.
    draws = np.isfinite(times[slow]).sum(axis=0) / 3
    ratio = np.where((times[slow] < line).any(axis=0), -SURE, -draws * np.log1p(-share))
    return np.asarray(np.minimum(ratio, SURE))
