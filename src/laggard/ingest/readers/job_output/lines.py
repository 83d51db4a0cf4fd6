"""Stage 1: picks out the few lines worth reading, without looking at the others in Python."""

from collections.abc import Iterator, Sequence

import polars as pl

from laggard.files.input_file import InputFile

_TERMINAL_CODE = r"\x1b(?:\[[0-9;?]*[A-Za-z]|\][^\x07\n]*\x07)"
_CHUNK_CHARS = 4 << 20
_START_CHARS, _END_CHARS = 3072, 1024
# An exception may have any name, and a wrapped line goes on with anything, so what follows these is read too.
_CONTINUED = r'File "[^"]*", line \d|iteration +\d+ */ *\d+ *\|'
_COMPLETE = r"per iteration \(m?s\): \S+ \|"
# Most of a large log is NCCL's INFO lines. Searching them for a few marks is eight times faster than for all.
_AMONG_CHATTER = r"Init COMPLETE|Bootstrap|; OOB |Traceback|Watchdog|rror|iteration |\r."
_FOLLOWING_LINES = 40


def marked_lines(
    source: InputFile, marks: Sequence[str], patterns: Sequence[str]
) -> Iterator[tuple[int, str]]:
    """The lines that hold one of `marks` or match one of `patterns`, with their numbers.

    Lines are numbered as `grep -n` does, so all that a progress bar draws on one line has one number.
    """
    wanted = "|".join(map(pl.escape_regex, [*marks, 'File "']))
    first_number = 1
    for chunk in source.chunks(_CHUNK_CHARS, keep_returns=True):
        # A log that is pasted from a web page has no-break spaces.
        text = chunk.removesuffix("\n").replace("\xa0", " ")
        lines = pl.Series("text", [text]).str.split("\n").explode(empty_as_null=False)
        if "\x1b" in chunk:
            lines = lines.str.replace_all(_TERMINAL_CODE, "")
        is_marked = lines.str.contains(_AMONG_CHATTER) | ~lines.str.contains("NCCL INFO", literal=True)
        candidates = is_marked.arg_true()
        is_marked.scatter(candidates, lines.gather(candidates).str.contains(wanted))
        for pattern in patterns:
            is_marked |= lines.str.contains(f"(?mR){pattern}")
        marked = is_marked.arg_true()
        texts = lines.gather(marked)
        continued = [-1, *marked.filter(texts.str.contains(_CONTINUED) & ~texts.str.contains(_COMPLETE))]
        following = {index + ahead for index in continued for ahead in range(1, _FOLLOWING_LINES + 1)}
        indices = sorted(index for index in following.union(marked) if index < lines.len())
        for index, line in zip(indices, lines.gather(indices), strict=True):
            for drawn in filter(None, line.split("\r")):
                yield first_number + index, _shortened(drawn)
        first_number += lines.len() - (not chunk.endswith("\n"))


def _shortened(line: str) -> str:
    """DeepSpeed prints its return code after the whole command line."""
    is_long = len(line) > _START_CHARS + _END_CHARS
    return f"{line[:_START_CHARS]} ... {line[-_END_CHARS:]}" if is_long else line
