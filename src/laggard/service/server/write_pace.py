"""A transaction costs much the same however little it holds, so what can wait is gathered between two."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_IDLE_PER_WRITE, _LONGEST_WAIT_S = 10, 2.0


class WritePace:
    def __init__(self) -> None:
        self._next_s = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next_s

    @contextmanager
    def writing(self) -> Iterator[None]:
        began_s = time.monotonic()
        yield
        ended_s = time.monotonic()
        self._next_s = ended_s + min(_IDLE_PER_WRITE * (ended_s - began_s), _LONGEST_WAIT_S)
