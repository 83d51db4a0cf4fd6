"""The jobs of cuda_paths.py, run on each rank as `cuda_jobs.py NAME DEVICE`."""

import json
import os
import sys
import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from laggard import recorder
from laggard.recorder.backlog import FlightRecorder
from laggard.recorder.groups import Group

RANK, DEVICE = int(os.environ["RANK"]), sys.argv[2]


def join(backend="gloo"):
    recorder.start()
    size = int(os.environ["WORLD_SIZE"])
    dist.init_process_group(backend, os.environ["INIT_METHOD"], rank=RANK, world_size=size)
    torch.manual_seed(0)


def epochs():
    join()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1).to(DEVICE))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loader = DataLoader(torch.randn(8, 8), batch_size=2, num_workers=2, multiprocessing_context="fork")
    for _ in range(3):
        for batch in loader:
            loss = model(batch.to(DEVICE)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            print(repr(loss.item()))


def late_peer():
    join()
    ones = torch.ones(4, device=DEVICE)
    for _ in range(10):
        time.sleep(0.2 * RANK)
        dist.all_reduce(ones.clone())
        ones.sum().item()
        recorder.step()


def side_stream():
    """Half of each step's wait is in `Event.wait`, and half in `synchronize`."""
    join()
    side, ones = torch.cuda.Stream(), torch.ones(4, device=DEVICE)
    for _ in range(10):
        with torch.cuda.stream(side):
            dist.all_reduce(ones.clone())
            torch.cuda._sleep(200_000_000)
            done = side.record_event()
            torch.cuda._sleep(200_000_000)
        done.wait()
        torch.cuda.synchronize()
        recorder.step()


def graph():
    join()
    total, captured = torch.zeros(1, device=DEVICE), torch.cuda.CUDAGraph()
    for step in range(8):
        dist.all_reduce(torch.ones(1))
        if step == 4:
            with torch.cuda.graph(captured):
                total += 1
                # Long enough for heartbeats and stack samples to be taken during the capture.
                time.sleep(3)
        captured.replay() if step >= 4 else total.add_(1)
        recorder.step()
    print(total.item())


def nccl():
    """A group of one rank has no heartbeats, so its Flight Recorder is read here."""
    join("nccl")
    for _ in range(5):
        dist.all_reduce(torch.ones(4, device=DEVICE), async_op=True).wait()
    torch.cuda.synchronize()
    time.sleep(1)
    group, flight_recorder = Group(dist.group.WORLD), FlightRecorder("nccl")
    unfinished, entered = len(flight_recorder.backlogs([group], is_overdue=False)), group.entered()
    counted = flight_recorder.has_counted(group, entered)
    print(json.dumps({"entered": entered, "counted": counted, "unfinished": unfinished}))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    dist.barrier()
