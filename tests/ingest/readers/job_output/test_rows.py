import pytest

from tests.ingest.helper import iteration, job_tables, kinds, read, write
from tests.ingest.readers.job_output.messages import (
    OOM,
    cancelled,
    nccl_start,
    prefixed,
    steps,
    summary,
    traceback,
    watchdog,
)


@pytest.fixture
def log(tmp_path):
    def save(*parts, name="job.out"):
        (tmp_path / name).write_text("".join(parts))
        return tmp_path

    return save


def crashes(folder):
    return read(folder)[0]["events"].select("rank", "message").rows()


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


def test_a_rank_in_a_subgroup_is_known_by_the_prefix_not_the_tag(log):
    tables, _ = read(log(watchdog(12, 1, "PG ID 2 PG GUID 41(TENSOR_MODEL_PARALLEL_GROUP)")))
    assert (
        tables["progress"].select("group", "rank").rows()
        == tables["groups"].select("group", "rank").rows()
        == [("41", 12)]
    )


def test_a_traceback_without_a_rank_takes_the_summarys_root_cause(log):
    folder = log(
        traceback("KeyError: 'labels'"), "failed (exitcode: 1) local_rank: 1\n", summary((3, 1), (2, -15))
    )
    assert crashes(folder) == [(3, "KeyError: 'labels'")]
    assert read(folder)[0]["ranks"].select("rank", "node", "gpu").rows() == [(2, "elm0", 2), (3, "elm0", 3)]


def test_a_requeue_starts_an_attempt_for_every_reader_of_the_file(log):
    notice = "slurmstepd: error: *** {} ON gpu-0 CANCELLED AT 2025-06-26T06:00:0{} DUE TO JOB REQUEUE ***\n"
    folder = log(
        iteration(1),
        notice.format("STEP 5.0", 0),
        notice.format("JOB 5", 1),
        iteration(2),
        traceback(OOM, 1),
    )
    tables, _ = read(folder)
    assert tables["steps"].select("attempt", "step").rows() == [(0, 1), (1, 2)]
    assert tables["events"].select("attempt", "event", "rank").rows() == [
        (0, "finished", None),
        (1, "crashed", 1),
    ]


def test_output_beside_a_recording_joins_its_job_and_last_attempt(log):
    folder = log(traceback(OOM, 1))
    recorded = job_tables(attempt=2)["steps"]
    write(folder / "steps.parquet", recorded)
    events = read(folder)[0]["events"]
    assert events.select("job", "attempt", "time_ns").rows() == [("llm", 2, recorded["end_ns"].max())]


def test_a_run_that_is_appended_to_the_file_is_the_next_attempt(log):
    folder = log(
        nccl_start(), traceback(OOM, 1), summary((1, 1)), nccl_start(first_pid=900), cancelled("TIME LIMIT")
    )
    assert read(folder)[0]["events"].select("attempt", "reason").rows() == [
        (0, "out_of_memory"),
        (1, "time_limit"),
    ]


def test_the_output_of_pods_one_after_another_is_one_attempt(log):
    pods = [prefixed(f"[pod/w-{pod}/main] ", steps(1, 9) + summary((4 * pod, -11))) for pod in range(2)]
    assert read(log(*pods))[0]["steps"].select("attempt", "step").rows() == [
        (0, step) for step in range(1, 10)
    ]


def test_the_files_of_two_slurm_jobs_are_two_attempts_in_the_order_of_their_ids(log):
    log(steps(1, 3), cancelled("TIME LIMIT", "JOB 99"), name="slurm-99.out")
    folder = log(steps(4, 6), traceback(OOM, 1), cancelled(what="STEP 100.0"), name="slurm-100.out")
    assert read(folder)[0]["events"].select("attempt", "reason").rows() == [
        (0, "time_limit"),
        (1, "out_of_memory"),
    ]


def test_a_log_with_nothing_in_it_says_what_was_looked_for_and_what_to_turn_on(log, cli):
    ran = cli("replay", log("loading the data\nstarting\n"))
    assert ran.status == 2
    assert all(words in ran.err for words in ("tracebacks", "step times", "NCCL_DEBUG=INFO"))


def test_a_quote_has_the_line_number_that_an_editor_shows(log, cli):
    bar = "".join(f"\r {n}%|#| {n}/100 [00:{n:02}<01:00,  1.00s/it]" for n in range(1, 30))
    ran = cli("replay", log("start\r\n", bar, traceback(OOM, 1)), "--json")
    assert f"job.out:6: [rank1]: {OOM}" in ran.json["findings"][0]["quotes"][0]


RULES = """
[[log_rules]]
pattern = 'HEALTHCHECK gpu fault on (?P<node>\\S+)'
means = "gpu_hardware"

[[log_rules]]
pattern = 'QuotaError'
means = "software"
restart_helps = true

[[log_rules]]
pattern = 'TelemetryError'
means = "ignore"
"""


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("12:00:01 HEALTHCHECK gpu fault on elm3\n", [([], ["elm3"], False)]),
        (traceback("site.QuotaError: over", 2), [([2], [], True)]),
        (steps(1, 3) + traceback("TelemetryError: down", 2), []),
        ("HEALTHCHECK gpu fault on elm3\n" + steps(1, 9), []),
    ],
)
def test_a_sites_own_rules_come_before_the_built_in_ones(log, cli, tmp_path, text, found):
    (tmp_path / "laggard.toml").write_text(RULES)
    ran = cli("replay", log(text) / "job.out", "--config", tmp_path / "laggard.toml", "--json")
    assert [(each["ranks"], each["nodes"], each["restart_helps"]) for each in ran.json["findings"]] == found


@pytest.mark.parametrize(
    ("pattern", "cause"), [("(", "not a regular expression"), ("a(?=b)", "look-around"), ("x*", "every line")]
)
def test_a_bad_pattern_is_refused_with_its_place(log, cli, tmp_path, pattern, cause):
    (tmp_path / "laggard.toml").write_text(f"[[log_rules]]\npattern = '{pattern}'\nmeans = 'ignore'\n")
    ran = cli("replay", log(steps(1, 3)) / "job.out", "--config", tmp_path / "laggard.toml")
    assert ran.status == 2 and "log_rules.0.pattern" in ran.err and cause in ran.err
