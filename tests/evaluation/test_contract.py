"""What holds for every detector, ours or a baseline."""

import math

import pytest

from laggard import Alarm
from laggard.detectors.model import load_model
from laggard.evaluation.registry import built_in_names, named_detector
from laggard.ingest import read_logs
from laggard.pipeline.step_buffer import StepBuffer
from laggard.schema.config import Config
from tests.detectors.toy import batches

each_detector = pytest.mark.parametrize("name", built_in_names(ablation=True))


def windows(given, steps):
    stream = StepBuffer("llm", 0)
    for batch in given:
        stream.add(batch.table, batch.rows)
    return list(stream.windows(Config().detection, everything=True, most_steps=steps))


@pytest.fixture(scope="module")
def rows(labelled):
    with read_logs([labelled]) as logs:
        return list(logs.batches())


def alarms(name, given):
    detector = named_detector(name, Config(), load_model(None)).make()
    return [(alarm, window) for window in given for alarm in detector.update(window)]


@each_detector
def test_alarms_name_a_node_and_use_only_the_past(name, rows):
    small = alarms(name, windows(rows, 15))
    for alarm, window in small:
        assert isinstance(alarm, Alarm)
        assert alarm.node in window.ranks["node"]
        assert alarm.step <= window.last_step
        assert math.isfinite(alarm.score)
    # With the whole run in one window, a detector that looked ahead would differ.
    assert [alarm for alarm, _ in alarms(name, windows(rows, 1000))] == [alarm for alarm, _ in small]
    # These two need more nodes than this job has to tell one apart.
    if not name.startswith(("half-space-trees", "isolation-forest")):
        assert "node3" in {alarm.node for alarm, _ in small}


@each_detector
def test_a_job_with_next_to_no_telemetry_raises_no_alarm(name):
    whole_job_log = batches({"steps": {"step": range(40), "duration_ns": [10**9] * 40}})
    heartbeat = {"group": ["dp"], "rank": [0], "time_ns": [1], "entered_seq": [1], "finished_seq": [1]}
    assert alarms(name, windows(whole_job_log, 10)) == []
    assert alarms(name, windows(batches({"progress": heartbeat}), 10)) == []
