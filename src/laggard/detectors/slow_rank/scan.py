"""Proposes ranks that may be slow: a multiscale scan for a shift in the mean of their log own time.

It proposes generously and rules nothing out. The model decides.
"""

from dataclasses import dataclass, field
from statistics import NormalDist

import numpy as np

from laggard.detectors.context import Context
from laggard.detectors.signals.layout import Layout
from laggard.detectors.stats.arrays import MAD_TO_SIGMA, Floats, Ints, Mask, column_medians, grown, no_ints
from laggard.detectors.stats.history import COARSE, FINE, WINDOWS, History

PEERS, REPLICA = "peers", "mates"
CHANGE, HOST_CHANGE, LEVEL = range(3)
MIN_PAST_STEPS = 4

# A candidate's statistic is at least this share of its critical value.
_MIN_MARGIN = 0.5
# A slow host stops being a reference this far over the fastest quarter: in sigmas, and at least.
_REFERENCE_SIGMAS, _REFERENCE_REACH = 3.0, 0.05
# The same for its mean over a window, which shows a slow host in a job too noisy for one step to.
_LASTING_SIGMAS = 2.5
# A level counts for no more than a change of this margin, so that a heavy stage hides no change within it.
_LEVEL_WORTH = 0.7
_NULL_MEMORY_STEPS = 128
_NULL_UNITS = 256
_MOST_CANDIDATES = 64
# A new and strong candidate is proposed in every step, and the others in one of this many.
_NEW_STEPS, _STRONG_MARGIN, _REST_STEPS = 24, 0.8, 4
# The channel after a history's two: the fine one, averaged over each host.
_HOST = 2


@dataclass
class View:
    """Each rank's log excess over one kind of reference, and the null distribution of its scan statistics."""

    history: History = field(default_factory=History)
    scale: Floats = field(default_factory=lambda: np.zeros((len(WINDOWS), 3)))
    """By window: the statistic's robust standard deviation for ranks in both channels, and for hosts."""
    samples: Floats = field(default_factory=lambda: np.zeros((len(WINDOWS), 3)))

    def margins(self, host: Ints, critical: float, min_change: float, healthy_most: float) -> Floats:
        """Each rank's `CHANGE`, `HOST_CHANGE` and `LEVEL` in their best windows, over `critical`."""
        level, count, past, past_count = self.history.means()
        filled = 2 * count > WINDOWS[:, None, None]
        change = np.empty((len(WINDOWS), 3, host.size))
        change[:, :_HOST] = level - past
        np.copyto(change[:, :_HOST], np.nan, where=~(filled & (past_count >= MIN_PAST_STEPS)))
        change[:, _HOST] = _host_means(change[:, FINE], host)
        weight = np.sqrt(count * past_count / np.maximum(count + past_count, 1))
        sampled = slice(None, None, 1 + host.size // _NULL_UNITS)
        self._learn_null(change[..., sampled] * weight[..., sampled])
        limits, margins = critical * self.sigmas(host), np.zeros((3, host.size))

        # Few ranks pass the floors, so only theirs are worked out.
        window, channel, rank = at = _positions(change >= min_change)
        margin = change[at] * weight[window, 0, rank] / limits[window, channel]
        np.maximum.at(margins, (np.where(channel == _HOST, HOST_CHANGE, CHANGE), rank), margin)

        # A fault that was there from the start shows no change, only a level beyond the healthy range.
        window, rank = _positions(filled[:, 0] & (level[:, COARSE] >= healthy_most))
        error = limits[window, COARSE] / np.sqrt(count[window, 0, rank])
        np.maximum.at(margins[LEVEL], rank, level[window, COARSE, rank] / np.hypot(healthy_most, error))
        return margins

    def lately_slow(self, host: Ints) -> Mask:
        level, count, _, _ = self.history.means()
        level, count = level[2:4, COARSE], np.maximum(count[2:4, 0], 1)
        error = self.sigmas(host)[2:4, COARSE, None] / np.sqrt(count)
        fastest = np.sort(level, axis=1)[:, [level.shape[1] // 4]]
        slow = (level > fastest + np.maximum(_LASTING_SIGMAS * error, _REFERENCE_REACH)).any(axis=0)
        return grown(np.asarray(slow), host.size, False)

    def sigmas(self, host: Ints) -> Floats:
        """At least what independent noise gives, and at least that of any shorter window."""
        independent = self.history.noise * np.sqrt([1, 1, (host.max() + 1) / host.size])
        return np.maximum.accumulate(np.maximum(self.scale, independent), axis=0)

    def _learn_null(self, score: Floats) -> None:
        sizes = np.abs(score)
        scale = MAD_TO_SIGMA * column_medians(sizes.reshape(-1, sizes.shape[-1]).T).reshape(self.scale.shape)
        known = np.isfinite(scale)
        self.samples = np.minimum(self.samples + known, _NULL_MEMORY_STEPS)
        # The cap keeps a fault on half of the hosts from passing for noise.
        capped = np.minimum(scale, 2 * np.maximum(self.scale, self.history.noise))
        self.scale += np.where(known, capped - self.scale, 0) / np.maximum(self.samples, 1)


@dataclass
class Proposals:
    """At most one rank of a host, and besides it the job's first or last."""

    ranks: Ints
    margins: Floats
    """Statistics over their critical values. Three rows against the peers, and three against the replica."""


@dataclass
class Scan:
    views: dict[str, View] = field(default_factory=lambda: {PEERS: View()})
    proposed_since: Ints = field(default_factory=no_ints)
    """By rank, the count of timed steps when it became a candidate; 0 if it is none."""
    proposed_at: Ints = field(default_factory=no_ints)

    @property
    def peers(self) -> History:
        return self.views[PEERS].history

    def excesses(self, layout: Layout, own: Floats, blamed: Mask) -> dict[str, Floats]:
        """Over its peers, which do the same work, and over its replica, which has the same tokens."""
        log_own = np.log(own)
        reach = max(_REFERENCE_SIGMAS * self.peers.noise, _REFERENCE_REACH)
        slow = blamed | self.views[PEERS].lately_slow(layout.host) if reach > _REFERENCE_REACH else blamed
        excesses = {PEERS: log_own - layout.peers.healthy(log_own, slow, reach)}
        if layout.has_replicas:
            # A stage on one host has no peers elsewhere, but its ratio to the other stages should not change.
            values = np.where(layout.peers.hosts > 1, excesses[PEERS], log_own)
            excesses[REPLICA] = values - layout.replica.typical(values)
        return excesses

    def update(self, context: Context, excesses: dict[str, Floats], blamed: Mask) -> Proposals:
        config, layout, host = context.config, context.layout, context.layout.host
        timed = np.isfinite(list(excesses.values())).any(axis=0)
        critical = -NormalDist().inv_cdf(config.false_alarm_rate / timed.sum())
        # Slices of time cut across steps, so overlap cannot be told from waiting and differences grow.
        caution = 1 if context.findings.numbered else 2
        floors = np.log1p(caution * config.min_change), np.log1p(caution * config.min_chronic_excess)
        margins = np.zeros((2, 3, host.size))
        for row, (name, excess) in enumerate(excesses.items()):
            view = self.views.setdefault(name, View())
            view.history.append(context.step, excess, blamed)
            margins[row] = view.margins(host, critical, *floors)
        # Stages differ in their work, so the level of one that has no peers says nothing.
        margins[1, LEVEL, layout.peers.hosts == 1] = 0
        margins = margins.reshape(-1, host.size) * timed
        ranks = self._choose(margins, host, blamed)
        return Proposals(ranks, margins[:, ranks])

    def _choose(self, margins: Floats, host: Ints, blamed: Mask) -> Ints:
        now, best = self.peers.length, margins.max(axis=0)
        since, self.proposed_at = (
            grown(self.proposed_since, host.size, 0),
            grown(self.proposed_at, host.size, 0),
        )
        strong = best >= _STRONG_MARGIN
        self.proposed_since = np.where(strong, np.where(since > 0, since, now), 0)
        due = (strong & (now - self.proposed_since < _NEW_STEPS)) | (now % _REST_STEPS == 0)
        ranks = np.flatnonzero(best >= _MIN_MARGIN)
        if blamed.any():
            ranks = ranks[~np.isin(host[ranks], host[blamed])]
        if not due[ranks].any():
            return no_ints()
        ranks = ranks[np.argsort(-preferences(margins[:, ranks]).max(axis=0), kind="stable")]
        at_an_end = (ranks == 0) | (ranks == host.size - 1)
        ranks = ranks[np.sort(np.unique(2 * host[ranks] + at_an_end, return_index=True)[1])]
        ranks = ranks[due[ranks]]
        # Of too many, those that have waited longest go first, so that a heavy stage hides no fault.
        chosen: Ints = ranks[np.argsort(self.proposed_at[ranks], kind="stable")[:_MOST_CANDIDATES]]
        self.proposed_at[chosen] = now
        return chosen


def preferences(margins: Floats) -> Floats:
    """The margins as they compete to describe a host. A hundredth of the rank's others breaks ties."""
    is_level = np.arange(len(margins))[:, None] % 3 == LEVEL
    worth: Floats = np.where(is_level, np.minimum(margins, 1) * _LEVEL_WORTH, margins)
    worth += (margins + margins.sum(axis=0)) / 100
    return worth


def _positions(marked: Mask) -> tuple[Ints, ...]:
    """As `np.nonzero`, which is ten times as slow with more than one axis."""
    return np.unravel_index(np.flatnonzero(marked), marked.shape)


def _host_means(values: Floats, host: Ints) -> Floats:
    """For each row, each rank's value replaced by the mean over its host."""
    known, hosts = np.isfinite(values), int(host.max()) + 1
    cells = (np.arange(len(values))[:, None] * hosts + host).ravel()
    sums, counts = (np.bincount(cells, part.ravel()) for part in (np.where(known, values, 0), known))
    means: Floats = (sums / counts).take(cells).reshape(values.shape)
    return means
