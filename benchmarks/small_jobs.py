"""The traffic of many 8-rank jobs with 1 s steps, for `many_jobs` and `soak`.

A few jobs are emulated, on two nodes of four GPUs, with every step timed and a heartbeat each second. Their
rows pass through the agent's pacing, and are then copied under other names, which costs little while sending.
"""

import json
import math
import os
import threading
import time
from collections import defaultdict
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from laggard.kafka.sender import Sender, home_partition
from laggard.kafka.telemetry import arrow_parts, headers_for
from laggard.schema.config import load_config
from laggard.schema.tables import Batch
from laggard.service.agent.pacing import Shipment
from laggard.sim import Emulation, load_scenario

NAME, GPUS, TICKS_PER_S = "job00000", 4, 10
TABLES = ["ranks", "groups", "events", "steps", "collectives", "progress", "stacks", "gpus", "nics"]

# Stands in for Slurm's, and notes the time of each change.
_SCONTROL = r"""#!/bin/sh
cd "$(dirname "$0")/nodes" || exit
case "$*" in
*"show nodes") cat ./* ;;
update*DRAIN*) node=${2#NodeName=}
  printf 'NodeName=%s\n   State=ALLOCATED+DRAIN\n   Reason=laggard: drained\n' "$node" >"../$node.new"
  mv "../$node.new" "$node"; echo "drain $node $(date +%s.%N)" >>../actions ;;
update*) echo "resume ${2#NodeName=} $(date +%s.%N)" >>../actions ;;
restart*) echo "restart $2 $(date +%s.%N)" >>../actions ;;
esac
"""


class Template:
    def __init__(self, seed, seconds, fault=None, timeout_s=600):
        """A fault is on the second node, and its `start` is a step."""
        self.fault, self.kind, epoch_ns = fault, fault and fault["kind"], time.time_ns()
        scenario = {
            "seed": seed,
            "steps": seconds,
            "cluster": {"nodes": 2, "gpus_per_node": GPUS},
            "jobs": [{"name": NAME, "parameters_b": 3, "microbatches": 19, "timeout_s": timeout_s}],
            "telemetry": {"tables": TABLES, "heartbeat_s": 1, "counters_s": 5, "clock_offset_s": 0},
            "faults": [fault | {"node": 1}] if fault else [],
        }
        emulation, written = Emulation(load_scenario(scenario), epoch_ns), []
        names = {node: f"{NAME}-{number}" for number, node in enumerate(emulation.nodes)}
        for batch in emulation.batches(every_s=1):
            rows = batch.rows
            if "node" in rows.columns:
                rows = rows.with_columns(pl.col("node").replace(names))
            node = (
                rows["rank"].fill_null(0) // GPUS
                if "rank" in rows.columns
                else rows["node"].str.tail(1).cast(int)
            )
            second = int(emulation.now_s - 1e-6)
            written += [(second, n, Batch(batch.table, rows.filter(node == n))) for n in node.unique()]
        steps = pl.concat(batch.rows for _, _, batch in written if batch.table == "steps")
        self.step_s, self.died_s = (steps["end_ns"] - steps["start_ns"]).median() / 1e9, None
        if self.kind == "node_down":
            last = max(second for second, node, _ in written if node == 1)
            beats = (b.rows["time_ns"].max() for _, node, b in written if node == 1 and b.table == "progress")
            self.died_s = (max(beats) - epoch_ns) / 1e9  # At the earliest.
            written = [one for one in written if one[:2] != (last, 1)]  # Its last second dies with it.
        self.written = [[[], []] for _ in range(written[-1][0] + 1)]
        """By second and node."""
        for second, node, batch in written:
            self.written[second][node].append(batch)

    @cached_property
    def shipped(self):
        """By second, what the two agents send."""
        shipments, shipped = [Shipment(), Shipment()], []
        for second, by_node in enumerate(self.written):
            shipped.append([])
            for shipment, batches in zip(shipments, by_node, strict=True):
                shipment.add(batches, second)
                if shipment.is_due(second) or second == len(self.written) - 1:
                    shipped[-1] += shipment.take(second)
        return shipped

    @cached_property
    def messages(self):
        return [
            [(b.table, value, b.rows.height) for b in batches for value in arrow_parts(b.rows, 1 << 19)]
            for batches in self.shipped
        ]

    @cached_property
    def lines(self):
        """By second, what is appended to the recorder's files: one for each rank and table."""
        return [
            [
                (f"{batch.table}-{rank}.jsonl", _json_lines(rows), rows.height)
                for batch in (*first, *second)
                if "rank" in batch.rows.columns
                for (rank,), rows in batch.rows.partition_by("rank", as_dict=True).items()
            ]
            for first, second in self.written
        ]


def _json_lines(rows):
    given = ({name: value for name, value in row.items() if value is not None} for row in rows.to_dicts())
    return "".join(f"{json.dumps(row)}\n" for row in given).encode()


@dataclass
class Job:
    number: int
    template: Template
    start_s: float

    @property
    def name(self):
        return f"job{self.number:05}"


class Traffic(threading.Thread):
    """Plays the jobs in real time. `deliver` takes a job's name, a table or a file, and bytes."""

    def __init__(self, jobs, form, deliver):
        super().__init__(daemon=True)
        self._ticks, self._deliver = defaultdict(list), deliver
        self.rows = self.pieces = 0
        self.began_s, self.stop = time.time(), threading.Event()
        self.begun, self.last_start_s = set(), math.inf
        """The jobs that have begun, and the time after which no more do."""
        self._longest_s = 1 + max(len(job.template.written) for job in jobs)
        for job in jobs:
            for second, pieces in enumerate(getattr(job.template, form), 1):
                self._ticks[round((job.start_s + second) * TICKS_PER_S)].append((job, pieces))

    def run(self):
        self.began_s = time.time()
        for tick in sorted(self._ticks):
            if tick / TICKS_PER_S > self.last_start_s + self._longest_s:
                return
            if self.stop.wait(self.began_s + tick / TICKS_PER_S - time.time()):
                return
            for job, pieces in self._ticks[tick]:
                if (name := job.name) not in self.begun and job.start_s > self.last_start_s:
                    continue
                self.begun.add(name)
                for place, data, rows in pieces:
                    self._deliver(name, place, data.replace(NAME.encode(), name.encode()))
                    self.rows, self.pieces = self.rows + rows, self.pieces + 1


@contextmanager
def to_kafka(site, jobs):
    topic = site.broker.topics().telemetry
    with closing(Sender(site.broker)) as sender:

        def send(job, table, value):
            key = job.encode()
            sender.send(topic, home_partition(key, topic.partitions), key, value, headers_for(table))

        yield Traffic(jobs, "messages", send)
        sender.flush()


@contextmanager
def to_folder(folder, jobs):
    def append(job, name, lines):
        file = os.open(f"{folder}/{job}/{name}", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.write(file, lines)
        os.close(file)

    for job in jobs:
        (folder / job.name).mkdir(parents=True)
    yield Traffic(jobs, "lines", append)


class StandInSlurm:
    def __init__(self, folder, jobs):
        self._actions, self.program = folder / "actions", folder / "scontrol"
        (folder / "nodes").mkdir(parents=True)
        self._actions.touch()
        self.program.write_text(_SCONTROL)
        self.program.chmod(0o755)
        states = {f"{job.name}-{node}": "ALLOCATED" for job in jobs for node in (0, 1)}
        for node, state in (states | {"spare-0": "IDLE", "spare-1": "IDLE"}).items():
            (folder / "nodes" / node).write_text(f"NodeName={node}\n   State={state}\n")

    @property
    def policy(self):
        return {"mode": "act", "scheduler": "slurm", "scheduler_command": [str(self.program)]}

    def actions(self):
        """Each one's kind, its node or job, and its time."""
        lines = map(str.split, self._actions.read_text().splitlines())
        return [(kind, name, float(time_s)) for kind, name, time_s in lines]


def write_config(site, **sections):
    """Everything else has its default, unlike in the tests."""
    lines = (
        f"{name}.{key} = {json.dumps(value)}"
        for name, keys in sections.items()
        for key, value in keys.items()
    )
    site.config_file.write_text("\n".join(lines))
    site.config = load_config(site.config_file)
