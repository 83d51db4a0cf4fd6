from pathlib import Path

import pytest

IMPATIENT = """
[detection]
min_stall_s = 2
silence_s = 3
hang_grace_s = 4
"""


@pytest.fixture
def diagnose(cli, tmp_path):
    def replay(folder, *options):
        (config := tmp_path / "impatient.toml").write_text(IMPATIENT)
        ran = cli("replay", folder, "--json", "--config", config, *options)
        assert ran.status == 0, ran.err
        assert ran.json["input"]["rejected_rows"] == 0 and ran.json["input"]["skipped_files"] == []
        return ran.json

    return replay


@pytest.fixture
def scenario(launcher, tmp_path):
    """Starts a function of scenarios.py, on two ranks unless told otherwise."""

    def start(*args, ranks=2, script="scenarios.py", runner=(), **env):
        return launcher.start(tmp_path, [*runner, Path(__file__).with_name(script), *args], ranks, env)

    return start
