"""Winsorised moving means of many units' log times, over windows of several lengths.

A ring buffer holds the latest steps. Older ones are summed with exponential forgetting.
"""

from dataclasses import dataclass, field

import numpy as np

from laggard.detectors.stats.arrays import (
    MAD_TO_SIGMA,
    Floats,
    Ints,
    Mask,
    column_medians,
    grown,
    median,
    median_of_list,
)

DEPTH = 64
WINDOWS = np.array([8, 10, 16, 32, DEPTH])

# Two channels. The fine one is winsorised at three sigmas, so pauses do not hide a small lasting shift.
# The coarse one is winsorised at a factor of two, so it still shows large and intermittent faults.
FINE, COARSE, _COUNT = 0, 1, 2
_FINE_SIGMAS = 3.0
_COARSE_REACH = float(np.log(2))

# Values are kept as 16-bit integers: the state stays small, and running sums never drift.
_SCALE = 2048
_MISSING = np.iinfo(np.int16).min
_MIN_NOISE = 0.002
_NOISE_STEPS = 32
# A unit's centre is reset to its median at these ages, so that an unlabelled warm-up does not bias it.
_RECENTRE_AT = (4, 8, 16, 32)
# The forgetting time: long enough that a creeping fault is not learned as normal, while daily drift is.
_PAST_STEPS = 4096


@dataclass
class History:
    length: int = 0
    steps: Ints = field(default_factory=lambda: np.zeros(DEPTH, np.int64))
    raw: Ints = field(default_factory=lambda: np.zeros((DEPTH, 0), np.int16))
    cut: Ints = field(default_factory=lambda: np.zeros((DEPTH, 3, 0), np.int16))
    """What is learned from: the two channels, and a count of 1 or 0."""
    sums: Ints = field(default_factory=lambda: np.zeros((len(WINDOWS), 3, 0), np.int32))
    older: Floats = field(default_factory=lambda: np.zeros((3, 0), np.float32))
    """The sums of what has left the ring."""
    centre: Floats = field(default_factory=lambda: np.zeros(0))
    seen: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    recent_noise: list[float] = field(default_factory=list)
    noise: float = _MIN_NOISE
    """One step's standard deviation, for the typical unit."""

    def append(self, step: int, values: Floats, ignored: Mask) -> None:
        self._grow(values.size)
        slot, known = self.length % DEPTH, np.isfinite(values)
        values = np.minimum(np.maximum(values, -15), 15)
        self.steps[slot] = step
        self.raw[slot] = np.where(known, np.rint(values * _SCALE), _MISSING)
        learned = known & ~ignored
        self._measure_noise(np.abs(values - self.centre)[learned & (self.seen > 0)])
        self.centre = np.where(learned & (self.seen == 0), values, self.centre)
        self.seen += learned

        new = self._channels(values, learned, self.centre)
        self.older += self.cut[slot]
        if self.length > _PAST_STEPS:
            self.older *= np.where(self.older[_COUNT] > _PAST_STEPS, np.float32(1 - 1 / _PAST_STEPS), 1)
        self.sums += new
        self.sums -= self.cut[(self.length - WINDOWS) % DEPTH]
        self.cut[slot] = new
        self.length += 1

        rate = learned / np.minimum(np.maximum(self.seen, 1), _PAST_STEPS)
        self.centre += rate * (new[FINE] / _SCALE - self.centre)
        if self.seen[learned].min(initial=DEPTH) <= _RECENTRE_AT[-1]:
            young = np.isin(self.seen, _RECENTRE_AT) & learned & (self.older[_COUNT] == 0)
            if young.any():
                self._recentre(np.flatnonzero(young))

    def means(self) -> tuple[Floats, Floats, Floats, Floats]:
        """By window, channel and unit: the window's mean and count, and those of everything before it."""
        inside = self.sums.astype(np.float32)
        before = inside[-1] + self.older - inside
        count, past_count = inside[:, _COUNT:], before[:, _COUNT:]
        level, past = inside[:, :_COUNT], before[:, :_COUNT]
        level /= np.maximum(count, 1) * _SCALE
        past /= np.maximum(past_count, 1) * _SCALE
        return level, count, past, past_count

    def table(self, units: Ints | slice, latest: int = DEPTH) -> Floats:
        """The latest steps (oldest first) by units."""
        raw = _of_units(self.raw, units)[self._slots(latest)]
        values = raw * (1 / _SCALE)
        values[raw == _MISSING] = np.nan
        return values

    def series(self, unit: int, latest: int = DEPTH) -> Floats:
        return self.table(slice(unit, unit + 1), latest)[:, 0]

    def step_at(self, back: int) -> int:
        """The step number `back` updates ago; 1 is the latest."""
        return int(self.steps[(self.length - back) % DEPTH])

    def latest_steps(self) -> Ints:
        """The step numbers in the ring, the latest first."""
        return self.steps[self._slots(DEPTH)[::-1]]

    def baselines(self, units: Ints) -> tuple[Floats, Floats]:
        """For each of `latest_steps` by units: the winsorised mean of all before that step, and its count."""
        since = _of_units(self.cut, units)[self._slots(DEPTH)[::-1]].cumsum(axis=0)
        total = self.sums[-1][:, units] + self.older[:, units] - since
        count = total[:, _COUNT]
        return np.where(count >= 1, total[:, FINE] / np.maximum(count, 1) / _SCALE, np.nan), count

    def bases(self, before: int, units: Ints | slice = slice(None)) -> Floats:
        """The units' baselines (winsorised means), leaving out the latest `before` steps."""
        latest = _of_units(self.cut, units)[self._slots(before)].sum(axis=0)
        total = self.sums[-1][:, units] + self.older[:, units] - latest
        return np.where(
            total[_COUNT] >= 1, total[FINE] / np.maximum(total[_COUNT], 1) / _SCALE, self.centre[units]
        )

    def base(self, unit: int, before: int) -> float:
        return float(self.bases(before, slice(unit, unit + 1))[0])

    def unlearn(self, unit: int, latest: int | None) -> None:
        if latest is None:
            self.older[:, unit] = self.seen[unit] = 0
        else:
            self.centre[unit] = self.base(unit, latest)
        self.cut[self._slots(latest or DEPTH), :, unit] = 0
        self._set_sums(np.array([unit]), self.cut[self._slots(DEPTH)[::-1], :, unit, None])

    def restart(self, unit: int, calm_steps: int) -> None:
        """Hides an episode that has ended, so that it is not found a second time."""
        self.raw[self._slots(DEPTH)[:-calm_steps], unit] = _MISSING

    def _slots(self, latest: int) -> Ints:
        return np.arange(self.length - min(latest, self.length, DEPTH), self.length) % DEPTH

    def _channels(self, values: Floats, learned: Mask, centre: Floats) -> Ints:
        channels = np.zeros((*values.shape[:-1], 3, values.shape[-1]), np.int16)
        reaches = {FINE: min(_FINE_SIGMAS * self.noise, _COARSE_REACH), COARSE: _COARSE_REACH}
        for channel, reach in reaches.items():
            cut = np.maximum(values, centre - reach)
            np.minimum(cut, centre + reach, out=cut)
            cut *= _SCALE
            np.copyto(channels[..., channel, :], np.rint(cut, out=cut), "unsafe", learned)
        channels[..., _COUNT, :] = learned
        return channels

    def _measure_noise(self, deviations: Floats) -> None:
        """The moving median of each step's scaled median absolute deviation (MAD) across units."""
        if deviations.size:
            self.recent_noise = [*self.recent_noise[1 - _NOISE_STEPS :], MAD_TO_SIGMA * median(deviations)]
            self.noise = max(median_of_list(self.recent_noise), _MIN_NOISE)

    def _recentre(self, units: Ints) -> None:
        slots = self._slots(DEPTH)
        learned = self.cut[slots, _COUNT].take(units, axis=1) > 0
        values = self.table(units)
        values[~learned] = np.nan
        self.centre[units] = column_medians(values)
        channels = self._channels(values, learned, self.centre[units])
        for slot, cut in zip(slots, channels, strict=True):
            for row, channel in zip(self.cut[slot], cut, strict=True):
                row[units] = channel
        self._set_sums(units, channels[::-1])

    def _set_sums(self, units: Ints, latest_first: Ints) -> None:
        for window, steps in enumerate(WINDOWS):
            self.sums[window][:, units] = latest_first[:steps].sum(axis=0, dtype=np.int32)

    def _grow(self, size: int) -> None:
        if size > self.seen.size:
            self.raw = grown(self.raw, size, _MISSING)
            self.cut, self.sums, self.older = (grown(a, size, 0) for a in (self.cut, self.sums, self.older))
            self.centre, self.seen = grown(self.centre, size, 0), grown(self.seen, size, 0)


def _of_units(array: Ints, units: Ints | slice) -> Ints:
    """Indexing the last axis by an array would give the result in column order, which is slow to work on."""
    return array[..., units] if isinstance(units, slice) else array.take(units, axis=-1)
