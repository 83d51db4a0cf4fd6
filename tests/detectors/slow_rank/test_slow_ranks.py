import numpy as np
import polars as pl
import pytest

from tests.detectors.toy import Job, batches, diagnose, ns, where

SOURCES = [{}, {"compute": False}, {"compute": False, "blocked": True}]
every_source = pytest.mark.parametrize("source", SOURCES, ids=["compute_ns", "gaps", "blocked_ns"])


def sudden(step):
    return np.where(step >= 40, 1.3, 1)


SHAPES = {
    "sudden": sudden,
    "chronic": lambda step: np.full(step.size, 1.15),
    "creeping": lambda step: 1 + 0.3 * np.clip((step - 20) / 100, 0, 1),
    "intermittent": lambda step: np.where((step >= 30) & (step % 10 < 4), 1.4, 1),
    "every third step": lambda step: np.where((step >= 30) & (step % 3 == 0), 1.4, 1),
    "short-lived": lambda step: np.where((step >= 40) & (step < 60), 1.2, 1),
}


@every_source
@pytest.mark.parametrize("shape", SHAPES)
def test_a_slow_gpu_is_named_whatever_its_course(shape, source):
    job = Job(steps=120, tp=2)
    job.own[:, 13] *= SHAPES[shape](job.step)
    outcome = diagnose(job.batches(**source))
    finding = outcome.only("rank_slow")
    assert (finding.ranks, finding.nodes, finding.devices) == ([13], ["n3"], ["n3/gpu1"])
    assert finding.status == ("resolved" if shape == "short-lived" else "open")


@every_source
@pytest.mark.parametrize("ranks", [8, 32])
def test_a_whole_slow_node_is_one_finding(ranks, source):
    job = Job(ranks=ranks, tp=4)
    job.own[40:, 4:8] *= 1.25
    finding = diagnose(job.batches(**source)).only("rank_slow")
    assert (finding.ranks, finding.nodes) == ([4, 5, 6, 7], ["n1"])


def test_a_finding_says_when_how_much_and_what_it_costs():
    job = Job(tp=2)
    job.own[:, 13] *= sudden(job.step)
    outcome = diagnose(job)
    finding = outcome.only("rank_slow")
    assert (outcome.verdict, outcome.kinds) == ("degraded", {"rank_slow"})
    assert (finding.first_step, finding.detected_step, finding.last_step) == (40, 47, None)
    assert finding.factor == pytest.approx(1.3, abs=0.02)
    assert finding.job_slowdown == pytest.approx(1.41 / 1.13, abs=0.02)
    assert finding.gpu_hours_lost == pytest.approx(40 * 0.28 * 32 / 3600, rel=0.1)
    assert finding.evidence.peer_count == 31
    assert finding.evidence.chain[0].waits_for == [13]


@pytest.mark.parametrize(
    ("factor", "action"), [(1.04, "watch"), (1.13, "at_checkpoint"), (1.4, "restart_now")]
)
def test_the_action_follows_the_cost_to_the_job(factor, action):
    job = Job(noise=0.004)
    job.own[40:, 5] *= factor
    assert diagnose(job).only("rank_slow").action == action


def test_two_culprits_in_one_group_are_both_named_and_their_cost_counts_once():
    job = Job()
    job.own[30:, 2] *= 1.5
    job.own[45:, 21] *= 1.2
    outcome = diagnose(job.batches(compute=False))
    assert outcome.blamed == {2, 21}
    assert sum(f.gpu_hours_lost for f in outcome.findings if f.ranks) == pytest.approx(
        50 * 0.48 * 32 / 3600, rel=0.1
    )


@pytest.mark.parametrize("seed", range(3))
def test_a_noisy_healthy_job_blames_nobody_in_1000_steps(seed):
    outcome = diagnose(Job(ranks=64, steps=1000, noise=0.15, per_node=8, seed=seed))
    assert (outcome.blamed, outcome.verdict) == (set(), "healthy")


@pytest.mark.parametrize("seed", range(3))
def test_in_a_noisy_job_a_rank_slowed_by_half_is_found_once_long_documents_are_ruled_out(seed):
    job = Job(ranks=64, steps=150, noise=0.15, per_node=8, seed=seed)
    job.own[100:, 17] *= 1.5
    finding = diagnose(job).only("rank_slow")
    assert finding.ranks == [17]
    assert 100 <= finding.detected_step < 140


def test_noise_that_wanders_is_measured_and_not_blamed():
    job = Job(ranks=64, steps=600, noise=0.01)
    drift = np.zeros(64)
    for step in job.step:
        drift = 0.9 * drift + 0.03 * job.rng.standard_normal(64)
        job.own[step] *= np.exp(drift)
    assert diagnose(job).blamed == set()


def test_a_lasting_fault_is_not_learned_as_normal():
    job = Job(ranks=16, steps=900)
    job.own[30:, 3] *= 1.1
    finding = diagnose(job).only("rank_slow")
    assert (finding.status, finding.factor) == ("open", pytest.approx(1.1, abs=0.01))


def test_a_fault_that_is_blamed_in_its_first_burst_is_still_said_to_come_in_bursts():
    job = Job(ranks=16, tp=2, steps=90)
    job.own[(job.step >= 30) & (job.step % 15 < 6), 5] *= 3
    assert "on average, in bursts of" in diagnose(job).only("rank_slow").summary


@pytest.mark.parametrize("factor", [1.04, 1.2])
def test_a_fault_late_in_a_long_job_is_blamed_as_soon_as_an_early_one(factor):
    def delay(onset):
        job = Job(steps=onset + 60)
        job.own[onset:, 3] *= factor
        (finding,) = (one for one in diagnose(job).findings if one.nodes)
        return finding.detected_step - onset

    assert delay(600) <= delay(60) + 4


def test_a_relapse_is_a_second_episode():
    job = Job(steps=200)
    job.own[30:60, 3] *= 1.2
    job.own[150:, 3] *= 1.2
    episodes = sorted((f.first_step, f.last_step, f.status) for f in diagnose(job).findings if f.ranks)
    assert episodes == [(30, 59, "resolved"), (150, None, "open")]


def test_of_two_ranks_the_one_that_speeds_up_does_not_accuse_the_other():
    job = Job(ranks=2, per_node=1, steps=120)
    job.own[:60, 0] *= 1.06
    assert diagnose(job).blamed == set()


def test_a_stage_with_no_peers_is_compared_with_its_own_past():
    job = Job(ranks=16, stages=4, tp=4)
    job.own[40:, 8:12] *= 1.2
    tables = job.tables(collectives=False)
    tables["groups"] = pl.concat(
        [
            tables["groups"],
            pl.DataFrame({"group": [f"pp{r % 4}" for r in job.rank], "rank": job.rank, "kind": "pp"}),
        ]
    )
    assert diagnose(batches(tables)).nodes == {"n2"}


def test_host_time_that_compute_ns_leaves_out_is_found():
    job = Job()
    measured = job.own.copy()
    job.own[40:, 9] += 0.3
    tables = job.tables(blocked=True)
    tables["steps"] = tables["steps"].with_columns(compute_ns=ns(measured).ravel())
    finding = diagnose(batches(tables)).only("rank_slow")
    assert (finding.ranks, finding.cause) == ([9], "cpu")


def test_gradient_traffic_beside_compute_does_not_magnify_healthy_differences():
    job = Job(noise=0.003)
    job.own *= np.linspace(0.96, 1.05, 32)
    job.own[50:, 4] *= 1.3
    tables = job.tables(compute=False)
    start, _ = job.clocks()
    # Eight buckets from 40% of the way in, each of which waits for the slowest rank's.
    ready = job.own[..., None] * np.linspace(0.4, 1, 8)
    took = (ready.max(axis=1, keepdims=True) + 0.01 - ready).sum(axis=2)
    tables["collectives"] = tables["collectives"].with_columns(
        start_ns=(start + ns(ready[..., 0])).ravel(), duration_ns=ns(took).ravel(), count=8
    )
    finding = diagnose(batches(tables)).only("rank_slow")
    assert (finding.ranks, finding.factor) == ([4], pytest.approx(1.26, abs=0.05))


@pytest.mark.parametrize("dropped", [(), ("step",)])
def test_collectives_alone_are_enough(dropped):
    job = Job(ranks=8, steps=120, per_node=2)
    job.own[:, 5] *= 1.4
    job.offset_ns += 3 * 10**9 * (job.rank // 2)
    tables = job.tables()
    finding = diagnose(batches({"collectives": tables["collectives"].drop(dropped)})).only("rank_slow")
    assert (finding.ranks, finding.nodes) == ([5], [])
    assert (finding.first_step is None) == bool(dropped)


def test_collectives_without_a_step_take_it_from_their_own_hosts_clock():
    job = Job()
    job.own[40:, 5] *= 1.3
    job.offset_ns += 3600 * 10**9 * (job.rank // 4)
    tables = job.tables(compute=False)
    finding = diagnose(batches(tables | {"collectives": tables["collectives"].drop("step")})).only(
        "rank_slow"
    )
    assert (finding.ranks, finding.first_step) == ([5], 40)


@pytest.mark.parametrize(
    ("cause", "counters"),
    [
        ("thermal", {"temperature_c": 84.0, "sm_clock_mhz": 1400.0}),
        ("power", {"power_w": 400.0, "sm_clock_mhz": 1400.0, "throttle_reasons": 4}),
        ("power", {"power_w": 520.0}),
        ("cpu", {"utilization": 0.68, "power_w": 500.0}),
        ("unknown", {}),
    ],
)
def test_counters_give_the_cause(cause, counters):
    job = Job()
    job.own[40:, 13] *= 1.3
    sick = (job.step[:, None] >= 40) & (job.rank == 13)
    tables = job.tables() | {
        "gpus": job.gpus(**{name: where(sick, value) for name, value in counters.items()})
    }
    outcome = diagnose(batches(tables))
    assert (outcome.kinds, outcome.only("rank_slow").cause) == ({"rank_slow"}, cause)


def test_a_slow_loader_is_told_from_a_slow_gpu():
    job = Job()
    waited = np.full(job.own.shape, 0.01)
    waited[30:, 6] = 0.4
    job.own += waited
    job.extra["input_ns"] = ns(waited)
    finding = diagnose(job).only("rank_slow")
    assert (finding.ranks, finding.cause) == ([6], "input")
