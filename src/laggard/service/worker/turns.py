"""Decides whose detectors run next.

A turn has a fixed cost of some 40 ms, however few its rows. So the jobs that step as usual share a few turns
a second, and the more there are, the more steps each turn covers. A job that may have failed goes first.
"""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from laggard.schema.config.detection import DetectionConfig
from laggard.service.worker.inbox import Inbox

# From this many rows on, the fixed cost hardly counts.
_MANY_ROWS = 10_000
# Past this, nothing more is read until turns have made room.
_MOST_ROWS = 1_000_000
# Reading has a fixed cost too, so a round lasts longer with more jobs. It delays every urgent turn.
_ROUND_S_PER_JOB, _LONGEST_ROUND_S = 0.005, 1.0
# Steps are read in bursts, so a shorter pause between them means nothing.
_LEAST_STANDSTILL_S = 8.0
_URGENT_WITHIN_S, _ORDINARY_WITHIN_S = 10.0, 120.0


@dataclass
class _Budget:
    """A token bucket."""

    per_s: float
    most: float
    _left: float = 0.0
    _filled_s: float = -float("inf")

    def spend(self) -> bool:
        now_s = time.monotonic()
        self._left, self._filled_s = min(self.most, self._left + (now_s - self._filled_s) * self.per_s), now_s
        allowed = self._left >= 1
        self._left -= allowed
        return allowed


class Turns:
    def __init__(self, config: DetectionConfig) -> None:
        self._config = config
        self._ordinary, self._standing = _Budget(4, 20), _Budget(3, 6)

    @staticmethod
    def round_s(jobs: int) -> float:
        """How long to leave between two reads."""
        return min(jobs * _ROUND_S_PER_JOB, _LONGEST_ROUND_S)

    def due(self, inboxes: Mapping[str, Inbox]) -> Iterator[str]:
        """The jobs of one round. Each is to be run before the next is asked for."""
        now_s = time.monotonic()
        ends_s = now_s + _LONGEST_ROUND_S
        oldest_first = sorted((job for job in inboxes if inboxes[job].rows), key=lambda j: inboxes[j].since_s)
        stood_s = {job: self._stood_s(inboxes[job], now_s) for job in oldest_first}
        standing = [
            job for job in oldest_first if stood_s[job] and self._is_due(inboxes[job], stood_s[job], now_s)
        ]
        # A long hang changes slowly, so waits count relative to its length.
        standing.sort(key=lambda job: (inboxes[job].since_s - now_s) / stood_s[job])
        for job in [*(job for job in oldest_first if inboxes[job].urgent), *standing]:
            inbox = inboxes[job]
            if inbox.rows and time.monotonic() < ends_s and (inbox.urgent or self._standing.spend()):
                inbox.stands = bool(stood_s[job])
                yield job
        rows, ran = sum(inbox.rows for inbox in inboxes.values()), False
        for job in oldest_first:
            inbox, crowded = inboxes[job], rows > _MOST_ROWS
            if ran and not crowded and time.monotonic() > ends_s:
                return
            if inbox.rows and (crowded or inbox.rows >= _MANY_ROWS or self._ordinary.spend()):
                rows, ran, inbox.stands = rows - inbox.rows, True, bool(stood_s[job])
                yield job

    def overdue_s(self, inboxes: Mapping[str, Inbox]) -> dict[str, float]:
        """The jobs that have waited too long for their findings to be trusted, and how long."""
        now_s, overdue = time.monotonic(), {}
        for job, inbox in inboxes.items():
            allowed_s = _URGENT_WITHIN_S if inbox.urgent else _ORDINARY_WITHIN_S
            if stood_s := self._stood_s(inbox, now_s):
                allowed_s = min(allowed_s, max(_URGENT_WITHIN_S, stood_s / 4))
            if inbox.rows and now_s - inbox.since_s > allowed_s:
                overdue[job] = round(now_s - inbox.since_s, 1)
        return overdue

    def _is_due(self, inbox: Inbox, stood_s: float, now_s: float) -> bool:
        """A standstill is checked in every round until a dead node would have shown, then less often."""
        shown_s = self._config.silence_s + inbox.step_s + _LEAST_STANDSTILL_S
        return now_s - inbox.since_s >= min((stood_s - shown_s) / 8, _ORDINARY_WITHIN_S / 4)

    def _stood_s(self, inbox: Inbox, now_s: float) -> float:
        """The time since the job's last step, or 0 while that is too short for a stall."""
        config, stood_s = self._config, now_s - inbox.stepped_s
        stall_s = max(_LEAST_STANDSTILL_S, config.min_stall_s, config.stall_steps * inbox.step_s)
        return stood_s if stood_s >= stall_s else 0.0
