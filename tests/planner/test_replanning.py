"""When the server plans again: the pure decision."""

import numpy as np
import pytest

from laggard.planner.replanning import Lead, came_into_force, decide
from laggard.schema.config.policy import Replans
from laggard.schema.replans import ReplanState

CONFIG = Replans()
LINK = "leaf0>spine1"


def requests(leads_at, seconds, acts=True):
    """By time, with a tick every ten seconds. `leads_at` gets the time and what the plan in force avoids."""
    state, found, avoided = ReplanState(), {}, {}
    for now_s in range(0, seconds, 10):
        state, request = decide(state, leads_at(now_s, avoided), ["0:llm"], CONFIG, now_s)
        if request:
            found[now_s] = request
        if request and acts:
            state, avoided = came_into_force(state, "plan", request.findings, 1), request.avoided
    return found


def slow(share=0.3):
    return {"finding": Lead("llm", share, [LINK], slowed=True)}


def test_a_link_is_avoided_once_its_finding_stands_and_taken_back_when_it_heals():
    watched = requests(lambda now_s, _: slow() if now_s < 300 else {}, 4000, acts=False)
    assert {at: one.reason for at, one in watched.items()} == {
        20: f"Slow: {LINK}.",
        320: f"Back in use: {LINK}.",
    }
    # Once traffic has left the link, the end of the finding proves nothing.
    assert list(requests(lambda now_s, _: slow() if now_s < 300 else {}, 4000)) == [20, 2100]
    assert not requests(lambda now_s, _: slow() if now_s < 20 else {}, 4000)
    assert list(requests(lambda *_: slow(0), 100)) == [0]


def test_a_link_that_never_heals_is_tried_ever_more_seldom():
    found = requests(lambda _, avoided: {} if avoided else slow(), 86_400)
    waits = np.diff([at for at, one in found.items() if not one.avoided])
    assert len(found) <= 12 and len(waits) >= 3 and (waits[1:] > 1.9 * waits[:-1]).all()


def test_a_factor_that_drifts_makes_no_plan_and_one_that_doubles_does():
    def leads_at(now_s, _):
        return slow((0.4 if now_s < 500 else 0.15) * (1 + 0.15 * np.sin(now_s)))

    assert list(requests(leads_at, 1000)) == [20, 500]


@pytest.mark.parametrize(("period_s", "acts"), [(200, True), (200, False), (900, False), (2000, True)])
def test_a_link_that_flaps_at_any_period_makes_few_plans(period_s, acts):
    def leads_at(now_s, _):
        return {str(now_s // period_s): Lead("llm", 0.3, [LINK])} if now_s // period_s % 2 else {}

    found = requests(leads_at, 4 * 3600, acts)
    assert len(found) <= 5 and (np.diff(list(found)) >= CONFIG.min_interval_s).all()


def test_trials_avoid_ever_more_suspects_and_come_to_an_end():
    found = requests(lambda now_s, _: {"vague": Lead("llm", 0.3, tried=[f"cable{now_s}"])}, 3000)
    assert [len(one.avoided) for one in found.values()] == [1, 2, 3, 4]
    assert len(requests(lambda *_: {"vague": Lead("llm", 0.3, tried=["the same"])}, 3000)) == 1
    assert not requests(lambda *_: {"vague": Lead("llm", 0.3)}, 3000)


def test_a_job_that_starts_while_a_link_is_avoided_gets_paths_too():
    state, _ = decide(ReplanState(), slow(0), ["0:llm", "0:other"], CONFIG, 0)
    assert decide(state, slow(0), ["0:llm"], CONFIG, 100)[1] is None
    assert decide(state, slow(0), ["0:llm", "1:other"], CONFIG, 100)[1].avoided == {LINK: 0}


def test_a_finding_that_follows_its_connection_from_link_to_link_is_not_chased():
    def leads_at(slowed):
        return lambda now_s, _: {"finding": Lead("llm", 0.3, [f"leaf0>spine{now_s // 100}"], slowed)}

    assert len(requests(leads_at(False), 3000)) == 1
    assert [len(one.avoided) for one in requests(leads_at(True), 3000).values()] == [1, 2, 3, 4, 5]
