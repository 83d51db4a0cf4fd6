"""Real gloo jobs on loopback, for any test that needs a recording from PyTorch.

def test_it(launcher, tmp_path):
    job = launcher.train(tmp_path, "--fault", "compute", "--rank", 2).wait()
    job.recording  # the folder to replay or to tail; rank N runs on "nodeN"
"""

import json
import os
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from tests.support import ROOT

TRAIN = ROOT / "examples" / "train.py"
RECORDED = ["-m", "laggard.recorder"]


def torch_environment():
    """For a process of PyTorch's Python, with nothing inherited that would rename or stop a recording."""
    env = {k: v for k, v in os.environ.items() if not k.startswith(("LAGGARD_", "SLURM", "TORCH"))}
    return env | {"PYTHONPATH": str(ROOT / "src"), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def wait_until(condition, what, timeout_s=240):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, f"timed out waiting for {what()}"
        time.sleep(0.05)


def read_rows(folder, table):
    """Whole lines only, as a tailing reader takes them."""
    paths = sorted(Path(folder).rglob(f"{table}-*.jsonl"))
    return [json.loads(line) for path in paths for line in path.read_text().split("\n")[:-1]]


@dataclass
class Job:
    folder: Path
    pids: list[int]

    @property
    def recording(self):
        return self.folder / "recording"

    def rows(self, table, **equal):
        rows = read_rows(self.recording, table)
        return [row for row in rows if all(row.get(name) == value for name, value in equal.items())]

    def log(self, rank):
        path = self.folder / f"rank{rank}.log"
        return path.read_text() if path.exists() else ""

    def status(self, rank):
        """None while the rank runs."""
        path = self.folder / f"rank{rank}.log.status"
        return int(text) if path.exists() and (text := path.read_text()) else None

    def until(self, condition):
        wait_until(condition, lambda: "\n".join(map(self.log, range(len(self.pids)))))
        return self

    def wait(self, ranks=None, check=True):
        ranks = range(len(self.pids)) if ranks is None else ranks
        self.until(lambda: all(self.status(rank) is not None for rank in ranks))
        for rank in ranks:
            assert not check or self.status(rank) == 0, self.log(rank)
        return self

    def kill(self):
        """As a scheduler ends a job: all are frozen first, so that none sees a peer die."""
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in self.pids:
                os.kill(pid, number)
        return self


class Launcher:
    """Forks ranks from one process that has imported torch, which takes longer than a short job does."""

    def __init__(self, python, *modules):
        self._python, self._modules = python, modules

    def __enter__(self):
        command = [self._python, Path(__file__).with_name("launcher.py"), *self._modules]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=torch_environment())
        return self

    def __exit__(self, *_):
        """Ends every rank that is left."""
        self._process.communicate()

    def train(self, folder, *args, **options):
        """Starts examples/train.py under the recorder."""
        return self.start(folder, [*RECORDED, TRAIN, *args], **options)

    def start(self, folder, argv, ranks=4, env=None):
        """Starts `python ARGV...` on each rank. Scripts meet at the address in `INIT_METHOD`."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        job = Job(folder, [])
        for stale in folder.glob("rank*.log*"):
            stale.unlink()
        shared = {
            "WORLD_SIZE": ranks,
            "INIT_METHOD": f"file://{folder}/store-{time.time_ns()}",
            "LAGGARD_DIR": job.recording,
            "LAGGARD_JOB": "toy",
        }
        for rank in range(ranks):
            own = shared | {"RANK": rank, "LOCAL_RANK": rank, "LAGGARD_NODE": f"node{rank}"} | (env or {})
            request = {"argv": list(map(str, argv)), "log": str(folder / f"rank{rank}.log")}
            request["env"] = {name: str(value) for name, value in own.items()}
            print(json.dumps(request), file=self._process.stdin, flush=True)
            job.pids.append(json.loads(self._process.stdout.readline())["pid"])
        return job
