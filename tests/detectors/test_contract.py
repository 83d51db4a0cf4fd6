"""What holds for every detector in `DETECTORS`."""

import dataclasses
from functools import cache

import pytest

from laggard.detectors import runner
from laggard.detectors.contract import JobDetector, worsen
from laggard.detectors.runner import DETECTORS
from laggard.pipeline import Pipeline, snapshot
from laggard.schema.findings import Finding
from laggard.sim import Emulation, load_scenario
from tests.detectors.toy import Job, Outcome

each_detector = pytest.mark.parametrize("kind", DETECTORS.values(), ids=lambda kind: kind.__name__)
SCENARIO = {
    "steps": 70,
    "cluster": {"nodes": 6},
    "jobs": [{"name": "job", "tp": 2, "parameters_b": 7, "timeout_s": 120}],
    "faults": [
        {"kind": "heat", "node": 1, "factor": 1.5, "start": 15},
        {"kind": "nic", "node": 3, "factor": 3, "start": 30},
        {"kind": "rank_hang", "node": 4, "hardware": True, "start": 65},
    ],
}


@cache
def saved_states(every_s, restore):
    """Each detector's state at the end of a troubled job, whose rows came `every_s` apart."""
    pipeline = Pipeline()
    for index, batch in enumerate(Emulation(load_scenario(SCENARIO)).batches(every_s=every_s)):
        pipeline.feed(batch)
        if batch.table == "steps":
            pipeline.flush()
            if restore and index % 3 == 0:
                pipeline.restore("job", pipeline.snapshot("job"))
    pipeline.flush()
    (attempt,) = snapshot.load(pipeline.snapshot("job"))
    return {type(detector): detector for detector in attempt.runner.detectors}


def plain(value):
    if dataclasses.is_dataclass(value):
        return {f.name: plain(getattr(value, f.name)) for f in dataclasses.fields(value) if f.init}
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    if hasattr(value, "rows"):
        return sorted(map(repr, value.rows()))
    return repr(value.tolist() if hasattr(value, "tolist") else value)


@each_detector
def test_it_starts_with_no_arguments_and_can_be_saved_at_once(kind):
    assert dataclasses.is_dataclass(kind) and issubclass(kind, JobDetector)
    assert plain(snapshot.load(snapshot.dump(kind()))) == plain(kind())


@each_detector
def test_saving_and_restoring_it_in_mid_run_changes_nothing(kind):
    assert plain(saved_states(20, restore=True)[kind]) == plain(saved_states(20, restore=False)[kind])


@each_detector
def test_it_posts_nothing_on_a_healthy_job(kind, monkeypatch):
    pipeline, posted = Pipeline(), []
    for hook in ("read", "update", "refresh", "check", "finish"):

        def spy(self, context, *args, real=getattr(kind, hook)):  # noqa: B008
            before = set(context.findings.changed)
            real(self, context, *args)
            posted.append(context.findings.changed.keys() - before)

        monkeypatch.setattr(kind, hook, spy)
    job = Job()
    list(pipeline.run(job.batches(job.tables() | {"gpus": job.gpus()})))
    assert len(posted) > 80 and not any(posted)


@dataclasses.dataclass
class LongSteps(JobDetector):
    count: int = 0

    def update(self, context, step):
        self.count += step.sample.duration > 1e9
        if self.count == 5:
            context.post("long", Finding(kind="job_slow", summary="Steps are long."), context.step, None)

    def summarise(self, context, job):
        worsen(job, "degraded" if self.count >= 5 else "healthy")


def test_a_new_detector_is_one_entry_and_joins_jobs_that_were_saved_without_it(monkeypatch):
    *layout, steps = Job().batches()
    pipeline = Pipeline()
    for batch in layout:
        pipeline.feed(batch)
    pipeline.flush()
    saved = pipeline.snapshot("job")
    monkeypatch.setattr(runner, "DETECTORS", DETECTORS | {"LongSteps": LongSteps})
    pipeline.restore("job", saved)
    pipeline.feed(steps)
    outcome = Outcome().take(pipeline.finish())
    assert (outcome.only("job_slow").first_step, outcome.verdict) == (4, "degraded")
