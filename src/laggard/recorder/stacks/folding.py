"""Turns frames into the text of a folded stack, and keeps that text short."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from types import FrameType

Location = tuple[str, str, int]
"""File, function and line."""

OUTER_FRAMES, INNER_FRAMES = 12, 20
MAX_NAME_CHARS = 100
# A report is merged down to this many stacks, but one with over `RARE_SHARE` of the samples stays whole.
FEW_STACKS = 16
RARE_SHARE = 0.03

_OURS = f"{Path(__file__).parents[1]}/"
_STANDARD_LIBRARY = f"{Path(os.__file__).parent}/"
# These only pass calls on. They are most of a deep stack, and some are there only in timed steps.
_PLUMBING = re.compile(
    r"runpy\.py|<frozen (runpy|importlib.*)>|contextlib\.py|torch/(_ops|_compile|_dynamo/eval_frame"
    r"|utils/_contextlib|nn/modules/(module|container)|distributed/c10d_logger)\.py"
)


def locations(frame: FrameType | None) -> Iterator[Location]:
    """Innermost first."""
    while frame is not None:
        yield frame.f_code.co_filename, frame.f_code.co_name, frame.f_lineno or 0
        frame = frame.f_back


def fold(innermost_first: Iterable[Location], script_folder: str) -> str:
    frames = [
        f"{name}:{function[:MAX_NAME_CHARS]}:{line}"
        for file, function, line in innermost_first
        if (name := short_name(file, script_folder))
    ]
    del frames[INNER_FRAMES:-OUTER_FRAMES]
    return ";".join(reversed(frames))


@lru_cache(maxsize=4096)
def short_name(file: str, script_folder: str) -> str | None:
    """The same on every host, wherever Python is installed. None for a file that is left out."""
    if file.startswith(_OURS):
        return None
    _, installed, package_file = file.rpartition("-packages/")
    if installed:
        name = package_file if package_file.startswith("torch/") else f"site-packages/{package_file}"
    else:
        name = file.removeprefix(_STANDARD_LIBRARY).removeprefix(f"{script_folder}/")
    return None if _PLUMBING.fullmatch(name) else name[-MAX_NAME_CHARS:].replace(";", ",")


def merge_rare(samples: Counter[str]) -> Counter[str]:
    """Counts rare stacks under their callers, deepest first, so that few remain."""
    rare = RARE_SHARE * samples.total()
    merged = samples.copy()
    by_depth = defaultdict(set)
    for stack in samples:
        by_depth[stack.count(";")].add(stack)
    for depth in range(max(by_depth, default=0), 0, -1):
        if len(merged) <= FEW_STACKS:
            break
        for stack in by_depth[depth]:
            if merged[stack] <= rare:
                caller = stack.rpartition(";")[0]
                merged[caller] += merged.pop(stack)
                by_depth[depth - 1].add(caller)
    return Counter(dict(merged.most_common(int(1 / RARE_SHARE))))
