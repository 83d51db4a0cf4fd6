"""Follows Python tracebacks, of which several ranks may print theirs at once, to their exceptions."""

import re
from dataclasses import dataclass, replace

from laggard.ingest.readers.job_output.prefixes import Speaker, is_only_tags, speaker_of
from laggard.ingest.readers.job_output.records import ErrorLine
from laggard.schema.exit_reasons import CHAIN_LINK, classify

_BEFORE_NAME = r"""(?<![\w./\\"'`(=<\-])"""
_MODULES = r"(?:[a-z_]\w*\.)"
_AFTER_NAME = r"(?:\(\w+\))?(?::(?= |$).*|\s*$)"
_USUAL_NAME = re.compile(
    rf"{_BEFORE_NAME}{_MODULES}*(?P<name>(?:[A-Z_]\w*)?(?:Error|Exception|Interrupt)){_AFTER_NAME}"
)
# `queue.Empty`, `StopIteration`. Such a name is taken for an exception only straight after a frame.
_OTHER_NAME = re.compile(
    rf"{_BEFORE_NAME}(?P<name>{_MODULES}+(?:[A-Z]\w+|timeout|\w*error)|(?:[A-Z]+[a-z\d]+){{2,6}}){_AFTER_NAME}"
)
# Other output can follow a frame too, unless the line carries the rank.
_SOUNDS_WRONG = re.compile(
    r"\.|Iteration|Exit|Timeout|Not[A-Z]|No[A-Z]|Fail|Denied|Exceeded|Expired|Un[a-z]{5}|Invalid|Bad|Missing"
)
_SOURCE_CODE = re.compile(r"\b(?:raise|except|return|import|as|in|from) $|[│#] ")
_FRAME = re.compile(r'File "[^"]*", line \d+(?:, in (?P<function>\S+))?')
# Where the traceback of an exception that nothing caught begins: a script, `-m`, or a child process.
_ENTRY_POINTS = (None, "<module>", "_run_module_as_main", "_bootstrap", "_wrap")
# These only report that a child process failed.
_WRAPPERS = re.compile(
    r"(ChildFailed|CalledProcess|ActorDied|RayActor|ActorUnavailable|WorkerCrashed|RayTask|TrainingFailed"
    r"|WorkerGroup)Error|Process(Raised|Exited)Exception"
)
_TORCH_HOOK = re.compile(r"\[rank\d+\]: $")
_WARNING = re.compile(r"\bW\d{4} [\d:.]+ ")
"""torch.compile logs the tracebacks of errors that it works around."""
_MOST_OPEN = 4096


@dataclass
class _Open:
    indent: int
    is_uncaught: bool = False
    is_harmless: bool = False
    in_cleanup: bool = False
    after_frame: bool = False
    is_caught: bool = False
    outer: ErrorLine | None = None
    """The exception that wraps this one."""
    root: ErrorLine | None = None
    """The exception during which this one was raised."""
    rank: int | None = None


class Tracebacks:
    def __init__(self) -> None:
        self._open: dict[Speaker, list[_Open]] = {}
        self._latest: dict[Speaker, ErrorLine | None] = {}
        """None after a harmless exception, whose chain is harmless too."""
        self._next_is_harmless: set[Speaker] = set()
        self._next_is_chained: set[Speaker] = set()

    def expect_harmless(self, speaker: Speaker) -> None:
        self._next_is_harmless.add(_stream(speaker))

    def expect_chained(self, speaker: Speaker) -> None:
        self._next_is_chained.add(_stream(speaker))

    def begin(self, speaker: Speaker, prefix: str, is_inner: bool, recorded_rank: int | None) -> None:
        """`recorded_rank` is for a traceback that torchrun repeats, indented, in its summary."""
        speaker = _stream(speaker)
        latest = self._latest.get(speaker)
        is_chained = speaker in self._next_is_chained
        goes_on = (is_chained or is_inner) and speaker in self._latest
        is_warning = bool(_WARNING.search(prefix))
        opened = _Open(
            indent=_indent(prefix),
            is_uncaught=recorded_rank is not None,
            is_harmless=is_warning or speaker in self._next_is_harmless or (goes_on and latest is None),
            outer=latest if is_inner else None,
            root=latest if is_chained else None,
            rank=recorded_rank,
        )
        self._next_is_harmless.discard(speaker)
        self._next_is_chained.discard(speaker)
        waiting = self._open.setdefault(speaker, [])
        waiting.append(opened)
        del waiting[:-_MOST_OPEN]

    def mark_cleanup(self, speaker: Speaker) -> None:
        if waiting := self._open.get(_stream(speaker)):
            waiting[-1].in_cleanup = True

    def find_exception(self, line: str) -> re.Match[str] | None:
        if frame := _FRAME.search(line):
            if waiting := self._open.get(_stream(speaker_of(line[: frame.start()]))):
                if not waiting[-1].after_frame:
                    waiting[-1].is_caught = frame["function"] not in _ENTRY_POINTS
                waiting[-1].after_frame = True
            return None
        for pattern in (_USUAL_NAME, _OTHER_NAME) if self._open else (_USUAL_NAME,):
            if (found := pattern.search(line)) and self._is_exception(found, line[: found.start()]):
                return found
        return None

    def _is_exception(self, found: re.Match[str], prefix: str) -> bool:
        if _SOURCE_CODE.search(prefix) or found["name"].endswith("Warning"):
            return False
        is_usual = found.re is _USUAL_NAME and found["name"] != "Error"
        if not (waiting := self._open.get(_stream(speaker_of(prefix)))):
            # People paste an exception without its traceback, and a logger may prefix only the first line.
            begins_line = is_only_tags(prefix) or bool(_TORCH_HOOK.search(prefix))
            return is_usual and ": " in found[0] and _indent(prefix) < 2 and begins_line
        is_aligned = _indent(prefix) <= max(waiting[-1].indent, 1)
        is_likely = bool(_TORCH_HOOK.search(prefix) or _SOUNDS_WRONG.search(found["name"]))
        return is_aligned and (is_usual or (waiting[-1].after_frame and is_likely))

    def end(self, error: ErrorLine, name: str, prefix: str, is_ignored: bool) -> ErrorLine | None:
        """The error, if it is a new one. The later exceptions of a chain are added to its first."""
        speaker = _stream(error.speaker)
        opened = self._close(speaker)
        # PyTorch puts the rank only before a traceback that nothing caught.
        opened.is_uncaught |= bool(_TORCH_HOOK.search(prefix))
        if opened.is_harmless or is_ignored:
            self._latest[speaker] = None
            return None
        if _WRAPPERS.fullmatch(name):
            if name == "RayTaskError":
                self._open.setdefault(speaker, []).append(_Open(opened.indent, is_uncaught=True))
                return None
            error.reason = "out_of_memory" if error.reason == "out_of_memory" else "peer_lost"
            if name in ("ChildFailedError", "CalledProcessError") or name.startswith("Process"):
                return None
        if earlier := opened.root or opened.outer:
            _join(earlier, error, is_root=earlier is opened.outer)
            earlier.is_fatal |= opened.is_uncaught
            earlier.is_caught &= opened.is_caught
            return None
        error.is_fatal |= opened.is_uncaught
        error.is_caught, error.in_cleanup = opened.is_caught, opened.in_cleanup
        if opened.rank is not None:
            error.speaker = replace(error.speaker, rank=opened.rank)
        self._latest[speaker] = error
        return error

    def _close(self, speaker: Speaker) -> _Open:
        if not (waiting := self._open.get(speaker)):
            is_harmless = speaker in self._next_is_harmless
            self._next_is_harmless.discard(speaker)
            return _Open(0, is_harmless=is_harmless)
        opened = waiting.pop()
        if not waiting:
            del self._open[speaker]
        return opened


def _join(chain: ErrorLine, new: ErrorLine, is_root: bool) -> None:
    """Makes the chain's message begin with its root."""
    if is_root:
        chain.related.insert(0, chain.quote)
        chain.message, chain.reason, chain.quote = new.message, new.reason, new.quote
        return
    chain.related.append(new.quote)
    root_message = chain.message.partition(CHAIN_LINK)[0]
    if new.message != root_message:
        chain.message = f"{root_message[:200]}{CHAIN_LINK}{new.message[:200]})"
    # A handler of an everyday exception may be the first to touch a bad GPU.
    if chain.reason == "software" and classify(new.message) in ("gpu_hardware", "out_of_memory"):
        chain.reason = new.reason


def _stream(speaker: Speaker) -> Speaker:
    """A line that is glued to another process's output has that one's tags before its own."""
    return speaker if speaker.rank is None else Speaker(speaker.rank)


def _indent(prefix: str) -> int:
    return len(prefix) - len(prefix.rstrip(" "))
