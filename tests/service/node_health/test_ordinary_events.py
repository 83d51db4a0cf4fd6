"""From telemetry in a followed folder, through a server that acts, to a real slurmctld.

E11 is with the hosts: a server takes no node list.
"""

import os
import signal
import time
from contextlib import contextmanager

import pytest

from laggard.schema.config import Config
from laggard.store import health
from scripts.schedulers.servers import LocalSlurm
from tests.detectors.failures.story import RANKS, STOPS_AT, Story
from tests.detectors.toy import SECOND
from tests.service.live import Site, report, until

POLICY = {"mode": "act", "scheduler": "slurm", "restart": {"allowed": True}}
CUT_OFF = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.3]:4321"
YEAR_S = 365 * 86400


@pytest.fixture(scope="module")
def slurm(scontrol, tmp_path_factory):
    with LocalSlurm(tmp_path_factory.mktemp("slurm")) as servers, pytest.MonkeyPatch.context() as patch:
        for name, value in servers.environment.items():
            patch.setenv(name, value)
        yield servers


class Cluster:
    """A job on Slurm's four nodes, and a server that follows its telemetry."""

    def __init__(self, slurm, site, client):
        self.slurm, self.folder, self.service, self.client = (
            slurm,
            site.folder / "recording",
            site.service,
            client,
        )
        self.job = slurm.run("sbatch", "--parsable", "-N4", "--wrap", "sleep 300").strip()
        until(lambda: slurm.run("squeue", "-hj", self.job, "-o", "%T").strip() == "RUNNING")
        self._rows = self._written = 0

    def story(self, acts_at_s, **options):
        """Its clock reads the present that long after the job stops, so that findings from then are fresh."""
        return Story(self.job, time.time_ns() - (STOPS_AT + acts_at_s - 5) * SECOND, **options)

    def follow(self, story):
        """The policy decides after each new chapter, so that it also meets what is only true for a moment."""
        for chapter in story.chapters[self._written :]:
            for batch in chapter:
                with (self.folder / f"{batch.table}-all.jsonl").open("ab") as file:
                    file.write(batch.rows.write_ndjson().encode())
                self._rows += batch.rows.height
            until(lambda: report(self.client)["input"]["rows"] == self._rows)
            self.service.health.tick()
        self._written = len(story.chapters)
        return self

    def findings(self):
        found = report(self.client)["findings"]
        return [(one["kind"], one["ranks"], one["nodes"]) for one in found if one["status"] == "open"]

    @property
    def verdict(self):
        return report(self.client)["jobs"][0]["verdict"]

    @property
    def drained(self):
        return sorted(self.slurm.run("sinfo", "-hN", "--states=drain", "-o", "%N").split())

    @property
    def restarts(self):
        return int(self.slurm.run("scontrol", "show", "job", self.job).split("Restarts=")[1].split()[0])

    @property
    def strikes(self):
        return health.load_fleet(self.service.store).memory.strikes

    @property
    def events(self):
        return [entry.event for entry in health.log_entries(self.service.store)]

    def assert_untouched(self):
        assert (self.drained, self.restarts, self.strikes) == ([], 0, [])
        assert not {"quarantined", "left_out", "restart"} & set(self.events)


@contextmanager
def clearing(slurm):
    try:
        yield
    finally:
        slurm.run("scancel", "--me")
        for name in slurm.run("sinfo", "-hN", "--states=drain", "-o", "%N").split():
            slurm.run("scontrol", "update", f"NodeName={name}", "State=RESUME")
        until(lambda: not slurm.run("squeue", "-h"))


@pytest.fixture
def cluster(slurm, tmp_path, monkeypatch):
    monkeypatch.setattr("laggard.service.server.folder_feed._POLL_S", 0.1)  # Each chapter waits for a poll.
    (tmp_path / "recording").mkdir()
    with clearing(slurm), Site("unused", tmp_path) as site:
        site.config = Config.model_validate({"policy": POLICY})
        with site.serving(follow=tmp_path / "recording") as client:
            yield Cluster(slurm, site, client)


@pytest.mark.parametrize(
    ("error", "xid", "xid_at_s"),
    [
        ('ReadTimeoutError: Read timeout on endpoint URL: "https://data.s3.amazonaws.com/shard-7"', 0, 0),
        ("RuntimeError: DataLoader timed out after 20 seconds", 0, 0),
        ("KeyError: 'labels' (at /home/u/ecc/train.py:88)", 0, 0),
        ("KeyError: 'labels' (at /scratch/preempt/train.py:88)", 0, 0),
        ("torch.OutOfMemoryError: CUDA out of memory", 63, 0),
        ("KeyError: 'labels'", 79, -21 * 86400),
    ],
    ids=["e1 S3", "e1 loader", "e2 ecc", "e2 preempt", "e8 harmless xid", "e8 old xid"],
)
def test_a_ranks_own_error_is_its_crash_and_no_nodes_fault(cluster, error, xid, xid_at_s):
    story = cluster.story(25).begin()
    story = story.xids(5, xid, seconds=xid_at_s) if xid else story
    cluster.follow(story.end({5: error}).stand(25, [5], silent=[5])).assert_untouched()
    assert (cluster.findings(), cluster.verdict) == ([("rank_crash", [5], [])], "failed")


def test_e3_an_abort_with_no_event_beside_xid_43_is_software(cluster):
    cluster.follow(cluster.story(25).begin().xids(5, 43).stand(25, [5], silent=[5])).assert_untouched()
    assert [(one["ranks"], one["cause"]) for one in report(cluster.client)["findings"]] == [([5], "software")]


def test_e4_one_stopped_process_is_a_stall(cluster):
    story = cluster.story(25).begin().stand(25, [5], silent=[5])
    assert cluster.follow(story).findings() == [("stall", [5], [])]
    cluster.follow(story.train(5)).assert_untouched()
    assert (cluster.findings(), cluster.verdict) == ([], "healthy")


@pytest.mark.parametrize("ranks", [[5], [4, 5], [3, 5]], ids=["breakpoint", "one node", "two nodes"])
def test_e5_ranks_that_block_past_the_grace_are_named_and_not_drained(cluster, ranks):
    cluster.follow(cluster.story(70, labels=True).begin().stand(70, ranks))
    assert [rank for _, named, _ in sorted(cluster.findings()) for rank in named] == ranks
    assert (cluster.drained, cluster.strikes, cluster.restarts) == ([], [], 1)
    assert "left_out" in cluster.events and "quarantined" not in cluster.events


def test_e6_a_long_labelled_evaluation_on_rank_0_is_a_stall(cluster):
    cluster.follow(cluster.story(660, labels=True).begin().stand(660, [0], phase="eval")).assert_untouched()
    assert cluster.findings() == [("stall", [0], [])]


def test_e7_the_gap_of_a_suspended_job_is_no_standstill(cluster):
    # It is stopped in mid-step, and its nodes wake one after the other.
    story = cluster.story(905).begin().stand(1, [5]).wait(900).stand(2, [5], silent=[4, 5]).stand(1, [5])
    assert cluster.follow(story).findings() == []
    cluster.follow(story.train(5)).assert_untouched()


def test_e9_a_node_returns_when_its_finding_is_withdrawn(cluster):
    story = cluster.story(25).begin().stand(25, [4, 5], silent=[4, 5])
    assert cluster.follow(story).drained == ["n3"]
    cluster.follow(story.train(5))
    assert (cluster.drained, cluster.strikes) == ([], [])


@pytest.mark.parametrize("jump_s", [3600, -3600])
def test_e10_a_clock_that_jumps_in_mid_step_makes_no_hang(cluster, jump_s):
    story = cluster.story(5).begin().stand(1, [1])
    story.clock_s["n3"] = jump_s
    assert cluster.follow(story.stand(2, [1])).findings() == []
    cluster.follow(story.train(5)).assert_untouched()


def test_e10_a_bystander_in_2099_does_not_date_a_real_fault(cluster):
    story = cluster.story(10)
    story.clock_s["n4"] = 73 * YEAR_S
    assert cluster.follow(story.begin().stand(3, [3]).xids(3, 79).stand(7, [3])).drained == ["n2"]
    (hang,) = (one for one in report(cluster.client)["findings"] if one["kind"] == "rank_hang")
    assert hang["detected_at"] < "2090" and cluster.restarts == 1


@pytest.mark.parametrize("sign", ["its agent reports", "a sibling recorded SIGTERM", "all record their end"])
def test_e12_a_rank_killed_for_host_memory_fails_the_job_and_its_node_is_not_dead(cluster, sign):
    story = cluster.story(40).begin()
    if sign == "its agent reports":
        story.stand(40, [4, 5], silent=[4, 5], agents=["n3"])
    elif sign == "a sibling recorded SIGTERM":
        story.end({4: "killed by SIGTERM"}).stand(40, [4, 5], silent=[4, 5])
    else:
        story.end({rank: "killed by SIGTERM" if rank == 4 else CUT_OFF for rank in RANKS if rank != 5})
    cluster.follow(story).assert_untouched()
    assert cluster.findings() == [("rank_crash", [4, 5] if sign == "its agent reports" else [5], [])]
    assert cluster.verdict == "failed"


@pytest.mark.parametrize("agents", [(), ("n1", "n2", "n3", "n4")], ids=["no agents", "agents"])
def test_a_whole_node_that_falls_silent_is_drained_within_half_a_minute(cluster, agents):
    story = cluster.story(32).begin().stand(6, [], agents=agents).train(4)
    cluster.follow(story.stand(22, [4, 5], silent=[4, 5], agents=set(agents) - {"n3"}))
    assert (cluster.drained, cluster.restarts, len(cluster.strikes)) == (["n3"], 1, 1)


@pytest.mark.parametrize("codes", [(79,), (79, 45)], ids=str)
def test_a_fatal_xid_drains_at_once_and_restarts_the_job_when_it_stalls(cluster, codes):
    story = cluster.story(7).begin().xids(5, *codes)
    assert (cluster.follow(story).drained, cluster.restarts) == (["n3"], 0)
    cluster.follow(story.stand(7, [5]))
    assert (cluster.drained, cluster.restarts, len(cluster.strikes)) == (["n3"], 1, 1)
    assert "resumed" not in cluster.events


def test_m2_a_fatal_xid_drains_a_node_that_runs_no_job(cluster):
    story = Story(None, time.time_ns()).xids(5, 79)
    assert (cluster.follow(story).drained, cluster.restarts) == (["n3"], 0)


def test_a_real_job_whose_rank_is_stopped_for_30_seconds_goes_on_untouched(cluster, launcher, tmp_path):
    options = ["--work-ms", 40, "--steps", 41, "--from-step", 40, "--fault", "stop", "--rank", 2]
    options += ["--timeout-s", 300]
    job = launcher.train(tmp_path, *options, env={"LAGGARD_JOB": cluster.job})
    try:
        job.until(lambda: ("stall", [2], []) in cluster.findings())
        until_s = time.monotonic() + 25  # It has stood for 5 s by now.
        while time.monotonic() < until_s:
            cluster.service.health.tick()
            time.sleep(0.5)
        # On a busy machine, real steps may give other findings too.
        assert ("stall", [2], []) in cluster.findings()
    finally:
        os.kill(job.pids[2], signal.SIGCONT)
    job.wait().until(lambda: report(cluster.client)["jobs"][0]["end_reason"] == "finished")
    cluster.service.health.tick()
    cluster.assert_untouched()
