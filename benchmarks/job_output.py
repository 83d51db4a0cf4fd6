"""Replays a log of 1 GB that is mostly NCCL INFO lines, beside Python merely looping over its lines.

python -m benchmarks.job_output [GIGABYTES]

Both run as whole processes, start-up included, and are measured in CPU time over all threads.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

RANKS, PER_NODE, CULPRIT = 1024, 8, 613
LINES_PER_STEP = 4000
LOOP = "import sys; print(sum(1 for _ in open(sys.argv[1])))"
# What NCCL prints with NCCL_DEBUG=INFO, and for each call with NCCL_DEBUG_SUBSYS=COLL.
CHATTER = (
    "Channel {0:02}/0 : {1}[1] -> {2}[0] [send] via NET/IB/{0}/GDRDMA",
    "Channel {0:02}/0 : {1}[3] -> {2}[2] via P2P/CUMEM",
    "Trees [0] {1}/-1/-1->{2}->{0} [1] {2}/-1/-1->{1}->{0} [2] -1/-1/-1->{1}->{2}",
    "AllGather: opCount {1:x} sendbuff 0x7f3a{2:08x} recvbuff 0x7f3b{1:08x} count 6291456 datatype 9 op 0 "
    "root 0 comm 0x55d0c1a007e0 [nranks=1024] stream 0x55d0c2b118f0",
)


def nccl(rank, text):
    return f"gpu-{rank // PER_NODE:03}:{4000 + rank}:{9000 + rank} [{rank % PER_NODE}] NCCL INFO {text}\n"


def write_log(path, size):
    chance = random.Random(0)
    chatter = [
        nccl(chance.randrange(RANKS), chance.choice(CHATTER).format(n % 16, *chance.sample(range(RANKS), 2)))
        for n in range(10 * LINES_PER_STEP)
    ]
    with path.open("w") as log:
        for rank in range(RANKS):
            log.write(nccl(rank, f"Bootstrap : Using eth0:10.0.0.{rank // PER_NODE}<0>"))
        for group_size in (RANKS, 128, 8, 8, 4, 4, 2, 2):
            for rank in range(RANKS):
                place = f"rank {rank % group_size} nranks {group_size} cudaDev {rank % PER_NODE}"
                log.write(nccl(rank, f"comm 0x55d0 {place} busId 1{rank % PER_NODE}000 - Init COMPLETE"))
        step = 0
        while log.tell() < size:
            step += 1
            log.writelines(chance.choices(chatter, k=LINES_PER_STEP))
            log.write(
                f" iteration {step:6}/ 90000 | elapsed time per iteration (ms): 2400.1 | lm loss: 2.1 |\n"
            )
        log.write(
            f"[rank{CULPRIT}]: Traceback (most recent call last):\n[rank{CULPRIT}]: KeyError: 'labels'\n"
        )
    return step


def measure(*arguments):
    """CPU seconds, peak megabytes and output of one Python process."""
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6, output


def main(gigabytes=1.0):
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "slurm-1.out"
        steps = write_log(path, gigabytes * 1e9)
        megabytes = path.stat().st_size / 1e6
        loop_seconds, _, _ = measure("-c", LOOP, path)
        seconds, peak, output = measure("-m", "laggard", "replay", path, "--json")
    said = json.loads(output)
    assert [finding["ranks"] for finding in said["findings"]] == [[CULPRIT]], said["findings"]
    assert said["jobs"][0]["steps"] == steps
    print(
        f"{megabytes:,.0f} MB with {steps:,} steps in {seconds:.1f} s of CPU: "
        f"{megabytes / seconds:.0f} MB/s, "
        f"{seconds / loop_seconds:.1f}x the bare loop's time, {peak:.0f} MB of memory"
    )


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
