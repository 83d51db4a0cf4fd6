"""Gives findings their stable ids and revisions, and remembers which are open."""

import hashlib
from dataclasses import dataclass, field, replace

from laggard.schema.findings import Finding, Series, timestamp

_DIGITS = {"factor": 3, "job_slowdown": 3, "gpu_hours_lost": 3, "confidence": 3}
_POINTS_AFTER_ONSET, _THINNED_POINTS = 16, 48


@dataclass
class FindingLog:
    """A key names one episode, and comes from the data alone, so every replay gives the same ids."""

    job: str
    attempt: int
    model: str = ""
    numbered: bool = True
    """False where the steps are only slices of time, which mean nothing to a user."""
    open: dict[str, Finding] = field(default_factory=dict)
    changed: dict[str, Finding] = field(default_factory=dict)

    def id_of(self, key: str) -> str:
        return hashlib.sha256(f"{self.job}\0{self.attempt}\0{key}".encode()).hexdigest()[:16]

    def post(self, key: str, finding: Finding, now_ns: int | None, revision: int | None = None) -> None:
        """Opens or revises a finding. Without `revision`, each change counts one."""
        before = self.open.get(key)
        finding.id, finding.job, finding.attempt = self.id_of(key), self.job, self.attempt
        finding.model, finding.incident = self.model, finding.incident or finding.id
        finding.updated_at = timestamp(now_ns)
        # Another kind or a first culprit is a new verdict, and must not borrow the date of the vaguer one.
        stands = before is not None and before.kind == finding.kind and _blame(finding) <= _blame(before)
        finding.detected_at = finding.detected_at or (
            before.detected_at if before and stands else finding.updated_at
        )
        if before and stands and revision is None:
            finding.detected_step = before.detected_step
        earlier, latest = before and before.evidence.series, finding.evidence.series
        if earlier and latest and latest.steps and earlier.label == latest.label:
            series = _continued(earlier, latest, finding.first_step or 0)
            finding.evidence = replace(finding.evidence, series=series)
        if not self.numbered:
            finding.first_step = finding.detected_step = finding.last_step = None
        for name, digits in _DIGITS.items():
            value = getattr(finding, name)
            setattr(finding, name, None if value is None or value != value else round(float(value), digits))
        finding.revision = before.revision if before else 0
        if finding == before:
            return
        finding.revision = finding.revision + 1 if revision is None else max(revision, finding.revision)
        self.changed[finding.id] = finding
        if finding.status == "open":
            self.open[key] = finding
        else:
            self.open.pop(key, None)

    def resolve(self, key: str, last_step: int | None, now_ns: int | None) -> None:
        if before := self.open.get(key):
            self.post(key, replace(before, status="resolved", last_step=last_step, action="none"), now_ns)

    def withdraw(self, key: str, now_ns: int | None) -> None:
        """The finding was wrong, or a better one stands in for it: it blames nobody any more."""
        if before := self.open.get(key):
            cleared = replace(before, status="withdrawn", nodes=[], ranks=[], action="none")
            self.post(key, replace(cleared, gpu_hours_lost=None), now_ns)

    def take_changes(self) -> list[Finding]:
        changes, self.changed = list(self.changed.values()), {}
        return changes


def _continued(earlier: Series, latest: Series, onset: int) -> Series:
    """Detectors remember only the latest steps. This keeps the onset too, and some of those between."""
    # A connection that has moved to another path has no values before the move.
    start = next((at for at, value in enumerate(latest.values) if value is not None), -1)
    old = [at for at, step in enumerate(earlier.steps) if step < latest.steps[start]]
    whole = sum(earlier.steps[at] < onset for at in old) + _POINTS_AFTER_ONSET
    # A power of two, so that a wider spacing picks among the points that a narrower one kept.
    spacing = 1 << (max(latest.steps[start] - onset, 0) // _THINNED_POINTS).bit_length()
    thinned = {earlier.steps[at] // spacing: at for at in reversed(old[whole:])}
    kept = old[:whole] + sorted(thinned.values())
    return replace(
        latest,
        steps=[earlier.steps[at] for at in kept] + latest.steps[start:],
        values=[earlier.values[at] for at in kept] + latest.values[start:],
        peers=[earlier.peers[at] for at in kept] + latest.peers[start:],
    )


def _blame(finding: Finding) -> tuple[bool, bool]:
    """A slow rank may be named long before its node is."""
    return bool(finding.ranks), finding.kind == "rank_slow" and bool(finding.nodes)
