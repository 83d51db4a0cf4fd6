import polars as pl
import pytest

from laggard.pipeline import Pipeline
from tests.detectors.toy import SECOND, Job, Outcome, batches, diagnose


class Stopped:
    """Eight ranks in TP pairs and one DP group, which run 30 steps and then stand still."""

    def __init__(self):
        self.job = Job(ranks=8, steps=30, tp=2, per_node=2)
        self.tables = self.job.tables()
        self.at = {rank: int(end) for rank, end in enumerate(self.job.clocks()[1][-1])}
        self.state = dict.fromkeys(self.tables["groups"].select("group", "rank").iter_rows(), (30, 30))
        self.ops = {}

    def wait_for(self, *roots):
        """Their TP partners wait in TP, and everyone else gets as far as DP."""
        for rank in set(range(8)) - set(roots):
            blocked = rank ^ 1 in roots
            self.state[f"tp{rank // 2}", rank] = (31, 30 if blocked else 31)
            self.state["dp0", rank] = (30 if blocked else 31, 30)
        return self

    def beats(self, seconds, silent=(), absent=(), **columns):
        rows = [
            {"group": group, "rank": rank, "time_ns": self.at[rank] + second * SECOND + rank * 10**7}
            | {
                "entered_seq": entered,
                "finished_seq": finished,
                "op": self.ops.get(rank, "all_reduce"),
                "step": 30,
            }
            for (group, rank), (entered, finished) in self.state.items()
            for second in ([0] if rank in silent else sorted({0, seconds // 2, seconds}))
            if rank not in absent
        ]
        return pl.DataFrame(rows).with_columns(**{name: pl.lit(value) for name, value in columns.items()})

    def deaths(self, messages):
        rows = [
            {"rank": r, "time_ns": self.at[r] + SECOND, "event": "crashed", "message": m}
            for r, m in messages.items()
        ]
        return pl.DataFrame(rows)

    def diagnose(self, progress, **more):
        return diagnose(batches(self.tables | {"progress": progress} | more))


@pytest.mark.parametrize("roots", [(5,), (0, 5)])
def test_wait_chains_cross_groups_and_end_at_every_root(roots):
    stopped = Stopped().wait_for(*roots)
    outcome = stopped.diagnose(stopped.beats(700))
    assert (outcome.verdict, outcome.kinds, outcome.blamed) == ("hung", {"rank_hang"}, set(roots))
    assert len({finding.incident for finding in outcome.findings}) == 1
    last = max(outcome.findings, key=lambda finding: finding.ranks)
    assert (last.nodes, last.first_step, last.inferred) == (["n2"], 30, False)
    assert next((link.group, link.waits_for) for link in last.evidence.chain) == ("tp2", [5])


@pytest.mark.parametrize(
    ("seconds", "beats", "labelled", "kind"),
    [
        (2, {}, False, None),
        (20, {}, False, "stall"),
        (480, {}, False, "stall"),
        (20, {"timed_out": True}, False, "rank_hang"),
        (40, {"silent": [5]}, False, "stall"),
        (700, {"silent": [5]}, False, "rank_hang"),
        (700, {"phase": "eval"}, True, "stall"),
        (3700, {"phase": "eval"}, True, "rank_hang"),
        (40, {"silent": [5], "phase": "checkpoint"}, True, "stall"),
        (90, {"phase": "train"}, False, "stall"),
        (90, {"phase": "train"}, True, "rank_hang"),
    ],
)
def test_a_stall_becomes_a_hang_only_on_evidence_or_after_the_grace(seconds, beats, labelled, kind):
    stopped = Stopped().wait_for(5)
    if labelled:
        phase = pl.when(pl.col("step") == 0).then(pl.lit("warmup")).otherwise(pl.lit("train"))
        stopped.tables["steps"] = stopped.tables["steps"].with_columns(phase=phase)
    outcome = stopped.diagnose(stopped.beats(seconds, **beats))
    assert outcome.kinds == ({kind} if kind else set())
    assert outcome.blamed == ({5} if kind else set())
    assert outcome.nodes == ({"n2"} if kind == "rank_hang" and beats.get("phase") != "eval" else set())


def test_an_xid_on_the_root_needs_no_grace():
    stopped = Stopped().wait_for(5)
    xid = pl.DataFrame({"node": "n2", "gpu": 1, "time_ns": stopped.at[5] + SECOND, "xid": 79})
    finding = stopped.diagnose(stopped.beats(20), gpus=xid).only("rank_hang")
    assert (finding.ranks, finding.cause) == ([5], "gpu")
    assert "Xid 79" in finding.summary


def test_when_all_have_entered_it_is_the_network_and_a_dead_link_says_whose():
    stopped = Stopped().wait_for()
    blind = stopped.diagnose(stopped.beats(700)).only("network_hang")
    assert (blind.nodes, blind.suspects) == ([], ["n0", "n1", "n2", "n3"])
    nics = pl.DataFrame({"node": "n3", "nic": "0", "time_ns": stopped.at[6] + SECOND, "link_up": False})
    found = stopped.diagnose(stopped.beats(20), nics=nics).only("network_hang")
    assert (found.nodes, found.ranks, found.devices) == (["n3"], [6], ["n3/nic0"])


def test_a_network_hang_points_to_the_nic_whose_bytes_stopped_first():
    stopped = Stopped().wait_for()
    before = stopped.job.transfers(lambda step, src, dst: 1, hops=[1])
    last = before.filter(step=29).with_columns(pl.col("time_ns") + 2 * SECOND, step=pl.lit(30, pl.Int64))
    last = last.filter(pl.col("src_rank") != 3, pl.col("dst_rank") != 3)
    finding = stopped.diagnose(stopped.beats(700), transfers=pl.concat([before, last])).only("network_hang")
    assert finding.ranks == [3]


def test_different_calls_are_a_bug_and_blame_nobody():
    stopped = Stopped().wait_for()
    stopped.ops[3] = "all_gather"
    outcome = stopped.diagnose(stopped.beats(700))
    assert (outcome.blamed, outcome.only("collective_mismatch").suspects) == (set(), ["rank 3"])


def test_calls_out_of_order_are_a_bug_too():
    stopped = Stopped().wait_for(5)
    stopped.state["dp0", 5] = (31, 30)
    outcome = stopped.diagnose(stopped.beats(700))
    assert (outcome.kinds, outcome.blamed) == ({"collective_mismatch"}, set())


def test_d7_the_rank_with_no_dump_is_inferred():
    stopped = Stopped().wait_for(5)
    finding = stopped.diagnose(stopped.beats(0, absent=[5], timed_out=True)).only("rank_hang")
    assert (finding.ranks, finding.inferred) == ([5], True)


def test_d7_silence_is_not_blamed_when_another_culprit_explains_the_wait():
    stopped = Stopped().wait_for(5)
    assert stopped.diagnose(stopped.beats(0, absent=[2], timed_out=True)).blamed == {5}


def test_an_agent_that_died_long_ago_is_not_taken_for_the_root():
    stopped = Stopped().wait_for(5)
    stopped.state["dp0", 2] = stopped.state["tp1", 2] = (4, 4)
    assert stopped.diagnose(stopped.beats(700, silent=[2])).blamed == {5}


@pytest.mark.parametrize("phase", [None, "checkpoint"])
def test_d10_an_eight_minute_checkpoint_is_a_stall_and_then_withdrawn(phase):
    stopped, pipeline, outcome = Stopped().wait_for(0), Pipeline(), Outcome()
    for batch in batches(stopped.tables | {"progress": stopped.beats(480, phase=phase)}):
        pipeline.feed(batch)
    stall = outcome.take(pipeline.flush()).only("stall")
    assert (stall.ranks, stall.nodes, stall.suspects) == ([0], [], ["n0"])

    whole = Job(ranks=8, steps=60, tp=2, per_node=2)
    whole.own[:30], whole.wire[:30] = stopped.job.own, stopped.job.wire
    whole.own[30, 0] = 481
    for batch in whole.batches():
        pipeline.feed(batch)
    outcome.take(pipeline.flush()).take(pipeline.finish())
    assert [(f.id, f.status) for f in outcome.findings] == [(stall.id, "withdrawn")]
    assert outcome.verdict == "healthy"
    assert (
        outcome.findings
        == diagnose(batches(whole.tables() | {"progress": stopped.beats(480, phase=phase)})).findings
    )


def test_d13_heartbeats_moments_apart_at_the_end_of_a_recording_are_no_hang():
    stopped = Stopped().wait_for(5)
    stopped.state["dp0", 1] = (33, 32)
    outcome = stopped.diagnose(stopped.beats(0))
    assert (outcome.findings, outcome.verdict) == ([], "healthy")


def test_d13_dumps_of_a_moving_job_are_no_hang():
    stopped = Stopped().wait_for(5)
    stopped.state["dp0", 1] = (90, 89)
    assert diagnose(batches({"progress": stopped.beats(0, timed_out=True)})).findings == []


def test_a_job_that_has_finished_is_not_stalled_while_it_lingers():
    stopped = Stopped()
    done = pl.DataFrame({"time_ns": stopped.at[0], "event": "finished"})
    assert stopped.diagnose(stopped.beats(900), events=done).findings == []


def test_d14_out_of_memory_is_a_crash_of_that_rank_and_no_nodes_fault():
    stopped = Stopped().wait_for(5)
    deaths = dict.fromkeys(range(8), "Watchdog caught collective operation timeout") | {
        5: "CUDA out of memory."
    }
    stopped.at[5] += 3600 * SECOND
    outcome = stopped.diagnose(stopped.beats(600, silent=[5], timed_out=True), events=stopped.deaths(deaths))
    finding = outcome.only("rank_crash")
    assert (outcome.kinds, outcome.verdict, finding.ranks, finding.nodes) == (
        {"rank_crash"},
        "failed",
        [5],
        [],
    )
    assert "CUDA out of memory" in finding.summary


@pytest.mark.parametrize(
    ("message", "nodes"), [("uncorrectable ECC error", ["n2"]), ("Xid 31: page fault", [])]
)
def test_a_crash_blames_its_node_only_on_hardware_evidence(message, nodes):
    stopped = Stopped()
    events = stopped.deaths({5: message, 2: "Connection closed by peer"})
    finding = diagnose(batches(stopped.tables | {"events": events})).only("rank_crash")
    assert (finding.ranks, finding.nodes) == ([5], nodes)


def test_ranks_that_die_of_a_timeout_are_victims_of_a_hang():
    stopped = Stopped().wait_for(5)
    deaths = dict.fromkeys(range(8), "Timed out waiting 30000ms") | {5: "Signal 9 (SIGKILL) received"}
    outcome = stopped.diagnose(stopped.beats(30), events=stopped.deaths(deaths))
    assert (outcome.kinds, outcome.blamed, outcome.verdict) == ({"rank_hang"}, {5}, "hung")
