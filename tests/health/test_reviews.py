"""Acknowledging a finding and marking it wrong, with the real loop and store."""

from dataclasses import replace

import polars as pl
import pytest

from laggard.pipeline import load_model
from laggard.schema.errors import LaggardError
from laggard.schema.node_health import Order
from laggard.schema.queries import Selection
from laggard.schema.results import RESULT_TABLES, Results
from laggard.service.context import Service
from laggard.service.server.learning import Learner
from laggard.store import Store
from laggard.store.labels import labelled_candidates
from laggard.store.offenders import worst_nodes
from tests.health.bench import FOR_EVER, summary

HANG = {"kind": "rank_hang", "cause": "unknown", "lasted_s": 0}
NO_SWEEPS = {"command": []}


def stands(b, found):
    stored = b.store.finding(found.id)
    return stored.review, stored.status, stored.action, stored.gpu_hours_lost, b.store.jobs()[0].verdict


def test_a_wrong_finding_returns_its_node_at_once_and_undoing_that_takes_it_out_again(bench):
    b = bench(sweep=NO_SWEEPS)
    found = b.report("n5", gpu_hours_lost=3.0)
    b.tick()
    assert b.out() == ["n5"] and [one.node for one in worst_nodes(b.store)] == ["n5"]

    entries = b.say("wrong", finding=found.id[:9])
    assert [(one.who, one.event) for one in entries[:2]] == [("ada", "marked_wrong"), ("ada", "healthy")]
    assert b.cluster.writes == [("drain", "n5"), ("resume", "n5")] and b.fleet.memory.strikes == []
    assert stands(b, found) == ("wrong", "withdrawn", "none", None, "healthy")
    assert worst_nodes(b.store) == b.store.findings(Selection(open=True)) == []

    b.say("undo", finding=found.id)
    assert stands(b, found) == (None, "open", "restart_now", 3.0, "degraded")
    b.tick(1)
    assert b.out() == ["n5"]


def test_a_review_outlasts_revisions_replays_and_the_server(bench):
    b = bench(sweep=NO_SWEEPS)
    found = b.report("n5")
    b.say("wrong", finding=found.id)
    b.store.write(Results([summary()], [replace(found, revision=1, gpu_hours_lost=5.0)]))
    b.tick(1)
    assert stands(b, found) == ("wrong", "withdrawn", "none", None, "healthy") and b.cluster.writes == []

    b.store.close()
    b.store = Store.open(b.store.path)
    b.restart_server()
    b.store.forget("train", 0)
    over = replace(found, revision=2, status="resolved", action="none", gpu_hours_lost=7.0)
    b.store.write(Results([replace(summary(), verdict="failed")], [over]))
    stored = b.store.finding(found.id)
    assert (stored.status, stored.reviewed_by, stored.review_reason) == ("withdrawn", "ada", "because")
    b.say("undo", finding=found.id)
    assert stands(b, found) == (None, "resolved", "none", 7.0, "failed")


def test_acknowledging_takes_the_whole_incident_and_leaves_the_policy_to_act(bench):
    b = bench(sweep=NO_SWEEPS)
    first, second = (b.report(name, incident="both") for name in ("n5", "n6"))
    b.say("acknowledge", finding=first.id)
    b.store.write(Results(findings=[replace(second, revision=1)]))
    b.tick()
    assert stands(b, first) == stands(b, second) == ("acknowledged", "open", "restart_now", None, "degraded")
    assert b.out() == ["n5", "n6"]
    b.say("undo", finding=second.id)
    assert [one.reviewed_by for one in b.store.findings()] == [None, None]


@pytest.mark.parametrize(("whole", "out", "verdict"), [(False, ["n6"], "degraded"), (True, [], "healthy")])
def test_wrong_is_for_one_finding_unless_the_whole_incident_is_meant(bench, whole, out, verdict):
    b = bench(sweep=NO_SWEEPS)
    first, _ = (b.report(name, incident="both") for name in ("n5", "n6"))
    b.tick()
    b.say("wrong", finding=first.id, whole_incident=whole)
    assert (b.out(), b.store.jobs()[0].verdict) == (out, verdict)


def test_a_wrong_hang_cancels_its_restart_and_the_job_is_no_longer_called_hung(bench):
    b = bench(sweep=NO_SWEEPS, restart={"allowed": True, "command": FOR_EVER})
    found = b.report("n5", **HANG)
    b.store.write(Results([replace(summary(), verdict="hung")]))
    b.tick()
    assert [action.kind for action in b.fleet.pending.values()] == ["restart"]
    b.say("wrong", finding=found.id)
    b.tick(1)
    assert (b.fleet.pending, b.node("n5").state, b.store.jobs()[0].verdict) == ({}, "healthy", "unknown")


def test_a_watched_node_is_cleared_unless_another_finding_accuses_it(bench):
    b = bench()
    first, second = (b.report("n5", action="watch", job=job) for job in ("a", "b"))
    b.tick()
    b.say("wrong", finding=first.id)
    assert b.node("n5").state == "watched"
    b.say("wrong", finding=second.id)
    assert b.node("n5").state == "healthy"


def test_a_node_that_a_person_holds_stays_out_and_the_answer_says_so(bench):
    b = bench(sweep=NO_SWEEPS)
    found = b.report("n5")
    b.tick()
    b.say("quarantine", "n5")
    assert [one.event for one in b.say("wrong", finding=found.id)] == ["marked_wrong", "stays_out"]
    assert b.out() == ["n5"]


def test_a_node_that_has_since_failed_its_sweep_stays_out_and_keeps_that_label(bench):
    b = bench()
    b.sweeps_show("n5", slow=True)
    found = b.report("n5")
    b.until(lambda: b.fleet.nodes and b.node("n5").sweep == "fail")
    assert "failed its sweep" in b.say("wrong", finding=found.id)[-1].reason
    assert b.out() == ["n5"]
    assert b.store.query("SELECT healthy FROM labels WHERE node = 'n5'").rows() == [(False,)]


def test_what_cannot_be_reviewed_is_refused_and_a_dry_run_changes_nothing(bench):
    b = bench()
    found, over = b.report("n5"), b.report("n6", status="resolved")
    refused = {
        "nobody has to take it": Order("acknowledge", "ada", "", finding=over.id),
        "neither acknowledged nor": Order("undo", "ada", "", finding=found.id),
        "needs to say why": Order("wrong", "ada", " ", finding=found.id),
        "at most 1,000": Order("wrong", "ada", "x" * 1001, finding=found.id),
        "needs a name": Order("wrong", "", "because", finding=found.id),
        "say which finding": Order("wrong", "ada", "because"),
        "no finding's id": Order("wrong", "ada", "because", finding="nothing"),
    }
    for words, order in refused.items():
        with pytest.raises(LaggardError, match=words):
            b.loop.apply_order(order)
    assert b.say("wrong", finding=found.id, dry_run=True)
    assert b.events() == [] and b.store.finding(found.id).review is None


def test_the_model_learns_from_the_wrong_findings_own_score_until_that_is_undone(bench):
    b = bench()
    base = load_model(None)
    service = Service(b.store)
    learner = Learner(service, base)

    def scored(job, step, score):
        features = pl.Series([str(dict.fromkeys(base.forest.features, 0.5)).replace("'", '"')])
        row = {"job": job, "attempt": 0, "node": "n5", "step": step, "score": score, "features": features}
        b.store.write(
            Results(frames=[("node_scores", RESULT_TABLES["node_scores"].frame(pl.DataFrame(row)))])
        )

    found, hang = b.report("n5", first_step=50), b.report("n5", id="hang", job="later", **HANG)
    b.say("wrong", finding=found.id)
    b.say("wrong", finding=hang.id)
    learner.tick()
    assert service.learned is None
    for job, step, score in (("train", 10, 0.99), ("train", 60, 0.9), ("later", 60, 0.95)):
        scored(job, step, score)
    learner.tick()
    assert [row[1:] for row in labelled_candidates(b.store)] == [(False, 0.9)]
    assert service.learned.name != base.name

    b.say("undo", finding=found.id)
    learner.tick()
    assert (labelled_candidates(b.store), service.learned.name) == ([], base.name)
