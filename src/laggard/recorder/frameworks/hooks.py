"""What an integration may do. Nothing that it raises reaches the framework."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from laggard.recorder.errors import guarded
from laggard.recorder.marks import StepMarks
from laggard.recorder.patches import Function, Patch, untraced


class Hooks:
    """A target is `module:attribute`. A `note` is called with the arguments of the target's call."""

    def __init__(
        self, marks: StepMarks, settings: dict[str, object], is_running: Callable[[], bool], undo: ExitStack
    ) -> None:
        self.marks, self._settings, self._is_running, self._undo = marks, settings, is_running, undo

    def watch(self, target: str, before: Function | None = None, after: Function | None = None) -> bool:
        """Whether this version of the framework has the target."""
        first, last = self._safe(target, before), self._safe(target, after)

        def around(original: Function, /, *args: Any, **kwargs: Any) -> Any:
            first(*args, **kwargs)
            result = original(*args, **kwargs)
            last(*args, **kwargs)
            return result

        return self._patch(target, around)

    def watch_items(self, target: str, note: Function) -> None:
        """For a generator. `note` is called with each item."""
        each = self._safe(target, note)

        def around(original: Function, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
            for item in original(*args, **kwargs):
                each(item)
                yield item

        self._patch(target, around)

    def label(self, phase: str, *targets: str) -> None:
        def around(original: Function, /, *args: Any, **kwargs: Any) -> Any:
            with self.marks.attempt().steps.phases.seen_in_framework(phase):
                return original(*args, **kwargs)

        for target in targets:
            self._patch(target, around)

    def record_settings(self, prefix: str, owner: object, names: str) -> None:
        """`names` are attributes of `owner`, or methods without arguments, separated by spaces."""
        for name in names.split():
            value = getattr(owner, name, None)
            self._settings[f"{prefix}.{name}"] = value() if callable(value) else value

    def _patch(self, target: str, around: Function) -> bool:
        # The model runs inside some of these calls, and must stay visible to torch.compile.
        return Patch(target, around, _task(target), hidden=False).apply(self._undo)

    def _safe(self, target: str, note: Function | None) -> Function:
        @guarded(_task(target))
        def call(*args: Any, **kwargs: Any) -> None:
            if note and self._is_running():
                note(*args, **kwargs)

        return untraced(call)


def _task(target: str) -> str:
    return f"follow {target.replace(':', '.')}"
