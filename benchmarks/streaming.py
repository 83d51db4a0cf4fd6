"""Streams one large job through a real broker, in the messages that its agents would send.

python -m benchmarks.streaming [headroom] [latency] [scaling] [--ranks N] [--steps N] [--every-second]

Steps take 5 s. When one ends, each node sends its 8 ranks' steps, collectives (20 rows per rank) and newest
heartbeats (2 groups per rank), and a sample of its GPUs and NICs. With `--every-second`, it sends the
collectives and all heartbeats each second. Every message is a produce request of its own, as from a separate
producer.
"""

import argparse
import os
import socket
import struct
import tempfile
import threading
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import polars as pl
from kafka.record.default_records import DefaultRecordBatchBuilder

from laggard.kafka.broker import held_offsets
from laggard.kafka.results import Received
from laggard.kafka.sender import home_partition
from laggard.kafka.telemetry import arrow_parts, headers_for, read_arrow
from laggard.schema.tables import Batch
from laggard.service.client import Client
from scripts.kafka.broker import LocalBroker
from tests.service.live import Site, report, until

GPUS, STEP_S, OPS_PER_SECOND = 8, 5, 4
SECOND = 10**9
END_OF_STREAM = b"\xff\xff\xff\xff" + bytes(4)
LIVE_STEPS = 21
FIRST_FAULT = 12
JOBS = ("hot", "stuck")  # Of two partitions, each has its own.


class Job:
    """From FIRST_FAULT on, one more rank slows in each step, so that each step brings a new finding."""

    def __init__(self, site, name, ranks, backlog, every_second):
        self.site, self.name, self.ranks = site, name, ranks
        self.backlog, self.every_second = backlog, every_second
        self.rank, self.rng = np.arange(ranks), np.random.default_rng(0)
        self.node = pl.Series([f"gpu-{rank // GPUS:04}" for rank in self.rank])
        self.groups = {
            "tp": pl.Series([f"tp{rank // GPUS}" for rank in self.rank]),
            "dp": pl.Series([f"dp{rank % GPUS}" for rank in self.rank]),
        }
        self.epoch_ns, self.rows, self.messages = time.time_ns(), 0, 0

    def layout(self):
        placed = self.frame("ranks", node=self.node, gpu=self.rank % GPUS)
        members = [self.frame("groups", group=names, kind=kind) for kind, names in self.groups.items()]
        starts = self.frame("events", time_ns=self.epoch_ns, event="started", world_size=self.ranks)
        tables = {"events": [starts], "ranks": [placed], "groups": members}
        return b"".join(self.requests(table, frames) for table, frames in tables.items())

    def seconds(self, step):
        """For each second of the step, the bytes to write to the broker."""
        own_s = self.rng.normal(3.0, 0.03, self.ranks)
        own_s[np.arange(max(0, step - FIRST_FAULT + 1)) * 67 + 5] *= 1.4
        own_ns = (own_s * SECOND).astype(np.int64)
        start_ns, op_ns = self.epoch_ns + step * STEP_S * SECOND, SECOND // OPS_PER_SECOND
        wait_ns = (STEP_S * SECOND - own_ns) // (STEP_S * OPS_PER_SECOND)
        operations = []
        for second in range(STEP_S):
            now_ns, done = start_ns + (second + 1) * SECOND, (step * STEP_S + second + 1) * OPS_PER_SECOND
            for op in reversed(range(OPS_PER_SECOND)):
                end_ns = now_ns - op * op_ns
                times = {"start_ns": end_ns - wait_ns, "end_ns": end_ns, "duration_ns": wait_ns}
                what = {"group": self.groups["tp" if op else "dp"], "op": "all_reduce", "bytes": 1 << 28}
                operations.append(self.frame("collectives", seq=done - op, step=step, **times, **what))
            if not self.every_second and second < STEP_S - 1:
                yield b""
                continue
            beat = {"time_ns": now_ns, "entered_seq": done, "finished_seq": done, "step": step, "p2p": False}
            beats = [self.frame("progress", group=names, **beat) for names in self.groups.values()]
            tables, operations = {"collectives": operations, "progress": beats}, []
            if second == STEP_S - 1:
                tables |= self.samples(now_ns)
                tables["steps"] = [
                    self.frame("steps", step=step, start_ns=start_ns, end_ns=now_ns, compute_ns=own_ns)
                ]
            yield b"".join(self.requests(table, frames) for table, frames in tables.items())

    def samples(self, now_ns):
        where = {"node": self.node, "time_ns": now_ns, "gpu": self.rank % GPUS, "nic": self.rank % GPUS}
        gauges = {"temperature_c": 62, "sm_clock_mhz": 1930, "power_w": 650}
        readings = {name: self.rng.normal(mean, 2, self.ranks) for name, mean in gauges.items()}
        return {
            "gpus": [self.frame("gpus", **where, **readings, throttle_reasons=0, ecc_errors=0)],
            "nics": [self.frame("nics", **where, tx_bytes=now_ns - self.epoch_ns, errors=0, link_up=True)],
        }

    def frame(self, table, **columns):
        return Batch.of(table, {"job": self.name, "rank": self.rank, **columns}).rows

    def requests(self, table, frames):
        """One for each node. The frames each have a row per rank."""
        rows = pl.concat(frames)[np.arange(len(frames) * self.ranks).reshape(len(frames), -1).T.ravel()]
        whole, per_node = read_arrow(next(arrow_parts(rows, 1 << 31))), len(frames) * GPUS
        topic, key, headers = self.site.topic.encode(), self.name.encode(), [*headers_for(table).items()]
        # Produce, version 3, with no answer asked for.
        head = struct.pack(
            f">hhihhhiih{len(topic)}sii",
            0,
            3,
            0,
            -1,
            -1,
            0,
            0,
            1,
            len(topic),
            topic,
            1,
            home_partition(key, 2),
        )
        requests = []
        schema = whole.schema.serialize().to_pybytes()
        for part in whole.to_batches(per_node):
            builder = DefaultRecordBatchBuilder(2, 0, False, -1, -1, -1, 1 << 20)
            builder.append(0, None, key, schema + part.serialize().to_pybytes() + END_OF_STREAM, headers)
            batch = builder.build()
            requests += [
                struct.pack(">i", len(head) + 4 + len(batch)),
                head,
                struct.pack(">i", len(batch)),
                batch,
            ]
        self.rows, self.messages = self.rows + rows.height, self.messages + len(requests) // 4
        return b"".join(requests)


def fill(kafka, site, jobs):
    """Puts the first steps into the topic."""
    site.configure(kafka={"session_timeout_s": 30, "snapshot_every_s": 15})
    parts = site.broker.topics().telemetry.all_partitions()
    with (
        socket.create_connection(("127.0.0.1", kafka.port)) as wire,
        closing(site.broker.consumer()) as consumer,
    ):
        for job in jobs:
            wire.sendall(job.layout())
            for step in range(job.backlog):
                wire.sendall(b"".join(job.seconds(step)))
        sent = sum(job.messages for job in jobs)
        until(lambda: sum(map(len, held_offsets(consumer, parts, 30_000).values())) == sent)


def usage(process):
    """CPU seconds and peak megabytes."""
    ticks = Path(f"/proc/{process.popen.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    peak_kb = Path(f"/proc/{process.popen.pid}/status").read_text().partition("VmHWM:")[2].split()[0]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK"), int(peak_kb) / 1000


def work_off(site, jobs, count):
    """Times `count` workers over the backlog, from when they have their partitions. Returns the seconds."""
    rows, read = sum(job.rows for job in jobs), {}
    with closing(site.broker.consumer()) as results:
        results.assign(site.broker.topics().results.all_partitions())
        workers = [site.start("worker") for _ in range(count)]
        for worker in workers:
            worker.says("reading partitions")
        start, cpu_before = time.perf_counter(), sum(usage(worker)[0] for worker in workers)
        while sum(read.values()) < rows:
            assert all(worker.popen.poll() is None and "ERROR" not in worker.log for worker in workers)
            received = Received()
            for record in (record for records in results.poll(500).values() for record in records):
                received.add(record)
            read |= {one.partition: one.input.rows for one in received.progress}
        wall_s, used = time.perf_counter() - start, [usage(worker) for worker in workers]
    for worker in workers:
        worker.stop()
    data_s, cpu_s = jobs[0].backlog * STEP_S, sum(cpu_s for cpu_s, _ in used) - cpu_before
    print(
        f"{count} worker(s), {len(jobs)} job(s) of {jobs[0].ranks:,} ranks: {data_s} s of telemetry "
        f"({sum(job.messages for job in jobs):,} messages, {rows:,} rows) "
        f"in {wall_s:.1f} s and {cpu_s:.1f} CPU s: {data_s / wall_s:.2f}x real time; "
        f"peak {max(peak for _, peak in used):,.0f} MB"
    )
    return wall_s


def latency(kafka, site, job):
    """Goes on in real time. A step is closed by the last `steps` row of the next one."""
    steps = {step: list(job.seconds(step)) for step in range(job.backlog, job.backlog + LIVE_STEPS)}
    client, closed_at = Client(site.start("serve").url), {}
    until(lambda: report(client)["jobs"] and client.get("/healthz")["caught_up"])
    time.sleep(STEP_S)  # Its worker joins the group and loads the checkpoint.

    def send():
        with socket.create_connection(("127.0.0.1", kafka.port)) as wire:
            due = time.perf_counter()
            for step, seconds in steps.items():
                for data in seconds:
                    time.sleep(max(0, (due := due + 1) - time.perf_counter()))
                    wire.sendall(data)
                closed_at[step - 1] = time.perf_counter()
            time.sleep(2 * STEP_S)

    (sender := threading.Thread(target=send)).start()
    seen_at = {}
    while sender.is_alive():
        for finding in report(client)["findings"]:
            if finding["kind"] == "rank_slow":
                seen_at.setdefault(finding["detected_step"], time.perf_counter())
        time.sleep(0.1)
    delays = [seen_at[step] - at for step, at in closed_at.items() if step in seen_at]
    median, p95, worst = np.quantile(delays, [0.5, 0.95, 1])
    print(
        f"From the closing row to a new finding at the API, in {len(delays)} of {len(closed_at)} steps: "
        f"median {median:.2f} s, p95 {p95:.2f} s, worst {worst:.2f} s"
    )


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", default=["headroom", "latency", "scaling"])
    parser.add_argument("--ranks", type=int, default=16_384)
    parser.add_argument("--steps", type=int, default=20, help="in the backlog")
    parser.add_argument("--every-second", action="store_true")
    args = parser.parse_args()
    parts = args.parts
    with tempfile.TemporaryDirectory() as scratch:
        # The delay lets two workers join as one rebalance.
        kafka = LocalBroker(scratch, settings={"group.initial.rebalance.delay.ms": 3000})
        kafka.start()
        try:
            if {"headroom", "latency"} & set(parts):
                with Site(kafka.address, Path(scratch)) as site:
                    job = Job(site, JOBS[0], args.ranks, args.steps, args.every_second)
                    fill(kafka, site, [job])
                    work_off(site, [job], 1)
                    if "latency" in parts:
                        latency(kafka, site, job)
            if "scaling" in parts:
                seconds = []
                for count in (1, 2):
                    with Site(kafka.address, Path(scratch)) as site:
                        jobs = [
                            Job(site, name, args.ranks // 2, args.steps, args.every_second) for name in JOBS
                        ]
                        fill(kafka, site, jobs)
                        seconds.append(work_off(site, jobs, count))
                print(
                    f"Two workers: {seconds[0] / seconds[1]:.2f}x as fast as one, on {os.cpu_count()} cores"
                )
        finally:
            kafka.kill()


if __name__ == "__main__":
    main()
