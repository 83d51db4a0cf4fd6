"""What the detectors have seen, as the planner's input."""

from collections.abc import Sequence

import polars as pl

from laggard.fabric import Fabric
from laggard.planner.demand import Demand, demand_from_rows, nic_number
from laggard.schema.errors import LaggardError
from laggard.schema.findings import Finding, JobSummary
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
    if not rows:
        raise LaggardError(
            "no traffic is stored. It comes from the `transfers` and `ranks` tables of a job that was "
            "replayed or served; or give --flows or --jobs"
        )
    notes.append(f"Demand: the bytes per step of {listed(sorted({row['job'] for row in rows}))}.")
    ends = ("src_nic", "dst_nic")
    # Where the telemetry names no NIC it gives the GPU's index, and several GPUs may share one NIC.
    if (seen := 1 + max(nic_number(row[end]) for row in rows for end in ends)) > fabric.nics_per_node:
        notes.append(
            f"The traffic's {seen} NICs per node were folded onto the fabric's {fabric.nics_per_node}."
        )
        for row in rows:
            row |= {end: nic_number(row[end]) * fabric.nics_per_node // seen for end in ends}
    return demand_from_rows(fabric, ((f"traffic of job '{row['job']}'", row) for row in rows), "store")


def apply_link_findings(fabric: Fabric, findings: Sequence[Finding], notes: list[str]) -> None:
    """Fails the links behind open hangs, and slows those found slow."""
    for finding in findings:
        if finding.status != "open":
            continue
        share = 1 / max(finding.factor or _UNKNOWN_FACTOR, 1) if finding.kind == "network_slow" else 0
        for name in finding.links:
            try:
                links = fabric.find_links(name)
            except LaggardError:
                notes.append(f"Finding {finding.id[:8]} names link {name}, which this fabric does not have.")
                continue
            fabric.set_speed(links[fabric.capacity[links] > share * fabric.nominal[links]], share)
            state = f"taken as {share:.0%} of its speed" if share else "left out"
            notes.append(f"Link {name} is {state} (finding {finding.id[:8]}).")
