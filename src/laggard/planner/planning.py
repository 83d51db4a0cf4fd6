"""From a fabric and a demand to a plan with names in it."""

import hashlib
from collections import defaultdict
from datetime import UTC, datetime
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from laggard.fabric.arrays import NO_LINK, Flags, Ints, link_loads, padded, stack
from laggard.fabric.clos import Clos
from laggard.fabric.railx import RailX
from laggard.fabric.settings import BYTES_PER_GBIT
from laggard.planner.demand import Demand
from laggard.planner.paths import Routing, choose_paths
from laggard.planner.probes import LinkProbes, emulated_source_ports
from laggard.schema.errors import LaggardError
from laggard.schema.plans import FLOWS, LINKS, Plan
from laggard.schema.wording import counted, listed


def make_plan(
    fabric: Clos | RailX,
    demand: Demand,
    probes: LinkProbes | None = None,
    emulate_probes: bool = False,
    previous: Plan | Ints | None = None,
    leave: Flags | None = None,
) -> Plan:
    """Links that the probes find faulty are failed in `fabric`.

    `previous` is a plan, or each connection's links. Those on a link to `leave` are placed afresh.
    """
    notes = list(demand.notes)
    if probes and (faulty := probes.faulty_links()):
        fabric.set_speed(faulty, 0)
        notes.append(f"Left out, since probes were lost there: {listed([*map(fabric.link_name, faulty)])}.")
    flows = _connections(fabric, demand)
    kept = earlier = planned_links(fabric, demand, previous) if isinstance(previous, Plan) else previous
    if earlier is not None and leave is not None:
        kept = np.where(np.append(leave, False)[earlier].any(axis=1, keepdims=True), NO_LINK, earlier)
    routing = choose_paths(fabric, demand, probes.live_paths(demand) if probes else None, kept)
    if routing.astray:
        notes.append(
            f"No one rail serves {counted(routing.astray, 'connection')}, so the hosts' order may not match "
            "the dimensions. `laggard railx allocate --out` writes one that does."
        )

    ports: list[int | None] = [None] * flows.height
    if probes or emulate_probes:
        ports = (
            probes.source_ports(demand, routing.links)
            if probes
            else emulated_source_ports(fabric, demand, routing.links)
        )
        if unknown := ports.count(None):
            notes.append(f"No probe gives a source port for {counted(unknown, 'connection')}.")
    # Through Arrow, because polars builds nested lists twenty times slower.
    switches = pl.Series(pa.array(map(fabric.switch_path, routing.links.tolist()), pa.list_(pa.string())))
    flows = flows.with_columns(
        path=pl.concat_list("src", switches, "dst"),
        source_port=pl.Series(ports, dtype=pl.Int64),
        weight=routing.weights,
        phase=pl.Series(demand.phases or [None] * flows.height, dtype=pl.String),
    ).select(FLOWS.names())

    moved = None
    if earlier is not None:
        before, after = np.split(stack([earlier, routing.links]), 2)
        moved = int(((before != after).any(axis=1) & (before != NO_LINK).any(axis=1)).sum())
    now = datetime.now(UTC)
    return Plan(
        id=hashlib.sha256(now.isoformat().encode() + routing.links.tobytes()).hexdigest()[:16],
        created_at=now.strftime("%Y-%m-%dT%H:%M:%SZ"),
        demand=demand.origin,
        fabric=_shape(fabric),
        seconds=routing.seconds,
        flows=flows,
        links=_link_table(fabric, demand, routing),
        moved=moved,
        phases=routing.phases,
        notes=notes,
    )


def _connections(fabric: Clos | RailX, demand: Demand) -> pl.DataFrame:
    names = pl.Series(fabric.nodes)
    columns: dict[str, Any] = {"bytes": demand.bytes, "job": pl.Series(list(demand.jobs), dtype=pl.String)}
    for end, endpoints in (("src", demand.src), ("dst", demand.dst)):
        node, nic = np.divmod(endpoints, fabric.nics_per_node)
        columns |= {end: names.gather(node), f"{end}_nic": nic}
    return pl.DataFrame(columns)


def planned_links(fabric: Clos | RailX, demand: Demand, previous: Plan) -> Ints:
    """A pair's connections are matched in order. New ones, and paths that are gone, get an empty row."""
    pair = ("job", "src", "src_nic", "dst", "dst_nic")
    flows, known = _connections(fabric, demand), defaultdict(list)
    for *key, path in previous.flows.select(*pair, "path").reverse().iter_rows():
        known[tuple(key)].append(path[1:-1])
    rows = []
    for src, dst, names in zip(
        demand.src.tolist(), demand.dst.tolist(), flows.select(pair).iter_rows(), strict=True
    ):
        try:
            rows.append(fabric.pin(src, dst, known[names].pop()) if known[names] else [])
        except LaggardError:
            rows.append([])
    return padded(rows)


def _shape(fabric: Clos | RailX) -> dict[str, Any]:
    shape: dict[str, Any] = {"kind": fabric.kind, "nodes": fabric.nodes}
    if isinstance(fabric, Clos):
        return shape | {"leaves": fabric.leaves, "spines": fabric.spines, "cores": fabric.cores}
    settings = fabric.settings
    return shape | {
        "width": fabric.width,
        "height": fabric.height,
        "mesh": settings.mesh,
        "rails": settings.rails,
    }


def _link_table(fabric: Clos | RailX, demand: Demand, routing: Routing) -> pl.DataFrame:
    ecmp = link_loads(routing.ecmp_links, demand.sizes, len(fabric.capacity))
    planned = link_loads(routing.links, demand.sizes * routing.weights, len(fabric.capacity))
    links = np.flatnonzero((ecmp > 0) | (planned > 0) | (fabric.capacity < fabric.nominal))
    if isinstance(fabric, Clos):
        places, place = pl.Series(fabric.places), fabric.link_start
        tiers = {"host": fabric.host_links, "leaf-spine": fabric.first_core_link, "spine-core": len(ecmp)}
    else:
        places, place = pl.Series(fabric.nodes), fabric.link_start // fabric.nics_per_node
        tiers = {"mesh": fabric.mesh_links, "rail": len(ecmp)}
    columns = {
        "link": [fabric.link_name(link) for link in links.tolist()],
        "start": places.gather(place[links]),
        "end": places.gather(place[links ^ 1]),
        "tier": pl.Series(list(tiers)).gather(np.searchsorted(list(tiers.values()), links, "right")),
        "gbps": fabric.capacity[links] / BYTES_PER_GBIT,
        "nominal_gbps": fabric.nominal[links] / BYTES_PER_GBIT,
        "ecmp_bytes": ecmp[links],
        "planned_bytes": planned[links],
    }
    return pl.DataFrame(columns, LINKS)
