"""Faults that must not pass unseen, and how a job ends. M4 is in the tests of runs."""

import polars as pl
import pytest

from laggard.schema.tables import Batch
from laggard.schema.wording import next_step
from tests.detectors.failures.story import RANKS, TIMEOUT, Story
from tests.detectors.toy import Outcome, diagnose

WEEKS_AGO = -21 * 86400


@pytest.mark.parametrize("codes", [(79, 45), (79, 154), (13, 79, 43)])
@pytest.mark.parametrize("crashes", [False, True])
def test_m1_the_worst_xid_counts_and_not_the_last(codes, crashes):
    story = Story().begin().xids(5, *codes)
    story.end({5: "RuntimeError: CUDA error: unspecified launch failure"}) if crashes else story.stand(8, [5])
    finding = story.told()[0].only("rank_crash" if crashes else "rank_hang")
    assert (finding.nodes, finding.cause) == (["n3"], "gpu") and "Xid 79" in finding.summary


def test_the_same_xid_weeks_later_is_news_again():
    story = Story().xids(5, 79, seconds=WEEKS_AGO).begin().xids(5, 79).stand(8, [5])
    assert story.told()[0].only("rank_hang").cause == "gpu"


def test_m2_a_fatal_xid_with_no_job_around_it_takes_the_node_out():
    rows = {"node": "n3", "gpu": 1, "time_ns": Story().zero_ns, "xid": [79]}
    finding = diagnose([Batch.of("gpus", rows)]).only("hardware_warning")
    assert (finding.nodes, next_step([finding], None)) == (["n3"], "Take n3 out of service.")
    assert "slowdown" not in finding.summary


def test_m2_a_lesser_warning_speaks_of_timing_only_where_there_is_some():
    rows = {"node": "n3", "gpu": 1, "time_ns": [1, 2], "ecc_errors": [0, 4]}
    assert (
        diagnose([Batch.of("gpus", rows)]).only("hardware_warning").summary == "n3/gpu1: ECC errors rising."
    )


@pytest.mark.parametrize(("finishes", "verdict", "status"), [(False, "unknown", 3), (True, "healthy", 0)])
def test_m3_a_job_that_stops_without_a_word_is_not_healthy(cli, tmp_path, finishes, verdict, status):
    story = Story().begin()
    ran = cli("replay", (story.finish() if finishes else story).write(tmp_path), "--check", "--json")
    assert (ran.json["jobs"][0]["verdict"], ran.status) == (verdict, status)


def test_a_rank_that_is_killed_during_a_stall_has_crashed():
    lost = dict.fromkeys(set(RANKS) - {5}, "RuntimeError: Connection closed by peer")
    stalled = Story().begin().stand(30, [5])
    assert stalled.told()[0].kinds == {"stall"}
    assert stalled.end(lost).told()[0].only("rank_crash").ranks == [5]


def test_m5_a_flapping_link_is_a_warning_and_evidence_in_a_hang():
    flaps = [True, False, True] * 4
    warning = Story().begin().link(5, flaps, 10).train(1).finish().told()[0].only("hardware_warning")
    assert (warning.suspects, warning.nodes) == (["n3"], []) and "flapping" in warning.summary
    hang = Story().begin().link(5, flaps, 10).stand(8, []).told()[0].only("network_hang")
    assert (hang.nodes, hang.cause) == (["n3"], "nic")


def test_m5_one_old_flap_is_neither():
    story = Story().link(5, [True, False, True], 86400).begin().link(5, [True], 1).stand(8, [])
    assert story.told()[0].kinds == {"stall"}


def test_m6_where_all_have_entered_and_nothing_more_is_known_the_network_is_not_blamed(cli, tmp_path):
    story = Story().begin().stand(40, []).end(dict.fromkeys(RANKS, TIMEOUT))
    text = " ".join(cli("replay", story.write(tmp_path)).out.split())
    assert "HUNG" in text and "stuck in a kernel" in text and "network" not in text.lower()


def test_m7_a_hang_is_traced_where_a_blocked_call_counts_as_finished():
    story = Story().begin().stand(40, [5])
    (beats,) = story.chapters[-1]
    story.chapters[-1] = [Batch("progress", beats.rows.with_columns(finished_seq=pl.col("entered_seq")))]
    assert story.end({0: TIMEOUT}).told()[0].only("rank_hang").ranks == [5]


@pytest.mark.parametrize(
    ("messages", "verdict", "end_reason"),
    [
        (dict.fromkeys(RANKS, "killed by SIGTERM"), "healthy", "cancelled"),
        ({None: "JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT"}, "healthy", "time_limit"),
        ({None: "JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO PREEMPTION"}, "healthy", "preempted"),
        (
            {None: "JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO NODE FAILURE"},
            "failed",
            "node_failure",
        ),
        ({5: "torch.OutOfMemoryError: CUDA out of memory"}, "failed", "out_of_memory"),
        ({5: "KeyError: 'x'"}, "failed", "error"),
    ],
)
def test_a_job_has_the_reason_for_its_end(messages, verdict, end_reason):
    (job,) = Story().begin().end(messages).told()[0].jobs.values()
    assert (job.verdict, job.end_reason) == (verdict, end_reason)


@pytest.mark.parametrize("stood_before", [False, True])
def test_a_cancelled_job_keeps_only_a_stall_from_before_and_is_not_told_to_wait(stood_before):
    story = Story().begin().stand(30 * stood_before, [5]).end({None: "STEP 7.0 ON n1 CANCELLED AT 00:00"})
    outcome, _ = story.stand(20, [5]).told()
    assert outcome.kinds == ({"stall"} if stood_before else set())
    assert all("Then the job ended" in one.summary for one in outcome.findings)


def test_errors_of_ranks_that_waited_for_a_dead_node_do_not_clear_it():
    story = Story().begin().stand(30, [4, 5], silent=[4, 5]).end({1: "ValueError: raised in teardown"})
    assert story.told()[0].only("rank_hang").nodes == ["n3"]


def test_a_stall_names_its_rank_within_seconds_and_explain_gives_a_hangs_reasons(cli, tmp_path):
    story = Story().begin().stand(7, [5])
    assert Outcome(findings=story.told()[1]).only("stall").ranks == [5]
    folder, db = story.stand(600, [5]).write(tmp_path), tmp_path / ".results.duckdb"
    (finding,) = cli("replay", folder, "--db", db, "--json").json["findings"]
    text = " ".join(cli("explain", finding["id"], "--db", db).out.split())
    assert "Points at The machine (n3)." in text and "nothing in the job explains that" in text


@pytest.mark.parametrize("ends", [False, True])
def test_the_findings_of_an_ended_job_are_no_open_work(cli, tmp_path, ends):
    story, db = Story().begin().stand(30, [5]), tmp_path / ".results.duckdb"
    cli(
        "replay",
        (story.end({None: "STEP 7.0 ON n1 CANCELLED"}) if ends else story).write(tmp_path),
        "--db",
        db,
    )
    assert len(cli("findings", "--db", db, "--json").json["findings"]) == 1
    assert len(cli("findings", "--db", db, "--open", "--json").json["findings"]) == (not ends)
