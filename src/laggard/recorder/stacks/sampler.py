"""The thread that samples the training thread's stack."""

import gc
import random
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable
from types import FrameType

from laggard.recorder.clocks import now_ns
from laggard.recorder.errors import guarded
from laggard.recorder.files import Row
from laggard.recorder.stacks.folding import fold, locations
from laggard.recorder.stacks.reports import StackReports
from laggard.recorder.steps import Steps

# Samples in a step, and the shortest and longest time between two.
THIN = 4, 0.025, 0.2
DENSE = 16, 0.01, 0.125
# A call that holds the interpreter lock delays a sample, which then stands for those that were missed.
MAX_WEIGHT = 10
MAX_SAMPLES_IN_STEP = 2048
# A rank that stands still is reported this often at first, and less often as it goes on.
STANDSTILL_PAUSE_NS = 1_000_000_000, 10_000_000_000
ALIVE_EVERY_NS = 400_000_000
_TASK = "sample stacks"


def frame_of(thread_id: int) -> FrameType | None:
    # Python 3.11 can deadlock if this call sets off a garbage collection (CPython issue 106883).
    must_pause = sys.version_info[:2] == (3, 11) and gc.isenabled()
    if must_pause:
        gc.disable()
    try:
        return sys._current_frames().get(thread_id)
    finally:
        if must_pause:
            gc.enable()


class StackSampler:
    """It never touches the disk. `alive` is called while Python runs, from the sampling thread."""

    def __init__(
        self,
        steps: Steps,
        reports: StackReports,
        script_folder: str,
        send: Callable[[str, list[Row]], None],
        alive: Callable[[], None],
    ) -> None:
        self._steps, self._reports, self._script_folder = steps, reports, script_folder
        self._send, self._alive = send, alive
        self._in_step: deque[tuple[str, int]] = deque(maxlen=MAX_SAMPLES_IN_STEP)
        self._next_standstill_ns = self._next_alive_ns = 0
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="laggard-stacks", daemon=True)
        self._thread.start()

    @guarded(_TASK)
    def end_step(self, step: int, end_ns: int, is_training: bool) -> None:
        samples: Counter[str] = Counter()
        for _ in range(len(self._in_step)):
            stack, weight = self._in_step.popleft()
            samples[stack] += weight
        if is_training and (rows := self._reports.add(step, end_ns, samples, self._steps.is_alert)):
            self._send("stacks", rows)

    @guarded(_TASK)
    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self._send("stacks", self._reports.report())

    def _run(self) -> None:
        # Uneven pauses keep the samples from falling in with the steps. The script's generator is left alone.
        jitter = random.Random()
        while True:
            if now_ns() >= self._next_alive_ns:
                self._next_alive_ns = now_ns() + ALIVE_EVERY_NS
                self._alive()
            per_step, shortest_s, longest_s = DENSE if self._steps.is_alert else THIN
            usual_s = min(max(self._steps.usual_ns / 1e9 / per_step, shortest_s), longest_s)
            pause_s = usual_s * jitter.uniform(0.5, 1.5)
            due_ns = now_ns() + pause_s * 1e9
            if self._closing.wait(pause_s):
                return
            missed = max(0, int((now_ns() - due_ns) / 1e9 / usual_s))
            self._sample(min(1 + missed, MAX_WEIGHT))

    @guarded(_TASK)
    def _sample(self, weight: int) -> None:
        step, overdue_ns, time_ns = self._steps.number, self._steps.overdue_ns, now_ns()
        stack = fold(locations(frame_of(self._steps.thread_id)), self._script_folder)
        if not stack:
            return
        self._in_step.append((stack, weight))
        if overdue_ns <= 0:
            self._next_standstill_ns = 0
        elif time_ns >= self._next_standstill_ns:
            shortest_ns, longest_ns = STANDSTILL_PAUSE_NS
            self._next_standstill_ns = time_ns + min(max(overdue_ns // 10, shortest_ns), longest_ns)
            self._send("stacks", [{"time_ns": time_ns, "step": step, "stack": stack, "samples": 1}])
