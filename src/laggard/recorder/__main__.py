"""Runs a training script with the recorder on.

usage: python -m laggard.recorder (SCRIPT | -m MODULE) [ARGS...]

Example:
  torchrun --nproc-per-node 8 -m laggard.recorder train.py --batch-size 4

LAGGARD_DIR names the folder to write to (default: laggard-recording). Diagnose it with `laggard replay`.
"""

import runpy
import sys
from pathlib import Path

from laggard import recorder

# They live until the interpreter exits, as they would without us. Freeing a DDP model early can deadlock.
_script_variables: dict[str, object] = {}


def main(args: list[str]) -> int:
    if args[:1] in (["-h"], ["--help"]):
        print(__doc__)
        return 0
    is_module = args[:1] == ["-m"]
    command = args[1:] if is_module else args
    if not command:
        print(__doc__, file=sys.stderr)
        return 2
    target = command[0]
    if not is_module and not Path(target).exists():
        print(f"laggard.recorder: there is no script {target!r}", file=sys.stderr)
        return 2

    sys.argv = command
    recorder.start()
    try:
        if is_module:
            variables = runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            # As under `python SCRIPT`, the script's folder takes the working directory's place.
            sys.path[: 0 if sys.flags.safe_path else 1] = [str(Path(target).resolve().parent)]
            variables = runpy.run_path(str(Path(target).absolute()), run_name="__main__")
    except SystemExit:
        # No hook sees an exit status.
        recorder.stop()
        raise
    _script_variables.update(variables)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
