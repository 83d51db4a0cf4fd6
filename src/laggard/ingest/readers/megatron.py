"""Megatron's training log: the whole job's time for each iteration."""

import re
from collections import defaultdict
from dataclasses import dataclass
from decimal import Decimal

from laggard.files.input_file import InputFile
from laggard.ingest.merge.sink import RowSink
from laggard.ingest.readers import Claim, Reader
from laggard.ingest.readers.common.attempts import attempt_lines, attempt_owner
from laggard.ingest.readers.common.timestamps import dated_ns, note_zone
from laggard.schema.errors import LaggardError

_START = re.compile(r"\biteration\s+(?P<step>\d{1,12})\s*/\s*(?P<total>\d{1,12})\s*\|")
_ELAPSED = re.compile(r"elapsedtimeperiteration\((?P<unit>m?s)\):(?P<time>\d{1,9}(\.\d{1,12})?|nan)\|")
_WRAPPED_LINES = 4


@dataclass(frozen=True)
class _Iteration:
    restarts: int
    step: int
    total: int
    duration_ns: int | None
    end_ns: int | None


def _recognises(source: InputFile) -> bool:
    chunks = source.chunks() if source.head_text else ()
    return any("iteration" in chunk and _START.search(chunk) for chunk in chunks)


def _iterations(source: InputFile) -> list[_Iteration]:
    found: list[_Iteration] = []
    start, record, lines_left = None, "", 0
    for restarts, line in attempt_lines(source):
        if "iteration" in line and (begun := _START.search(line)):
            start, record, lines_left = begun, "", _WRAPPED_LINES
        if not (start and lines_left):
            continue
        # A terminal wraps a line anywhere, and may drop the space there.
        record, lines_left = record + "".join(line.split()), lines_left - 1
        if elapsed := _ELAPSED.search(record):
            time = Decimal(elapsed["time"]) * (10**6 if elapsed["unit"] == "ms" else 10**9)
            end_ns = dated_ns(start.string[: start.start()])
            duration_ns = None if time.is_nan() else int(time)
            found.append(_Iteration(restarts, int(start["step"]), int(start["total"]), duration_ns, end_ns))
            start = None
    if not found:
        raise LaggardError(
            "it has no whole line like `iteration 5/ 100 | elapsed time per iteration (ms): 9 |`"
        )
    return found


def _read(sources: list[InputFile], out: RowSink) -> None:
    """Logs that aim at the same last iteration are of one job."""
    runs: dict[tuple[str, int], list[tuple[InputFile, list[_Iteration]]]] = defaultdict(list)
    for source, iterations in out.each(sources, _iterations):
        runs[out.owner(source)[0], iterations[0].total].append((source, iterations))
    for (job, _), logs in runs.items():
        logs.sort(key=lambda log: (log[1][0].end_ns or 0, log[1][0].step))
        source = logs[0][0]
        name = job if sum(other == job for other, _ in runs) == 1 else f"{job}/{source.path.stem}"
        attempts = _attempts([iteration for _, iterations in logs for iteration in iterations])
        for restarts, some in attempts.items():
            steps = {
                "step": [each.step for each in some],
                "duration_ns": [each.duration_ns for each in some],
                "start_ns": [
                    each.end_ns and each.duration_ns and each.end_ns - each.duration_ns for each in some
                ],
                "end_ns": [each.end_ns for each in some],
            }
            out.emit(source, "steps", steps, (name, attempt_owner(source, restarts, max(attempts), out)[1]))
            if some[0].end_ns:
                note_zone(out)
        out.note(
            "A Megatron log shows that a job slowed, never which rank; `laggard.recorder` times each rank."
        )


def _attempts(iterations: list[_Iteration]) -> dict[int, list[_Iteration]]:
    """A count that goes back is a restart from a checkpoint, even where no line says so."""
    attempts: dict[int, list[_Iteration]] = defaultdict(list)
    attempt, last = 0, None
    for iteration in dict.fromkeys(iterations):
        if last is None or iteration.restarts > last.restarts:
            attempt = max(iteration.restarts, attempt + (last is not None))
        elif iteration.step < last.step:
            attempt += 1
        attempts[attempt].append(last := iteration)
    return attempts


READER = Reader(_recognises, _read, Claim.LINES)
