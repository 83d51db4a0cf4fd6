"""Each kind of ending: a log, and what a replay must say. Ranks and nodes that are not given must be empty."""

# ruff: noqa: E501

from dataclasses import dataclass, field

from tests.ingest.readers.job_output.messages import (
    ECC,
    GLOO_TIMEOUT,
    LAUNCH_FAILURE,
    OOM,
    PEER_GONE,
    TRAINED,
    all_but,
    cancelled,
    chained,
    completion_error,
    dump_signal,
    glog,
    nccl_start,
    prefixed,
    srun,
    steps,
    summary,
    timeout_text,
    traceback,
    watchdog,
    watchdogs,
)


@dataclass
class Case:
    log: str
    verdict: str
    end_reason: str | None = "error"
    kind: str | None = None
    ranks: list = field(default_factory=list)
    nodes: list = field(default_factory=list)
    suspect: str | None = None
    says: str = ""
    restart_helps: object = ...
    kernel: str = ""
    """The kernel log of elm1."""


def crash(log, *ranks, **expected):
    return Case(log, "failed", kind="rank_crash", ranks=list(ranks), **expected)


def hang(log, *ranks, **expected):
    return Case(
        log,
        "hung",
        kind=expected.pop("kind", "rank_hang" if ranks else "stall"),
        ranks=list(ranks),
        **expected,
    )


def no_failure(log, end_reason):
    return Case(log, "unknown", end_reason)


START = nccl_start()
GPU_FAILED = START + traceback(LAUNCH_FAILURE, 6) + summary((6, 1))
OOM_KILL = "slurmstepd: error: Detected 1 oom_kill event in StepId=55.0. Some of the step tasks have been OOM Killed.\n"
DEEPSPEED = "[2025-06-26 06:25:00,1] [ERROR] [launch.py:321:sigkill_handler] ['python', '--local_rank=7'] exits with return code = {}\n"
NCCL_LOST_PEER = (
    "torch.distributed.DistBackendError: NCCL error in: ProcessGroupNCCL.cpp:1275, internal error\n"
    "ncclInternalError: Internal check failed.\nLast error:\nNet : Connection closed by remote peer elm1<47001>"
)
WAITS_FOR_ID = (
    "torch.distributed.DistBackendError: [{}] is setting up NCCL communicator and retrieving ncclUniqueId from [0] "
    "via c10d key-value store by key '0', but store->get('0') got error: {}"
)
STUCK = (
    "ProcessGroupNCCL's watchdog got stuck for 480 seconds without making progress in monitoring collectives."
)
TP = "PG ID 2 PG GUID 41(TENSOR_MODEL_PARALLEL_GROUP)"
XID = "NVRM: Xid (PCI:0000:7d:00): {}, pid=706, name=python, text\n"

HANDLED = traceback("OSError: truncated image", function="load_sample")
LOSSES = "loss: 2.5\nloss: 2.4\n"
OLD_XID = "2025-06-02T06:24:50+0000 elm1 kernel: " + XID.format(79)

# fmt: off
CASES = {
    # Exceptions that a handler printed
    "a handled exception before the crash": crash(START + HANDLED + traceback(OOM) + summary((6, 1)), 6, end_reason="out_of_memory"),
    "a handled exception before a signal": crash(START + HANDLED + summary((6, -11)), 6, says="SIGSEGV"),
    "a handled exception before a CUDA error": crash(HANDLED + GPU_FAILED, 6, says="launch failure"),
    "a handled exception of a rank that then waits": hang(
        START + prefixed("[1,2]<stderr>:", HANDLED) + watchdogs(all_but(6)), 6, nodes=["elm1"]),
    "a handled exception before the time limit": no_failure(LOSSES + HANDLED + cancelled("TIME LIMIT"), "time_limit"),
    "a handler that prints and exits": crash(
        START + HANDLED + traceback(PEER_GONE, 1) + summary((1, 1)) + summary((6, 1)), 6, says="truncated"),
    "a finalizer's exception with no last line": no_failure(
        LOSSES + traceback("OSError: [Errno 16] busy", function="_run_finalizers"), None),
    "a timeout in torchrun's exit barrier": no_failure(
        "Local worker group finished (WorkerState.SUCCEEDED).\nError waiting on exit barrier.\n"
        + traceback("RuntimeError: Socket Timeout"), "finished"),
    "a checkpoint error that every rank repeats": crash(
        traceback("torch.distributed.checkpoint.api.CheckpointException: ranks:dict_keys([6])")
        + traceback("OSError: no space").replace("last):", "last): (RANK 6)"), says="no space"),

    # The launcher's verdict
    "time limit": no_failure(steps(1, 5) + cancelled("TIME LIMIT") + cancelled("TIME LIMIT", "JOB 55"), "time_limit"),
    "preemption": no_failure(steps(1, 5) + cancelled("PREEMPTION") + traceback(PEER_GONE, 3), "preempted"),
    "scancel": no_failure(
        START + "srun: Job step aborted: Waiting up to 32 seconds\n" + traceback("OSError: closed file", 2)
        + cancelled() + summary((2, 1)) + srun("elm1", 1, "Killed"), "cancelled"),
    "a hangup of the terminal": no_failure(
        "W0626 06:25:00 9 api.py:704] Received 1 death signal, shutting down workers\n"
        + traceback("torch.distributed.elastic.multiprocessing.api.SignalException: Process 9 got signal: 1"),
        "cancelled"),
    "Ctrl-C": no_failure(traceback("KeyboardInterrupt", 0) + traceback("KeyboardInterrupt", 1), "cancelled"),
    "node failure": crash(
        START + traceback(PEER_GONE, 1) + "srun: error: Node failure on elm2\n" + cancelled("NODE FAILURE, SEE LOG")
        + traceback("OSError: gone", 3), nodes=["elm2"], end_reason="node_failure", restart_helps=True),
    "srun cannot reach a node": crash(
        "srun: error: Task launch for StepId=55.0 failed on node elm2: Communication connection failure\n" + cancelled(),
        suspect="elm2"),
    "a step cancelled for a task's failure": crash(
        START + cancelled("TASK FAILURE") + srun("elm1", 6, "Segmentation fault"), 6),
    "SIGTERM from nobody": no_failure(START + summary((6, -15)), "cancelled"),
    "DeepSpeed's success": no_failure("[INFO] [launch.py:348:main] Process 706 exits successfully.\n", "finished"),
    "Ray loses a node": crash(
        "(raylet) The node with node id: 1f and address: 10.1.0.2 and node name: n has been marked dead because the "
        "detector has missed too many heartbeats from it.\n", suspect="10.1.0.2"),
    "a rank in Ray's prefix": crash(prefixed("(Policy[rank=6] pid=706, ip=10.1.0.1) ", traceback("KeyError: 1")), 6),
    "two nodes fail": crash("srun: error: Node failure on elm[1-2]\n", nodes=["elm1", "elm2"], end_reason="node_failure"),
    "node failure with no name": crash(START + cancelled("NODE FAILURE", "JOB 55"), end_reason="node_failure"),
    "host memory under torchrun": crash(
        START + traceback(PEER_GONE, 0) + summary((0, 1), time="06:24:58") + summary((9, -9)) + OOM_KILL
        + srun("elm2", 2, "Out Of Memory"), 9, end_reason="out_of_memory", restart_helps=False),
    "host memory with a task for each rank": crash(
        OOM_KILL + srun("elm1", 5, "Out Of Memory") + cancelled() + srun("elm1", "4,6-7", "Terminated"),
        5, end_reason="out_of_memory"),
    "host memory in the kernel log": crash(
        START + summary((6, -9)), 6, end_reason="out_of_memory",
        kernel="[81.000001] Memory cgroup out of memory: Killed process 706 (python) total-vm:9kB\n"),
    "a data loader killed for memory": crash(
        traceback("RuntimeError: DataLoader worker (pid 81) is killed by signal: Killed. ", 3) + OOM_KILL,
        3, end_reason="out_of_memory"),
    "a task that segfaults": crash(
        START + srun("elm1", 6, "Segmentation fault (core dumped)") + cancelled() + srun("elm0", "0-3", "Killed"),
        6, says="SIGSEGV"),
    "a task that is a launcher": crash(START + srun("elm1", 1, "Exited with exit code 2"), says="status 2"),
    "a labelled task": crash(
        prefixed(" 5: ", traceback("KeyError: 'x'")) + srun("elm1", 5, "Exited with exit code 1")
        + srun("elm1", "4,6-7", "Terminated"), 5, says="KeyError"),
    "DeepSpeed's return code": crash(steps(1, 4) + DEEPSPEED.format(-9), says="SIGKILL"),
    "DeepSpeed with a long command": crash(DEEPSPEED.format(-7).replace("python", "x" * 9000), says="SIGBUS"),
    "DeepSpeed after a traceback": crash(traceback(OOM) + DEEPSPEED.format(1), says="out of memory", end_reason="out_of_memory"),
    "mpirun": crash("mpirun noticed that process rank 3 with PID 0 on node elm0 exited on signal 11 (Segmentation fault).\n", 3),
    "Lightning": crash("[rank: 2] Child process with PID 81 terminated with code -9. Forcefully terminating\n", 2),
    "spawn": crash(
        traceback("torch.multiprocessing.spawn.ProcessRaisedException: ")
        + "\n-- Process 1 terminated with the following error:\n" + traceback("IndexError: 9"), 1, says="IndexError"),
    "the shell": crash("/var/spool/slurmd/job55/slurm_script: line 12:  4242 Killed      python train.py\n", says="SIGKILL"),
    "torchrun's own record of an error": crash(
        summary((5, 1)) + "  traceback : Traceback (most recent call last):\n" + prefixed("  ", traceback("KeyError: 'x'").partition("\n")[2]),
        5, says="KeyError"),

    # First causes and their echoes
    "an error, then timeouts": crash(
        START + traceback(OOM, 6) + watchdogs(all_but(6)) + summary((0, -6)), 6, end_reason="out_of_memory",
        restart_helps=False),
    "an error, then the time limit": crash(steps(1, 5) + traceback("KeyError: 'x'", 6) + cancelled("TIME LIMIT"), 6),
    "a storage timeout": crash(
        traceback("botocore.exceptions.ReadTimeoutError: Read timeout on endpoint URL", 6), 6, restart_helps=True),
    "an exception with an unusual name": crash(traceback("_queue.Empty", 6), 6, says="Empty"),
    "StopIteration": crash(traceback("StopIteration", 6), 6, says="StopIteration"),
    "an exception pasted alone": crash(f"[rank3]: {OOM}\n", 3, end_reason="out_of_memory"),
    "no-break spaces": crash(traceback(OOM, 3).replace(" ", "\xa0"), 3, end_reason="out_of_memory"),
    "a victim reported first": crash(
        START + traceback(NCCL_LOST_PEER, 1) + summary((1, 1), time="06:24:57") + summary((6, -11)), 6, says="SIGSEGV"),
    "victims without ranks": crash(
        traceback(PEER_GONE) + summary((1, 1), time="06:24:57") + traceback("KeyError: 'x'") + summary((6, 1)),
        says="KeyError"),
    "only victims": crash(
        START + traceback(NCCL_LOST_PEER, 1) + summary((1, 1)), suspect="elm1", says="closed by remote peer",
        restart_helps=True),
    "a lost store": crash(
        traceback("torch.distributed.elastic.rendezvous.api.RendezvousConnectionError: The connection has failed.")
        + traceback(WAITS_FOR_ID.format(5, "Connection reset by peer"), 5) + traceback("ImportError: no flash_attn", 0),
        0, says="ImportError"),
    "an error after the rank's own timeout": hang(
        START + watchdogs(all_but(6)) + traceback("RuntimeError: Rank 2 has 83 params, rank 0 has 0", 2) + summary((2, 1)),
        6, nodes=["elm1"]),
    "a chain": crash(chained("OSError: [Errno 28] No space left", PEER_GONE, 6), 6, says="No space left", restart_helps=False),
    "a chain that begins with an echo": crash(
        chained(PEER_GONE, "AttributeError: no 'save'", 1) + traceback("KeyError: 'x'", 6), 6),
    "an error in a data loader's worker": crash(
        traceback("OSError: Caught OSError in DataLoader worker process 0.", 6)
        + prefixed("[rank6]: ", "Original " + traceback("OSError: image file is truncated")), 6, says="truncated"),
    "an error in a Ray task": crash(
        traceback("ray.exceptions.RayTaskError(ValueError): ray::Worker.step() (pid=81, ip=10.1.0.2)")
        + '  File "w.py", line 3, in step\nValueError: bad batch\n', says="bad batch"),
    "a C++ abort": crash(
        "[default3]:terminate called after throwing an instance of 'c10::Error'\n[default3]:  what():  bad index\n"
        + "[default3]:frame #0: c10::Error::Error(std::string) + 0x42\n" * 80 + summary((7, -6)), 7, says="bad index"),
    "a long native stack": crash(
        traceback("RuntimeError: Could not open file") + "[frame 0]: libdali.so\n" * 500, says="Could not open"),
    "buffered output after the error": crash(traceback("KeyError: 'x'") + steps(1, 9) + summary((2, 1)), 2, says="KeyError"),
    "an ignored exception": no_failure(
        steps(1, 4) + "Exception ignored in: <function X.__del__>\n" + chained("OSError: x", "KeyError: 1"), None),
    "a thread's exception": no_failure(steps(1, 4) + "Exception in thread Thread-2:\n" + traceback("OSError: x"), None),
    "an error that was survived": no_failure(traceback("OSError: busy") + steps(1, 5), None),
    "a handled error long before a hang": hang(
        traceback("ImportError: no apex") + START + watchdogs(all_but(6)) + summary((0, -6)), 6, nodes=["elm1"]),
    "a traceback that torch.compile logs": no_failure(
        steps(1, 4) + prefixed("[rank0]:W0626 06:00:00.123000 9 convert_frame.py:1125] ", traceback("KeyError: 1")), None),
    "a CUDA error after a peer was killed": crash(
        START + traceback("RuntimeError: CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error", 5)
        + summary((6, -9), (5, 1)), 6),
    "a warning that quotes an error": no_failure(steps(1, 4) + "WARNING retrying after ConnectionError: reset\n", None),
    "clean-up after success": no_failure(
        TRAINED + traceback(PEER_GONE, 1) + traceback("AssertionError", 2, "destroy_process_group") + summary((2, 1)),
        "finished"),
    "a failure to save after success": crash(TRAINED + traceback("OSError: Disk quota exceeded", 0) + summary((0, 1)), 0),
    "heartbeat aborts": hang(START + "".join(glog(rank, STUCK) for rank in all_but(0)) + summary((2, -6))),

    # Messages that name a culprit
    "InfiniBand errors to one node": Case(
        START + completion_error(0, 2) + completion_error(5, 2) + completion_error(9, 3) + summary((0, -6)),
        "failed", suspect="elm2", restart_helps=True),
    "InfiniBand errors from one node": Case(
        START + completion_error(4, 0) + completion_error(5, 3) + watchdog(0), "failed", suspect="elm1"),
    "InfiniBand errors after a crash": crash(START + completion_error(0, 1) + traceback("KeyError: 'x'", 6), 6),
    "waits for rank 0": hang(
        START + "".join(traceback(WAITS_FOR_ID.format(rank, "Socket Timeout"), rank) for rank in (1, 2)), 0),
    "waits for a subgroup's first rank": hang(
        "".join(traceback(WAITS_FOR_ID.format(own, "wait timeout after 600000ms"), 8 + own) for own in (1, 3)), 8),
    "launchers that never joined": hang(
        traceback("torch.distributed.DistStoreError: Timed out after 901 seconds waiting for clients. 3/4 clients joined."),
        says="3/4"),
    "a desync report": hang(
        watchdog(0) + "     [5, 6] finished collective #807, but didn't join collective #808 (count from 1)\n", 5, 6),
    "a monitored barrier": hang(
        traceback("RuntimeError: Rank 1 successfully reached monitoredBarrier, but received errors while waiting for send/recv from rank 0.", 1)
        + traceback("RuntimeError: [Rank 0]: Rank 2 failed to pass monitoredBarrier in 5000 ms", 0), 2),
    "gloo timeouts": hang(traceback(GLOO_TIMEOUT, 0) + traceback(GLOO_TIMEOUT, 3) + traceback(PEER_GONE, 1), 2),
    "gloo timeouts for the last rank": hang(
        "".join(traceback(GLOO_TIMEOUT, rank) for rank in range(3)) + summary((0, 1), (1, 1), closed=(2, 3)), 3),
    "different sizes": hang(
        START + watchdogs((0, 1, 2), op="ALLREDUCE") + watchdog(9, op="ALLREDUCE", elements=16),
        kind="collective_mismatch", says="16 elements", restart_helps=False),
    "different sizes in an all-to-all": hang(
        START + watchdogs(all_but(6, 9), op="ALLTOALL_BASE") + watchdog(9, op="ALLTOALL_BASE", elements=16),
        6, nodes=["elm1"]),
    "different sizes in gloo": Case(
        "  what():  [enforce fail at /src/gloo/transport/tcp/pair.cc:456] op.preamble.length <= op.nbytes. 4096 vs 12\n"
        + traceback(PEER_GONE, 1) + summary((0, -6)), "failed", kind="collective_mismatch", restart_helps=False),
    "different calls": hang(watchdog(0, op="BROADCAST") + watchdog(1), kind="collective_mismatch"),
    "one rank ahead": hang(
        nccl_start(8) + watchdog(0) + "".join(dump_signal(rank, 807) for rank in range(1, 8)), kind="collective_mismatch"),
    "counters that contradict each other": crash(watchdog(0) + dump_signal(1, 807) + dump_signal(2, 5), says="timeout"),
    "one rank behind": hang(START + watchdogs(all_but(6)) + dump_signal(6, 807), 6, nodes=["elm1"]),
    "a gap in a subgroup": hang(
        START + "".join(watchdog(1 + 4 * own, own, TP) for own in (0, 1, 3)) + dump_signal(9, 57), 9, nodes=["elm2"]),
    "a subgroup waits for a rank that waits": hang(
        START + "".join(watchdog(4 + own, own, TP) for own in (0, 1, 3)) + watchdogs(all_but(4, 5, 6, 7), seq=50),
        6, nodes=["elm1"]),
    "one silent rank": hang(START + watchdogs(all_but(6)) + summary((4, -6), closed=[6]), 6, nodes=["elm1"], restart_helps=False),
    "one silent rank in PyTorch 1.13": hang(
        "".join(f"[E ProcessGroupNCCL.cpp:821] {timeout_text(rank)}\n  what():  {timeout_text(rank)}\n" for rank in all_but(6)), 6),
    "timeouts that share a line": hang(
        "".join(f"[E ProcessGroupNCCL.cpp:821] {timeout_text(rank)}" for rank in all_but(6, size=8)) + "\n", 6),
    "a timeout that a terminal wrapped": hang(
        START + watchdogs(all_but(3, 6)) + glog(3, timeout_text(3).replace("GATHER", "GAT\nHER")), 6, nodes=["elm1"]),
    "a barrier for rank 0": hang(START + watchdogs(all_but(0), op="ALLREDUCE", elements=1, seq=3), 0),
    "ranks killed before they printed": hang(START + watchdogs(all_but(5, 6)) + summary((4, -6), closed=(5, 6))),
    "one node's output": hang(START + watchdogs(range(4)), says="ranks 4-15"),
    "a silent node": hang(START + watchdogs(all_but(4, 5, 6, 7)), 4, 5, 6, 7, nodes=["elm1"]),
    "a node that was stopped before it printed": hang(
        START + watchdogs(all_but(4, 5, 6, 7)) + summary((0, -6), closed=(4, 5, 6, 7))),
    "a wait for a key in PyTorch 1": hang(traceback(WAITS_FOR_ID.format(1, "Timeout waiting for key: 0")), 0),
    "ranks that never joined": hang(
        watchdog(0) + " - To our best knowledge, ranks [2] are the lagging ranks that caused this timeout.\n", 2),
    "a wait for rank 0 in PyTorch 1": hang(
        traceback(WAITS_FOR_ID.format(1, "Socket Timeout").replace("retrieving", "retreiving")), 0),
    "connections that fail after a hang": hang(
        START + watchdogs(all_but(6)) + summary((0, -6)) + completion_error(9, 0), 6, nodes=["elm1"]),
    "connections that fail after the first": crash(
        START + "".join(completion_error(rank, 1) for rank in (0, 8, 12)) + completion_error(13, 0), suspect="elm1"),
    "a job of unknown size": hang(watchdogs(range(3))),
    "lines that Ray hid": hang(watchdog(0) + watchdog(2).replace("out.\n", "out. [repeated 2x across cluster]\n")),
    "all ranks time out": hang(nccl_start(8) + watchdogs(range(8)), kind="network_hang"),

    # Hardware
    "ECC": crash(START + traceback(ECC, 6) + summary((6, 1)), 6, nodes=["elm1"], restart_helps=False),
    "ECC with no rank": crash(traceback(ECC), says="ECC", restart_helps=None),
    "ECC with no rank, and reports from two nodes": crash(
        START + traceback(ECC) + summary((1, -6), time="06:24:58") + summary((6, 1)), says="ECC"),
    "ECC with no rank, and only a peer's report": crash(
        START + traceback(ECC) + traceback(PEER_GONE) + summary((1, 1)), says="ECC"),
    "an old Xid beside a job with no year": hang(START + watchdogs(range(16)), kind="network_hang", kernel=OLD_XID),
    "a new Xid beside a job with no year": hang(
        START + watchdogs(range(16)), 6, nodes=["elm1"], kernel=OLD_XID.replace("06-02", "06-26")),
    "an Xid beside a bug with no date": crash(START + traceback("KeyError: 'x'", 6), 6, kernel=OLD_XID),
    "too little memory beside an Xid with no date": crash(
        START + traceback(OOM, 6), 6, end_reason="out_of_memory", kernel="[81.000001] " + XID.format(48)),
    "an Xid hours before the last in dmesg": crash(
        GPU_FAILED, 6, kernel="[81.000001] " + XID.format(48) + "[70000.000001] " + XID.format(43)),
    "ECC with only a host": crash(prefixed("elm1: ", traceback(ECC)), nodes=["elm1"]),
    "ECC after the rank's timeout": crash(START + watchdogs(range(16)) + traceback(ECC, 6), 6, nodes=["elm1"]),
    "an NVLink error on several nodes": crash(
        START + "".join(traceback("RuntimeError: CUDA error: uncorrectable NVLink error", rank) for rank in (1, 6)), 1, 6),
    "an abort with no rank, and an Xid": crash(
        START + "  what():  CUDA error: unknown error\n" + cancelled(), 6, nodes=["elm1"],
        kernel="2025-06-26T06:24:50+0000 elm1 kernel: " + XID.format(79)),
    "a bug beside an Xid with no date": crash(START + traceback("KeyError: 'x'", 6), 6, kernel="[81.000001] " + XID.format(48)),
    "a fatal SXid": crash(
        GPU_FAILED, 6, nodes=["elm1"], says="SXid",
        kernel="[Thu Jun 26 06:24:51 2025] nvidia-nvswitch1: SXid (PCI:0000:c6:00.0): 20034, Fatal, Link 12 LTSSM Fault Up\n"),
    "an SXid that is not fatal": crash(
        GPU_FAILED, 6, kernel="[81.000001] nvidia-nvswitch3: SXid (PCI:0000:05:00.0): 12028, Non-fatal, Link 32 egress\n"),
    "off the bus with no Xid": crash(
        GPU_FAILED, 6, nodes=["elm1"], kernel="Jun 26 06:24:50 elm1 kernel: NVRM: GPU 0000:7d:00.0: GPU has fallen off the bus.\n"),
    "an Xid in local time": crash(GPU_FAILED, 6, nodes=["elm1"], kernel="2025-06-26T06:24:50+0900 elm1 kernel: " + XID.format(79)),
    "an Xid before a hang": hang(
        START + watchdogs(all_but(6)) + summary((0, -6)), 6, nodes=["elm1"], says="79",
        kernel="2025-06-26T06:14:50+0000 elm1 kernel: " + XID.format(79)),
    "an Xid from weeks ago": crash(GPU_FAILED, 6, kernel="2025-06-02T06:24:50+0000 elm1 kernel: " + XID.format(79)),
    "an Xid from that morning": crash(GPU_FAILED, 6, kernel="2025-06-26T01:50:50+0000 elm1 kernel: " + XID.format(79)),
    "an Xid weeks before the end of dmesg": crash(
        GPU_FAILED, 6, kernel="[  100.000001] " + XID.format(79) + "[1900000.000001] eth0: link up\n"),
}
# fmt: on
