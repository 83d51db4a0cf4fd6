"""Four ranks with tensor- and data-parallel groups. Rank 2 stops, and the others time out."""

import sys
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist


def run(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=4)
    groups = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3], [0, 2], [1, 3])]
    dist.barrier()
    with suppress(RuntimeError):
        for step in range(2 if rank == 2 else 3):
            for group in (groups[rank // 2], groups[2 + rank % 2]):
                options = dist.AllreduceOptions()
                options.timeout = timedelta(seconds=2 if step == 2 else 60)
                group.allreduce([torch.ones(2)], options).wait()
    time.sleep(0.5)  # gloo's thread retires an entry just after the wait returns.
    c10d = torch._C._distributed_c10d
    (folder / "json" / f"trace_{rank}.json").write_bytes(c10d._dump_fr_trace_json())
    (folder / "pickle" / f"trace_{rank}").write_bytes(c10d._dump_fr_trace())
    # A rank that left would end its peers' wait before their timeout.
    while len(list((folder / "pickle").iterdir())) < 4:
        time.sleep(0.1)


if __name__ == "__main__":
    torch.multiprocessing.start_processes(run, (Path(sys.argv[1]),), 4, start_method="fork")
