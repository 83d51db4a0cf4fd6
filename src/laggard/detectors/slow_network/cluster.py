"""Places the jobs' slow-network findings in the fabric, from the exchanges of all the jobs together.

A job's detectors see that job alone, and may run on any machine. So this runs where their results meet.
"""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

import numpy as np
import polars as pl

from laggard.detectors.slow_network.episode import advice_for, with_note
from laggard.detectors.slow_network.location import FEW, MOST_LEFT_OUT, Location, locate
from laggard.detectors.slow_network.tomography import Tomography
from laggard.fabric.clos import Clos
from laggard.fabric.rails import natural_order
from laggard.schema.findings import Finding, JobSummary
from laggard.schema.wording import listed

# By this many of its steps after a fault began, a job that felt it has said so.
_STEPS_TO_NOTICE = 16
# A job may feel a fault too little to report it, so its silence is weak evidence.
_SILENCE_WEIGHT = -1.5


def place_in_fabric(
    findings: Sequence[Finding], jobs: Sequence[JobSummary], exchanges: pl.DataFrame, fabric: Clos
) -> list[Finding]:
    """The findings that this changes. They keep their revisions, so doing it again changes nothing."""
    slow = [one for one in findings if one.kind == "network_slow" and one.status != "withdrawn"]
    weighed = set(exchanges["finding"].unique())
    vague = [one for one in slow if one.id in weighed and not one.ranks]
    changed = []
    for finding in vague:
        together = [other.id for other in vague if other is finding or _began_together(finding, other, jobs)]
        quiet = [job for job in jobs if _saw_nothing(job, finding, slow)]
        rows = pl.concat(
            [exchanges.filter(pl.col("finding").is_in(together)), _usual_rows(exchanges, quiet, finding)]
        )
        seen = Tomography(rows, fabric)
        own = (rows["finding"] == finding.id).to_numpy()
        location = locate(seen, seen.explain(), own)
        in_job = {*rows.filter(own)["src"], *rows.filter(own)["dst"]}
        location.suspects = [name for name in location.suspects if name in in_job]
        if location.note and (placed := _placed(finding, location)) != finding:
            changed.append(placed)
    return changed


def mismatch_notes(exchanges: pl.DataFrame, fabric: Clos) -> list[str]:
    """A file of another cluster, or with other spellings of the hosts, would otherwise go unnoticed."""
    missing = natural_order({*exchanges["src"], *exchanges["dst"]} - fabric.node_numbers.keys())
    if not missing:
        return []
    return [
        f"The fabric lacks {listed(missing, FEW)}, so no switch above them can be named. "
        f"Its nodes are {listed(fabric.nodes, FEW)}."
    ]


def _seconds(timestamp: str | None) -> float:
    """NaN for a time that is not known, which makes every comparison false."""
    return datetime.fromisoformat(timestamp).timestamp() if timestamp else np.nan


def _began_together(finding: Finding, other: Finding, jobs: Sequence[JobSummary]) -> bool:
    """Two of a job's own findings were told apart by its detectors, and stay apart."""
    attempts = {(one.job, one.attempt) for one in (finding, other)}
    step_s = max((job.step_seconds or 0 for job in jobs if (job.job, job.attempt) in attempts), default=0)
    apart_s = abs(_seconds(finding.started_at) - _seconds(other.started_at))
    return len(attempts) == 2 and apart_s <= _STEPS_TO_NOTICE * step_s


def _saw_nothing(job: JobSummary, finding: Finding, slow: Sequence[Finding]) -> bool:
    began_s = _seconds(finding.started_at)
    own = [other for other in slow if (other.job, other.attempt) == (job.job, job.attempt)]
    over = [other.status == "resolved" and _seconds(other.updated_at) < began_s for other in own]
    return all(over) and _seconds(job.updated_at) >= began_s + _STEPS_TO_NOTICE * (job.step_seconds or np.nan)


def _usual_rows(exchanges: pl.DataFrame, jobs: Sequence[JobSummary], finding: Finding) -> pl.DataFrame:
    """These jobs' exchanges, where their usual pace was known before the fault began."""
    if not jobs:
        return exchanges.clear()
    attempts = pl.DataFrame({"job": [job.job for job in jobs], "attempt": [job.attempt for job in jobs]})
    known = exchanges.filter(pl.col("finding") == "", pl.col("time_ns") <= _seconds(finding.started_at) * 1e9)
    return known.join(attempts, on=["job", "attempt"], how="semi").with_columns(weight=_SILENCE_WEIGHT)


def _placed(finding: Finding, location: Location) -> Finding:
    cause = "congestion" if finding.cause == "congestion" else location.cause
    narrowed = cause == "nic" and len(location.suspects) <= MOST_LEFT_OUT
    facts = [*finding.evidence.facts[:1], *location.facts]
    return replace(
        finding,
        cause=cause,
        suspects=location.suspects,
        devices=location.devices,
        links=location.links,
        # Leaving nodes out does not help where the fault is in a switch.
        action="watch" if finding.action != "none" and not narrowed else finding.action,
        summary=with_note(finding.summary, location.note),
        evidence=replace(
            finding.evidence,
            facts=facts,
            advice=advice_for(cause, bool(location.links), location.suspects, location.devices),
        ),
    )
