"""Demand from jobs' layouts."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from pydantic import Field

from laggard.fabric import collectives
from laggard.fabric.arrays import Ints
from laggard.fabric.build import expand_hosts
from laggard.fabric.clos import Clos
from laggard.fabric.collectives import Flows
from laggard.fabric.hierarchical import Level, hierarchical
from laggard.fabric.railx import RailX
from laggard.fabric.settings import Hosts
from laggard.fabric.striping import stripe_counts
from laggard.files.rows import located
from laggard.planner.demand import MAX_BYTES, Demand
from laggard.planner.placement import Occupancy, place
from laggard.planner.workload import GRADIENT_KINDS, Workload
from laggard.schema.errors import LaggardError
from laggard.schema.settings import Settings, load_settings

MAX_CONNECTIONS = 2_000_000


class PlannedJob(Workload):
    name: str = Field(min_length=1)
    hosts: Hosts | None = None
    """In rank order. Without it, the job is placed on the nodes that are left."""
    gpus_per_node: int = Field(default=8, ge=1, le=256)
    """On RailX, the default is the chips of a node."""
    connections: int = Field(default=1, ge=1, le=128)
    """For each pair of ranks (NCCL_IB_QPS_PER_CONNECTION)."""


class JobsFile(Settings):
    jobs: list[PlannedJob] = Field(min_length=1)


def read_jobs(path: Path, fabric: Clos | RailX) -> list[PlannedJob]:
    chips = {"gpus_per_node": fabric.nics_per_node} if isinstance(fabric, RailX) else {}
    jobs = load_settings(JobsFile, path).jobs
    return [job if "gpus_per_node" in job.model_fields_set else job.model_copy(update=chips) for job in jobs]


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
    parts, names, phases = [], list[str](), list[str]()
    for job in jobs:
        too_many = LaggardError(
            f"job '{job.name}' has too many connections; the limit is {MAX_CONNECTIONS:,}"
        )
        if job.ranks * job.connections * (job.ep + 8) > MAX_CONNECTIONS:
            raise too_many
        slot, gpu = np.divmod(np.arange(job.ranks), job.gpus_per_node)
        nic = (
            np.array(placed[job.name])[slot] * fabric.nics_per_node
            + gpu * fabric.nics_per_node // job.gpus_per_node
        )
        place_of = slot if isinstance(fabric, Clos) else nic
        for phase, flows in _flows(fabric, job, nic):
            split = np.where(place_of[flows.src] != place_of[flows.dst], job.connections, 0)
            if isinstance(fabric, RailX):
                split *= stripe_counts(fabric, nic[flows.src], nic[flows.dst])
            if len(names) + split.sum() > MAX_CONNECTIONS:
                raise too_many
            rows = np.repeat(np.arange(len(split)), split)
            sizes = np.minimum(np.ceil(flows.bytes[rows] / split[rows]), MAX_BYTES).astype(np.int64)
            parts.append(np.stack([nic[flows.src[rows]], nic[flows.dst[rows]], sizes]))
            names += [job.name] * len(rows)
            phases += [phase] * len(rows)
    src, dst, sizes = np.concatenate(parts, axis=1)
    if isinstance(fabric, Clos):
        return Demand(src, dst, sizes, names, "jobs")
    return Demand(src, dst, sizes, names, "jobs", phases=phases, striped=True)


def _flows(fabric: Clos | RailX, job: PlannedJob, nic: Ints) -> Iterator[tuple[str, Flows]]:
    """Between ranks, with the name of their phase."""
    levels, stride = {}, 1
    for kind, degree in job.degrees.items():
        levels[str(kind)], stride = Level(kind, degree, stride), stride * degree
    for kind, exchange in job.exchanges().items():
        op, size, members = exchange.op, exchange.size_bytes, levels[kind].members(job.ranks)
        if op == "send":
            earlier, later = members[:, :-1].ravel(), members[:, 1:].ravel()
            both_ways = [collectives.send(earlier, later, size), collectives.send(later, earlier, size)]
            yield kind, Flows.together(both_ways)
        elif isinstance(fabric, Clos):
            yield kind, collectives.as_nccl_does(op, members, size, job.gpus_per_node)
        else:
            spanned = [levels[each] for each in (GRADIENT_KINDS if kind == "dp" else [kind])]
            yield from hierarchical(fabric, nic, kind, op, spanned, size, exchange.expert_bytes)
