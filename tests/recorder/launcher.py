"""Runs under PyTorch's Python. It imports torch and its arguments, then forks a rank for each line of input.

A request is {"argv", "env", "log"}, and its answer {"pid"}. A rank's exit status goes to `log` + ".status".
"""

import atexit
import gc
import importlib
import json
import os
import runpy
import sys
import traceback
from pathlib import Path

import torch._dynamo
import torch.distributed.fsdp
import torch.distributed.tensor  # noqa: F401


def run_as_python(argv):
    """The exit status of `python ARGV...`."""
    try:
        if argv[0] == "-m":
            sys.argv = argv[1:]
            runpy.run_module(argv[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv, sys.path[0] = argv, str(Path(argv[0]).parent)
            runpy.run_path(argv[0], run_name="__main__")
    except SystemExit as stop:
        return stop.code or 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
        return 1
    return 0


def become_rank(request):
    status = 70
    try:
        log = os.open(request["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.environ.update(request["env"])
        atexit._clear()
        status = run_as_python(request["argv"])
        atexit._run_exitfuncs()
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        Path(request["log"] + ".status").write_text(str(status))
        os._exit(status)


def main():
    # Some libraries print as they are imported.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for module in sys.argv[1:]:
        importlib.import_module(module)
    # Otherwise each rank's first collection would copy the whole shared heap.
    gc.freeze()
    # Ranks are reaped only at the end, so that their ids stay theirs for as long as a test may signal them.
    ranks = []
    for line in sys.stdin:
        if (pid := os.fork()) == 0:
            become_rank(json.loads(line))
        ranks.append(pid)
        print(json.dumps({"pid": pid}), file=answers, flush=True)
    for pid in ranks:
        os.kill(pid, 9)
        os.waitpid(pid, 0)
    os._exit(0)


if __name__ == "__main__":
    main()
