"""What a destination hears as findings come, change and go."""

import time

import pytest

from laggard.schema.config import Config
from laggard.schema.findings import timestamp
from laggard.schema.node_health import Order
from laggard.schema.results import Results
from laggard.service.alerts.sending import destinations
from laggard.service.alerts.task import Channel, alerts_task
from laggard.service.alerts.tracker import DAY_S, RELAPSE_S, SETTLE_S
from laggard.service.context import Service
from laggard.service.freshness import FeedStatus
from laggard.store import Store, stream
from tests.service.live import in_threads, until
from tests.store.samples import finding, job

NOBODY = {"nodes": [], "job_slowdown": None, "cause": "unknown"}
STALL = NOBODY | {"kind": "stall", "action": "watch", "summary": "No progress for 20 s."}
WENT_ON = STALL | {
    "status": "withdrawn",
    "ranks": [],
    "summary": "One step took 40 s, and then the job went on.",
}
HANG = {"kind": "rank_hang", "job_slowdown": None, "summary": "Rank 331 is in wait_for_lock (data.py:88)."}
CRASH = NOBODY | {"kind": "rank_crash", "action": "none", "summary": "Rank 331 died first: KeyError."}


class Desk:
    """A server's alerts to one stand-in, on a clock that the test moves."""

    def __init__(self, store, receiver, routes):
        self.store, self.receiver, self.ahead_s = store, receiver, 0
        routes = [{"url": receiver.url} | route for route in routes or [{}]]
        config = Config(alerts=routes, service={"public_url": "https://laggard.example/ops/"})
        self.service = Service(store, config, status=FeedStatus(caught_up=True))
        self.restart()

    def now_s(self):
        return time.time() + self.ahead_s

    def restart(self):
        (destination,) = destinations(self.service.config.alerts)
        self.channel = Channel(self.service, destination, self.now_s)

    def find(self, name, age_s=0, of_job=None, **changes):
        dated = timestamp(round((time.time() - age_s) * 1e9))
        one = finding(**{"id": name, "incident": name, "updated_at": dated} | changes)
        self.store.write(Results([job(job=one.job, attempt=one.attempt, **of_job or {})], [one]))
        stream.write_heard(self.store, [one.job], self.now_s())

    def review(self, verb, name):
        self.service.health.apply_order(Order(verb, "ada", "it was a checkpoint", finding=name))

    def hears(self, after_s=0):
        """The type and title of each new message."""
        before = len(self.receiver.messages)
        self.ahead_s += after_s
        self.service.status.processed_until_s = self.now_s()
        self.channel.tick()
        return [(one["type"], one["title"]) for one in self.receiver.messages[before:]]

    def settles(self):
        return self.hears() + self.hears(SETTLE_S)

    @property
    def said(self):
        return self.receiver.messages[-1]["message"]


@pytest.fixture
def desk(tmp_path, stand_in):
    with Store.open(tmp_path / "alerts.duckdb") as store:
        yield lambda *routes: Desk(store, stand_in(), routes)


def test_a_slowdown_is_told_once_with_all_that_a_person_needs_and_then_ended(desk):
    d = desk()
    d.find("a")
    assert d.hears() == [("warning", "Job llm slowed 1.21x: gpu-041 (rank 331)")]
    for part in (
        "computes 1.27x longer",
        "42 GPU-hours lost",
        "Restart now, without gpu-041. Check its fans.",
    ):
        assert part in d.said
    assert d.said.endswith("\nhttps://laggard.example/ops/#incident?id=a")
    d.find("b", incident="a", nodes=["gpu-042"])
    d.find("a", job_slowdown=1.03)
    d.review("acknowledge", "a")
    assert d.settles() == []
    d.find("a", status="resolved", last_step=300)
    d.restart()
    assert d.settles() == []
    d.find("b", incident="a", status="resolved", last_step=300)
    assert d.settles() == []
    d.find("relapse")
    assert d.hears(RELAPSE_S) == []
    d.find("relapse", status="resolved", last_step=300)
    ((level, title),) = d.hears() + d.hears(RELAPSE_S)
    assert (level, title[:21]) == ("success", "Ended: Job llm slowed") and "steps 118 to 300" in d.said
    d.restart()
    assert d.settles() == []


def test_a_second_slow_node_is_an_incident_but_a_better_explanation_is_not(desk):
    d = desk()
    d.find("vague", kind="job_slow", nodes=[], ranks=[], action="watch")
    assert d.hears() == [("warning", "Job llm slowed 1.21x: whole job slower")]
    d.find("vague", kind="job_slow", nodes=[], ranks=[], status="withdrawn")
    assert d.hears() == []
    d.find("a")
    assert d.settles() == []
    d.find("a", status="resolved")
    d.find("b", nodes=["gpu-007"], ranks=[56])
    assert d.hears() == [("warning", "Job llm slowed 1.21x: gpu-007 (rank 56)")]
    d.find("b", of_job={"ended": True, "end_reason": "time_limit"})
    assert [level for level, _ in d.settles()] == ["success"] * 2 and "ended (time limit)" in d.said
    assert d.settles() == []


def test_a_stall_that_becomes_a_hang_and_a_crash_gives_two_messages_and_stays_open(desk):
    d = desk()
    d.find("a", **STALL)
    assert d.hears() == [("warning", "Job llm stalled: rank 331")]
    d.find("a", **HANG)
    d.find("a2", incident="a", **HANG)
    assert d.settles() == []
    d.find("a", **WENT_ON)
    d.find("a2", **WENT_ON)
    assert d.hears() == []
    d.restart()
    d.find("c", **CRASH)
    assert d.settles() == [("failure", "Job llm failed: rank 331")]
    d.find("c", of_job={"ended": True, "end_reason": "error"}, **CRASH)
    d.store.write(Results([job(attempt=1)]))
    d.restart()
    assert d.settles() == []


@pytest.mark.parametrize(
    ("later", "last"),
    [
        (job(ended=True, end_reason="error"), ("failure", "Job llm hung and died: gpu-041 (rank 331)")),
        (job(ended=True, end_reason="cancelled"), ("success", "Ended: Job llm hung: gpu-041 (rank 331)")),
        (job(attempt=1), ("success", "Ended: Job llm hung: gpu-041 (rank 331)")),
    ],
)
def test_a_hang_ends_with_its_attempt(desk, later, last):
    d = desk()
    d.find("a", **HANG)
    assert d.hears() == [("failure", "Job llm hung: gpu-041 (rank 331)")] and "wait_for_lock" in d.said
    d.store.write(Results([later]))
    assert d.settles() == [last]
    d.restart()
    assert d.settles() == []


def test_of_a_job_that_is_already_over_only_what_stopped_it_is_told(desk):
    d = desk()
    d.find("slow")
    d.find("hang", **HANG)
    d.store.write(Results([job(attempt=1)]))
    assert d.settles() == [("failure", "Job llm hung: gpu-041 (rank 331)")] and "been restarted" in d.said


def test_an_alert_ends_when_its_job_has_long_been_silent(desk):
    d = desk()
    d.find("a")
    assert len(d.hears()) == 1 and d.hears(3000) == []
    assert d.hears(700) == [] and len(d.settles()) == 1 and "stopped sending telemetry" in d.said


def test_a_finding_marked_wrong_ends_its_alert_with_the_reason_or_is_never_sent(desk):
    d = desk()
    d.find("c", **CRASH)
    assert len(d.settles()) == 1
    d.review("wrong", "c")
    assert d.hears() == [("success", "Ended: Job llm failed: rank 331")]
    assert "Marked wrong by ada" in d.said and "it was a checkpoint" in d.said
    d.receiver.status = 503
    d.find("a")
    assert d.hears() == [] and len(d.receiver.paths) == 3
    d.review("wrong", "a")
    d.receiver.status = 200
    assert d.settles() == []
    d.review("undo", "a")
    assert [level for level, _ in d.hears()] == ["warning"]


def test_filters(desk):
    d = desk({"jobs": ["prod-*"], "min_stall_s": 60}, {"kinds": ["rank_hang", "hardware_warning"]})
    began = lambda ago_s: timestamp(round((time.time() - ago_s) * 1e9))  # noqa: E731
    d.find("other job", job="dev")
    d.find("cheap", job="prod-1", job_slowdown=1.02)
    d.find("only a suspect", job="prod-1", nodes=[], ranks=[], suspects=["gpu-041"])
    d.find("heavy stage", job="prod-1", kind="stage_imbalance")
    d.find("gap", job="prod-1", kind="data_gap")
    d.find("short", job="prod-2", started_at=began(20), **STALL)
    d.find("unwanted", job="dev", started_at=began(90), **STALL)
    assert d.settles() == []
    d.find("short", job="prod-2", started_at=began(90), **STALL)
    d.find("unwanted", job="dev", **HANG)
    d.find("both", job="prod-3", **HANG)
    d.find("xid", job="", kind="hardware_warning", model="idle node", ranks=[])
    assert sorted(title.partition(":")[0] for _, title in d.settles()) == [
        "Hardware warning",
        "Job dev hung",
        "Job prod-2 stalled",
        "Job prod-3 hung",
    ]


def test_history_is_not_sent_but_a_crash_while_the_server_was_down_is(desk):
    d = desk()
    d.find("last week", age_s=7 * DAY_S, job="a", **CRASH)
    d.find("this morning", age_s=3 * 3600, job="b", **CRASH)
    d.find("replayed", job="c", **CRASH)
    d.store.write_replay_input([("c", 0)], d.store.input())
    assert d.settles() == []
    d.review("acknowledge", "this morning")
    d.store.write(Results([job(job="b", attempt=1)]))
    stream.write_heard(d.store, ["b"], d.now_s())
    assert d.settles() == []
    d.find("missed", job="d", **CRASH)
    d.ahead_s += 5 * 3600
    d.restart()
    assert d.settles() == [("failure", "Job d failed: rank 331")]


def test_only_a_few_old_dates_that_arrive_live_are_sent(desk):
    d = desk()
    d.hears()
    for number in range(8):
        d.find(f"c{number}", age_s=30 * DAY_S, job=f"archive-{number}", **CRASH)
    assert len(d.settles()) == 5


def test_a_job_that_is_behind_waits_until_it_has_caught_up(desk):
    d = desk()
    d.service.status.caught_up = False
    d.find("a", **STALL)
    d.find("b", job="other", **STALL)
    assert d.hears() == d.hears(300) == []
    d.find("a", **WENT_ON)
    d.service.status.caught_up = True
    assert d.settles() == [("warning", "Job other stalled: rank 331")]


def test_messages_outlast_an_outage_and_a_restart_and_a_refused_one_holds_up_no_other(desk):
    d = desk()
    d.receiver.status = 503
    d.find("a", job="refused", **CRASH)
    d.find("b", job="stalled", **STALL)
    assert d.hears() == d.hears() == [] and len(d.receiver.paths) == 1
    d.find("b", job="stalled", **WENT_ON)
    assert d.settles() == []
    d.restart()
    d.receiver.status = lambda message: 400 if "refused" in message["title"] else 200
    assert [level for level, _ in d.settles()] == ["warning", "success"] and "the job went on" in d.said
    d.hears(DAY_S + 60)
    d.receiver.status = 200
    assert d.hears(120) == []


def test_a_destination_that_hangs_delays_no_other_and_doubles_nothing(desk, stand_in):
    d, slow = desk(), stand_in()
    slow.awake.clear()
    d.service.config = Config(alerts=[{"url": slow.url}, {"url": d.receiver.url}])
    with in_threads([alerts_task(d.service)]):
        for count in (1, 2):
            d.find(f"c{count}", job=f"job{count}", **CRASH)
            until(lambda count=count: len(d.receiver.messages) == count and slow.paths)
        assert slow.messages == []
        slow.awake.set()
    assert slow.titles == d.receiver.titles == ["Job job1 failed: rank 331", "Job job2 failed: rank 331"]
