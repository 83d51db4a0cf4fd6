"""One `laggard serve` with its defaults, under many 8-rank jobs with 1 s steps, in real time.

python -m benchmarks.many_jobs kafka|folder [JOBS]

Three jobs have a hot GPU, and in three a node dies. The first 60 s, in which the jobs' turns spread out, are
left out of the CPU time. The cap on drains is raised, since six faults in three minutes pass the default.
"""

import os
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.small_jobs import Job, StandInSlurm, Template, to_folder, to_kafka, write_config
from laggard.service.client import Client
from scripts.kafka.broker import LocalBroker
from tests.service.live import Site, until

WARM_UP_S, RUN_S = 60, 160
DEATHS = (70, 97, 124)


def cluster(count):
    steps = RUN_S + 10
    dead = [Template(step, steps, {"kind": "node_down", "start": step}, timeout_s=70) for step in DEATHS]
    hot = Template(1, steps, {"kind": "heat", "factor": 1.4, "start": 30})
    well = [Template(seed, steps) for seed in range(2, 6)]
    templates = [*dead, hot, hot, hot, *(well * count)][:count]
    return [Job(number, template, number * 0.37 % 1) for number, template in enumerate(templates)]


def usage(process):
    """CPU seconds and peak megabytes."""
    ticks = Path(f"/proc/{process.popen.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    peak_kb = Path(f"/proc/{process.popen.pid}/status").read_text().partition("VmHWM:")[2].split()[0]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK"), int(peak_kb) / 1000


def watch(server, traffic):
    client, fresh, marks = Client(server.url), [], []
    traffic.start()
    for second in range(RUN_S + 1):
        time.sleep(max(0, traffic.began_s + second - time.time()))
        fresh.append(client.get("/healthz")["caught_up"])
        if second in (WARM_UP_S, RUN_S):
            judged = client.get("/v1/findings", limit=0)["input"]["rows"]
            marks.append((time.time(), usage(server)[0], traffic.rows, judged, traffic.pieces))
    traffic.stop.set()
    traffic.join()
    wall_s, cpu_s, sent, judged, pieces = (after - before for before, after in zip(*marks, strict=True))
    print(f"Sent each second: {sent / wall_s:,.0f} rows, in {pieces / wall_s:,.0f} messages or appends")
    print(f"Through the detectors: {judged / sent:.2f}x the rows sent in the same time")
    print(f"The server and its worker: {cpu_s / wall_s:.2f} cores, peak {usage(server)[1]:,.0f} MB")
    print(
        f"Caught up in {sum(fresh)} of {len(fresh)} seconds; the machine's load was {os.getloadavg()[0]:.1f}"
    )
    return client.get("/v1/findings")["findings"]


def main(source, count=200):
    jobs = cluster(int(count))
    print(f"{len(jobs)} jobs with steps of {jobs[-1].template.step_s:.2f} s, from {source}")
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        kafka, slurm = LocalBroker(scratch / "kafka"), StandInSlurm(scratch / "slurm", jobs)
        if source == "kafka":
            kafka.start()
            stack.callback(kafka.kill)
        site = stack.enter_context(Site(kafka.address, scratch))
        write_config(site, policy=slurm.policy | {"caps.drains_per_hour": 6})
        if source == "kafka":
            server, traffic = site.start("serve"), stack.enter_context(to_kafka(site, jobs))
            server.says("reading partitions")
        else:
            site.flags = ["--follow", scratch / "shared", "--config", site.config_file]
            traffic, server = stack.enter_context(to_folder(scratch / "shared", jobs)), site.start("serve")
        until(lambda: Client(server.url).get("/healthz")["caught_up"])
        findings = watch(server, traffic)
        drained = {node: time_s for kind, node, time_s in slurm.actions() if kind == "drain"}
        for job in jobs[: len(DEATHS)]:
            died_s = traffic.began_s + job.start_s + job.template.died_s
            at_s = drained.pop(f"{job.name}-1", None)
            print(
                f"{job.name}'s node was "
                + (f"drained {at_s - died_s:.1f} s after" if at_s else "NOT drained after")
                + " it died"
            )
        named = {one["job"] for one in findings if one["kind"] == "rank_slow" and one["nodes"]}
        hot = {job.name for job in jobs if job.template.kind == "heat"}
        print(f"Hot GPUs named: {len(named & hot)} of {len(hot)}. Blamed in other jobs: {len(named - hot)}")
        print(f"Healthy nodes drained: {len(drained.keys() - {f'{job}-1' for job in hot})}")
        print(*(line for line in server.log.splitlines() if "WARNING" in line or "ERROR" in line), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
