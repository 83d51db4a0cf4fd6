"""The parts that need no torch."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from laggard.recorder.files import Files
from laggard.recorder.kinds import kind_of
from laggard.recorder.sampling import OVERHEAD_BUDGET, StepSampler, is_timed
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
