"""Runs a training script with the recorder on.

usage: python -m laggard.recorder (SCRIPT | -m MODULE | LAUNCHER) [ARGS...]

Examples:
  torchrun --nproc-per-node 8 -m laggard.recorder train.py --batch-size 4
  python -m laggard.recorder accelerate launch train.py

LAGGARD_DIR names the folder to write to (default: laggard-recording). Diagnose it with `laggard replay`.
"""

import re
import runpy
import shutil
import sys
from pathlib import Path

from laggard import recorder

# They live until the interpreter exits, as they would without us. Freeing a DDP model early can deadlock.
_script_variables: dict[str, object] = {}


def _python_program(name: str) -> str | None:
    """A launcher such as `accelerate`: beside this Python, or else on PATH."""
    path = shutil.which(name, path=Path(sys.executable).parent) or shutil.which(name)
    if path is None:
        return None
    with Path(path).open("rb") as program:
        start = program.read(256)
    return path if start.startswith(b"#!") and b"python" in start else None


def main(args: list[str]) -> int:
    if args[:1] in (["-h"], ["--help"]):
        print(__doc__)
        return 0
    # DeepSpeed's launcher puts the script's first flag before the script's name.
    local_rank = args[:1] if args and re.match(r"--local[_-]rank=", args[0]) else []
    args = args[len(local_rank) :]
    is_module = args[:1] == ["-m"]
    command = args[1:] if is_module else args
    if not command:
        print(__doc__, file=sys.stderr)
        return 2
    name = command[0]
    target = name if is_module or Path(name).exists() else _python_program(name)
    if target is None:
        print(f"laggard.recorder: there is no script {name!r}", file=sys.stderr)
        return 2

    sys.argv = [target, *local_rank, *command[1:]]
    recorder.start()
    try:
        if is_module:
            variables = runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            # As under `python SCRIPT`, the script's folder takes the working directory's place.
            sys.path[: 0 if getattr(sys.flags, "safe_path", False) else 1] = [
                str(Path(target).resolve().parent)
            ]
            variables = runpy.run_path(str(Path(target).absolute()), run_name="__main__")
    except SystemExit:
        # No hook sees an exit status.
        recorder.stop()
        raise
    _script_variables.update(variables)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
