from laggard.schema.findings import Cell, Counter, Evidence, Finding, JobSummary, Series, Wait
from laggard.schema.results import RESULT_TABLES, Results


def finding(**changes):
    evidence = Evidence(
        facts=["Own time is 1.27x that of its peers in 8 steps running."],
        peers=[0, 1, 2, 3],
        peer_count=127,
        waiting=[328, 329, 330, 332],
        waiting_count=511,
        series=Series("own time", "s", [117, 118, 119], [4.0, 5.1, None], [4.0, 4.0, 4.0]),
        counters=[Counter("gpu-041/gpu3", "temperature_c", 81.0, 62.0)],
        chain=[Wait("tp-41", [328, 329], [331])],
        matrix=[Cell("gpu-041/3", "gpu-042/3", 1.9)],
        advice="Check its fans.",
    )
    values = {
        "id": "9f2c41d07be3a655",
        "incident": "9f2c41d07be3a655",
        "revision": 3,
        "job": "llm",
        "kind": "rank_slow",
        "cause": "thermal",
        "nodes": ["gpu-041"],
        "ranks": [331],
        "devices": ["gpu-041/gpu3"],
        "first_step": 118,
        "detected_step": 124,
        "started_at": "2026-03-02T03:12:40Z",
        "updated_at": "2026-03-02T03:41:02Z",
        "factor": 1.27,
        "job_slowdown": 1.21,
        "gpu_hours_lost": 42.0,
        "confidence": 0.998,
        "action": "restart_now",
        "summary": "GPU 3 of gpu-041 computes 1.27x longer than its 127 peers.",
        "evidence": evidence,
    }
    return Finding(**values | changes)


def job(**changes):
    values = {"job": "llm", "attempt": 0, "verdict": "degraded", "ranks": 512, "nodes": 64, "steps": 400}
    return JobSummary(**values | changes)


def step_times(steps, duration_ns=5, job="llm"):
    rows = {"job": job, "step": steps, "duration_ns": duration_ns, "end_ns": 1_772_421_160_000_000_001}
    return "step_times", RESULT_TABLES["step_times"].frame(rows)


def results():
    return Results([job()], [finding()], [step_times([1, 2])])
