"""Finds where one attempt of a job ends and the next begins, in output that holds several."""

import re
from collections.abc import Iterator

from laggard.files.input_file import InputFile
from laggard.ingest.merge.sink import Owner, RowSink
from laggard.ingest.readers.common.timestamps import dated_ns

REQUEUE_MARKS = ("DUE TO JOB REQUEUE", "DUE TO PREEMPTION", "DUE TO NODE FAILURE")
_TORCHRUN_RESTART = re.compile(r"(\d+)/\d+ attempts left; will restart worker group")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_SAME_REQUEUE_NS = 30 * 10**9
"""Slurm writes the notice once for the job and once for each of its steps."""


def attempt_lines(source: InputFile) -> Iterator[tuple[int, str]]:
    """Each line with the number of restarts before it."""
    restarts, requeued_ns, attempts_left = 0, None, None
    for chunk in source.chunks():
        for line in _COLOUR.sub("", chunk).removesuffix("\n").split("\n"):
            if "DUE TO " in line and any(mark in line for mark in REQUEUE_MARKS):
                now_ns = dated_ns(line) or 0
                if requeued_ns is None or abs(now_ns - requeued_ns) > _SAME_REQUEUE_NS:
                    yield restarts, line
                    restarts, requeued_ns, attempts_left = restarts + 1, now_ns, None
                continue
            yield restarts, line
            # The launcher of every node says so.
            if (
                "attempts left" in line
                and (left := _TORCHRUN_RESTART.search(line))
                and left[1] != attempts_left
            ):
                restarts, attempts_left = restarts + 1, left[1]


def attempt_owner(source: InputFile, restarts: int, most_restarts: int, out: RowSink) -> Owner:
    """Output that shows fewer attempts than the recording beside it is of the last ones."""
    job, last = out.owner(source)
    return job, max(0, last - most_restarts) + restarts
