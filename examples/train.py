"""A small distributed training job on CPU, with switches that inject faults. It does not import Laggard.

torchrun --nproc-per-node 4 -m laggard.recorder examples/train.py --fault compute --rank 2
"""

import argparse
import gc
import os
import signal
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

WIDTH = 32
FAULTS = {
    "compute": "the rank computes --factor times as long",
    "input": "the rank's data loader adds as much",
    "gc": "the ranks take turns to collect garbage",
    "hang": "the rank never reaches its next collective",
    "stop": "the rank is frozen by SIGSTOP",
    "raise": "the rank raises an exception",
}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--parallel", choices=["ddp", "fsdp2", "tp-dp"], default="ddp")
    add("--steps", type=int, default=60)
    add("--work-ms", type=float, default=100, help="time per step in the stand-in for a GPU (default 100)")
    add("--fault", choices=FAULTS, help="\n".join(f"{name}: {text}" for name, text in FAULTS.items()))
    add("--rank", type=int, default=2, help="the faulty rank (default 2)")
    add("--from-step", type=int, default=20, help="the fault's first step (default 20)")
    add("--factor", type=float, default=2, help="how much slower (default 2)")
    add("--timeout-s", type=float, default=30, help="how long a collective waits (default 30)")
    add("--dumps", type=Path, help="a folder for Flight Recorder dumps, written when a step takes too long")
    add("--dump-after-s", type=float, default=10, help="how long is too long (default 10)")
    return parser.parse_args()


class Faults:
    def __init__(self, args):
        self.args = args
        self.step = 0
        # A collection takes as long as there are objects to visit.
        self.heap = [[] for _ in range(1_000_000 if args.fault == "gc" else 0)]

    def due(self, fault):
        args = self.args
        turn = self.step % dist.get_world_size() if fault == "gc" else args.rank
        return args.fault == fault and dist.get_rank() == turn and self.step >= args.from_step

    def extra_s(self, fault):
        return (self.args.factor - 1) * self.args.work_ms / 1000 if self.due(fault) else 0

    def strike(self):
        if self.due("gc"):
            gc.collect()
        if self.due("hang"):
            threading.Event().wait()
        if self.due("stop"):
            os.kill(os.getpid(), signal.SIGSTOP)
        if self.due("raise"):
            raise RuntimeError("injected fault: the loss is not finite")


class Samples(Dataset):
    """Each item is a batch from one fixed linear problem."""

    def __init__(self, faults, shard):
        self.faults, self.shard = faults, shard
        self.answer = torch.randn(WIDTH, WIDTH, generator=torch.Generator().manual_seed(0)) / WIDTH**0.5

    def __len__(self):
        return self.faults.args.steps

    def __getitem__(self, step):
        time.sleep(self.faults.extra_s("input"))
        inputs = torch.randn(16, WIDTH, generator=torch.Generator().manual_seed(step * 1000 + self.shard))
        return inputs, inputs @ self.answer


class Work(nn.Module):
    """Sleeps as a host does while its GPU computes. On shared cores, real work would be unsteady."""

    def __init__(self, faults):
        super().__init__()
        self.faults = faults

    def forward(self, x):
        self.faults.strike()
        time.sleep(self.faults.args.work_ms / 1000 + self.faults.extra_s("compute"))
        return x


class SumShards(torch.autograd.Function):
    """Adds up the partial outputs of a tensor-parallel layer."""

    @staticmethod
    def forward(ctx, partial, group):
        total = partial.clone()
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


def build(parallel, faults):
    """The function from inputs to outputs, its parameters, and this rank's share of the data."""
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank % 2 if parallel == "tp-dp" else 0)
    model = nn.Sequential(nn.Linear(WIDTH, 64), nn.GELU(), Work(faults), nn.Linear(64, WIDTH))
    if parallel == "ddp":
        return DistributedDataParallel(model), model.parameters(), rank
    if parallel == "fsdp2":
        mesh = init_device_mesh("cpu", (size,), mesh_dim_names=("dp",))
        fully_shard(model[3], mesh=mesh)
        return fully_shard(model, mesh=mesh), model.parameters(), rank
    mesh = init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("dp", "tp"))
    for group in mesh.get_all_groups():
        group.set_timeout(timedelta(seconds=faults.args.timeout_s))
    shard = DistributedDataParallel(model, process_group=mesh.get_group("dp"))
    return lambda x: SumShards.apply(shard(x), mesh.get_group("tp")), model.parameters(), rank // 2


def dump_when_stuck(faults):
    """NCCL's watchdog writes these dumps by itself. Gloo has no watchdog."""
    args, rank, c10d = faults.args, dist.get_rank(), torch._C._distributed_c10d
    seen = None
    while seen != faults.step or faults.step == 0:
        seen = faults.step
        time.sleep(args.dump_after_s)
    for name, dump in (
        (f"pickle/trace_{rank}", c10d._dump_fr_trace),
        (f"json/trace_{rank}.json", c10d._dump_fr_trace_json),
    ):
        (args.dumps / name).parent.mkdir(parents=True, exist_ok=True)
        (args.dumps / name).write_bytes(dump())


def train(args):
    faults = Faults(args)
    model, parameters, shard = build(args.parallel, faults)
    optimizer = torch.optim.SGD(parameters, lr=0.5)
    if args.dumps:
        threading.Thread(target=dump_when_stuck, args=(faults,), daemon=True).start()

    for inputs, targets in DataLoader(Samples(faults, shard), batch_size=None):
        loss = nn.functional.mse_loss(model(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0:
            print(f"step {faults.step} loss {loss.item()!r}", flush=True)
        faults.step += 1


def main():
    args = parse_arguments()
    dist.init_process_group(
        "gloo",
        init_method=os.environ.get("INIT_METHOD", "env://"),
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
        timeout=timedelta(seconds=args.timeout_s),
    )
    # The model is freed first: torch can deadlock when DDP holds the last reference to a gloo group.
    train(args)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
