"""Runs code right after a module has been imported, without importing it."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(name: str, then: Callable[[], object], undo: ExitStack) -> None:
    if name in sys.modules:
        then()
        return
    finder = _Finder(name, then)
    sys.meta_path.insert(0, finder)
    undo.callback(finder.withdraw)


class _Finder:
    """Leaves finding and loading to the others, and only adds to what their loader does."""

    def __init__(self, name: str, then: Callable[[], object]) -> None:
        self._name, self._then = name, then
        self._is_waiting = True
        self._is_searching = False

    def withdraw(self) -> None:
        self._is_waiting = False
        with suppress(ValueError):
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Another library's finder may ask all finders in turn, as this one does.
        if name != self._name or self._is_searching or not self._is_waiting:
            return None
        self._is_searching = True
        try:
            found = (finder.find_spec(name, path, target) for finder in list(sys.meta_path))
            spec = next(filter(None, found), None)
        except AttributeError:
            return None
        finally:
            self._is_searching = False
        if spec is not None:
            with suppress(AttributeError):
                self._extend(spec.loader)
        return spec

    def _extend(self, loader: Any) -> None:
        execute = loader.exec_module

        def execute_and_tell(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == self._name and self._is_waiting:
                self._is_waiting = False
                self._then()

        loader.exec_module = execute_and_tell
