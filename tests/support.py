import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
TOOLS = ROOT / ".tools"


def missing(reason):
    """A real part is absent: skip on a developer's machine, fail in CI."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
