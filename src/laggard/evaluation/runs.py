"""A case as runs: each job attempt's windows, and which of its nodes are unhealthy."""

from collections.abc import Iterable, Iterator

from laggard.detectors.window import Window
from laggard.evaluation.cases import Case
from laggard.pipeline import NO_JOB
from laggard.pipeline.step_buffer import StepBuffer
from laggard.schema.config import Config
from laggard.schema.errors import LaggardError
from laggard.schema.kinds import KINDS
from laggard.schema.tables import split_by_attempt
from laggard.schema.truth import Truth


def windows_of(
    case: Case, config: Config, most_steps: int | None = None
) -> Iterator[tuple[StepBuffer, Window]]:
    """Each window with the buffer of its run, which knows the layout."""
    buffers: dict[tuple[str, int], StepBuffer] = {}
    for batch in case.batches():
        for (job, attempt), rows in split_by_attempt(batch.rows).items():
            if job in (None, NO_JOB):
                continue
            buffer = buffers.setdefault((job, attempt or 0), StepBuffer(job, attempt or 0))
            buffer.add(batch.table, rows)
            if batch.table == "steps":
                yield from (
                    (buffer, window) for window in buffer.windows(config.detection, False, most_steps)
                )
    for buffer in buffers.values():
        yield from ((buffer, window) for window in buffer.windows(config.detection, True, most_steps))
    if strangers := {truth.job for truth in case.truth} - {job for job, _ in buffers}:
        raise LaggardError(
            f"{case.name}: the truth names job '{min(strangers)}', which has no telemetry there"
        )


def faults_by_node(buffer: StepBuffer, truths: Iterable[Truth]) -> dict[str, Truth]:
    """Each unhealthy node's earliest fault."""
    layout, run = buffer.layout(), (buffer.job, buffer.attempt)
    own = [truth for truth in truths if (truth.job, truth.attempt) == run and KINDS[truth.kind].blames]
    faults: dict[str, Truth] = {}
    for truth in sorted(own, key=lambda truth: -(truth.first_step or 0)):
        blameless = truth.kind == "rank_crash" or truth.cause in ("software", "workload")
        by_rank = [] if blameless else layout.places(rank for rank in truth.ranks if rank < layout.size)
        faults |= dict.fromkeys([truth.node] if truth.node else by_rank, truth)
    return faults
