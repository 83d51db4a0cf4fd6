import pytest

from laggard.schema.attribution import Observations, attribute, with_attribution
from laggard.schema.findings import Finding
from laggard.schema.wording import conclusion

FOR_THE_JOB = [
    {"own_error": "KeyError"},
    {"stack_differs": "save (train.py:88)"},
    {"phase": "eval"},
    {"shared_storage": "4 other nodes"},
    {"earlier_node": "n7"},
]


@pytest.mark.parametrize("symptom", ["slowdown", "hang", "crash"])
@pytest.mark.parametrize("sign", FOR_THE_JOB)
def test_a_sign_in_the_job_clears_the_node_unless_the_node_shows_something(symptom, sign):
    alone = attribute(Observations(symptom=symptom, **sign))
    assert (alone.points_at, alone.conclusive) == ("job", False)
    assert next(iter(sign.values())) in alone.reasons[0]
    for lead in ({"named_by_peers": "3 hosts"}, {"odd_counters": "idle"}, {"node_silent": True}):
        assert attribute(Observations(symptom=symptom, **sign, **lead)).points_at == "neither"
    for proof in ("hardware_error", "bad_link", "scheduler_report"):
        found = attribute(Observations(symptom=symptom, **sign, **{proof: "text"}))
        assert (found.points_at, found.conclusive) == ("machine", True)


@pytest.mark.parametrize(
    ("seen", "points_at", "conclusive"),
    [
        ({"symptom": "hang"}, "machine", False),
        ({"symptom": "hang", "node_silent": True}, "machine", True),
        ({"symptom": "hang", "first_or_last": True}, "neither", False),
        ({"symptom": "hang", "throttling": "91 C"}, "machine", False),
        ({"symptom": "crash"}, "neither", False),
        ({"symptom": "crash", "ambiguous_error": "launch failure"}, "neither", False),
        ({"symptom": "slowdown", "first_or_last": True}, "neither", False),
        ({"symptom": "slowdown", "first_or_last": True, "same_stack": True}, "machine", False),
        ({"symptom": "slowdown", "first_or_last": True, "whole_node": True}, "machine", False),
        ({"symptom": "slowdown", "first_or_last": True, "odd_counters": "low clock"}, "machine", False),
        ({"symptom": "slowdown", "first_or_last": True, "throttling": "91 C"}, "machine", True),
    ],
)
def test_without_a_sign_in_the_job(seen, points_at, conclusive):
    found = attribute(Observations(**seen))
    assert (found.points_at, found.conclusive) == (points_at, conclusive)
    assert found.reasons


@pytest.mark.parametrize(
    ("seen", "nodes", "suspects"),
    [({}, ["n1"], []), ({"first_or_last": True}, [], ["n1"]), ({"phase": "eval"}, [], [])],
)
def test_the_ranks_stay_named_whoever_is_blamed(seen, nodes, suspects):
    attribution = attribute(Observations(symptom="hang", **seen))
    finding = with_attribution(Finding(kind="rank_hang", ranks=[3], summary=""), attribution, ["n1"])
    assert (finding.ranks, finding.nodes, finding.suspects) == ([3], nodes, suspects)
    assert conclusion(finding)[1:] == attribution.reasons
