"""Tests at each step whether a unit (a connection or a group) is slow: a multiscale scan test.

Each step gives one log time per unit. Its winsorised mean over windows of several lengths is compared with
the unit's own past (a two-sample test for a change point), and with its peers (a fault that was there from
the start). The null distribution is estimated for each window on the job's other hosts, so correlated noise
and bursts raise the threshold.
"""

from dataclasses import dataclass, field
from statistics import NormalDist

import numpy as np

from laggard.detectors.stats.arrays import MAD_TO_SIGMA, Floats, Ints, Mask, grown, median, spread
from laggard.detectors.stats.history import COARSE, FINE, WINDOWS, History
from laggard.detectors.stats.shape import Shape, slowdown_shape
from laggard.detectors.stats.watch import HEALTHY_MOST, Watch

_MIN_PAST_STEPS = np.maximum(WINDOWS // 4, 6)[:, None, None]
_NOISE_MEMORY_STEPS = 256
# Healthy GPUs of one model: a standard deviation of 2%, and none much more than 6% over the median.
_HEALTHY_SIGMA = 0.02
_HEALTHY_FLEET, _MORE_PER_DOUBLING = 512, 0.004
# For a normal variable, E[x^3] / E[x^2] over the upper half, in standard deviations.
_NORMAL_JUMP = 1.6
_SCREEN_SIGMAS = 3.0
_REST_STEPS = 12
# A unit this far below the threshold is examined only every few steps.
_NEAR_MARGIN, _BRIEF_REST_STEPS = 0.7, 3


@dataclass(frozen=True)
class Limits:
    min_change: float
    min_chronic: float
    min_steps: int
    false_alarm_rate: float
    min_margin: float = 1.0
    """Offer candidates from this share of the threshold."""
    most_slow_hosts: float = 1 / 3
    """The share of hosts that can be slow at once without that being taken for noise."""


@dataclass(frozen=True)
class Candidate:
    unit: int
    chronic: bool
    margin: float
    """The statistic over its threshold."""
    base: float
    """The level that the unit would have if it were well."""
    noise: float
    shape: Shape

    @property
    def confidence(self) -> float:
        """A score that rises with the margin. It is not a calibrated probability."""
        return min(0.999, NormalDist().cdf(4 * self.margin - 2.5))


@dataclass
class Tracker:
    history: History = field(default_factory=History)
    moments: Floats = field(default_factory=lambda: np.zeros((3, len(WINDOWS), 2, 0), np.float32))
    """Fading sums of 1, u^2 and u^3, for the upper half of each window's standardised change u."""
    watched: dict[int, Watch] = field(default_factory=dict)
    resting: dict[int, int] = field(default_factory=dict)

    def update(self, step: int, values: Floats, peers: Floats, host: Ints, limits: Limits) -> list[Candidate]:
        """`peers` is the level of each unit's peers; NaN where they cannot be compared."""
        if not np.isfinite(values).any():
            return []
        self.moments = grown(self.moments, values.size, 0)
        ignored = np.zeros(values.size, bool)
        ignored[list(self.watched)] = True
        history = self.history
        history.append(step, values, ignored)

        level, count, past, past_count = history.means()
        usable = (count >= limits.min_steps) & (count * 2 > WINDOWS[:, None, None])
        comparable = usable & (past_count >= _MIN_PAST_STEPS)
        change = level - past
        weight = np.sqrt(count * past_count / np.maximum(count + past_count, 1)) * comparable
        score = change * weight
        over = (level[:, COARSE] - peers.astype(np.float32)) * usable[:, 0]

        self._learn(score, comparable)

        changed = (change >= np.log1p(limits.min_change)) & (score >= _SCREEN_SIGMAS * history.noise)
        chronic = over >= np.log1p(limits.min_chronic)
        units = np.flatnonzero(changed.any(axis=(0, 1)) | chronic.any(axis=0))
        self.resting = {unit: until for unit, until in self.resting.items() if until > history.length}
        found: list[Candidate] = []
        if units.size:
            others = (
                self._reference_units(units, score[0].max(axis=0), host, limits)
                & ~ignored
                & np.isfinite(values)
            )
            sigma, jump, sigmas = self._null(others, host, int(np.isfinite(values).sum()), limits)
            critical = sigmas * sigma + sigmas**2 * jump / 6
            change_margins = (score[..., units] / critical[..., None] * changed[..., units]).max(axis=0).T
            chronic_margin = self._chronic_margins(units, over, count[:, 0], critical, sigmas, others, limits)
            for unit, by_change, by_peers in zip(units, change_margins.tolist(), chronic_margin, strict=True):
                if max(*by_change, by_peers) >= limits.min_margin and unit not in self.resting:
                    found += self._examine(int(unit), by_change, by_peers, peers[unit], limits)
                    if max(*by_change, by_peers) < _NEAR_MARGIN:
                        self.resting[int(unit)] = history.length + _BRIEF_REST_STEPS
        return found

    def _learn(self, score: Floats, comparable: Mask) -> None:
        upper = np.maximum(score, 0)
        squared = upper * upper
        self.moments *= np.float32(1 - 1 / _NOISE_MEMORY_STEPS)
        self.moments[0] += comparable
        self.moments[1] += squared
        self.moments[2] += squared * upper

    def _reference_units(self, units: Ints, latest_score: Floats, host: Ints, limits: Limits) -> Mask:
        """The units that the null distribution is estimated from: all but the hosts that are slow now."""
        high = units[latest_score[units] >= _SCREEN_SIGMAS * self.history.noise]
        hosts = list(dict.fromkeys(host[high[np.argsort(-latest_score[high], kind="stable")]].tolist()))
        reporting = np.bincount(host, self.history.seen) > 0
        normal = np.ones(reporting.size, bool)
        normal[hosts[: max(1, int(reporting.sum() * limits.most_slow_hosts))]] = False
        return normal[host]

    def _null(self, others: Mask, host: Ints, units: int, limits: Limits) -> tuple[Floats, Floats, Floats]:
        """For each window and channel: the noise, the size of its jumps, and the critical value in sigmas.

        The false alarm rate is divided among the units (Bonferroni correction). The normal quantile is then
        widened to approximate Student's t, because the noise is itself estimated. The caller adds a
        Cornish-Fisher style term for skew, from the jump size.
        """
        total, squares, cubes = (self.moments @ others.astype(np.float32)).astype(np.float64)
        sigma = np.maximum(np.sqrt(2 * squares / np.maximum(total, 1)), self.history.noise)
        # Autocorrelated noise grows with the window, and long windows have the fewest samples to show it.
        sigma = np.maximum.accumulate(sigma, axis=0)
        jump = np.maximum(cubes / np.maximum(squares, 1e-12) - _NORMAL_JUMP * sigma, 0)
        # Windows overlap and a host's ranks are correlated, which lowers the effective degrees of freedom.
        alike = np.sqrt(np.count_nonzero(np.bincount(host[others])) / max(others.sum(), 1))
        freedom = 8 + alike * np.maximum(total / WINDOWS[:, None], others.sum()) / 2
        sigmas = -NormalDist().inv_cdf(limits.false_alarm_rate / units)
        return sigma, jump, sigmas * (1 + sigmas**2 / (4 * freedom))

    def _chronic_margins(
        self,
        units: Ints,
        over: Floats,
        count: Floats,
        critical: Floats,
        sigmas: Floats,
        others: Mask,
        limits: Limits,
    ) -> Floats:
        margins = np.zeros(units.size)
        floor = np.log1p(limits.min_chronic)
        others = others & np.isfinite(over[0])
        for window in np.flatnonzero((over[:, units] >= floor).any(axis=1)):
            # A host that is slow from the start shows no change, so it is still among the reference units.
            levels = over[window, others & (count[window] >= limits.min_steps)]
            scatter = _lower_spread(levels) if levels.size >= 8 else 0.0
            needed = sigmas[window, COARSE]
            sampling_error = np.maximum(
                critical[window, COARSE] / np.sqrt(np.maximum(count[window, units], 1)),
                needed * np.sqrt(max(scatter**2 - (1.25 * _HEALTHY_SIGMA) ** 2, 0)),
            )
            # The maximum of a sample grows with its size, so larger jobs get a wider healthy range.
            most = HEALTHY_MOST + _MORE_PER_DOUBLING * np.log2(max(levels.size / _HEALTHY_FLEET, 1))
            threshold = np.minimum(np.hypot(needed * _HEALTHY_SIGMA, sampling_error), most + sampling_error)
            slowest = -NormalDist().inv_cdf(0.05 / max(levels.size, 1)) * min(scatter, _HEALTHY_SIGMA)
            margin = over[window, units] / np.maximum(threshold, max(floor, slowest))
            margins = np.fmax(margins, np.where(over[window, units] >= floor, margin, 0))
        return margins

    def _examine(
        self, unit: int, by_change: list[float], by_peers: float, peers: float, limits: Limits
    ) -> list[Candidate]:
        """`by_change` has a margin for each channel."""
        series = self.history.series(unit)
        known = series[np.isfinite(series)]
        own_noise = MAD_TO_SIGMA * median(np.abs(np.diff(known))) / np.sqrt(2)
        noise = max(self.history.noise, own_noise if known.size >= 16 else 0)
        # A unit that is always noisier than the rest is tested against its own noise.
        discount = min(1.0, 1.5 * self.history.noise / noise) if _two_sided(known, noise) else 1.0
        found = []
        for chronic, margin in ((False, max(by_change) * discount), (True, by_peers)):
            if margin < limits.min_margin:
                continue
            base = float(peers) if chronic else float(self.history.centre[unit])
            shape = slowdown_shape(series - base, self.history.noise, limits.min_steps)
            if shape and not chronic and shape.length < series.size:
                base = self.history.base(unit, before=shape.length)
                shape = slowdown_shape(series - base, self.history.noise, limits.min_steps)
            floor = np.log1p(limits.min_chronic if chronic else limits.min_change)
            if not shape or min(shape.height, shape.excess) < 0.9 * floor:
                continue
            # One checkpoint or pause raises a coarse mean, so it must not count towards a small steady
            # excess.
            if not shape.intermittent and chronic:
                margin *= min(1.0, (shape.height + noise / 4) / shape.excess)
            elif not shape.intermittent and shape.height < _SCREEN_SIGMAS * self.history.noise:
                margin = by_change[FINE] * discount
            if margin >= limits.min_margin:
                found.append(Candidate(unit, chronic, float(margin), base, noise, shape))
        return found

    def watch(self, candidate: Candidate) -> None:
        shape = candidate.shape
        self.watched[candidate.unit] = Watch.begin(self.history, shape, candidate.base, candidate.chronic)
        self.history.unlearn(candidate.unit, None if candidate.chronic else shape.length)
        self.moments[..., candidate.unit] = 0

    def dismiss(self, candidate: Candidate) -> None:
        """Skips the unit for a few steps. By then it may be slower, or other units may be slow too."""
        self.resting[candidate.unit] = self.history.length + _REST_STEPS

    def recovered(self, step: int) -> dict[int, int]:
        """Ends the watch on units that are back to normal, and gives the last slow step of each."""
        if not self.watched or self.history.step_at(1) != step:
            return {}
        for unit, watch in self.watched.items():
            watch.follow(self.history, unit)
        back = {unit: watch.last_slow_step for unit, watch in self.watched.items() if watch.over}
        for unit in back:
            self.history.restart(unit, self.watched.pop(unit).calm_needed)
        return back


def _lower_spread(levels: Floats) -> float:
    """The scaled MAD. In a small sample it is capped by that of the fastest two thirds."""
    ordered = np.sort(levels)
    core = ordered[: ordered.size * 2 // 3]
    return min(spread(ordered), 1.6 * spread(core)) if ordered.size < 32 else spread(ordered)


def _two_sided(values: Floats, noise: float) -> bool:
    """Whether the older half of the series is noisy too, so that the noise is no part of the fault."""
    return spread(values[: values.size // 2]) > noise / 2
