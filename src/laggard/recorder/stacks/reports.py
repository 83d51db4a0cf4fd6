"""Sums the samples of finished steps into rows, within a budget of bytes."""

from collections import Counter

from laggard.recorder.files import Row
from laggard.recorder.stacks.folding import merge_rare

BYTES_PER_S = 500
# What may be written at once when a rank looks slow. Routine reports leave half of it unspent.
BURST_BYTES = 400_000
ROW_OVERHEAD_BYTES = 120
ROUTINE_STEPS, ALERT_STEPS = 8, 4
SHORTEST_NS, LONGEST_NS = 250_000_000, 30_000_000_000
MAX_UNREPORTED_STACKS = 512


class StackReports:
    def __init__(self, start_ns: int, max_bytes: int) -> None:
        self._burst_bytes = min(BURST_BYTES, max_bytes / 8)
        self._spare_bytes = self._burst_bytes
        self._samples: Counter[str] = Counter()
        self._steps = 0
        self._reported_ns = self._end_ns = start_ns
        self._step = 0

    def add(self, step: int, end_ns: int, samples: Counter[str], alert: bool) -> list[Row]:
        """Takes one step's samples, and gives a report when one is due."""
        earned = BYTES_PER_S * (end_ns - self._end_ns) / 1e9
        self._spare_bytes = min(self._burst_bytes, self._spare_bytes + earned)
        self._step, self._end_ns = step, end_ns
        self._steps += 1
        self._samples.update(samples)
        if len(self._samples) > MAX_UNREPORTED_STACKS:
            self._samples = merge_rare(self._samples)

        span_ns = end_ns - self._reported_ns
        has_steps = self._steps >= (ALERT_STEPS if alert else ROUTINE_STEPS)
        is_due = span_ns >= LONGEST_NS or (has_steps and span_ns >= SHORTEST_NS)
        is_affordable = self._spare_bytes > (0 if alert else self._burst_bytes / 2)
        return self.report() if is_due and is_affordable else []

    def report(self) -> list[Row]:
        samples, self._samples = merge_rare(self._samples), Counter()
        self._steps, self._reported_ns = 0, self._end_ns
        self._spare_bytes -= sum(len(stack) + ROW_OVERHEAD_BYTES for stack in samples)
        moment = {"time_ns": self._end_ns, "step": self._step}
        return [moment | {"stack": stack, "samples": count} for stack, count in samples.items()]
