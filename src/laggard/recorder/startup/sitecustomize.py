"""Any Python that a recorded launcher starts runs this first, so it must never fail. See `children.py`."""

# ruff: noqa: PTH100, PTH120 (the child may be a Python without pathlib)
import os
import sys

_folder = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [path for path in sys.path if path != _folder]

# The child may not have the parent's way of finding Laggard.
sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(_folder))))
try:
    from laggard.recorder.children import wait_to_become_a_rank

    wait_to_become_a_rank()
except Exception:
    pass
finally:
    sys.path.pop()

# This file hides the installation's own `sitecustomize`, which must still run.
_ours = sys.modules.pop(__name__)
try:
    __import__("sitecustomize")
except ImportError:
    pass
finally:
    sys.modules.setdefault(__name__, _ours)
