"""Reports a job that has stopped sending telemetry. It is the only finding that uses the wall clock."""

from datetime import UTC, datetime

from laggard.schema.findings import Finding, timestamp
from laggard.schema.results import Results
from laggard.service.context import Service
from laggard.service.data_gaps import gap_finding
from laggard.store import stream
from laggard.store.health import IDLE_NODE_MODEL

# Stored as the finding's `model`, to tell these findings from the detectors' own.
_MODEL = "server"
_ADVICE = (
    "This is no sign of a hang: a hung job still sends heartbeats. "
    "See whether the job is still in the queue, then run `laggard doctor`."
)


def check_silence(service: Service, listening_since_s: float, now_s: float) -> None:
    """Both times are on the server's clock. Call it when `service.status` has just been brought up to date.

    Telemetry could arrive without a break since `listening_since_s`, and a job is judged only up to the time
    that its worker has read. So neither an outage nor lag counts as silence.
    """
    store, limits, status = service.store, service.config.service, service.status
    # No job's end closes the Xid of an idle node. By then the node's state tells of it.
    oldest = _utc(now_s - limits.alert_after_end_s)
    with store.transaction():
        standing = store.findings_where(
            "status = 'open' AND (model = ? OR model = ? AND coalesce(updated_at, '') < ?)",
            [_MODEL, IDLE_NODE_MODEL, oldest],
        )
        over, changes = {finding.id: finding for finding in standing}, []
        for job in stream.live_jobs(store):
            read_until_s = now_s - status.lag_s(job.job)
            allowed_s = max(limits.job_silence_s, limits.job_silence_steps * (job.step_seconds or 0))
            if over and (name := _gap(job, now_s).id) in over:
                del over[name]
                stream.mark_unknown(store, job)
            elif read_until_s - max(job.heard_s, listening_since_s) > allowed_s:
                changes.append(_gap(job, read_until_s))
                stream.mark_unknown(store, job)
        for finding in over.values():
            finding.status, finding.updated_at = "resolved", _utc(now_s)
            finding.revision += 1
        store.write(Results(findings=[*changes, *over.values()]))
        if status.caught_up:
            stream.forget_heard(store, now_s - limits.abandon_after_s)


def _gap(job: stream.LiveJob, now_s: float) -> Finding:
    since = datetime.fromtimestamp(job.heard_s, UTC)
    summary = (
        f"The whole job has been silent since {since:%Y-%m-%d %H:%M:%S} UTC, without saying that it ended."
    )
    finding = gap_finding(job.job, job.attempt, f"silent {job.heard_s}", summary, _ADVICE)
    finding.model, finding.started_at = _MODEL, _utc(job.heard_s)
    finding.detected_at = finding.updated_at = _utc(now_s)
    return finding


def _utc(unix_s: float) -> str | None:
    return timestamp(round(unix_s * 1e9))
