"""Small training scripts, run on each rank by PyTorch's Python as `scenarios.py NAME [ARGS...]`."""

import contextlib
import ctypes
import faulthandler
import gc
import os
import resource
import signal
import sys
import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from laggard import recorder
from laggard.recorder.clocks import HostClock

RANK = int(os.environ["RANK"])
SIZE = int(os.environ["WORLD_SIZE"])
LATE_S = 0.1


def join(suffix=""):
    address = os.environ["INIT_METHOD"] + suffix
    dist.init_process_group("gloo", address, timedelta(seconds=60), SIZE, RANK)


def late():
    """Rank 1 is late, so rank 0 waits."""
    time.sleep(LATE_S * RANK)


def plain_steps(count, operations=1):
    total = torch.zeros(4)
    for _ in range(count):
        for _ in range(operations):
            dist.all_reduce(ones := torch.ones(4))
            total += ones
        recorder.step()
    assert total.tolist() == [count * operations * SIZE] * 4


def every_operation():
    join()
    recorder.start()
    one, two = torch.ones(4), torch.ones(8)
    operations = [
        dist.barrier,
        dist.barrier,
        lambda: dist.all_reduce(one),
        lambda: dist.all_reduce(one, async_op=True).wait(),
        lambda: dist.all_reduce(one, async_op=True).get_future().wait(),
        lambda: functional.all_reduce(one, "sum", dist.group.WORLD) + 1,
        lambda: dist.all_gather([one.clone(), one.clone()], one),
        lambda: dist.all_gather_single(two, one),
        lambda: dist.reduce_scatter_single(one, two),
        lambda: dist.all_to_all_single(two.clone(), two),
        lambda: dist.broadcast(one, 1),
        lambda: dist.reduce(one, 0),
        lambda: dist.gather(one, None if RANK else [one.clone(), one.clone()]),
        lambda: dist.scatter(one, [one.clone(), one.clone()] if RANK else None, 1),
        dist.barrier,
        lambda: dist.send(one, 0) if RANK else dist.recv(one, 1),
        dist.monitored_barrier,
    ]
    for operation in operations:
        late()
        operation()
        recorder.step()
        # Some members of a broadcast or a gather leave early.
        time.sleep(0.01)


def ddp_with_buffers():
    """The late rank is late before the forward pass, where DDP sends buffers."""
    recorder.start()
    join()
    model = DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    optimizers = [torch.optim.SGD(layer.parameters(), lr=0.1) for layer in model.module]
    for _ in range(6):
        late()
        model(torch.randn(8, 4)).sum().backward()
        for optimizer in optimizers:
            optimizer.step()


def tensor_parallel():
    """DTensor calls and waits for its collectives in C++."""
    recorder.start()
    join()
    mesh = init_device_mesh("cpu", (SIZE,), mesh_dim_names=("tp",))
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 4))
    parallelize_module(model, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(5):
        late()
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()


def compiled():
    recorder.start()
    join()
    model = DistributedDataParallel(nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def summed(x):
        return functional.all_reduce(x.sin(), "sum", dist.group.WORLD).cos()

    @torch.compile(backend="eager")
    def with_a_graph_break(x):
        dist.barrier()
        return x + 1

    for step in range(7):
        # First traced while the recorder's kernels are in place.
        with torch._dynamo.config.patch(error_on_recompile=step > 3):
            x = with_a_graph_break(summed(torch.ones(4))) if step > 2 else torch.ones(4)
        model(x).sum().backward()
        optimizer.step()


def by_hand():
    recorder.start()
    join()
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=0.1)
    for step in range(6):
        dist.all_reduce(torch.ones(1))
        optimizer.step()
        if step == 3:
            with recorder.phase("checkpoint"):
                time.sleep(2.2)
        if step == 4:
            with recorder.phase("lunch"):
                pass
        recorder.step(tokens=torch.tensor(100 + step))


class CollectingData:
    def __len__(self):
        return 5

    def __getitem__(self, index):
        time.sleep(0.05)
        if torch.utils.data.get_worker_info() is None:
            gc.collect()
            late()
            dist.barrier()
        return index


def busy_loader():
    """The loader sleeps, collects garbage and waits for a peer. Then one with a forked worker."""
    recorder.start()
    join()
    heap = [[] for _ in range(300_000)]
    for workers in (0, 1):
        for _ in DataLoader(CollectingData(), num_workers=workers):
            dist.barrier()
            recorder.step()
    return heap


def megatron_pipeline():
    """Two stages with two replicas. Rank 1, of the first stage, hangs in step 4."""
    recorder.start()
    join()
    layout = {
        "DATA_PARALLEL_GROUP": [[0, 1], [2, 3]],
        "PIPELINE_MODEL_PARALLEL_GROUP": [[0, 2], [1, 3]],
        "MODEL_PARALLEL_GROUP": [[0, 2], [1, 3]],
        "TENSOR_MODEL_PARALLEL_GROUP": [[0], [1], [2], [3]],
    }
    dp, pp, *_ = (dist.new_subgroups_by_enumeration(v, group_desc=k)[0] for k, v in layout.items())
    peer, x = RANK ^ 2, torch.ones(4)
    for step in range(5):
        if (step, RANK) == (4, 1):
            threading.Event().wait()
        time.sleep(0.02)
        for operation in (dist.send, dist.recv) if RANK < 2 else (dist.recv, dist.send):
            operation(x, peer, group=pp)
        dist.all_reduce(x, group=dp)
        recorder.step()


def hand_made_pipeline():
    recorder.start()
    join()
    for _ in range(4):
        dist.recv(torch.ones(1), 0) if RANK else dist.send(torch.ones(1), 1)
        dist.monitored_barrier()
        dist.barrier()
        recorder.step()


def many_collectives():
    # On a slow enough machine, the true cost would fit the budget in every step.
    HostClock.cost_per_operation_ns = 10**8
    recorder.start()
    join()
    methods = dist.Work.wait, DataLoader.__iter__, sys.excepthook, list(gc.callbacks)
    plain_steps(16, operations=40)
    recorder.stop()
    assert methods == (dist.Work.wait, DataLoader.__iter__, sys.excepthook, gc.callbacks)
    assert "BackendSelect" not in torch._C._dispatch_dump("c10d::allreduce_")


def collectives_from_another_thread():
    recorder.start()
    join()
    side = dist.new_group()

    def checkpoint():
        for _ in range(1000):
            dist.all_reduce(ones := torch.ones(1), group=side)
            assert ones.item() == SIZE

    thread = threading.Thread(target=checkpoint)
    thread.start()
    plain_steps(300)
    thread.join()


def full_disk():
    """Writes fail part-way through a line for a while, and then there is room again."""
    recorder.start()
    join()
    _, unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, unlimited))
    for _ in range(2):
        plain_steps(30)
        time.sleep(1.3)
    resource.setrlimit(resource.RLIMIT_FSIZE, (unlimited, unlimited))
    plain_steps(5)


def broken(target):
    """Removes a private API of torch, or breaks a part of the recorder."""
    from pkgutil import resolve_name

    owner, _, name = target.rpartition(".")
    if owner.startswith("laggard"):
        setattr(resolve_name(owner), name, lambda *_, **__: 1 / 0)
    else:
        delattr(resolve_name(owner), name)
    plain()


def plain():
    recorder.start()
    join()
    plain_steps(6)


def restarts_in_process():
    recorder.start()
    for suffix in "ab":
        join(suffix)
        plain_steps(3)
        dist.barrier()
        dist.destroy_process_group()


def fails_with_cleanup():
    recorder.start()
    join()
    try:
        plain_steps(3)
        if RANK == 1:
            raise ValueError("bad batch")
        dist.barrier()
    finally:
        dist.destroy_process_group()
        late()
        late()


def long_run():
    """Long enough for a small cap. Rank 1 is slow throughout."""
    recorder.start()
    join()
    for _ in range(120):
        time.sleep(0.04 if RANK == 1 else 0.02)
        plain_steps(1)


def hold_the_lock(seconds):
    # Unlike CDLL, PyDLL keeps the interpreter lock. The result is the time left, if a signal cut it short.
    assert ctypes.PyDLL(None).sleep(seconds) == 0


def holds_the_interpreter_lock():
    """The script has a faulthandler timer of its own, which must still fire."""
    recorder.start()
    join()
    faulthandler.dump_traceback_later(2)
    plain_steps(4)
    time.sleep(1.2)
    if RANK == 1:
        hold_the_lock(60)
    plain_steps(1)


def waits_for_a_signal(handler):
    """Rank 0 is blocked in a collective, where no handler written in Python could run."""

    def handle(*_):
        print("handled", flush=True)
        sys.exit(0)

    if handler == "before":
        signal.signal(signal.SIGTERM, handle)
    recorder.start()
    join()
    assert signal.getsignal(signal.SIGTERM) == (handle if handler == "before" else signal.SIG_DFL)
    if handler == "after":
        signal.signal(signal.SIGTERM, handle)
    plain_steps(3)
    if (child := os.fork()) == 0:
        if handler != "none":
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGTERM)
    assert os.waitpid(child, 0)[1] == signal.SIGTERM
    if RANK == 1 or handler != "none":
        time.sleep(60)
    dist.barrier()


def uses_faulthandler_and_pipes():
    """Lightning ends a fit by setting every signal to what Python says it was."""
    reading, writing = os.pipe()
    os.set_inheritable(writing, True)
    recorder.start()
    join()
    plain_steps(3)
    os.close(writing)
    os.set_blocking(reading, False)
    assert os.read(reading, 1) == b"", "no other process holds the pipe open"
    with contextlib.suppress(ChildProcessError):
        raise AssertionError(f"the rank has a child: {os.waitpid(-1, os.WNOHANG)}")

    signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    faulthandler.register(signal.SIGUSR1)
    signal.signal(signal.SIGUSR2, lambda *_: print("handled SIGUSR2"))
    faulthandler.register(signal.SIGUSR2, chain=True)
    signal.signal(signal.SIGTERM, lambda *_: print("handled SIGTERM"))
    faulthandler.unregister(signal.SIGTERM)
    for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM):
        signal.raise_signal(number)
    plain_steps(1)


def slow_among_many_collectives(first_slow_step):
    """One step in 32 is timed, as with 3,000 collectives in 2 s. Rank 1 turns 1.5x slower."""
    HostClock.cost_per_operation_ns = 1_500_000
    recorder.start()
    join()
    for step in range(int(first_slow_step) + 40):
        # Long enough for the slowdown to stand out from a busy machine's noise.
        time.sleep(0.6 if RANK == 1 and step >= int(first_slow_step) else 0.4)
        plain_steps(1, operations=34)


def spawned_rank(rank, address):
    dist.init_process_group("gloo", address, timedelta(seconds=60), 2, rank)
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=0.1)
    for _ in range(3):
        dist.barrier()
        optimizer.step()
    assert "startup" not in os.environ["PYTHONPATH"], "a rank's own children are not ranks"
    if rank == 1:
        raise ValueError("bad batch")


def spawns(method):
    arguments = (os.environ["INIT_METHOD"],)
    context = torch.multiprocessing.start_processes(spawned_rank, arguments, 2, False, start_method=method)
    for process in context.processes:
        process.join()


def exits(status):
    join()
    plain_steps(3)
    sys.exit(int(status))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
