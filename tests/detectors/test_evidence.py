"""Evidence is cut to a readable size without losing what it is there to show."""

from laggard.detectors.failures.wait_chains import Chains
from laggard.detectors.finding_log import FindingLog
from laggard.schema.findings import Evidence, Finding, Series, Wait


def test_a_series_keeps_its_onset_however_long_the_finding_lasts():
    log = FindingLog("llm", 0)
    for now in range(110, 5000, 7):
        steps = list(range(now - 64, now))
        series = Series("own time", "s", steps, [float(step) for step in steps], [1.0] * 64)
        found = Finding(kind="rank_slow", summary="", first_step=100, evidence=Evidence(series=series))
        log.post("slow", found, None)
    kept = log.open["slow"].evidence.series
    assert kept.steps[:70] == list(range(46, 116)) and kept.steps[-64:] == steps
    assert kept.values == kept.steps == sorted(set(kept.steps)) and len(kept.peers) == len(kept.steps) < 200
    assert max(after - before for before, after in zip(kept.steps, kept.steps[1:], strict=False)) < 250


def test_a_series_keeps_the_slow_steps_that_its_detector_has_forgotten():
    log = FindingLog("llm", 0)
    for steps, values in (([1, 2, 3], [1.0, 6.0, 6.0]), ([2, 3, 4], [None, None, 1.0])):
        evidence = Evidence(series=Series("time per byte", "x", steps, values, [1.0] * 3))
        log.post("slow", Finding(kind="network_slow", summary="", first_step=2, evidence=evidence), None)
    assert log.open["slow"].evidence.series.values == [1, 6, 6, 1]


def test_a_wait_chain_keeps_the_culprit_of_a_large_group():
    (link,) = Chains(links=[Wait("dp", [2000], list(range(1000)))]).leading_to([900])
    assert 900 in link.waits_for and len(link.waits_for) < 100
