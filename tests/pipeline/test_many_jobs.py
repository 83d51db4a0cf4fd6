"""A replay of several jobs gives the same in other processes as in its own."""

import joblib
import pytest

import laggard
from laggard.api import replay_jobs
from laggard.ingest import read_logs
from laggard.schema.prefetch import prefetched


def test_jobs_replay_alike_on_several_cores(tmp_path, monkeypatch):
    jobs = [{"name": name, "nodes": nodes} for name, nodes in (("a", 4), ("b", 6), ("c", 4))]
    faults = [{"kind": "gpu", "node": 1, "gpu": 2, "factor": 1.5, "start": 15}]
    scenario = {"steps": 30, "cluster": {"nodes": 14}, "jobs": jobs, "faults": faults}
    laggard.simulate(scenario | {"telemetry": {"repeated": 0.01}}, tmp_path)
    alone, sent, send = laggard.replay(tmp_path), [], replay_jobs._in_processes

    def spy(jobs, *others):
        sent.extend(job.attempts[0].job for job in jobs)
        return send(jobs, *others)

    with read_logs([tmp_path]) as logs:
        monkeypatch.setattr(replay_jobs, "_MOST_SENT_ROWS", logs.jobs[1].rows - 1)
    monkeypatch.setattr(replay_jobs, "_WORTH_PROCESSES_S", 0)
    monkeypatch.setattr(replay_jobs, "_in_processes", spy)
    monkeypatch.setattr(replay_jobs.os, "cpu_count", lambda: 2)
    monkeypatch.setattr(joblib, "cpu_count", lambda: 2)
    shared = laggard.replay(tmp_path)
    assert sent == ["a", "c"] and alone.findings.filter(kind="rank_slow")["job"].to_list() == ["a"]
    assert shared.input == alone.input
    for name in ("jobs", "findings", "rank_windows", "traffic"):
        assert getattr(shared, name).equals(getattr(alone, name)), name


def test_an_error_in_the_thread_that_reads_ahead_comes_after_the_items_before_it():
    items = prefetched(1 / number for number in (1, 2, 0, 4))
    assert [next(items), next(items)] == [1, 0.5]
    with pytest.raises(ZeroDivisionError):
        next(items)
