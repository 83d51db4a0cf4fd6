import pytest

from laggard.health import schedulers
from tests.health.bench import Bench, Cluster


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Makes a Bench from policy settings. Unless they name a scheduler, it has a stand-in."""
    made = []

    def make(**policy):
        cluster = None if "scheduler" in policy else Cluster()
        if cluster:
            monkeypatch.setattr(schedulers, "connect", lambda _: cluster)
        made.append(Bench(tmp_path, cluster, **{"scheduler": "slurm"} | policy))
        return made[-1]

    yield make
    for one in made:
        one.close()
