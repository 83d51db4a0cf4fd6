"""The phase that a rank is in, and the label that its step gets."""

from collections.abc import Iterator
from contextlib import contextmanager

from laggard.recorder.errors import failed

PHASES = ("train", "warmup", "checkpoint", "eval")


class Phases:
    """The script labels all of its pauses or none. We see only those of its framework.

    So `train`, which rules out a pause and shortens the grace period, is said only for the script.
    """

    def __init__(self) -> None:
        self._inside: str | None = None
        self._is_evaluating = False
        self._label: str | None = None
        self._seen: list[str] = []
        self._seen_before: list[str] = []

    @property
    def current(self) -> str | None:
        return "eval" if self._is_evaluating and self._inside in (None, "train") else self._inside

    @contextmanager
    def labelled_by_script(self, name: str) -> Iterator[None]:
        if name not in PHASES:
            failed("label a phase", f"{name!r} is not one of {', '.join(PHASES)}")
            yield
            return
        if self._label in (None, "train"):
            self._label = name
        with self._within(name, self._inside or "train"):
            yield

    @contextmanager
    def seen_in_framework(self, name: str) -> Iterator[None]:
        self._note(name)
        with self._within(name, self._inside):
            yield

    def evaluate_until_step_ends(self) -> None:
        """For a framework that shows only that a model was put in evaluation mode."""
        self._note("eval")
        self._is_evaluating = "eval" not in self._seen_before

    def end_step(self) -> str | None:
        """The step's label. What a framework does in every step is part of training, and must be compared."""
        unusual = [name for name in self._seen if name not in self._seen_before]
        label = unusual[0] if unusual and self._label in (None, "train") else self._label
        self._seen_before, self._seen = self._seen, []
        self._label, self._is_evaluating = self._inside, False
        return label

    def _note(self, name: str) -> None:
        if name not in self._seen:
            self._seen.append(name)

    @contextmanager
    def _within(self, name: str, afterwards: str | None) -> Iterator[None]:
        self._inside = name
        try:
            yield
        finally:
            self._inside = afterwards
