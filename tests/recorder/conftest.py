from pathlib import Path

import pytest


@pytest.fixture
def scenario(launcher, tmp_path):
    """Starts a function of scenarios.py, on two ranks unless told otherwise."""

    def start(*args, ranks=2, script="scenarios.py", runner=(), **env):
        return launcher.start(tmp_path, [*runner, Path(__file__).with_name(script), *args], ranks, env)

    return start
