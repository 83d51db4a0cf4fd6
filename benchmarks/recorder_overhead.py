"""What the recorder adds to steps of 2 s with 3,000 collectives each.

    PYTHONPATH=src .tools/torch/bin/python benchmarks/recorder_overhead.py

A step is 3,000 all-reduces in a two-rank gloo group and then a fixed sleep, so nothing hides the recorder's
cost. The tensors are empty and the peer sits idle: the recorder does the same work for any size, and the
network's jitter would be many times what is being measured. Blocks of steps alternate between off and on.
A block is as long as the sampling period, so that timed steps weigh what they do in a long run.
Stacks are sampled throughout, at the dense rate of a job's first steps.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing

from laggard import recorder

RANKS = 2
STEP_S = 2.0
COLLECTIVES = 3000
BLOCK_STEPS = 32
# Start-up is left out. The recorder leaves two steps untimed, and picks its period from the third.
SETTLING_STEPS = 3


def run_steps(count, sleep_s):
    """The mean wall time and CPU time, of all threads, of a step."""
    data = torch.zeros(0)
    wall, cpu = time.perf_counter(), time.process_time()
    for _ in range(count):
        for _ in range(COLLECTIVES):
            dist.all_reduce(data)
        time.sleep(sleep_s)
        recorder.step()
    return (time.perf_counter() - wall) / count, (time.process_time() - cpu) / count


def run_block(folder, sleep_s, recorded):
    if recorded:
        recorder.start(folder)
        run_steps(SETTLING_STEPS, sleep_s)
    times = run_steps(BLOCK_STEPS, sleep_s)
    recorder.stop()
    return times


def report(blocks, folder):
    off_s = statistics.mean(wall for wall, _ in blocks[False])
    print(f"step with the recorder off: {off_s:.3f} s, {COLLECTIVES} collectives")
    for column, name in enumerate(("wall", "CPU")):
        added = [
            (on[column] - off[column]) / off_s for off, on in zip(blocks[False], blocks[True], strict=True)
        ]
        error = statistics.stdev(added) / len(added) ** 0.5
        print(f"added {name} time: {statistics.mean(added):+.2%} of a step (standard error {error:.2%})")
    lines = [line for path in folder.rglob("steps-0-*") for line in path.read_text().splitlines()]
    steps = [row for row in map(json.loads, lines) if row["step"] >= SETTLING_STEPS]
    print(f"timed steps: {sum('compute_ns' in row for row in steps)} of {len(steps)}")


def measure(folder, pairs):
    # On one core, the time to hand an operation to gloo's thread varies least.
    core = {max(os.sched_getaffinity(0))}
    for thread in Path("/proc/self/task").iterdir():
        os.sched_setaffinity(int(thread.name), core)
    sleep_s = STEP_S - min(run_steps(1, 0)[0] for _ in range(5))
    blocks = {False: [], True: []}
    for pair in range(pairs):
        # Each order as often as the other, so that a drifting machine favours neither.
        for recorded in (False, True) if pair % 2 else (True, False):
            blocks[recorded].append(run_block(folder, sleep_s, recorded))
    report(blocks, folder)


def run_rank(rank, folder, pairs):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    meeting = dist.new_group(timeout=timedelta(days=1))
    if rank == 0:
        measure(folder, pairs)
    dist.barrier(meeting)
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--pairs", type=int, default=4, help="pairs of blocks, 135 s each (default 4, least 2)"
    )
    pairs = max(2, parser.parse_args().pairs)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (Path(folder), pairs), nprocs=RANKS)


if __name__ == "__main__":
    main()
