"""Threads that start and stop together."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

log = logging.getLogger(__name__)

Task = Callable[[threading.Event], None]
"""Runs until the event is set."""


def every(seconds: float, work: Callable[[], object]) -> Task:
    """Calls `work` periodically. A failure is logged, and the next call tries again."""

    def task(stop: threading.Event) -> None:
        while not stop.is_set():
            try:
                work()
            except Exception:
                log.exception("a periodic task failed; it runs again in %g s", seconds)
            stop.wait(seconds)

    return task


def run_together(tasks: Sequence[Task], stop: threading.Event) -> None:
    """When one task ends or fails, all stop. A failure is raised here."""
    with ThreadPoolExecutor(len(tasks)) as threads:
        running = [threads.submit(task, stop) for task in tasks]
        for one in running:
            one.add_done_callback(lambda _: stop.set())
    for one in running:
        one.result()


@contextmanager
def stop_on_signal() -> Iterator[threading.Event]:
    """An event that SIGTERM and Ctrl-C set. A second signal ends the process at once."""
    stop = threading.Event()

    def handle(number: int, _: object) -> None:
        stop.set()
        signal.signal(number, signal.SIG_DFL)

    before = {number: signal.signal(number, handle) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
