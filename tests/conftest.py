import json
from dataclasses import dataclass

import pytest
from hypothesis import HealthCheck, Phase, settings

from laggard.cli import main
from tests.recorder.jobs import Launcher

pytest_plugins = ["pytester", "tests.plugin", "tests.service.fixtures"]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
    # Most examples are seeds, which take minutes to shrink and get no simpler.
    phases=[Phase.explicit, Phase.generate],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def launcher(torch_python):
    """Starts real gloo jobs."""
    with Launcher(torch_python) as running:
        yield running


@dataclass
class Ran:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    """Runs `laggard ARGS...` in this process."""

    def run(*args):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(arg) for arg in args])
        return Ran(stop.value.code or 0, *capsys.readouterr())

    return run
