"""Writes what PyTorch, NCCL and the launchers print, for a job of 16 ranks on four nodes unless told otherwise."""

# ruff: noqa: E501

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
PEER_GONE = "RuntimeError: [../third_party/gloo/gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.1.0.3]:2176"
GLOO_TIMEOUT = (
    "RuntimeError: [../third_party/gloo/gloo/transport/tcp/unbound_buffer.cc:81] "
    "Timed out waiting 1800000ms for recv operation to complete"
)
LAUNCH_FAILURE = "RuntimeError: CUDA error: unspecified launch failure"
ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
TRAINED = "{'train_runtime': 25.4, 'train_samples_per_second': 91.4, 'train_loss': 1.21, 'epoch': 1.0}\n"
DEFAULT = "PG ID 0 PG GUID 0(default_pg)"


def host(rank, per_node=4):
    return f"elm{rank // per_node}"


def prefixed(prefix, text):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


def nccl_start(size=16, per_node=4, first_pid=700):
    lines = []
    for rank in range(size):
        gpu = rank % per_node
        start = f"{host(rank, per_node)}:{first_pid + rank}:99 [{gpu}] NCCL INFO"
        lines += [
            f"{start} Bootstrap: Using ib0:10.1.0.{rank // per_node}<0>\n",
            f"{start} ncclCommInitRankConfig comm 0x56 rank {rank} nranks {size} cudaDev {gpu} nvmlDev {gpu} "
            f"busId {gpu + 5}d000 commId 0x1f - Init COMPLETE\n",
        ]
    return "".join(lines)


def traceback(error, rank=None, function="<module>"):
    text = (
        "Traceback (most recent call last):\n"
        f'  File "/home/ecc/train.py", line 6, in {function}\n'
        "    except ValueError: raise Retry\n"
        f"    ^^^^^^\n{error}\n"
    )
    return text if rank is None else prefixed(f"[rank{rank}]: ", text)


def chained(root, last, rank=None):
    link = "\nDuring handling of the above exception, another exception occurred:\n\n"
    text = traceback(root) + link + traceback(last)
    return text if rank is None else prefixed(f"[rank{rank}]: ", text)


def glog(rank, text):
    return f"[rank{rank}]:[E626 06:24:44.903881913 ProcessGroupNCCL.cpp:616] {text}\n"


def timeout_text(group_rank, seq=808, op="_ALLGATHER_BASE", elements=8):
    return (
        f"[Rank {group_rank}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={seq}, OpType={op}, "
        f"NumelIn={elements}, NumelOut=32, Timeout(ms)=600000) ran for 600020 milliseconds before timing out."
    )


def watchdog(rank, group_rank=None, tag=DEFAULT, word="NCCL ", seq=808, **call):
    group_rank = rank if group_rank is None else group_rank
    timeout = timeout_text(group_rank, seq, **call)
    counters = (
        f"[{tag} Rank {group_rank}] Exception (either an error or timeout) detected by watchdog at work: {seq}, "
        f"last enqueued {word}work: {seq + 3}, last completed {word}work: {seq - 1}."
    )
    death = f"Process group watchdog thread terminated with exception: {timeout}"
    return "".join(glog(rank, text) for text in (timeout, counters, death))


def watchdogs(ranks, **options):
    return "".join(watchdog(rank, **options) for rank in ranks)


def dump_signal(rank, seq):
    return glog(
        rank,
        f"[{DEFAULT} Rank {rank}] Received a dump signal due to a collective timeout from rank 0 and we will try "
        f"our best to dump the debug info. Last enqueued NCCL work: {seq}, last completed NCCL work: {seq}.",
    )


def all_but(*ranks, size=16):
    return [rank for rank in range(size) if rank not in ranks]


def summary(root, *others, time="06:25:00", per_node=4, closed=()):
    """Each entry is a rank and its exit code. `closed` are the ranks that torchrun stops."""

    def entry(rank, code):
        return (
            f"[0]:\n  time      : 2025-06-26_{time}\n  host      : {host(rank, per_node)}\n"
            f"  rank      : {rank} (local_rank: {rank % per_node})\n  exitcode  : {code} (pid: {700 + rank})\n"
            "  error_file: <N/A>\n"
        )

    return (
        "".join(
            f"W0626 {time} 9 api.py:897] Sending process {700 + rank} closing signal SIGTERM\n"
            for rank in closed
        )
        + f"E0626 {time} 9 api.py:869] failed (exitcode: {root[1]}) local_rank: {root[0] % per_node} "
        f"(pid: {700 + root[0]}) of binary: /bin/python\n"
        + traceback("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ")
        + "train.py FAILED\nFailures:\n"
        + "".join(entry(*other) for other in others)
        + f"Root Cause (first observed failure):\n{entry(*root)}"
    )


def cancelled(why="", what="STEP 55.0", time="06:25:00"):
    return (
        f"slurmstepd: error: *** {what} ON elm0 CANCELLED AT 2025-06-26T{time}{why and ' DUE TO '}{why} ***\n"
    )


def srun(node, tasks, outcome):
    return f"srun: error: {node}: task{'s' * (not str(tasks).isdigit())} {tasks}: {outcome}\n"


def completion_error(rank, peer_node):
    return (
        f"{host(rank)}:{700 + rank}:42 [0] ib_plugin.c:1615 NCCL WARN NET/IB : Got completion from peer "
        f"10.1.0.{peer_node}<54862> with status=12 opcode=0 len=0 vendor err 129 (Recv) localGid fd00::22\n"
    )


def steps(first, last):
    return "".join(
        f" iteration {step:8}/  900 | consumed samples: 64 | elapsed time per iteration (ms): 1500.5 |\n"
        for step in range(first, last + 1)
    )
