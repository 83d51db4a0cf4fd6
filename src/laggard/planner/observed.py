"""What the detectors have seen, as the planner's input."""

from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from laggard.fabric import Fabric
from laggard.fabric.arrays import Ints, padded
from laggard.fabric.clos import Clos
from laggard.planner.demand import Demand, demand_from_rows
from laggard.schema.errors import LaggardError
from laggard.schema.findings import Finding, JobSummary
from laggard.schema.results import INFERRED
from laggard.schema.wording import listed

_UNKNOWN_FACTOR = 2


def demand_from_traffic(
    fabric: Fabric, traffic: pl.DataFrame, jobs: Sequence[JobSummary], notes: list[str]
) -> Demand:
    """The latest attempt of each running job; if none is running, as after a replay, of every job."""
    latest = {job.job: job for job in sorted(jobs, key=lambda job: job.attempt)}
    rows = [
        row
        for row in traffic.drop_nulls(["src", "dst", "bytes"]).iter_rows(named=True)
        if row["job"] in latest and row["attempt"] == latest[row["job"]].attempt
    ]
    rows = [row for row in rows if not latest[row["job"]].ended] or rows
    measured = {row["job"] for row in rows if not row["connection"].startswith(INFERRED)}
    # Inferred connections are NCCL's rings, which a job on RailX does not use.
    rows = [
        row
        for row in rows
        if not row["connection"].startswith(INFERRED)
        or (isinstance(fabric, Clos) and row["job"] not in measured)
    ]
    if not rows:
        raise LaggardError(
            "no traffic is stored. It comes from a replayed or served job's `ranks` and `transfers`, or on a "
            "Clos from `collectives` with their `bytes`; or give --flows or --jobs"
        )
    if guesses := sorted({row["job"] for row in rows} - measured):
        notes.append(f"The connections of {listed(guesses)} are inferred from collectives, as NCCL's rings.")
    notes.append(f"Demand: the bytes per step of {listed(sorted({row['job'] for row in rows}))}.")
    placed = ((f"traffic of job '{row['job']}'", row) for row in rows)
    demand = demand_from_rows(fabric, placed, "store")
    observed = _observed_paths(fabric, demand, [row["path"] for row in rows])
    if observed is not None:
        notes.append("The time under ECMP is that of the paths which the connections were seen to take.")
    return replace(demand, observed=observed)


def _observed_paths(fabric: Fabric, demand: Demand, paths: list[str | None]) -> Ints | None:
    """None unless every path is known, and is in this fabric and up."""
    ends = zip(demand.src.tolist(), demand.dst.tolist(), paths, strict=True)
    try:
        links = padded([fabric.pin(src, dst, path.split(">") if path else []) for src, dst, path in ends])
    except LaggardError:
        return None
    return links if fabric.alive(links).all() else None


def share_left(finding: Finding) -> float:
    """Of their speed, for the parts that it names."""
    return 1 / max(finding.factor or _UNKNOWN_FACTOR, 1) if finding.kind == "network_slow" else 0


def named_parts(fabric: Fabric, finding: Finding, notes: list[str]) -> list[str]:
    """Its switches, or else its links. A finding that only suspects a switch lists no links."""
    switches, parts = [name for name in finding.devices if finding.links and fabric.switch_links(name)], []
    for name in switches or finding.links:
        try:
            fabric.find_links(name)
        except LaggardError:
            notes.append(f"Finding {finding.id[:8]} names link {name}, which this fabric does not have.")
        else:
            parts.append(name)
    return parts


def slow_down(fabric: Fabric, part: str, share: float) -> None:
    """A link, or every port of a switch. What is slower already stays so."""
    links = fabric.find_links(part)
    fabric.set_speed(links[fabric.capacity[links] > share * fabric.nominal[links]], share)


def apply_link_findings(fabric: Fabric, findings: Sequence[Finding], notes: list[str]) -> None:
    """Fails the links behind open hangs, and slows those found slow."""
    for finding in (finding for finding in findings if finding.status == "open"):
        share = share_left(finding)
        for name in named_parts(fabric, finding, notes):
            slow_down(fabric, name, share)
            state = f"taken as {share:.0%} of its speed" if share else "left out"
            part = f"Every port of {name}" if fabric.switch_links(name) else f"Link {name}"
            notes.append(f"{part} is {state} (finding {finding.id[:8]}).")
            if isinstance(fabric, Clos) and name in fabric.leaves:
                notes.append(f"No path avoids {name} for the nodes below it; `laggard place` does.")
