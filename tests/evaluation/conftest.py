import pytest

import laggard


@pytest.fixture(scope="session")
def labelled(tmp_path_factory):
    """A recording of 12 nodes. One GPU of node3 is half as fast from step 40."""
    scenario = {
        "steps": 124,
        "cluster": {"nodes": 12},
        "jobs": [{"name": "llm", "tp": 2, "pp": 1, "parameters_b": 7}],
        "faults": [{"kind": "heat", "node": 3, "gpu": 1, "factor": 2, "start": 40}],
    }
    return laggard.simulate(scenario, tmp_path_factory.mktemp("labelled") / "run").path
