"""Runs the recorder's CUDA and NCCL logic against stand-ins, under PyTorch's Python. No GPU is involved.

Each stream has its own time, which only enqueued work moves, so that host times would give wrong answers.
"""

import ctypes
import gc
import json
import os
import pickle
import sys
import threading
import time
from functools import partial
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
        self.pid = os.getpid()
        if self.pid != gpu.pid:
            os.abort()

    def __del__(self, getpid=os.getpid, abort=os.abort):
        """torch's ~CUDAEvent throws in a forked child, which ends it."""
        if getpid() != self.pid:
            abort()

    def wait(self):
        gpu.current.ms = max(gpu.current.ms, self.ms)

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
gpu = SimpleNamespace(current=compute, done_ms=-1.0, capturing=False, pid=None)


def install():
    torch.cuda.Event, torch.cuda.Stream = Event, Stream
    torch.cuda.synchronize = None
    gpu.pid = os.getpid()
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
    join()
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


def join():
    install()
    recorder.start()
    dist.init_process_group("gloo", os.environ["INIT_METHOD"], rank=int(os.environ["RANK"]), world_size=2)


def other_waits():
    """A step: 100 ms of compute, 10 ms in `Event.wait`, and 25 ms in `synchronize`, for other streams."""
    join()
    torch.cuda.synchronize = lambda: setattr(compute, "ms", max(compute.ms, side.ms))
    for _ in range(6):
        gpu.done_ms = compute.ms
        gpu.current, side.ms = side, compute.ms
        dist.all_reduce(torch.ones(1))
        (reduced := Event(enable_timing=True)).record(side)
        gpu.current = compute
        compute.ms += 20
        reduced.wait()
        compute.ms += 80
        side.ms = compute.ms + 25
        torch.cuda.synchronize()
        recorder.step()
    gpu.done_ms = compute.ms


class CollectingData:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        gc.collect(1)
        return index


def forks():
    """Workers are forked in each epoch, in a timed step. Then a bare child runs to the interpreter's exit."""
    join()
    for _ in range(3):
        for _ in DataLoader(CollectingData(), num_workers=1):
            work = dist.all_reduce(torch.ones(1), async_op=True)
            work.wait()
            recorder.step()
    if (child := os.fork()) == 0:
        # With or without the recorder, gloo's own destructor can hang or crash a child.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(dist.group.WORLD))
        list(DataLoader(CollectingData()))
        recorder.step()
        recorder.stop()
        sys.exit()
    status = os.waitpid(child, 0)[1]
    assert status == 0, status


class NcclGroup:
    backend, kind = "nccl", None

    def __init__(self, name, torch_name, uid, entered, p2p_entered):
        self.name, self.torch_name, self.p2p_entered = name, torch_name, p2p_entered
        self.entered, self.open_p2p = lambda: entered, list
        self.entered_at_last_p2p = entered if p2p_entered else None
        self.in_torch = SimpleNamespace(_get_backend=lambda _: SimpleNamespace(uid=uid))
        self.process_group = lambda: self.in_torch


def nccl_case(case):
    """Prints the last of four heartbeats of a rank that stands still in the state that `case` describes."""
    case = json.loads(case)
    names = ("last_enqueued_collective", "last_started_collective", "last_completed_collective")
    statuses = {"5": dict(zip(names, map(str, case["status"]), strict=True))}
    fields = ("profiling_name", "is_p2p", "collective_seq_id", "p2p_seq_id", "state")
    entries = [
        dict(zip(fields, entry, strict=True), pg_id=5, process_group=["7", ""], retired=False)
        for entry in case.get("entries", ())
    ]

    def dump(includeCollectives, onlyActive):
        shown = [entry for entry in entries if not (onlyActive and entry["state"] == "completed")]
        return json.dumps({"pg_status": statuses, "entries": shown * includeCollectives})

    if case.get("torch_2_4"):
        torch._C._distributed_c10d._dump_nccl_trace = lambda: pickle.dumps({"entries": entries})
    else:
        torch._C._distributed_c10d._dump_nccl_trace_json = dump
    group = NcclGroup("default_pg", "7", 5, case["entered"], case.get("p2p_entered", 0))
    group.entered_at_last_p2p = 2 if group.p2p_entered else None
    stand_still = partial(time.sleep, 60)
    # A host that waits for NCCL stands in torch's own function.
    group.in_torch.barrier = lambda opts: SimpleNamespace(wait=stand_still)
    target = partial(dist.barrier, group.in_torch) if case.get("blocked") else stand_still
    thread = threading.Thread(target=target, daemon=True)
    thread.start()
    time.sleep(0.2)
    heartbeat = Heartbeat(thread.ident)
    beats = [heartbeat.beat([group], 3, None, is_overdue=True) for _ in range(4)]
    print(json.dumps([[row["p2p"], row["entered_seq"], row["finished_seq"], row["op"]] for row in beats[-1]]))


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

    torch._C._distributed_c10d._dump_nccl_trace_json = dump
    heartbeat, groups = Heartbeat(), [NcclGroup("dp", "7", 5, 12, 0), NcclGroup("pp", "9", 6, 2, 40)]
    for _ in range(4):
        listed = []
        print(json.dumps({"rows": heartbeat.beat(groups, 3, None), "listed": any(listed)}))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
