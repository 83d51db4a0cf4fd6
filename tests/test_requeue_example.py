"""`replay --restart-check`, and the sbatch script that uses it, on a real Slurm."""

import os
import sys
from pathlib import Path

import pytest

from scripts.schedulers.servers import LocalSlurm
from tests.health.test_schedulers import started, wait_for
from tests.ingest.readers.job_output.kinds import CASES
from tests.ingest.readers.job_output.messages import ECC, prefixed, traceback
from tests.support import ROOT


@pytest.mark.parametrize(
    ("name", "status", "last_line"),
    [
        ("a storage timeout", 0, "Restart: likely to help."),
        ("time limit", 0, "Restart: likely to help."),
        ("an error, then timeouts", 1, "Restart: no."),
        ("scancel", 1, "Restart: no."),
        ("clean-up after success", 1, "Restart: no."),
        ("an error that was survived", 3, "Restart: cannot tell."),
        ("InfiniBand errors to one node", 4, "Exclude: elm2"),
        ("ECC", 4, "Exclude: elm1"),
    ],
)
def test_the_exit_status_says_whether_to_restart(cli, tmp_path, name, status, last_line):
    (tmp_path / "job.out").write_text(CASES[name].log)
    ran = cli("replay", tmp_path, "--restart-check")
    assert ran.status == status and ran.out.splitlines()[-1].startswith(last_line)


def test_the_example_leaves_out_a_bad_node_requeues_after_an_outage_and_stops_at_a_bug(
    scontrol, tmp_path_factory, monkeypatch
):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    errors = [
        prefixed("n1: ", traceback(ECC)),
        traceback("ConnectionError: the store is down", 0),
        traceback("KeyError: 'labels'", 0),
    ]
    with started(LocalSlurm, tmp_path_factory.mktemp("slurm")) as slurm:
        folder = slurm.folder
        for number, error in enumerate(errors, 1):
            (folder / f"error-{number}").write_text(error)
        train = 'echo "$SLURMD_NODENAME ${SLURM_RESTART_COUNT:-0}" >>runs; cat "error-$(wc -l <runs)"; exit 1'
        slurm.run(
            "sbatch", f"--chdir={folder}", str(ROOT / "examples/slurm/requeue.sbatch"), "sh", "-c", train
        )

        def has_ended():
            return not slurm.run("squeue", "-h")

        for count in (1, 2):
            wait_for(lambda count=count: has_ended() or len([*folder.glob("attempt-*")]) > count)
        wait_for(has_ended)
    assert (folder / "runs").read_text().splitlines() == ["n1 0", "n2 0", "n2 1"]
