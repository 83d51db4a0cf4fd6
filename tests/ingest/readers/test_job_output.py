import pytest

from tests.ingest.helper import iteration, job_tables, kinds, read, verdicts, write

OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
PEER_GONE = "RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer [127.0.0.1]:2176."


def traceback(error, prefix):
    lines = [
        "Traceback (most recent call last):",
        '  File "train.py", line 6, in <module>',
        "    main()",
        error,
    ]
    return "".join(f"{prefix}{line}\n" for line in lines)


def watchdog(rank, group_rank=None, tag="PG ID 0 PG GUID 0(default_pg)", word="NCCL "):
    group_rank = rank if group_rank is None else group_rank
    start = f"[rank{rank}]:[E626 06:24:44.903881913 ProcessGroupNCCL.cpp:616]"
    timeout = (
        f"[Rank {group_rank}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=808, "
        "OpType=_ALLGATHER_BASE, NumelIn=8, NumelOut=32, Timeout(ms)=600000) ran for 600020 milliseconds"
    )
    return (
        f"{start} {timeout}\n"
        f"{start} [{tag} Rank {group_rank}] Exception (either an error or timeout) detected by watchdog at "
        f"work: 808, last enqueued {word}work: 811, last completed {word}work: 807.\n"
        f"{start} Process group watchdog thread terminated with exception: {timeout}\n"
    )


def summary(root, *others, time="06:25:00"):
    def entry(rank, code):
        return (
            f"[0]:\n  time      : 2025-06-26_{time}\n  host      : gpu-{rank // 2}\n"
            f"  rank      : {rank} (local_rank: {rank % 2})\n  exitcode  : {code} (pid: 11369)\n"
        )

    return (
        traceback("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ", "")
        + "train.py FAILED\nFailures:\n"
        + "".join(entry(*other) for other in others)
        + f"Root Cause (first observed failure):\n{entry(*root)}"
    )


@pytest.fixture
def log(tmp_path):
    def save(*parts, name="job.out"):
        (tmp_path / name).write_text("".join(parts))
        return tmp_path

    return save


def crashes(folder):
    return read(folder)[0]["events"].select("rank", "message").rows()


def test_one_rank_out_of_memory_and_the_others_timing_out_is_its_crash(log, cli):
    waiting = [watchdog(rank) for rank in (0, 1, 3)]
    folder = log(
        traceback(OUT_OF_MEMORY, "[rank2]: "), *waiting, summary((0, -6), (1, -6)), summary((2, 1), (3, -15))
    )
    ran = cli("replay", folder, "--json")
    assert (verdicts(ran), kinds(ran)) == (["failed"], [("rank_crash", [2])])
    assert OUT_OF_MEMORY in ran.json["findings"][0]["summary"]
    assert ran.json["findings"][0]["nodes"] == []


@pytest.mark.parametrize(
    ("tag", "word"),
    [("PG 1", "NCCL "), ("PG 0 (default_pg)", "NCCL "), ("PG ID 0 PG GUID 0(default_pg)", "")],
)
def test_the_rank_that_no_watchdog_speaks_for_is_inferred_not_the_first_to_abort(log, cli, tag, word):
    folder = log(
        *(watchdog(rank, tag=tag, word=word) for rank in (0, 1, 3)), summary((0, -6), (1, -6), (2, -9))
    )
    progress = read(folder)[0]["progress"]
    assert progress.select("rank", "entered_seq", "finished_seq", "op", "timed_out").rows() == [
        (rank, 811, 807, "all_gather", True) for rank in (0, 1, 3)
    ]
    ran = cli("replay", folder, "--json")
    assert kinds(ran) == [("rank_hang", [2])]
    assert ran.json["findings"][0]["inferred"]


def test_ranks_killed_before_their_watchdog_spoke_are_not_blamed(log, cli):
    ran = cli("replay", log("using world size: 16, data-parallel size: 16\n", watchdog(9)), "--json")
    assert verdicts(ran) == ["hung"]
    assert not any(ranks for _, ranks in kinds(ran))


def test_a_rank_in_a_subgroup_is_known_by_the_prefix_not_the_tag(log):
    tables, _ = read(log(watchdog(12, 1, "PG ID 2 PG GUID 41(TENSOR_MODEL_PARALLEL_GROUP)")))
    assert (
        tables["progress"].select("group", "rank").rows()
        == tables["groups"].select("group", "rank").rows()
        == [("41", 12)]
    )


@pytest.mark.parametrize("label", ["", " 3: ", "[default1]:", "gpu-07: "])
def test_interleaved_tracebacks_put_the_cause_before_its_bystanders(log, label):
    mixed = zip(
        traceback(PEER_GONE, f"{label}[rank0]: ").splitlines(True),
        traceback(OUT_OF_MEMORY, f"{label}[rank1]: ").splitlines(True),
        strict=True,
    )
    assert crashes(log(*map("".join, mixed))) == [(1, OUT_OF_MEMORY)]


def test_a_traceback_without_a_rank_takes_the_summarys_root_cause(log):
    folder = log(
        traceback("KeyError: 'labels'", ""), "failed (exitcode: 1) local_rank: 1\n", summary((3, 1), (2, -15))
    )
    assert crashes(folder) == [(3, "KeyError: 'labels'")]
    assert read(folder)[0]["ranks"].select("rank", "node", "gpu").rows() == [(2, "gpu-1", 0), (3, "gpu-1", 1)]


def test_a_rank_killed_without_a_word_is_the_crash_whichever_node_writes_first(log):
    log(traceback(PEER_GONE, "[rank0]: "), summary((0, 1), time="06:24:58"), name="a.out")
    assert crashes(log(summary((3, -9)), name="b.out")) == [(3, "killed by SIGKILL")]


def test_when_every_error_is_about_a_peer_no_rank_is_blamed(log, cli):
    ran = cli("replay", log(traceback(PEER_GONE, "[rank0]: "), summary((0, 1))), "--json")
    assert verdicts(ran) == ["failed"]
    assert not any(ranks for _, ranks in kinds(ran))


def test_an_error_that_the_job_survived_is_no_crash(log):
    assert crashes(log(traceback("OSError: busy", ""), *(iteration(step) for step in range(5)))) == []


def test_a_requeue_starts_an_attempt_for_every_reader_of_the_file(log):
    notice = "slurmstepd: error: *** {} ON gpu-0 CANCELLED AT 2025-06-26T06:00:0{} DUE TO JOB REQUEUE ***\n"
    folder = log(
        iteration(1),
        notice.format("STEP 5.0", 0),
        notice.format("JOB 5", 1),
        iteration(2),
        traceback(OUT_OF_MEMORY, "[rank1]: "),
    )
    tables, _ = read(folder)
    assert tables["steps"].select("attempt", "step").rows() == [(0, 1), (1, 2)]
    assert tables["events"].select("attempt", "event", "rank").rows() == [
        (0, "finished", None),
        (1, "crashed", 1),
    ]


def test_nccl_names_hosts_and_ties_an_xid_to_the_crashed_rank(log, cli):
    started = [
        f"gpu-{rank // 2}:{70 + rank}:99 [{rank % 2}] NCCL INFO comm 0x56 rank {rank} "
        f"nranks 4 cudaDev {rank % 2} nvmlDev {rank % 2} busId {rank % 2 + 5}d000 - Init COMPLETE\n"
        for rank in range(4)
    ]
    log(
        "2025-06-26T06:24:50+0000 gpu-1 kernel: NVRM: Xid (PCI:0000:6d:00): 79, off the bus\n",
        name="kern.log",
    )
    folder = log(
        *started,
        traceback("RuntimeError: CUDA error: unspecified launch failure", "[rank3]: "),
        summary((3, 1)),
    )
    tables, _ = read(folder)
    assert tables["ranks"]["node"].to_list() == ["gpu-0", "gpu-0", "gpu-1", "gpu-1"]
    assert tables["gpus"].select("node", "gpu", "xid").rows() == [("gpu-1", 1, 79)]
    (finding,) = (f for f in cli("replay", folder, "--json").json["findings"] if f["kind"] == "rank_crash")
    assert (finding["ranks"], finding["nodes"]) == ([3], ["gpu-1"])


def test_output_beside_a_recording_joins_its_job_and_last_attempt(log):
    folder = log(traceback(OUT_OF_MEMORY, "[rank1]: "))
    steps = job_tables(attempt=2)["steps"]
    write(folder / "steps.parquet", steps)
    events = read(folder)[0]["events"]
    assert events.select("job", "attempt", "time_ns").rows() == [("llm", 2, steps["end_ns"].max())]
