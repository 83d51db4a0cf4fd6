"""The parts that need no torch."""

import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from laggard.recorder.files import Files
from laggard.recorder.kinds import kind_of
from laggard.recorder.phases import Phases
from laggard.recorder.sampling import OVERHEAD_BUDGET, StepSampler, is_timed
from laggard.recorder.stacks.folding import RARE_SHARE, fold, merge_rare
from laggard.recorder.stacks.reports import BURST_BYTES, BYTES_PER_S, StackReports
from laggard.recorder.timeline import Timeline
from tests.recorder.jobs import read_rows


def test_rotation_keeps_the_cap_the_layout_and_every_row_for_a_reader_that_tails(tmp_path):
    files = Files(tmp_path, "0-1", {"job": "j", "rank": 0}, max_bytes=8000)
    files.append("ranks", [{"node": "a"}])
    files.append("groups", [{"group": "g"}])
    tailed = {}
    for step in range(500):
        for table in ("steps", "progress"):
            files.append(table, [{"step": step}])
        contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
        assert sum(map(len, contents.values())) <= 8000
        assert all(data.startswith(tailed.get(path, b"")) for path, data in contents.items())
        tailed |= contents

    assert sum(data.count(b"\n") for data in tailed.values()) == 1002
    kept = [row["step"] for row in read_rows(tmp_path, "steps")]
    assert kept == list(range(kept[0], 500)) and len(kept) > 100
    assert read_rows(tmp_path, "ranks")[0]["node"] == "a" and read_rows(tmp_path, "groups")[0]["group"] == "g"


@pytest.mark.parametrize(
    ("description", "kind"),
    [
        ("TENSOR_MODEL_PARALLEL_GROUP", "tp"),
        ("EXPERT_TENSOR_PARALLEL_GROUP", "tp"),
        ("DATA_PARALLEL_GROUP_WITH_CP_GLOO", "dp"),
        ("EXPERT_DATA_PARALLEL_GROUP", "dp"),
        ("EXPERT_MODEL_PARALLEL_GROUP", "ep"),
        ("CONTEXT_PARALLEL_GROUP", "cp"),
        ("PIPELINE_MODEL_PARALLEL_GROUP", "pp"),
        ("MODEL_PARALLEL_GROUP", None),
        ("EXPERT_TENSOR_MODEL_PIPELINE_PARALLEL_GROUP", None),
        ("TENSOR_AND_DATA_PARALLEL_GROUP", None),
        ("EMBEDDING_GROUP", None),
        ("mesh_dp_shard", "dp"),
        ("mesh_dp_shard_cp", "dp"),
        ("mesh_TP", "tp"),
        ("mesh_pp", "pp"),
        ("mesh_pp_tp", None),
        ("mesh_dim_0", None),
        ("default_pg", None),
    ],
)
def test_a_group_has_a_kind_only_if_its_name_means_one(description, kind):
    assert kind_of(description) == kind


@pytest.mark.parametrize("every", [2, 4, 16, 64])
@pytest.mark.parametrize("rhythm", [2, 4, 8, 10])
def test_timed_steps_do_not_fall_in_with_a_jobs_rhythm(every, rhythm):
    timed = [step for step in range(every * 400) if is_timed(step, every)]
    assert len(timed) == pytest.approx(400, abs=3)
    assert sum(step % rhythm == 0 for step in timed) / len(timed) == pytest.approx(1 / rhythm, abs=0.03)
    assert all(is_timed(step, every // 2) for step in timed)


@given(st.integers(33, 50_000), st.integers(10**7, 10**11))
def test_sampling_spends_most_of_its_budget_and_no_more_despite_one_long_step(operations, step_ns):
    sampler = StepSampler(None)
    for duration_ns in (step_ns, step_ns, 100 * step_ns):
        sampler.note_step(duration_ns)
    sampler.note_timed_step(operations, 50_000)
    overhead = operations * 50_000 / sampler.every / step_ns
    assert overhead <= OVERHEAD_BUDGET and (sampler.every == 1 or overhead > OVERHEAD_BUDGET / 2)


class SetClock:
    now = 0

    def mark(self):
        return self.now

    def on_compute_stream(self):
        return True

    def between_ns(self, first, second):
        return second - first


moments = st.integers(0, 50)


@given(st.lists(st.tuples(st.sampled_from(["gc", "peers", "input"]), moments, moments)))
def test_overlapping_activities_count_each_moment_once(spans):
    timeline = Timeline(clock := SetClock())
    busy = {"gc": set(), "peers": set(), "input": set()}
    for activity, *ends in spans:
        begin, clock.now = sorted(ends)
        timeline.add(activity, begin)
        busy[activity].update(range(begin, clock.now))
    clock.now = 50
    timeline.close()
    assert timeline.read(0)[0] == {
        "duration_ns": 50,
        "gc_ns": len(busy["gc"]),
        "input_ns": len(busy["input"] - busy["gc"] - busy["peers"]),
        "compute_ns": 50 - len(set().union(*busy.values())),
    }


def alerts_and_timed_steps(durations_ns, alert_at=None):
    """For 3,000 collectives in a step, where timing one adds 9% to it."""
    sampler, alerts, timed = StepSampler(None), [], []
    for step, duration_ns in enumerate(durations_ns):
        is_timed_step, was_alert = sampler.times(step), sampler.is_alert
        sampler.note_step(int(duration_ns * (1.09 if is_timed_step else 1)), is_timed_step)
        if is_timed_step:
            sampler.note_timed_step(3000, 60_000)
            timed.append(step)
        if step == alert_at:
            sampler.alert()
        if sampler.is_alert and not was_alert:
            alerts.append(step)
    return alerts, timed


@pytest.mark.parametrize("onset", [5, 100, 1000])
def test_ranks_that_see_steps_lengthen_time_the_same_steps_soon_after(onset):
    timed = []
    for seed in range(4):
        noise = random.Random(seed)
        durations = [2e9 * noise.gauss(1.5 if step >= onset else 1, 0.01) for step in range(onset + 400)]
        alerts, steps = alerts_and_timed_steps(durations)
        assert len(alerts) == 1 and onset <= alerts[0] <= onset + 4
        timed.append({step for step in steps if onset <= step < onset + 30})
    assert len(set.intersection(*timed)) >= 12


def test_brief_slowdowns_cost_few_timed_steps_and_leave_enough_for_a_lasting_one():
    blips = ([2e9] * 95 + [3e9] * 5) * 10 + [2e9] * 50
    _, timed = alerts_and_timed_steps(blips + [3e9] * 40)
    assert sum(step < len(blips) for step in timed) < len(blips) / 32 + 10 * 6
    assert sum(step >= len(blips) for step in timed) >= 15


def test_a_brief_slowdown_does_not_end_an_alert_that_it_did_not_start():
    _, timed = alerts_and_timed_steps([2e9] * 20 + [3e9] * 6 + [2e9] * 40, alert_at=18)
    assert sum(step > 18 for step in timed) >= 19


def test_the_end_of_a_lasting_slowdown_is_timed_densely_too():
    _, timed = alerts_and_timed_steps([2e9] * 20 + [3e9] * 100 + [2e9] * 50)
    assert sum(step >= 120 for step in timed) >= 19


def test_a_pace_that_never_settles_stays_within_the_promised_overhead():
    _, timed = alerts_and_timed_steps([2e9 * (1.3 if step // 50 % 2 else 1) for step in range(20_000)])
    assert len(timed) * 0.09 / 20_000 < 0.007


stack_samples = st.dictionaries(
    st.lists(st.sampled_from("abcdef"), max_size=6).map(lambda frames: ";".join(["main", *frames])),
    st.integers(1, 50),
    min_size=1,
    max_size=200,
)


@given(stack_samples)
def test_merging_rare_stacks_keeps_the_common_ones_and_nearly_all_samples(samples):
    total, merged = sum(samples.values()), merge_rare(Counter(samples))
    assert len(merged) <= 33 and 0.97 * total <= merged.total() <= total
    assert all(merged[stack] >= count for stack, count in samples.items() if count > RARE_SHARE * total)


def test_stack_reports_keep_to_their_budget_however_varied_the_stacks():
    reports, written = StackReports(0, 10**9), 0
    for step in range(3600):
        samples = Counter({f"{'frame;' * 200}{(step + line) % 16}": 1 for line in range(8)})
        written += sum(len(row["stack"]) for row in reports.add(step, step * 10**9, samples, alert=True))
    assert 3600 * BYTES_PER_S / 2 < written < 3600 * BYTES_PER_S + 1.1 * BURST_BYTES


def test_a_deep_stack_keeps_both_ends_and_drops_what_only_passes_calls_on():
    torch = "/env/lib/python3.11/site-packages/torch"
    layers = [("/job/model.py", "forward", 5), (f"{torch}/nn/modules/module.py", "_call_impl", 1)] * 500
    frames = [(f"{torch}/nn/functional.py", "linear", 9), *layers, ("/job/a;b.py", "main", 7)]
    folded = fold(frames, "/job").split(";")
    assert (folded[0], folded[-1]) == ("a,b.py:main:7", "torch/nn/functional.py:linear:9")
    assert folded[1:-1] == ["model.py:forward:5"] * 30


def test_what_a_framework_does_in_every_step_is_training_and_we_never_say_train():
    phases, labels = Phases(), []
    for saves in (False, True, True, False, True):
        if saves:
            with phases.seen_in_framework("checkpoint"):
                assert phases.current == "checkpoint"
        assert phases.current is None
        labels.append(phases.end_step())
    assert labels == [None, "checkpoint", None, None, "checkpoint"]
