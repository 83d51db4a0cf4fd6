"""What the recorder adds to steps of 2 s with 3,000 collectives each, and how soon a slow rank is named.

    PYTHONPATH=src .tools/torch/bin/python benchmarks/recorder_overhead.py [--slow-from STEP]

A step is 3,000 all-reduces in a two-rank gloo group and then a fixed sleep, so nothing hides the recorder's
cost. The tensors are empty and the peer sits idle: the recorder does the same work for any size, and the
network's jitter would be many times what is being measured. Blocks of steps alternate between off and on.
A block is as long as the sampling period, so that timed steps weigh what they do in a long run.
Stacks are sampled throughout, at the dense rate of a job's first steps.

With --slow-from, three ranks run that step and meet at its end. From the given step on, one sleeps half a
step longer. `laggard replay` then reads the recording, with its defaults.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
import timeit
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
SLOW_JOB_RANKS, SLOW_RANK, SLOW_FACTOR, SLOW_STEPS = 3, 1, 1.5, 40


def run_collectives():
    data = torch.zeros(0)
    for _ in range(COLLECTIVES):
        dist.all_reduce(data)


def sleep_that_fills_a_step():
    return STEP_S - min(timeit.repeat(run_collectives, timer=time.process_time, number=1, repeat=5))


def run_steps(count, sleep_s):
    """The wall time and CPU time, of all threads, of each step."""
    times = []
    for _ in range(count):
        wall, cpu = time.perf_counter(), time.process_time()
        run_collectives()
        time.sleep(sleep_s)
        recorder.step()
        times.append((time.perf_counter() - wall, time.process_time() - cpu))
    return times


def run_block(folder, sleep_s, recorded):
    if recorded:
        recorder.start(folder)
        run_steps(SETTLING_STEPS, sleep_s)
    times = run_steps(BLOCK_STEPS, sleep_s)
    recorder.stop()
    return [{"wall": wall, "CPU": cpu} for wall, cpu in times]


def timed_flags(folder):
    """For each of rank 0's steps, whether it was timed."""
    lines = [line for path in sorted(folder.rglob("steps-0-*")) for line in path.read_text().splitlines()]
    return ["compute_ns" in json.loads(line) for line in lines]


def mean_of(steps, clock):
    return statistics.mean(step[clock] for step in steps)


def print_share(name, added_s):
    shares = [seconds / STEP_S for seconds in added_s]
    error = statistics.stdev(shares) / len(shares) ** 0.5
    print(f"{name}: {statistics.mean(shares):+.2%} of {STEP_S:g} s (standard error {error:.2%})")


def report(pairs):
    off_s = statistics.mean(mean_of(off, "wall") for off, _ in pairs)
    print(f"step with the recorder off: {off_s:.3f} s, {COLLECTIVES} collectives")
    for clock in ("wall", "CPU"):
        print_share(f"added {clock} time", [mean_of(on, clock) - mean_of(off, clock) for off, on in pairs])
    timed = [step["timed"] for _, on in pairs for step in on]
    print(f"timed steps: {sum(timed)} of {len(timed)}")

    # A busy machine really does slow the job, which sets off alerts. This leaves those out.
    routine = []
    for off, on in pairs:
        timed_s = mean_of((step for step in on if step["timed"]), "CPU")
        untimed_s = mean_of((step for step in on if not step["timed"]), "CPU")
        routine.append(untimed_s + (timed_s - untimed_s) / BLOCK_STEPS - mean_of(off, "CPU"))
    print_share(f"added CPU time, weighted to one timed step in {BLOCK_STEPS}", routine)


def keep_to_one_core(rank):
    """There, the time to hand an operation to gloo's thread varies least."""
    cores = sorted(os.sched_getaffinity(0), reverse=True)
    for thread in Path("/proc/self/task").iterdir():
        os.sched_setaffinity(int(thread.name), {cores[rank % len(cores)]})


def measure(folder, pairs):
    sleep_s = sleep_that_fills_a_step()
    measured = []
    for pair in range(pairs):
        recording = folder / f"pair{pair}"
        # Each order as often as the other, so that a drifting machine favours neither.
        order = (False, True) if pair % 2 else (True, False)
        blocks = {recorded: run_block(recording, sleep_s, recorded) for recorded in order}
        for step, timed in zip(blocks[True], timed_flags(recording)[SETTLING_STEPS:], strict=True):
            step["timed"] = timed
        measured.append((blocks[False], blocks[True]))
    report(measured)


def join(rank, size, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
    keep_to_one_core(rank)


def run_rank(rank, folder, pairs):
    join(rank, RANKS, folder)
    meeting = dist.new_group(timeout=timedelta(days=1))
    if rank == 0:
        measure(folder, pairs)
    dist.barrier(meeting)
    dist.destroy_process_group()


def run_rank_of_slow_job(rank, folder, slow_from):
    os.environ["LAGGARD_NODE"] = f"node{rank}"
    join(rank, SLOW_JOB_RANKS, folder)
    shared = [sleep_that_fills_a_step()]
    dist.broadcast_object_list(shared)
    recorder.start(folder / "recording")
    for step in range(slow_from + SLOW_STEPS):
        is_slow = rank == SLOW_RANK and step >= slow_from
        run_collectives()
        time.sleep(shared[0] + is_slow * (SLOW_FACTOR - 1) * STEP_S)
        dist.barrier()
        recorder.step()
    recorder.stop()
    dist.destroy_process_group()


def report_slow_job(recording, laggard, slow_from):
    timed = timed_flags(recording)
    print("timed steps:", *(step for step, is_timed in enumerate(timed) if is_timed))
    replay = subprocess.run([laggard, "replay", recording, "--json"], stdout=subprocess.PIPE, check=True)
    findings = [finding for finding in json.loads(replay.stdout)["findings"] if finding["ranks"]]
    for finding in findings:
        delay = finding["detected_step"] - slow_from + 1
        print(f"ranks {finding['ranks']} named after {delay} slow steps: {finding['summary']}")
    if [finding["ranks"] for finding in findings] != [[SLOW_RANK]]:
        raise SystemExit(f"rank {SLOW_RANK}, and no other, should be named within {SLOW_STEPS} steps")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--pairs", type=int, default=4, help="pairs of blocks, 135 s each (default 4, least 2)"
    )
    parser.add_argument("--slow-from", type=int, metavar="STEP", help="count the steps to name a slow rank")
    args = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if args.slow_from is None:
            torch.multiprocessing.spawn(run_rank, (folder, max(2, args.pairs)), nprocs=RANKS)
            return
        # PyTorch's Python need not have Laggard's dependencies.
        laggard = shutil.which("laggard") or parser.error("--slow-from needs the `laggard` command on PATH")
        torch.multiprocessing.spawn(run_rank_of_slow_job, (folder, args.slow_from), nprocs=SLOW_JOB_RANKS)
        report_slow_job(folder / "recording", laggard, args.slow_from)


if __name__ == "__main__":
    main()
