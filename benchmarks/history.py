"""What a server's routine work costs, with and without a long history beside 200 running jobs.

python -m benchmarks.history [OLD_FINDINGS...]

Each old finding is still open, as those of dead jobs are, and has a job of its own with 8 placements and
1,000 step times. The figures are the least CPU time of seven calls, in milliseconds.
"""

import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import polars as pl

from laggard.schema.findings import Series, timestamp
from laggard.schema.results import RESULT_TABLES, Results
from laggard.service.context import Service
from laggard.service.http import dashboard, metrics
from laggard.service.server.silence import check_silence
from laggard.store import Store, stream
from tests.store.samples import finding, job

RUNNING, SLOW, OLD_STEPS = [f"running{n}" for n in range(200)], 5, 1000


def add_jobs(store, names, with_findings, updated_at):
    series = Series("own time", "s", list(range(64)), [4.123456] * 64, [4.012345] * 64)
    evidence = replace(finding().evidence, series=series)
    findings = [
        finding(id=name, incident=name, job=name, updated_at=updated_at, evidence=evidence, action="watch")
        for name in names[:with_findings]
    ]
    places = pl.DataFrame({"job": names}).join(pl.DataFrame({"rank": range(8)}), how="cross")
    places = places.with_columns(node=pl.format("n{}", pl.int_range(pl.len()) // 4 % 400))
    frames = [("placements", RESULT_TABLES["placements"].frame(places))]
    store.write(Results([job(job=name) for name in names], findings, frames))


def costs(path, old):
    with Store.open(path) as store:
        add_jobs(store, [f"old{n}" for n in range(old)], old, "2026-03-02T03:41:02Z")
        store.execute(
            "INSERT INTO step_times BY NAME SELECT job, attempt, step FROM jobs, range(?) t(step)",
            [OLD_STEPS],
        )
        for table in ("jobs", "findings", "step_times"):
            store.execute(f"UPDATE {table} SET stored_at = stored_at - INTERVAL 2 DAY")
        add_jobs(store, RUNNING, SLOW, timestamp(time.time_ns()))
        stream.write_heard(store, RUNNING, time.time())
        store.execute("CHECKPOINT")
        service, steps = Service(store, examine=lambda nodelist: None), iter(range(10**6))
        service.status.report_lag([0], {})
        service.health.tick()

        def store_turns():
            rows = pl.DataFrame({"job": RUNNING[:8], "step": next(steps)})
            frames = [("step_times", RESULT_TABLES["step_times"].frame(rows))]
            service.write(Results([job(job=name) for name in RUNNING[:8]], [], frames))

        work = {
            "/metrics": lambda: metrics.metrics(service),
            "the overview": lambda: dashboard.view(service, "overview"),
            "the silence check": lambda: check_silence(service, time.time(), time.time()),
            "the policy's tick": service.health.tick,
            "storing results": store_turns,
        }
        return {name: min(cpu_ms(call) for _ in range(7)) for name, call in work.items()}


def cpu_ms(call):
    start = time.process_time()
    call()
    return (time.process_time() - start) * 1000


def main(sizes):
    with tempfile.TemporaryDirectory() as scratch:
        measured = {old: costs(Path(scratch, f"{old}.duckdb"), old) for old in sizes}
    print(f"{'old findings':20}", *(f"{old:>16,}" for old in sizes))
    for name, base_ms in measured[sizes[0]].items():
        print(f"{name:20}", *(f"{one[name]:8.1f} ({one[name] / base_ms:4.1f}x)" for one in measured.values()))


if __name__ == "__main__":
    main(list(map(int, sys.argv[1:])) or [100, 5000, 50_000])
