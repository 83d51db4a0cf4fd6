"""The NCCL profiler plugins that time each connection: CoMMA, and NCCL's own example."""

from laggard.files.input_file import InputFile
from laggard.ingest.merge.sink import RowSink
from laggard.ingest.readers import Reader
from laggard.ingest.readers.connections import comma, example_plugin
from laggard.ingest.readers.connections.rows import emit_jobs
from laggard.ingest.readers.connections.timings import Timings
from laggard.schema.errors import LaggardError
from laggard.schema.validation import Problem


def _read(sources: list[InputFile], out: RowSink) -> None:
    def parse(source: InputFile) -> Timings:
        parse_lines = comma.parse if comma.recognises(source.head_text) else example_plugin.parse
        timings = parse_lines(source.lines())
        if timings.problems and not timings.members:
            cause, (line, _) = next(iter(timings.problems.items()))
            raise LaggardError(f"line {line}: {cause}")
        for cause, (line, count) in timings.problems.items():
            out.complain(Problem(cause, count, 0, None, True), f"{source.path}, line {line}")
        if not timings.members:
            raise LaggardError("it holds no finished operation")
        return timings

    emit_jobs(list(out.each(sources, parse)), out)


READER = Reader(
    lambda source: comma.recognises(source.head_text) or example_plugin.recognises(source.head_text),
    _read,
    turn=2,
)
