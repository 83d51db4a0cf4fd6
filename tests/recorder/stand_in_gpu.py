"""Runs the recorder's CUDA and NCCL logic against stand-ins, under PyTorch's Python. No GPU is involved.

Each stream has its own time, which only enqueued work moves, so that host times would give wrong answers.
"""

import json
import os
import sys
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from laggard import recorder
from laggard.recorder.heartbeat import Heartbeat


class Stream:
    def __init__(self):
        self.ms = 0.0

    def wait_event(self, event):
        self.ms = max(self.ms, event.ms)


class Event:
    def __init__(self, enable_timing):
        assert enable_timing

    def record(self, stream):
        assert not gpu.capturing, "an event was recorded into a CUDA graph"
        self.ms = stream.ms

    def query(self):
        assert not gpu.capturing, "an event was queried during a capture"
        return self.ms <= gpu.done_ms

    def elapsed_time(self, other):
        assert self.query() and other.query(), "cudaErrorNotReady"
        return other.ms - self.ms


compute, side = Stream(), Stream()
gpu = SimpleNamespace(current=compute, done_ms=-1.0, capturing=False)


def install():
    torch.cuda.Event, torch.cuda.Stream = Event, Stream
    torch.cuda.synchronize = None
    torch.cuda.is_initialized = lambda: True
    torch.cuda.current_device = lambda: 1
    torch.cuda.get_device_properties = lambda device: SimpleNamespace(uuid="0a1b")
    torch.cuda.current_stream = lambda: gpu.current
    torch.cuda.is_current_stream_capturing = lambda: gpu.capturing
    wait = dist.Work.wait

    def takes_30_ms(work):
        gpu.current.ms += 30
        return wait(work)

    dist.Work.wait = takes_30_ms


class StarvingData:
    def __len__(self):
        return 9

    def __getitem__(self, index):
        compute.ms += 7
        return 0


def steps():
    """A step: 7 ms idle for input, 100 ms of compute, 30 ms blocked, and 10 ms more for a side stream."""
    install()
    recorder.start()
    dist.init_process_group("gloo", os.environ["INIT_METHOD"], rank=int(os.environ["RANK"]), world_size=2)
    shards = dist.new_group(group_desc="mesh_dp_shard")
    for step, _ in enumerate(DataLoader(StarvingData(), batch_size=None)):
        gpu.done_ms = compute.ms - 150
        compute.ms += 80
        dist.all_reduce(torch.ones(1))

        gpu.current, side.ms = side, compute.ms
        dist.all_gather_single(torch.ones(2), torch.ones(1), group=shards)
        (gathered := Event(enable_timing=True)).record(side)
        gpu.current = compute
        compute.ms += 20
        compute.wait_event(gathered)

        gpu.capturing = step == 4
        recorder.step()
        gpu.capturing = False


def nccl_heartbeats():
    """Prints four heartbeats of a rank that is stuck. The dumps have the fields of real NCCL ones."""
    status = {"last_enqueued_collective": "12", "last_completed_collective": "10"}
    entry = {"pg_id": 5, "process_group": ["7", ""], "is_p2p": False, "state": "scheduled", "retired": False}
    entries = [
        entry | {"profiling_name": "nccl:_reduce_scatter_base", "state": "started", "retired": True},
        entry | {"profiling_name": "nccl:all_reduce"},
        entry | {"pg_id": 6, "process_group": ["9", ""], "is_p2p": True, "profiling_name": "nccl:recv 1<-0"},
    ]

    def dump(includeCollectives, onlyActive):
        listed.append(includeCollectives)
        pipeline = {"last_enqueued_collective": "40", "last_completed_collective": "2"}
        return json.dumps(
            {"pg_status": {"5": status, "6": pipeline}, "entries": entries * includeCollectives}
        )

    class Group:
        backend = "nccl"

        def __init__(self, name, torch_name, uid, entered, p2p_entered):
            self.name, self.torch_name, self.p2p_entered = name, torch_name, p2p_entered
            self.entered, self.entered_at_last_p2p, self.open_p2p = lambda: entered, entered, list
            self.process_group = lambda: SimpleNamespace(_get_backend=lambda _: SimpleNamespace(uid=uid))

    torch._C._distributed_c10d._dump_nccl_trace_json = dump
    heartbeat, groups = Heartbeat(), [Group("dp", "7", 5, 12, 0), Group("pp", "9", 6, 2, 40)]
    for _ in range(4):
        listed = []
        print(json.dumps({"rows": heartbeat.beat(groups, 3, None), "listed": any(listed)}))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
