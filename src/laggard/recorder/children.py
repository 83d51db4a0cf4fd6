"""Records the ranks that a launcher starts as child processes.

Python imports `sitecustomize` as it starts, so a folder with ours goes on the children's PYTHONPATH. A child
is recorded only if it joins a process group, and until then it imports nothing of torch's.
"""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from laggard import recorder
from laggard.recorder.imports import when_imported
from laggard.recorder.patches import Function, Patch

VARIABLE = "LAGGARD_CHILDREN_DIR"
NEW_WORLD = "torch.distributed.distributed_c10d:_update_default_pg"
_STARTUP_FOLDER = str(Path(__file__).with_name("startup"))
_TASK = "record child processes"


def include(directory: Path) -> None:
    os.environ[VARIABLE] = str(directory)
    os.environ["PYTHONPATH"] = os.pathsep.join([_STARTUP_FOLDER, *_other_paths()])


def exclude() -> None:
    """A rank's own children, such as a checkpoint writer with a process group of its own, are no ranks."""
    if os.environ.pop(VARIABLE, None) is None:
        return
    if paths := _other_paths():
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    else:
        os.environ.pop("PYTHONPATH", None)


def _other_paths() -> list[str]:
    paths = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    return [path for path in paths if path != _STARTUP_FOLDER]


def stop_when_process_ends(undo: ExitStack) -> None:
    """multiprocessing catches a child's exception before any hook sees it, and may skip `atexit`."""
    patch = Patch("multiprocessing.process:BaseProcess.run", _run_and_stop, _TASK, hidden=False)
    when_imported("multiprocessing.process", lambda: patch.apply(undo), undo)


def _run_and_stop(run: Function, process: Any) -> None:
    try:
        run(process)
    finally:
        recorder.stop()


def wait_to_become_a_rank() -> None:
    """Runs as a child starts."""
    directory, waiting = os.environ[VARIABLE], ExitStack()

    def start_recording(set_world: Function, world: Any) -> None:
        set_world(world)
        if world is not None:
            waiting.close()
            recorder.start(directory)

    patch = Patch(NEW_WORLD, start_recording, _TASK, hidden=False)
    when_imported(NEW_WORLD.partition(":")[0], lambda: patch.apply(waiting), waiting)
    stop_when_process_ends(ExitStack())
