"""Demand from jobs' layouts."""

from collections.abc import Iterator, Sequence

import numpy as np
from pydantic import Field

from laggard.fabric import collectives
from laggard.fabric.arrays import Ints
from laggard.fabric.build import expand_hosts
from laggard.fabric.clos import Clos
from laggard.fabric.collectives import Flows
from laggard.fabric.railx import RailX
from laggard.fabric.settings import Hosts
from laggard.files.rows import located
from laggard.planner.demand import MAX_BYTES, Demand
from laggard.planner.placement import Occupancy, place
from laggard.planner.workload import Workload
from laggard.schema.errors import LaggardError
from laggard.schema.settings import Settings

MAX_CONNECTIONS = 2_000_000


class PlannedJob(Workload):
    name: str = Field(min_length=1)
    hosts: Hosts | None = None
    """In rank order. Without it, the job is placed on the nodes that are left."""
    gpus_per_node: int = Field(default=8, ge=1, le=256)
    connections: int = Field(default=1, ge=1, le=128)
    """For each pair of ranks (NCCL_IB_QPS_PER_CONNECTION)."""


class JobsFile(Settings):
    jobs: list[PlannedJob] = Field(min_length=1)


def place_jobs(
    fabric: Clos | RailX, jobs: Sequence[PlannedJob], known: Occupancy, notes: list[str]
) -> dict[str, list[int]]:
    """Each job's nodes, in rank order. Those that name their hosts come first, and then the largest."""
    placed: dict[str, list[int]] = {}
    owner: dict[int, str] = {}
    for job in sorted(jobs, key=lambda job: (job.hosts is None, -job.ranks)):
        with located(f"job '{job.name}'"):
            if job.name in placed:
                raise LaggardError("two jobs have this name")
            count, spare = divmod(job.ranks, job.gpus_per_node)
            if spare:
                raise LaggardError(
                    f"{job.layout} is {job.ranks} ranks, which do not fill nodes of {job.gpus_per_node} GPUs"
                )
            if job.hosts is None:
                nodes = place(
                    fabric, count, [n for n in range(len(fabric.nodes)) if n not in owner], known, notes
                )
            else:
                nodes = [fabric.node_number(name) for name in expand_hosts(job.hosts)]
            if len(nodes) != count:
                raise LaggardError(
                    f"{job.layout} needs {count} nodes of {job.gpus_per_node} GPUs; hosts names {len(nodes)}"
                )
            for node in nodes:
                if node in owner:
                    raise LaggardError(f"{fabric.nodes[node]} is already in job '{owner[node]}'")
                owner[node] = job.name
            placed[job.name] = nodes
    return placed


def demand_of_jobs(fabric: Clos | RailX, jobs: Sequence[PlannedJob], placed: dict[str, list[int]]) -> Demand:
    """Bytes per step. On a Clos, what stays inside a node goes over NVLink and is left out."""
    parts, names = [], []
    for job in jobs:
        if job.ranks * job.connections * (job.ep + 8) > MAX_CONNECTIONS:
            raise LaggardError(f"job '{job.name}' has too many connections; the limit is {MAX_CONNECTIONS:,}")
        slot, gpu = np.divmod(np.arange(job.ranks), job.gpus_per_node)
        nic = (
            np.array(placed[job.name])[slot] * fabric.nics_per_node
            + gpu * fabric.nics_per_node // job.gpus_per_node
        )
        for flows in _flows(job):
            place_of = slot if isinstance(fabric, Clos) else nic
            rows = np.repeat(np.flatnonzero(place_of[flows.src] != place_of[flows.dst]), job.connections)
            sizes = np.minimum(np.ceil(flows.bytes[rows] / job.connections), MAX_BYTES).astype(np.int64)
            parts.append(np.stack([nic[flows.src[rows]], nic[flows.dst[rows]], sizes]))
            names += [job.name] * len(rows)
    src, dst, sizes = np.concatenate(parts, axis=1)
    return Demand(src, dst, sizes, names, "jobs")


def _flows(job: PlannedJob) -> Iterator[Flows]:
    """Between ranks."""
    grid: Ints = np.arange(job.ranks).reshape(list(job.degrees.values())[::-1])
    for axis, exchange in enumerate(job.exchanges().values(), 1):
        members = np.moveaxis(grid, -axis, -1).reshape(-1, grid.shape[-axis])
        if exchange.op == "send":
            earlier, later = members[:, :-1].ravel(), members[:, 1:].ravel()
            yield collectives.send(earlier, later, exchange.size_bytes)
            yield collectives.send(later, earlier, exchange.size_bytes)
        else:
            yield collectives.as_nccl_does(exchange.op, members, exchange.size_bytes, job.gpus_per_node)
