"""Folded stacks as frames, and what a frame's file and function say about it."""

import re
import sys
from functools import lru_cache
from typing import NamedTuple

_TORCH = re.compile(r"(^|-packages/)torch/")
_PYTHON = re.compile(r"^<frozen |(^|/)lib/python3[.\d]*/(?!(site|dist)-packages/)")
_INSTALLED = re.compile(r"-packages/|^(transformers|accelerate|lightning|pytorch_lightning|deepspeed)/")
_LOADER = re.compile(r"torch/utils/data/")
_STORAGE = re.compile(r"torch/(serialization|distributed/checkpoint)")
# Every rank runs these in every step, even where they are too quick for a sample to show it.
_STEP_FUNCTIONS = {"forward", "backward", "compute_loss", "training_step", "train_step", "step"}
_WRAPPERS = re.compile(r"_*(wrap|decorat|inner$|call_impl$)")
_MAX_NAME_CHARS = 80


class Frame(NamedTuple):
    file: str
    function: str
    line: str
    """Empty for the function as a whole."""

    @property
    def whole_function(self) -> "Frame":
        return Frame(self.file, self.function, "")

    @property
    def in_torch(self) -> bool:
        return bool(_TORCH.search(self.file))

    @property
    def in_python(self) -> bool:
        """In the standard library."""
        module = self.file.partition("/")[0].removesuffix(".py")
        return module in sys.stdlib_module_names or bool(_PYTHON.search(self.file))

    @property
    def in_script(self) -> bool:
        """In the job's own code, and not in a library."""
        return not (self.in_torch or self.in_python or _INSTALLED.search(self.file))

    @property
    def loads_data(self) -> bool:
        return bool(_LOADER.search(self.file))

    @property
    def communicates(self) -> bool:
        return self.file.endswith("torch/distributed/distributed_c10d.py")

    @property
    def uses_storage(self) -> bool:
        return bool(_STORAGE.search(self.file))

    @property
    def every_rank_runs(self) -> bool:
        """Whether it belongs to any training step, so that being here sets no rank apart."""
        if self.in_torch:
            return not (self.loads_data or self.uses_storage)
        return self.function in _STEP_FUNCTIONS or bool(_WRAPPERS.match(self.function))

    def place(self, function: str | None = None) -> str:
        """`wait_for_lock (data.py:88)`, or the same for a `function` that is called from here."""
        file = self.file.rpartition("/")[2][:_MAX_NAME_CHARS]
        location = f"{file}:{self.line}" if self.line else file
        name = (function or self.function)[:_MAX_NAME_CHARS]
        return f"{name} ({location})" if location else name


Stack = tuple[Frame, ...]


@lru_cache(maxsize=4096)
def frames_of(folded: str) -> Stack:
    return tuple(_frame(text.strip()) for text in folded.split(";"))


def _frame(text: str) -> Frame:
    rest, _, line = text.rpartition(":")
    if not (rest and line.isdecimal() and len(line) < 10):
        rest, line = text, ""
    file, _, function = rest.rpartition(":")
    return Frame(file, function, line)


def without_way_to_model(frames: Stack) -> Stack:
    """Leaves out the library frames through which a framework calls the model, as it does on every rank."""
    model_at = max((index for index, frame in enumerate(frames) if frame.function == "forward"), default=0)
    return (*(frame for frame in frames[:model_at] if frame.in_script), *frames[model_at:])


def most_telling(frames: Stack) -> Frame:
    """The innermost frame of the script's own, or else of a library other than torch and Python's."""
    own = [frame for frame in frames if frame.in_script]
    installed = [frame for frame in frames if not (frame.in_python or frame.in_torch)]
    return (own or installed or frames)[-1]


def call_into_torch(frames: Stack) -> str | None:
    """`all_reduce (train.py:212)`, for a stack that ends in torch: what was called, and from where."""
    outside = [index for index, frame in enumerate(frames) if not (frame.in_torch or frame.in_python)]
    if not outside:
        return None
    called = [frame for frame in frames[outside[-1] + 1 :] if frame.in_torch]
    named = [frame for frame in called if not _WRAPPERS.match(frame.function)]
    return frames[outside[-1]].place(named[0].function) if named else None
