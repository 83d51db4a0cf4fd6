"""Runs one stage of the work on a second core. polars and NumPy release the interpreter's lock."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def prefetched(items: Iterable[T], ahead: int = 1) -> Iterator[T]:
    """The same items and errors, made in another thread while the caller works on earlier ones."""
    boxed = ([item] for item in items)
    with ThreadPoolExecutor(1) as thread:
        waiting = deque(thread.submit(next, boxed, list[T]()) for _ in range(ahead))
        while box := waiting.popleft().result():
            waiting.append(thread.submit(next, boxed, list[T]()))
            yield box.pop()
