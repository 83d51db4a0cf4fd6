"""Reports a job that has stopped sending telemetry. It is the only finding that uses the wall clock."""

from datetime import UTC, datetime

from laggard.schema.findings import Finding, timestamp
from laggard.schema.queries import Selection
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


def check_silence(service: Service, listening_since_s: float, processed_until_s: float) -> None:
    """Both times are on the server's clock.

    Telemetry could arrive without a break since `listening_since_s`. All that arrived before
    `processed_until_s` has been through the detectors and is stored. So neither an outage nor lag counts as
    silence.
    """
    store, limits = service.store, service.config.service
    with store.transaction():
        standing = store.findings(Selection(open=True))
        open_gaps = {
            (finding.job, finding.attempt): finding for finding in standing if finding.model == _MODEL
        }
        changes = []
        for job in stream.live_jobs(store):
            gap = open_gaps.get((job.job, job.attempt))
            allowed_s = max(limits.job_silence_s, limits.job_silence_steps * (job.step_seconds or 0))
            if gap and gap.id == _gap(job, processed_until_s).id:
                del open_gaps[job.job, job.attempt]
                stream.mark_unknown(store, job)
            elif processed_until_s - max(job.heard_s, listening_since_s) > allowed_s:
                changes.append(_gap(job, processed_until_s))
                stream.mark_unknown(store, job)
        # No job's end closes the Xid of an idle node. By then the node's state tells of it.
        oldest = _utc(processed_until_s - limits.alert_after_end_s) or ""
        old_xids = (
            one for one in standing if one.model == IDLE_NODE_MODEL and (one.updated_at or "") < oldest
        )
        for over in [*open_gaps.values(), *old_xids]:
            over.status, over.revision, over.updated_at = (
                "resolved",
                over.revision + 1,
                _utc(processed_until_s),
            )
            changes.append(over)
        store.write(Results(findings=changes))
        stream.forget_heard(store, processed_until_s - limits.abandon_after_s)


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
