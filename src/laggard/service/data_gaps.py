"""Gaps in the telemetry that the service sees and the detectors cannot."""

import hashlib

from laggard.schema.findings import Evidence, Finding


def gap_finding(job: str, attempt: int, episode: str, summary: str, advice: str) -> Finding:
    """Its id comes from `episode`, so a repeat after a crash is the same finding."""
    name = hashlib.sha256(f"{job}\0{attempt}\0{episode}".encode()).hexdigest()[:16]
    return Finding(
        id=name,
        revision=1,
        incident=name,
        job=job,
        attempt=attempt,
        kind="data_gap",
        summary=summary,
        evidence=Evidence(advice=advice),
    )
