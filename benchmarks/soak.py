"""Kills the server, two workers and the broker with SIGKILL, at random, while jobs come and go.

python -m benchmarks.soak [KILLS] [JOBS_AT_ONCE] [SEED]

At the end each job must have the findings that its rows give with no broker and no crash, and no action may
have been taken twice. It exits 1 if not. The default 100 kills take up to 30 minutes, and SIGTERM
goes to the checks early.
"""

import json
import random
import re
import shutil
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import ExitStack
from pathlib import Path

import laggard
from benchmarks.small_jobs import NAME, Job, StandInSlurm, Template, to_kafka, write_config
from laggard.pipeline import Pipeline
from laggard.schema.errors import LaggardError
from laggard.schema.records import findings_frame, latest_revisions
from laggard.schema.results import Results
from laggard.service.client import Client
from laggard.service.tasks import stop_on_signal
from scripts.kafka.broker import LocalBroker
from tests.service.live import Site, comparable

STEPS, LONGEST_PAUSE_S, PATIENCE_S = 70, 3, 900
VICTIMS = {"serve": 30, "worker 1": 29, "worker 2": 29, "broker": 12}
FAULTS = [
    None,
    {"kind": "heat", "factor": 1.4, "start": 25},
    {"kind": "node_down", "start": 40},
    {"kind": "gpu", "factor": 1.5, "start": 20, "end": 45},
    {"kind": "crash", "hardware": True, "start": 50},
    {"kind": "pause", "seconds": 12, "start": 30},
    {"kind": "rank_hang", "start": 35},
    {"kind": "crash", "start": 45},
]
# Whether a hot GPU's node is drained depends on when the policy looks.
DRAINED, MAY_BE_DRAINED, HANGS = (FAULTS[2], FAULTS[4]), FAULTS[1], (FAULTS[2], FAULTS[6])
# Nothing may hold back a drain: the faults are far more than a real cluster has, and their times repeat.
POLICY = {
    "max_evidence_age_s": 86_400,
    "shared_nodes": 10**6,
    "restart.allowed": True,
    **{f"caps.{cap}": 10**6 for cap in ("drains_per_hour", "nodes_out", "breaker_nodes_per_hour")},
}


def lasting(findings, job):
    """Without what comes from the job's name. A crash's revision tells which events had come at the time."""
    rows = (
        row | {"revision": 0} if row["kind"] == "rank_crash" else row for row in comparable(findings).values()
    )
    kept = ({key: value for key, value in row.items() if key not in ("id", "incident")} for row in rows)
    return Counter(json.dumps(row, sort_keys=True).replace(job, NAME) for row in kept)


def undisturbed(template):
    pipeline, results = Pipeline(), Results()
    for batches in template.shipped:
        for batch in batches:
            pipeline.feed(batch)
        results.extend(pipeline.flush())
    results.extend(pipeline.finish())
    return lasting(findings_frame(latest_revisions(results.findings)).to_dicts(), NAME), results.jobs[-1]


class Cluster:
    def __init__(self, kafka, site):
        self._kafka, self._site = kafka, site
        self.running = {name: site.start(name.split()[0]) for name in VICTIMS if name != "broker"}
        self.started, self.exits = list(self.running.values()), 0

    def kill_and_restart(self, victim):
        if victim == "broker":
            self._kafka.kill()
            self._kafka.start()
        else:
            self.running[victim].kill()
            self._start(victim)

    def revive(self):
        """As systemd would."""
        for command, process in self.running.items():
            if process.popen.poll() is not None:
                self.exits += 1
                print(f"{command} exited by itself: {process.log.strip().splitlines()[-1:]}", flush=True)
                self._start(command)

    def _start(self, command):
        self.running[command] = self._site.start(command.split()[0])
        self.started.append(self.running[command])

    def is_at_work(self, name):
        return name == "broker" or "reading partitions" in self.running[name].log

    def rows_judged(self):
        if not (serving := re.search(r"serving .* at (http://\S+)", self.running["serve"].log)):
            return 0
        try:
            return Client(serving[1]).get("/v1/findings", limit=0)["input"]["rows"]
        except LaggardError:
            return 0


def disturb(cluster, traffic, kills, rng, stop):
    """A kill proves little unless its victim is at work, and results have come since the kill before."""
    victims, judged = Counter(), 0
    for number in range(1, kills + 1):
        [victim], deadline = rng.choices(list(VICTIMS), list(VICTIMS.values())), time.monotonic() + PATIENCE_S
        while not (stop.is_set() or (cluster.is_at_work(victim) and cluster.rows_judged() > judged)):
            assert time.monotonic() < deadline, "the cluster has stopped making progress"
            cluster.revive()
            time.sleep(0.5)
        if stop.wait(rng.uniform(0, LONGEST_PAUSE_S)):
            break
        judged = cluster.rows_judged()
        cluster.kill_and_restart(victim)
        victims[victim.split()[0]] += 1
        at_s = time.time() - traffic.began_s
        print(
            f"{at_s:5.0f} s: kill {number}, {victim}; {judged:,} of {traffic.rows:,} rows judged", flush=True
        )
    return victims


def settle(cluster, traffic, site):
    """Lets the jobs end, the workers catch up and the policy act."""
    traffic.last_start_s = time.time() - traffic.began_s
    traffic.join()
    deadline = time.monotonic() + PATIENCE_S
    while cluster.rows_judged() < traffic.rows and time.monotonic() < deadline:
        cluster.revive()
        time.sleep(2)
    time.sleep(site.config.service.ended_grace_s + 2 * site.config.policy.tick_s)
    for process in cluster.running.values():
        process.stop()
    assert site.start("serve", "--until-idle", 0).popen.wait(PATIENCE_S) == 0


def verdict(stored, jobs, actions, rows):
    """The problems, by their kind."""
    expected = {template: undisturbed(template) for template in {job.template for job in jobs}}
    by_job = defaultdict(list)
    for finding in stored.findings.to_dicts():
        by_job[finding["job"]].append(finding)
    summaries = {row["job"]: (row["attempt"], row["steps"], row["verdict"]) for row in stored.jobs.to_dicts()}
    problems = {kind: [] for kind in ("lost", "doubled or false", "jobs that differ")}
    for job in jobs:
        own = by_job.pop(job.name, [])
        (wanted, summary), found = expected[job.template], lasting(own, job.name)
        if job.template.fault in HANGS:  # A stall that became a hang must have kept its id.
            problems["doubled or false"] += [one for one in own if one["status"] == "withdrawn"]
        problems["lost"] += [(job.name, one) for one in (wanted - found).elements()]
        problems["doubled or false"] += [(job.name, one) for one in (found - wanted).elements()]
        if summaries.get(job.name) != (summary.attempt, summary.steps, summary.verdict):
            problems["jobs that differ"].append((job.name, summaries.get(job.name)))
    problems["doubled or false"] += [one for findings in by_job.values() for one in findings]
    taken = Counter((kind, name) for kind, name, _ in actions)
    drained = {name for kind, name in taken if kind == "drain"}
    dead = {f"{job.name}-1" for job in jobs if job.template.fault in DRAINED}
    hot = {f"{job.name}-1" for job in jobs if job.template.fault == MAY_BE_DRAINED}
    return problems | {
        "actions repeated": [action for action, count in taken.items() if count > 1],
        "drains missed": sorted(dead - drained),
        "wrong drains": sorted(drained - dead - hot),
        "drains undone": [name for kind, name in taken if kind == "resume"],
        "row counts that differ": [(stored.input.rows, rows)] * (stored.input.rows != rows),
    }


def main(kills=100, at_once=20, seed=0):
    rng = random.Random(seed)
    templates = [Template(number, STEPS, fault, timeout_s=40) for number, fault in enumerate(FAULTS)]
    every_s = STEPS / at_once
    jobs = [Job(n, rng.choice(templates), n * every_s) for n in range(int((kills + 1) * 60 / every_s))]
    scratch = Path(tempfile.mkdtemp(prefix="laggard-soak-"))
    with ExitStack() as stack:
        # A broker that was killed must not be refused as a double of itself for long.
        settings = {"broker.session.timeout.ms": 3000, "broker.heartbeat.interval.ms": 300}
        settings["group.min.session.timeout.ms"] = 1000
        kafka, slurm = (
            LocalBroker(scratch / "kafka", settings=settings),
            StandInSlurm(scratch / "slurm", jobs),
        )
        kafka.start()
        stack.callback(kafka.kill)
        site = stack.enter_context(Site(kafka.address, scratch))
        policy = slurm.policy | POLICY | {"restart.command": [str(slurm.program), "restart", "{job}"]}
        write_config(
            site, policy=policy, kafka={"session_timeout_s": 4, "snapshot_every_s": 5, "retry_s": 300}
        )
        with to_kafka(site, jobs) as traffic:
            cluster = Cluster(kafka, site)
            traffic.start()
            with stop_on_signal() as stop:
                victims = disturb(cluster, traffic, kills, rng, stop)
            settle(cluster, traffic, site)
    ran, stored = [job for job in jobs if job.name in traffic.begun], laggard.open_results(site.db)
    actions = slurm.actions()
    print(f"{dict(victims)} killed in {(time.time() - traffic.began_s) / 60:.0f} min; {cluster.exits} exited")
    print(f"{len(ran):,} jobs, {traffic.rows:,} rows, {stored.findings.height:,} findings")
    print(f"Actions: {dict(Counter(kind for kind, _, _ in actions))}")
    problems = verdict(stored, ran, actions, traffic.rows)
    problems["errors in the logs"] = [
        line for process in cluster.started for line in process.log.splitlines() if " ERROR " in line
    ]
    for kind, found in problems.items():
        print(f"{kind}: {len(found)}", *found[:4], sep="\n    ")
    if any(problems.values()):
        sys.exit(f"The logs and the database are in {scratch}")
    shutil.rmtree(scratch)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
