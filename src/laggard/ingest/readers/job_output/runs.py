"""Decides which job and attempt each part of each file belongs to."""

from collections import defaultdict

from laggard.files.input_file import InputFile
from laggard.ingest.merge.sink import Owner, RowSink
from laggard.ingest.readers.job_output.records import AttemptLog
from laggard.ingest.readers.job_output.scan import FileLog
from laggard.ingest.readers.job_output.steps import MEGATRON, StepLine

Scanned = tuple[InputFile, FileLog]


def merge_files(files: list[Scanned], out: RowSink) -> dict[Owner, tuple[InputFile, AttemptLog]]:
    """Each attempt's lines from all files, with the first of those files."""
    merged: dict[Owner, tuple[InputFile, AttemptLog]] = {}
    for job, some in _by_job(files, out).items():
        runs = _runs(some)
        lengths = [max(len(log.attempts) for _, log in run) for run in runs]
        # Output that shows fewer attempts than the recording beside it is of the last ones.
        first = max(0, out.owner(some[0][0])[1] + 1 - sum(lengths))
        for run, length in zip(runs, lengths, strict=True):
            for source, log in run:
                start = first if log.is_requeued else first + length - len(log.attempts)
                for number, attempt in enumerate(log.attempts, start):
                    merged.setdefault((job, number), (source, AttemptLog()))[1].extend(attempt)
            first += length
    return merged


def _by_job(files: list[Scanned], out: RowSink) -> dict[str, list[Scanned]]:
    """Megatron logs that aim at different last iterations are of different jobs."""
    by_folder: dict[str, list[Scanned]] = defaultdict(list)
    for source, log in files:
        by_folder[out.owner(source)[0]].append((source, log))
    jobs: dict[str, list[Scanned]] = defaultdict(list)
    for job, some in by_folder.items():
        totals = [steps[0].total if (steps := _iterations(log)) else None for _, log in some]
        names: dict[int | None, str] = {None: job}
        for (source, log), total in zip(some, totals, strict=True):
            name = (
                job if len(set(totals) - {None}) < 2 else names.setdefault(total, f"{job}/{source.path.stem}")
            )
            jobs[name].append((source, log))
    return jobs


def _runs(files: list[Scanned]) -> list[list[Scanned]]:
    """Files of one run, such as its nodes' output, and the runs in order.

    Another Slurm job id starts a run, and so does a Megatron log that repeats earlier iterations.
    """
    by_id: dict[int | None, list[Scanned]] = defaultdict(list)
    for source, log in files:
        by_id[log.slurm_job].append((source, log))
    unnumbered = by_id.pop(None, [])
    runs = [by_id[job] for job in sorted(filter(None, by_id))] or [[]]
    done: dict[int, int | None] = {}
    timed = [file for file in unnumbered if _iterations(file[1])]
    for file in sorted(
        timed, key=lambda file: (_iterations(file[1])[0].end_ns or 0, _iterations(file[1])[0].step)
    ):
        durations = {line.step: line.duration_ns for line in _iterations(file[1])}
        if any(done.get(step, duration) != duration for step, duration in durations.items()):
            runs.append([])
            done = {}
        done |= durations
        runs[-1].append(file)
    runs[-1] += [file for file in unnumbered if not _iterations(file[1])]
    return runs


def _iterations(log: FileLog) -> list[StepLine]:
    return list(log.attempts[0].steps.series.get((MEGATRON, None), {}).values())
