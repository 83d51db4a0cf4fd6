"""What the pipeline hands to the store: verdicts, findings and compact summaries, never raw rows."""

from dataclasses import dataclass, field

import polars as pl

from laggard.schema.findings import Finding, JobSummary
from laggard.schema.tables import job_table

_TEXT, _INT, _REAL = pl.String(), pl.Int64(), pl.Float64()
INFERRED = "inferred "
"""Begins the `connection` of traffic that follows from collectives, and was not measured."""

# A later row replaces an earlier one with the same key. No key column is ever null.
# fmt: off
RESULT_TABLES = {table.name: table for table in (
    # Where each rank ran.
    job_table("placements", "rank", "job rank",
              rank=_INT, node=_TEXT, gpu=_INT, gpu_uuid=_TEXT, nic=_TEXT, role=_TEXT),
    # The median rank's time for each step. The parts are means over the ranks, and add up to the time since
    # the step before. In a step that was not timed, all of that is in `other_ns`.
    job_table("step_times", "step", "job step",
              step=_INT, duration_ns=_INT, end_ns=_INT, phase=_TEXT, tokens=_INT, compute_ns=_INT,
              input_ns=_INT, gc_ns=_INT, communication_ns=_INT, waiting_ns=_INT, other_ns=_INT),
    # Means per step over a window of steps. `factor` is own time over the peers', per token where known.
    job_table("rank_windows", "first_step rank", "job first_step last_step rank",
              first_step=_INT, last_step=_INT, rank=_INT, node=_TEXT, own_ns=_INT, wait_ns=_INT,
              factor=_REAL),
    # The model's highest probability for a node in a window, where its timing made it a candidate at all.
    # `features` is the JSON object that the model saw; labels turn these rows into the next model.
    job_table("node_scores", "node step", "job node step",
              node=_TEXT, step=_INT, rank=_INT, score=_REAL, features=_TEXT),
    # The bytes per step on each connection between nodes. `connection` is empty where the source has none.
    job_table("traffic", "src_rank dst_rank connection", "job src_rank dst_rank connection",
              src_rank=_INT, dst_rank=_INT, connection=_TEXT, src=_TEXT, src_nic=_TEXT, dst=_TEXT,
              dst_nic=_TEXT, bytes=_INT, path=_TEXT),
    # The connections of each group or pair, with the log likelihood ratio that it slowed in a finding.
    # Rows whose `finding` is empty list the exchanges whose usual pace has been known since `time_ns`.
    job_table("exchanges", "finding exchange src_rank dst_rank", "job finding exchange src_rank dst_rank",
              finding=_TEXT, exchange=_TEXT, src_rank=_INT, dst_rank=_INT, src=_TEXT, src_nic=_TEXT,
              dst=_TEXT, dst_nic=_TEXT, weight=_REAL, time_ns=_INT),
    # As `rank_windows`, over all ordinary training steps so far.
    job_table("rank_means", "rank", "job rank", rank=_INT, own_ns=_INT, factor=_REAL),
    # Versions and settings. `rank` is -1 for those of the whole job.
    job_table("settings", "name rank", "job name rank", name=_TEXT, rank=_INT, value=_TEXT),
    # The stack samples of all ranks and training steps so far, by the innermost function.
    job_table("functions", "function", "job function", function=_TEXT, samples=_INT),
)}
# fmt: on


@dataclass
class Results:
    """What has changed since the last results. Storing them twice changes nothing."""

    jobs: list[JobSummary] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    frames: list[tuple[str, pl.DataFrame]] = field(default_factory=list)
    """Rows of `RESULT_TABLES`, by table name, oldest first."""

    def __bool__(self) -> bool:
        return bool(self.jobs or self.findings or self.frames)

    def extend(self, later: "Results") -> None:
        self.jobs += later.jobs
        self.findings += later.findings
        self.frames += later.frames
