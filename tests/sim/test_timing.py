import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polars import col

from laggard.schema.validation import conform
from tests.sim.helper import QUIET, change, run

layouts = st.fixed_dictionaries(
    {
        "tp": st.sampled_from([1, 2, 4]),
        "cp": st.sampled_from([1, 2]),
        "ep": st.sampled_from([1, 2]),
        "pp": st.sampled_from([1, 2, 3]),
        "microbatches": st.integers(1, 6),
        "gradient_buckets": st.integers(1, 3),
        "layers": st.just(3),
        "sequence_skew": st.sampled_from([0, 0.2]),
        "gc_every": st.sampled_from([0, 3]),
        "checkpoint_every": st.sampled_from([0, 3]),
    }
)


@settings(max_examples=15)
@given(layouts, st.booleans())
def test_own_time_and_waits_fill_every_step_in_valid_rows(job, summed):
    fault = {"kind": "gpu", "factor": 1.5}
    got, _ = run(
        fault, nodes=6, steps=4, job=job, noise={}, telemetry={"summed": summed, "clock_offset_s": 2}
    )
    blocked = got["collectives"].group_by("rank", "step").agg(col("blocked_ns").sum())
    steps = got["steps"].join(blocked, on=["rank", "step"])
    rest = steps.select(
        col("duration_ns") - pl.sum_horizontal("compute_ns", "input_ns", "gc_ns", "blocked_ns")
    )
    assert len(steps) == 48 * 4
    # What remains is the logging after the barrier, alike everywhere.
    assert 0 < rest.min().item() < 0.003 * steps["duration_ns"].min()
    assert rest.max().item() - rest.min().item() < 1000
    for table, rows in got.items():
        assert conform(table, rows).rejected == 0


@settings(max_examples=15)
@given(layouts)
def test_single_operations_add_up_to_the_summed_rows(job):
    key, values = ["group", "rank", "step", "op", "peer"], ["count", "duration_ns", "blocked_ns", "bytes"]
    summed, single = (
        run(nodes=6, steps=2, job=job, noise={}, telemetry={"summed": summed})[0]["collectives"]
        .group_by(key)
        .agg(col(values).sum(), col("seq").min())
        .sort(key)
        for summed in (True, False)
    )
    assert summed.select(*key, "seq", "count").equals(single.select(*key, "seq", "count"))
    np.testing.assert_allclose(single.select(values), summed.select(values), atol=100)


def test_nobody_leaves_an_all_reduce_before_everybody_entered():
    job = {"layers": 2, "microbatches": 3}
    got, _ = run({"kind": "gpu", "factor": 2}, steps=4, job=job, noise={}, telemetry={"summed": False})
    ops = got["collectives"].filter(op="all_reduce").group_by("group", "seq")
    assert ops.agg(gap=col("end_ns").min() - col("start_ns").max())["gap"].min() > 0


@pytest.mark.parametrize(("stages", "microbatches"), [(2, 2), (4, 8), (8, 3)])
def test_the_bubble_is_that_of_1f1b(stages, microbatches):
    fast = {"leaves": 1, "spines": 1, "nodes_per_leaf": 8, "link_gbps": 1e9}
    cluster = {"nodes": stages, "gpus_per_node": 1}
    job = {"tp": 1, "pp": stages, "microbatches": microbatches}
    steps = run(job=job, cluster=cluster, fabric=fast)[0]["steps"]
    stretch = steps["duration_ns"].mean() / (steps["compute_ns"] + steps["input_ns"]).mean()
    assert stretch == pytest.approx((microbatches + stages - 1) / microbatches, rel=0.005)


def test_gradient_traffic_hides_behind_the_backward_pass():
    def gradients(buckets):
        got, _ = run(
            job={"tp": 8, "pp": 1, "microbatches": 1, "sequence_length": 65536, "gradient_buckets": buckets}
        )
        return got["collectives"].filter(group="dp0").select(col("duration_ns", "blocked_ns").min()).row(0)

    ring_ns = 2 * 7 / 8 * (16e9 * 2 / 8) / 50e9 * 1e9
    assert gradients(1) == pytest.approx((ring_ns, ring_ns), rel=0.02)
    assert gradients(8) == pytest.approx((ring_ns, ring_ns / 8), rel=0.06)


def test_the_culprit_waits_least_and_its_partners_arrive_late_elsewhere():
    got, _ = run({"kind": "gpu", "rank": 5, "factor": 1.5, "start": 10})
    late = got["collectives"].filter(step=15)
    assert late.filter(group="tp1").sort("duration_ns")["rank"][0] == 5
    assert late.filter(group="dp0").sort("duration_ns")["rank"][0] == 4
    assert got["steps"].filter(step=15)["duration_ns"].n_unique() == 1


def test_healthy_gpus_spread_like_the_real_sample(real_data):
    runs = pl.read_csv(real_data / "gpu-spread" / "sgemm-longhorn-agg.csv", columns=["uuid", "perf"])
    real = runs.group_by("uuid").agg(col("perf").median())["perf"]
    ours = run(nodes=512, steps=1, noise=QUIET | {"gpu_spread": 1})[0]["steps"]["compute_ns"]
    for share in (0.01, 0.05, 0.25, 0.75, 0.95, 0.99):
        assert ours.quantile(share) / ours.median() == pytest.approx(
            real.quantile(share) / real.median(), abs=0.006
        )
    assert ours.max() / ours.median() < 1.065


def test_noise_is_heavy_tailed_and_shared_within_a_host():
    def series(noise):
        steps = run(steps=400, noise=QUIET | noise, telemetry={"tables": ["steps"]})[0]["steps"]
        return steps.sort("step", "rank")["compute_ns"].log().to_numpy().reshape(400, -1)

    jitter = series({"jitter": 0.02})
    assert jitter.std() == pytest.approx(0.02, rel=0.1)
    assert (jitter - jitter.mean() > 4 * jitter.std()).mean() > 1e-3
    hosts = series({"jitter": 0.005, "host": 0.02})
    assert (
        np.corrcoef(hosts[:, 0], hosts[:, 7])[0, 1] > 0.8 > abs(np.corrcoef(hosts[:, 0], hosts[:, 8])[0, 1])
    )
    assert np.corrcoef(hosts[:-1, 0], hosts[1:, 0])[0, 1] > 0.7


def test_a_heavy_stage_is_heavy_on_all_its_ranks_and_names_nobody():
    got, (truth,) = run(job={"last_stage": 1.4})
    by_role = (
        got["steps"].join(got["ranks"], on="rank").group_by("role").agg(col("compute_ns").mean()).sort("role")
    )
    assert by_role["compute_ns"][1] / by_role["compute_ns"][0] == pytest.approx(1.4)
    assert truth.kind == "stage_imbalance" and not truth.has_culprit


@pytest.mark.parametrize(("packed", "token_counts"), [(False, 8), (True, 1)])
def test_sequence_skew_follows_replicas_and_shows_in_tokens_unless_packed(packed, token_counts):
    step = run(job={"sequence_skew": 0.2, "packed": packed})[0]["steps"].filter(step=3)
    assert (step["compute_ns"].n_unique(), step["tokens"].n_unique()) == (8, token_counts)


def test_a_hot_expert_is_hot_in_every_group_that_hosts_it():
    step = (
        run(job={"tp": 2, "pp": 1, "ep": 4, "expert_imbalance": 0.2})[0]["steps"].filter(step=3).sort("rank")
    )
    times = step["compute_ns"].to_numpy().reshape(-1, 8)
    assert (times == times[0]).all() and len(set(times[0])) == 4


def test_garbage_collection_pauses_every_rank_in_turn():
    paused = run(job={"gc_every": 20})[0]["steps"].filter(col("gc_ns") > 0)
    assert sorted(paused["rank"]) == list(range(64)) and paused["step"].n_unique() > 10


def test_checkpoints_and_warm_up_are_slow_and_labelled_only_on_request():
    job = {"checkpoint_every": 10, "checkpoint_s": 100, "warmup_steps": 2}
    steps = run(job=job)[0]["steps"].filter(rank=9).sort("step")
    slow = steps.filter(col("duration_ns") > 1.5 * col("duration_ns").median())
    assert slow.select("step", "phase").rows() == [
        (0, "warmup"),
        (1, "warmup"),
        (9, "checkpoint"),
        (19, "checkpoint"),
    ]
    assert run(job=job, telemetry={"phases": False})[0]["steps"]["phase"].is_null().all()


def test_a_larger_batch_grows_activations_but_not_gradients():
    got, _ = run(job={"batch_changes": [{"step": 10, "scale": 2}]})
    sizes = dict(change(got["collectives"], "bytes", "group").rows())
    assert (sizes["tp0"], sizes["pp0"], sizes["dp0"]) == (2, 2, 1)
    assert set(change(got["steps"], "tokens", "rank")["change"]) == {2}
