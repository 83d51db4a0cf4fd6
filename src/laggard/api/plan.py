"""Traffic plans and placements."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from laggard.api.health import overview
from laggard.api.results import result_source
from laggard.fabric import ClosSettings, collectives
from laggard.fabric.build import build_clos, expand_hosts
from laggard.fabric.clos import Clos
from laggard.fabric.railx import RailX
from laggard.files.rows import located, read_rows
from laggard.planner import placement
from laggard.planner.demand import Demand, demand_from_rows
from laggard.planner.jobs import demand_of_jobs, place_jobs, read_jobs
from laggard.planner.observed import apply_link_findings, demand_from_traffic
from laggard.planner.planning import make_plan
from laggard.planner.probes import LinkProbes
from laggard.planner.topology import load_fabric
from laggard.schema.errors import LaggardError
from laggard.schema.findings import InputReport
from laggard.schema.plans import Plan, load_plan
from laggard.schema.queries import Report, Selection
from laggard.schema.wording import listed
from laggard.service.client import server_for
from laggard.store import Store
from laggard.store.plans import read_plan, write_plan

File = str | PathLike[str]
_FLOW_COLUMNS = ("src", "dst", "bytes")


def plan(
    fabric: File | Mapping[str, Any],
    flows: File | pl.DataFrame | None = None,
    *,
    jobs: File | None = None,
    db: File | None = None,
    url: str | None = None,
    probes: File | None = None,
    emulate_probes: bool = False,
    previous: Plan | File | None = None,
    replan: bool = False,
    avoid: Sequence[str] = (),
) -> Plan:
    """A path for every connection, with the time that it gives, ECMP's time and a lower bound.

    `fabric` is a file, or a mapping with the keys of `[fabric]`. The demand is `flows`, or the layouts in
    `jobs`, or else the traffic in `db` or at the server `url`. Links that open findings there blame are
    avoided, as are those in `avoid`, and the plan is stored there. With `previous`, or with `replan` for the
    newest stored plan, as few connections as possible move.
    """
    if flows is not None and jobs is not None:
        raise LaggardError("give flows or jobs, not both")
    if probes is not None and emulate_probes:
        raise LaggardError("give a probes file or emulate the probes, not both")
    records, notes = _Records(None if db is None else Path(db), url), list[str]()
    network, report = _damaged_fabric(fabric, records, notes)
    for link in avoid:
        network.set_speed(link, 0)
    earlier = load_plan(previous) if previous is not None else records.newest_plan() if replan else None

    if flows is not None:
        demand = _demand_of_flows(network, flows)
    elif jobs is not None:
        layouts = read_jobs(Path(jobs), network)
        with located(jobs):
            placed = place_jobs(network, layouts, records.occupancy(network, report), notes)
            demand = demand_of_jobs(network, layouts, placed)
        for job in (job for job in layouts if job.hosts is None):
            notes.append(
                f"Job '{job.name}' is placed on {listed([network.nodes[n] for n in placed[job.name]])}."
            )
    elif earlier and (earlier.demand != "store" or not report.jobs):
        rows = (("the previous plan", row) for row in earlier.flows.iter_rows(named=True))
        demand = demand_from_rows(network, rows, earlier.demand)
    else:
        demand = demand_from_traffic(network, records.traffic(), report.jobs, notes)

    made = make_plan(
        network,
        demand,
        None if probes is None else LinkProbes(network, Path(probes)),
        emulate_probes,
        earlier,
    )
    made.notes[:0] = notes
    records.keep(made)
    return made


@dataclass(frozen=True)
class Placement:
    nodes: list[str]
    """In rank order."""
    leaves: int
    pods: int
    """How many the nodes are under. On RailX a row counts as a leaf."""
    skipped: list[str]
    notes: list[str] = field(default_factory=list)
    """What is wrong with nodes that had to be used."""


def place(
    fabric: File,
    count: int,
    among: str | None = None,
    exclude: str = "",
    db: File | None = None,
    url: str | None = None,
) -> Placement:
    """`among` and `exclude` are node sets. Unhealthy nodes are skipped too, and busy ones come last."""
    records = _Records(None if db is None else Path(db), url)
    network, report = _damaged_fabric(fabric, records, [])
    free = (
        range(len(network.nodes)) if among is None else [network.node_number(n) for n in expand_hosts(among)]
    )
    known, notes = records.occupancy(network, report), list[str]()
    unhealthy = {*known.unhealthy, *(network.node_number(name) for name in expand_hosts(exclude))}
    nodes = placement.place(network, count, free, replace(known, unhealthy=unhealthy), notes)
    _, pods, leaves = (len(set(level[nodes])) for level in placement.localities(network))
    skipped = sorted((unhealthy | placement.nodes_with_bad_links(network)).intersection(free))
    return Placement(
        [network.nodes[n] for n in nodes], leaves, pods, [network.nodes[n] for n in skipped], notes
    )


def ecmp_against_planned() -> Plan:
    """The demo's case: eight jobs all-reduce 1 GB on 512 GPUs, scattered over a 1:1 Clos."""
    settings = ClosSettings(leaves=16, spines=8, nodes_per_leaf=4, nics_per_node=8, oversubscription=1)
    nodes = np.random.default_rng(0).permutation(settings.node_count).reshape(8, -1)
    rings = (nodes[:, None, :] * 8 + np.arange(8)[:, None]).reshape(-1, nodes.shape[1])
    flows = collectives.ring("all_reduce", rings, 1e9)
    jobs = [f"job{ring // 8}" for ring in flows.group]
    return make_plan(
        build_clos(settings), Demand(flows.src, flows.dst, flows.bytes.astype(np.int64), jobs, "jobs")
    )


@dataclass(frozen=True)
class _Records:
    """The database or the server, if there is either."""

    db: Path | None
    url: str | None

    def _source(self) -> Path:
        if self.db is None and self.url is None:
            raise LaggardError("nothing to plan from: give flows, jobs, or a database")
        return self.db or Path()

    @property
    def _exist(self) -> bool:
        return bool(self.url or (self.db and self.db.exists()))

    def occupancy(self, fabric: Clos | RailX, report: Report) -> placement.Occupancy:
        """Nodes that are out of service, or that open findings blame, are unhealthy."""
        if not self._exist:
            return placement.Occupancy()
        latest = {job.job: job for job in sorted(report.jobs, key=lambda job: job.attempt)}
        running = {
            (job.job, job.attempt) for job in latest.values() if not job.ended and job.verdict != "failed"
        }
        nodes = overview(self._source(), self.url).nodes
        unhealthy = {node.name for node in nodes if node.out}
        suspects = {node.name for node in nodes if node.state == "watched"}
        tracked = {node.name for node in nodes if node.since_s}
        for finding in report.findings:
            if finding.status == "open":
                # A finding stays open when its job ends. From then on a server's record of the node decides.
                settled = set() if (finding.job, finding.attempt) in running else tracked
                unhealthy |= set(finding.nodes) - settled
                suspects |= set(finding.suspects) - settled
        with result_source(self._source(), self.url) as source:
            placed = source.frame("placements").select("job", "attempt", "node").unique()
        busy = {node for job, attempt, node in placed.iter_rows() if (job, attempt) in running}
        numbers = fabric.node_numbers
        return placement.Occupancy(
            *({numbers[name] for name in names if name in numbers} for names in (unhealthy, suspects, busy))
        )

    def report(self) -> Report:
        if not self._exist:
            return Report([], [], InputReport())
        with result_source(self._source(), self.url) as source:
            return source.report(Selection())

    def traffic(self) -> pl.DataFrame:
        if not self.url and not self._source().exists():
            raise LaggardError(
                f"nothing to plan from: give --flows or --jobs, since there is no database {self.db}"
            )
        with result_source(self._source(), self.url) as source:
            return source.frame("traffic")

    def newest_plan(self) -> Plan:
        if server := server_for(self.db, self.url):
            return Plan.from_document(server.get("/v1/plans/latest"), server.url)
        with Store.open(self._source(), read_only=True) as store, located(self.db):
            return read_plan(store)

    def keep(self, made: Plan) -> None:
        if server := server_for(self.db, self.url):
            try:
                server.post("/v1/plans", made.document(with_links=True))
            except LaggardError as error:
                made.notes.append(f"The plan was not stored: {error}.")
        elif self.db:
            with Store.open(self.db) as store:
                write_plan(store, made)


def _damaged_fabric(
    source: File | Mapping[str, Any], records: _Records, notes: list[str]
) -> tuple[Clos | RailX, Report]:
    fabric = load_fabric(source if isinstance(source, Mapping) else Path(source))
    report = records.report()
    apply_link_findings(fabric, report.findings, notes)
    return fabric, report


def _demand_of_flows(fabric: Clos | RailX, flows: File | pl.DataFrame) -> Demand:
    if not isinstance(flows, pl.DataFrame):
        listed_rows = read_rows(Path(flows), _FLOW_COLUMNS, ("src_nic", "dst_nic", "job", "phase"))
        return demand_from_rows(fabric, listed_rows, "flows")
    if absent := [name for name in _FLOW_COLUMNS if name not in flows.columns]:
        raise LaggardError(f"flows: no column '{absent[0]}'")
    rows = ((f"flows, row {number}", row) for number, row in enumerate(flows.iter_rows(named=True)))
    return demand_from_rows(fabric, rows, "flows")
