"""The real loop and store, with a clock and a scheduler that the test controls."""

import json
import sys
import time
from dataclasses import asdict, replace

import polars as pl

from laggard.health.schedulers.base import DirectScheduler, SchedulerError
from laggard.schema.config.policy import PolicyConfig
from laggard.schema.findings import Finding, JobSummary, timestamp
from laggard.schema.node_health import Machine, Measurement, Order
from laggard.schema.results import RESULT_TABLES, Results
from laggard.service.node_health.loop import HealthLoop
from laggard.store import Store, health

NODES = [f"n{number}" for number in range(64)]
FOR_EVER = [sys.executable, "-S", "-c", "import time; time.sleep(300)"]


class Cluster(DirectScheduler):
    """Only the writes are a stand-in: whether to write is decided by the real base class."""

    def __init__(self):
        self.nodes = {name: Machine(idle=True) for name in NODES}
        self.writes, self.down = [], False

    def machines(self):
        if self.down:
            raise SchedulerError("no answer")
        return dict(self.nodes)

    def set(self, name, **fields):
        self.nodes[name] = replace(self.nodes[name], **fields)

    def _drain(self, name, reason):
        self.writes.append(("drain", name))
        self.set(name, drain="ours", reason=reason)

    def _resume(self, name, machine):
        if machine.drain == "ours":
            self.writes.append(("resume", name))
            self.set(name, drain="none", reason="")


def finding(now_s, nodes, *, age_s=0, lasted_s=120, job="train", attempt=0, **fields):
    """By default a slow GPU that calls for a restart, and has been known for long enough to act on."""
    began, updated = (timestamp(round((now_s - back_s) * 1e9)) for back_s in (age_s + lasted_s, age_s))
    defaults = {
        "id": f"{job}-{attempt}-{'-'.join(nodes)}-{began}",
        "kind": "rank_slow",
        "cause": "thermal",
        "ranks": [8],
        "action": "restart_now",
        "job_slowdown": 1.3,
        "confidence": 0.99,
        "summary": "It is slow.",
    }
    times = {"started_at": began, "detected_at": began, "updated_at": updated}
    return Finding(job=job, attempt=attempt, nodes=list(nodes), **times, **defaults | fields)


def summary(job="train", attempt=0):
    return JobSummary(job=job, attempt=attempt, verdict="degraded", ranks=512, nodes=64, steps=100)


def measurements(nodes, slow=None):
    """A sweep of these nodes, in which the GPU of `slow` has half the speed."""
    rows = [Measurement("matmul", "H100", (name,), "gpu0", 250 if name == slow else 500) for name in nodes]
    pairs = [(one, other) for one in nodes for other in nodes if one < other]
    return rows + [Measurement("collective", "H100", pair, "gpu0", 390) for pair in pairs]


class Bench:
    def __init__(self, folder, cluster, **policy):
        self.folder, self.cluster, self.now_s = folder, cluster, float(int(time.time()))
        sweep = {"command": ["cat", str(folder / "sweep.json")]} | policy.pop("sweep", {})
        self.policy = PolicyConfig(**{"mode": "act", "sweep": sweep} | policy)
        self.store = Store.open(folder / "laggard.duckdb")
        self.restart_server()

    def restart_server(self):
        self.loop = HealthLoop(self.store, self.policy, lambda: self.now_s)

    def report(self, *nodes, uuid=None, **fields):
        found = finding(self.now_s, nodes, **fields)
        place = {"job": found.job, "attempt": found.attempt, "rank": 8, "gpu_uuid": uuid}
        frames = [pl.DataFrame([place | {"node": name}]) for name in nodes if uuid]
        placements = [("placements", RESULT_TABLES["placements"].frame(frame)) for frame in frames]
        self.store.write(Results([summary(found.job, found.attempt)], [found], placements))
        return found

    def sweeps_show(self, node, slow=False):
        rows = measurements([node, "n0", "n1"], node if slow else None)
        document = {"format": 1, "measurements": [asdict(row) for row in rows]}
        (self.folder / "sweep.json").write_text(json.dumps(document))

    def tick(self, after_s=0):
        self.now_s += after_s
        self.loop.tick()

    def until(self, reached):
        """For commands, which take real time."""
        deadline_s = time.monotonic() + 60
        while not reached():
            assert time.monotonic() < deadline_s, health.log_entries(self.store)
            self.tick()
            time.sleep(0.01)

    def say(self, verb, node="", **fields):
        return self.loop.apply_order(Order(verb, "ada", "because", node, **fields))

    @property
    def fleet(self):
        return health.load_fleet(self.store)

    def node(self, name):
        return health.overview(self.store, name).nodes[0]

    def out(self):
        return sorted(node.name for node in self.fleet.nodes.values() if node.out)

    def events(self, node=None):
        return [entry.event for entry in health.log_entries(self.store, node)]

    def reasons(self, node=None):
        return "\n".join(entry.reason for entry in health.log_entries(self.store, node))

    def close(self):
        self.loop._commands.stop_all_but(())
        self.store.close()
