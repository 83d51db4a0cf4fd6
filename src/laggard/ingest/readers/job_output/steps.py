"""The whole job's step times, from the lines that training frameworks print."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from decimal import Decimal
from itertools import pairwise

from laggard.ingest.merge.quotes import Quote
from laggard.ingest.readers.common.timestamps import dated_ns, yearless_ns

_STEP = r"(?P<step>\d{1,12})"
_SECONDS = r"(?P<seconds>\d{1,9}(?:\.\d{1,20})?)(?![\d.e])"
_MLLOG = r':::MLLOG \{.{0,60}"time_ms": (?P<time_ms>\d{1,13}),'
_MLLOG_STEP = rf'"(?:step|step_num|samples_count)": (?:\[\d+, )?{_STEP}'

MEGATRON, MLLOG, TQDM = "Megatron", "MLLOG", "tqdm"
# A format, the text that its lines hold, and their pattern. Of a log's formats, the first is used.
# Where a line has no `seconds`, the time between two lines gives them.
# fmt: off
_FORMATS = tuple((name, mark, re.compile(pattern)) for name, mark, pattern in (
    (MEGATRON, "iteration ", rf"\biteration\s+{_STEP}\s*/\s*(?P<total>\d{{1,12}})\s*\|(?! lr:)"),
    ("NeMo", "train_step_timing", rf"global_step[:=] ?{_STEP}.*?train_step_timing(?: in s)?[:=] ?{_SECONDS}"),
    ("DeepSpeed pipeline", "iter time (s)", rf"steps: {_STEP} loss: .{{0,30}}iter time \(s\): {_SECONDS}"),
    ("torchtitan", "step: ", rf"\bstep: +{_STEP}\s+loss: "),
    ("DeepSpeed", ", skipped=", rf"\bstep={_STEP}, skipped="),
    ("DeepSpeed timer", "SamplesPerSec=", rf"(?:global_step=|\] \d+/){_STEP}, (?:RunningAvg)?SamplesPerSec="),
    ("MLLOG timer", "train_step_time", rf'{_MLLOG}.*"train_step_time": {_SECONDS}.*{_MLLOG_STEP}'),
    (MLLOG, ":::MLLOG", rf'{_MLLOG}.*"key": "(?:tracked_stats|train_loss)".*{_MLLOG_STEP}'),
))
# fmt: on
_RATES = ("it/s", "s/it", "step/s", "s/step", "batch/s", "s/batch")
STEP_MARKS = (*(mark for _, mark, _ in _FORMATS), *_RATES)

_MEGATRON_TIME = re.compile(r"elapsedtimeperiteration\((?P<unit>m?s)\):(?P<time>\d{1,9}(\.\d{1,12})?|nan)\|")
_WRAPPED_LINES = 4
_BATCH_SIZE = re.compile(r'"key": "global_batch_size", "value": (\d{1,9})')
_BAR = re.compile(
    rf"(?<![\d.]){_STEP}(?:/(?P<total>\d{{1,12}})|/\?|it|step|batch) "
    r"\[(?P<elapsed>\d{1,4}(?::\d\d){1,2})(?:<[^,\]]*)?, *"
    rf"(?P<rate>\d{{1,6}}\.\d{{1,6}})(?P<unit>{'|'.join(_RATES)})"
)
_BAR_TITLE = re.compile(r"([A-Za-z][^\[\]|]{0,80}): +(?:(?:\d+%)?\||$)")
_NOT_TRAINING = re.compile(
    r"(?i)load|fetch|map|filter|token|eval|valid|test|sanity|predict|generat|sav|pars|resolv|process|captur"
)
_EPOCH = re.compile(r"(?i)epoch\W{0,2}\d")
# A bar's clock counts whole seconds, so a span this long is right within 5%.
_SHORTEST_SPAN_NS = 20 * 10**9


@dataclass(frozen=True, slots=True)
class StepLine:
    format: str
    step: int
    quote: Quote
    total: int | None = None
    duration_ns: int | None = None
    end_ns: int | None = None
    clock_ns: int | None = None
    """On a clock that only gives differences."""


class StepParser:
    """Reads the lines of one file in order."""

    def __init__(self) -> None:
        self._wrapped: StepLine | None = None
        self._prefix, self._record, self._lines_left = "", "", 0
        self.batch_size = 0

    def parse(self, quote: Quote) -> tuple[StepLine, str] | None:
        """The step that this line ends, and the line's prefix."""
        line = quote.text
        if "global_batch_size" in line and (size := _BATCH_SIZE.search(line)):
            self.batch_size = int(size[1])
        for name, mark, pattern in _FORMATS:
            if mark in line and (found := pattern.search(line)):
                prefix = line[: found.start()]
                step = _step_line(name, found, quote, prefix)
                if name != MEGATRON:
                    return step, prefix
                self._wrapped, self._prefix, self._record, self._lines_left = step, prefix, "", _WRAPPED_LINES
        if self._wrapped and self._lines_left:
            return self._unwrap(self._wrapped, line)
        return _bar_line(quote) if "/s" in line or "s/" in line else None

    def _unwrap(self, step: StepLine, line: str) -> tuple[StepLine, str] | None:
        # A terminal wraps a line anywhere, and may drop the space there.
        self._record, self._lines_left = self._record + "".join(line.split()), self._lines_left - 1
        if not (elapsed := _MEGATRON_TIME.search(self._record)):
            return None
        self._wrapped = None
        time = Decimal(elapsed["time"]) * (10**6 if elapsed["unit"] == "ms" else 10**9)
        return replace(step, duration_ns=None if time.is_nan() else int(time)), self._prefix


def _step_line(name: str, found: re.Match[str], quote: Quote, prefix: str) -> StepLine:
    given = found.groupdict()
    end_ns = int(given["time_ms"]) * 10**6 if "time_ms" in given else dated_ns(prefix)
    return StepLine(
        name,
        int(given["step"]),
        replace(quote, text=quote.text[: found.end() + 100]),
        total=int(given["total"]) if "total" in given else None,
        duration_ns=int(Decimal(given["seconds"]) * 10**9) if "seconds" in given else None,
        end_ns=end_ns,
        clock_ns=end_ns or yearless_ns(prefix),
    )


def _bar_line(quote: Quote) -> tuple[StepLine, str] | None:
    if not (bar := _BAR.search(quote.text)) or not (rate := float(bar["rate"])):
        return None
    before = quote.text[: bar.start()]
    title = titled[1] if (titled := _BAR_TITLE.search(before)) else ""
    if _NOT_TRAINING.search(title.rpartition(" - ")[2]):
        return None
    seconds = sum(int(part) * 60**power for power, part in enumerate(reversed(bar["elapsed"].split(":"))))
    # Lightning's rate is the mean of the whole epoch, so only its clock shows a change.
    is_mean = bool(_EPOCH.search(title)) and "v_num" in quote.text
    duration_ns = None if is_mean else round(1e9 * (rate if bar["unit"].startswith("s/") else 1 / rate))
    shown = replace(quote, text=bar[0] + "]")
    total = int(bar["total"]) if bar["total"] else None
    step = StepLine(TQDM, int(bar["step"]), shown, total, duration_ns, clock_ns=seconds * 10**9)
    return step, before


@dataclass
class StepLog:
    series: dict[tuple[str, int | None], dict[int, StepLine]] = field(
        default_factory=lambda: defaultdict(dict)
    )
    """By format and, for progress bars, their length. Of the ranks that print a step, the first counts."""
    batch_size: int = 0

    def add(self, line: StepLine) -> None:
        self.series[line.format, line.total if line.format == TQDM else None].setdefault(line.step, line)

    def extend(self, other: "StepLog") -> None:
        for key, lines in other.series.items():
            self.series[key] = lines | self.series[key]
        self.batch_size = self.batch_size or other.batch_size

    def timed(self) -> list[StepLine]:
        """The steps of the best format that has times."""
        for name, _, _ in _FORMATS:
            lines = self._sorted((name, None))
            if name.startswith(MLLOG):
                lines = self._counted_in_steps(lines)
            if lines := (lines if name == MEGATRON else _with_durations(lines, 1)):
                return lines
        # Evaluation and data preparation draw bars too. Training takes the longest.
        bars = [self._sorted(key) for key in self.series if key[0] == TQDM]
        longest = max(
            bars, key=lambda lines: max((line.clock_ns or 0 for line in lines), default=0), default=[]
        )
        return _with_durations(longest, _SHORTEST_SPAN_NS)

    def _sorted(self, key: tuple[str, int | None]) -> list[StepLine]:
        return [line for _, line in sorted(self.series.get(key, {}).items())]

    def _counted_in_steps(self, lines: list[StepLine]) -> list[StepLine]:
        """Many MLPerf benchmarks count samples under the name `step`."""
        if self.batch_size and all(line.step % self.batch_size == 0 for line in lines):
            return [replace(line, step=line.step // self.batch_size) for line in lines]
        return lines


def _with_durations(lines: list[StepLine], shortest_span_ns: int) -> list[StepLine]:
    if any(line.duration_ns is not None for line in lines):
        return lines
    marks: list[tuple[StepLine, int]] = []
    for line in lines:
        if line.clock_ns is not None and not (marks and 0 <= line.clock_ns - marks[-1][1] < shortest_span_ns):
            marks.append((line, line.clock_ns))
    return [
        replace(line, duration_ns=(clock_ns - earlier_ns) // (line.step - earlier.step))
        for (earlier, earlier_ns), (line, clock_ns) in pairwise(marks)
        if clock_ns > earlier_ns
    ]
