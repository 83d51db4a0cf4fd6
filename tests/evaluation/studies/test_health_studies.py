import json

import pytest

from laggard.evaluation.studies import c4d, guard
from laggard.evaluation.studies._fleet import assumptions, episodes
from laggard.evaluation.studies._fleet.faults import FaultCase, FaultSchedule, ScheduledFault, read_history

HOUR_S = 3600


def fault(hour, place, nature, **spec):
    return ScheduledFault(hour * HOUR_S, place, nature, FaultCase(spec, 1, place % 64), seed=1, cured_by=1)


def rows(study):
    return {row["name"]: row for row in study.document()["rows"]}


def test_closing_the_loop_wins_back_what_a_slow_gpu_and_a_hang_cost(monkeypatch):
    faults = [fault(2, 5, "lasting", kind="heat", factor=1.3), fault(5.2, 70, "broken", kind="network_hang")]
    monkeypatch.setattr(guard, "draw", lambda *_, **__: FaultSchedule(faults, days=1))
    monkeypatch.setitem(episodes._STEPS_BEFORE, False, 48)
    found = rows(guard.run(True, lambda *_: None))
    assert list(found)[:6] == ["burn_in", "sweep", "monitoring", "full", "full_with_transfers", "oracle"]
    assert found["burn_in"]["goodput"] < found["full"]["goodput"] <= found["oracle"]["goodput"] < 1
    assert found["full"]["evictions"] == 2 and found["full"]["wrong_evictions"] == 0
    assert found["full"]["recovered"] >= 0.9
    usual, alert = found["as assumed above"], found["people are fast and alert"]
    assert usual["full"] == found["full"]["goodput"] and 0 < alert["gain_points"] < usual["gain_points"]
    assert found["a restart takes 30 min"]["oracle"] < usual["oracle"]


def test_downtime_adds_up_to_the_assumed_costs(tmp_path):
    event = {
        "node_id": "a",
        "event_time": 5.2 / 24,
        "event_type": "fault_start",
        "fault_type": {"Class": "NIC"},
    }
    (tmp_path / "history.json").write_text(json.dumps([event]))
    found = rows(c4d.run(True, lambda *_: None, tmp_path / "history.json"))
    parts = ("detection", "diagnosis", "restart", "lost_work")
    expected_s = [
        assumptions.TIMEOUT_S,
        assumptions.People().hang_s,
        assumptions.Conditions().restart_s,
        0.2 * HOUR_S,
    ]
    assert [found["manual"][part] * 24 * HOUR_S for part in parts] == pytest.approx(expected_s)
    assert found["laggard"]["diagnosis"] == 0 and found["laggard"]["cut"] >= 0.3


def test_the_real_fault_history_is_read_whole(real_data):
    run = read_history(real_data / "fault-history/fault_trace.json", 1000, 1)
    assert len(run.faults) == 584 and len({one.place for one in run.faults}) == 231


@pytest.mark.parametrize("text", ["{", "[]", '[{"event_type": "fault_start"}]', "3"])
def test_a_bad_history_is_a_plain_error(cli, tmp_path, text):
    (tmp_path / "history.json").write_text(text)
    ran = cli("study", "c4d", "--history", tmp_path / "history.json")
    assert ran.status == 2 and "history.json" in ran.err
