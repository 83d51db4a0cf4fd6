"""The frameworks' own launchers. Their stores listen on every address, so they run with only loopback."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.recorder.jobs import RECORDED, read_rows, torch_environment

HERE = Path(__file__).parent
ACCELERATE = ["accelerate", "launch", "--multi_gpu", "--num_processes=2", "--main_process_ip=127.0.0.1"]
DEEPSPEED = ["deepspeed", "--include=localhost:0,1", "--master_addr=127.0.0.1"]
COMMANDS = {
    "lightning": [*RECORDED, HERE / "with_lightning.py"],
    "accelerate": [*RECORDED, *ACCELERATE, HERE / "with_accelerate.py"],
    "deepspeed": [*RECORDED, *DEEPSPEED, HERE / "with_deepspeed.py"],
}


@pytest.mark.parametrize("name", COMMANDS)
def test_every_rank_that_a_launcher_starts_is_recorded(unshare, frameworks_python, tmp_path, name):
    offline = [unshare, "--map-root-user", "--net", sys.executable, HERE / "offline.py"]
    command = [*offline, frameworks_python, *COMMANDS[name], "--steps=4"]
    # LOCAL_SIZE is how many devices DeepSpeed sees on CPU.
    env = torch_environment() | {"HOME": str(tmp_path), "LOCAL_SIZE": "2"}
    ran = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert ran.returncode == 0 and "could not" not in ran.stderr, ran.stderr[-3000:]
    steps = read_rows(tmp_path / "laggard-recording", "steps")
    assert len({(row["job"], row["attempt"]) for row in steps}) == 1
    assert [(row["rank"], row["step"], row["tokens"]) for row in steps] == [
        (rank, step, 12) for rank in (0, 1) for step in range(4)
    ]
