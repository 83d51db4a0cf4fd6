"""`make test-gpu`: the recorder's and the sweep's CUDA paths, on one GPU, with only torch and no network.

Two ranks share the GPU over gloo, because NCCL refuses two ranks on one device. NCCL is tried with one rank.
"""

import json
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

HERE = Path(__file__).absolute().parent
SOURCE = HERE.parents[1] / "src"
MS = 1_000_000


def why_not():
    try:
        import torch
    except ImportError:
        return f"{sys.executable} has no torch; run `make test-gpu PYTHON=...` with one that has"
    return None if torch.cuda.is_available() else f"torch {torch.__version__} sees no CUDA GPU"


class CudaPaths(unittest.TestCase):
    device = "cuda"

    def setUp(self):
        if self.device == "cuda" and (reason := why_not()):
            self.skipTest(reason)
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.folder = Path(scratch.name)

    def run_ranks(self, *arguments, ranks=2, **settings):
        """Rank 0's output."""
        env = {name: value for name, value in os.environ.items() if not name.startswith(("LAGGARD", "SLURM"))}
        env |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
        env |= {"PYTHONPATH": str(SOURCE), "LAGGARD_DIR": str(self.folder), "WORLD_SIZE": str(ranks)}
        env |= {"INIT_METHOD": f"file://{tempfile.mkdtemp(dir=self.folder)}/store", **settings}
        processes = [
            subprocess.Popen(
                [sys.executable, *arguments],
                env=env | {"RANK": str(rank)},
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            for rank in range(ranks)
        ]
        for process in processes:
            self.addCleanup(process.kill)
        outputs = [process.communicate(timeout=300) for process in processes]
        for process, (_, errors) in zip(processes, outputs, strict=True):
            self.assertEqual(process.returncode, 0, errors)
            self.assertNotIn("laggard.recorder could not", errors)
        return outputs[0][0]

    def job(self, name, **settings):
        return self.run_ranks(HERE / "cuda_jobs.py", name, self.device, **settings)

    def rows(self, table, rank):
        paths = sorted(self.folder.rglob(f"{table}-{rank}-*.jsonl"))
        return [json.loads(line) for path in paths for line in path.read_text().splitlines()]

    def median_compute_ns(self, rank):
        timed = sorted(row["compute_ns"] for row in self.rows("steps", rank) if "compute_ns" in row)
        self.assertGreater(len(timed), 3)
        return timed[len(timed) // 2]

    def test_workers_forked_in_later_epochs_survive_and_losses_are_identical(self):
        self.assertEqual(self.job("epochs", LAGGARD_DISABLE="1"), self.job("epochs"))
        self.assertEqual(len(self.rows("steps", 0)), 12)

    def test_waiting_for_a_late_peer_is_not_compute(self):
        self.job("late_peer")
        self.assertLess(self.median_compute_ns(0), 100 * MS)
        self.assertGreater(self.median_compute_ns(1), 180 * MS)

    def test_the_sweep_measures_the_device(self):
        said = self.run_ranks(SOURCE / "laggard/health/sweep/probe.py", "3", ranks=1)
        measurements = json.loads(said.splitlines()[-1])["measurements"]
        self.assertTrue(measurements)
        for row in measurements:
            self.assertEqual(row["error"], "")
            self.assertEqual(row["device"].startswith("gpu"), self.device == "cuda")

    def test_the_gpu_is_identified(self):
        self.job("late_peer")
        self.assertIn("gpu", self.rows("ranks", 0)[-1])
        self.assertIn("gpu", {row["name"] for row in self.rows("settings", 0)})

    def test_waiting_for_a_side_stream_is_not_compute(self):
        self.job("side_stream")
        durations = sorted(row["duration_ns"] for row in self.rows("steps", 0) if "compute_ns" in row)
        self.assertLess(self.median_compute_ns(0), durations[len(durations) // 2] / 2)

    def test_a_graph_is_captured_in_a_timed_step(self):
        self.assertEqual(self.job("graph").strip(), "8.0")

    def test_nccl_counts_collectives_where_heartbeats_read_them(self):
        self.assertEqual(
            json.loads(self.job("nccl", ranks=1)), {"entered": 5, "counted": True, "unfinished": 0}
        )
