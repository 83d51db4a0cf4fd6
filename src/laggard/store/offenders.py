"""Each node's record over all stored jobs."""

from datetime import datetime

from laggard.schema.offenders import SLOW_PACE, Offender, worst_first
from laggard.schema.queries import parse_since
from laggard.schema.records import from_plain
from laggard.store.database import Database
from laggard.store.results import UPDATED

_RECORDS = f"""
    WITH timed AS (
        SELECT job, attempt,
               coalesce(account.ended_s - account.started_s, nullif(steps * step_seconds, 0)) AS seconds
        FROM jobs WHERE {UPDATED} >= $since
    ), attempts AS (
        -- A log that tells only of a crash counts as an attempt of the usual length.
        SELECT job, attempt, coalesce(seconds, median(seconds) OVER (), 3600) / 3600 AS hours FROM timed
    ), recent AS (
        SELECT * FROM findings WHERE status != 'withdrawn' AND {UPDATED} >= $since
    ), blames AS (
        SELECT job, attempt, node, coalesce(sum(share), 0) AS gpu_hours FROM (
            SELECT job, attempt, unnest(nodes) AS node, gpu_hours_lost / len(nodes) AS share FROM recent
        ) GROUP BY ALL
    ), suspicions AS (
        SELECT job, attempt, node, max(share) AS share FROM (
            SELECT job, attempt, unnest(suspects) AS node, 1 / len(suspects) AS share FROM recent
            WHERE kind != 'data_gap'
        ) WHERE NOT starts_with(node, 'rank ') GROUP BY ALL
    ), paces AS (
        SELECT job, attempt, node, max(factor) AS pace
        FROM rank_means JOIN placements USING (job, attempt, rank) GROUP BY ALL
    ), ran AS (
        SELECT job, attempt, node FROM placements SEMI JOIN attempts USING (job, attempt)
        WHERE node IS NOT NULL
        UNION SELECT job, attempt, node FROM blames UNION SELECT job, attempt, node FROM suspicions
    )
    SELECT node, count(*) AS jobs, round(coalesce(sum(hours), 0), 4) AS hours,
           count(gpu_hours) AS blamed,
           count(share) FILTER (gpu_hours IS NULL) AS suspected,
           round(coalesce(sum(share) FILTER (gpu_hours IS NULL), 0), 3) AS suspicion,
           count(*) FILTER (pace >= $slow AND gpu_hours IS NULL AND share IS NULL) AS slow,
           round(avg(pace), 3) AS pace, round(coalesce(sum(gpu_hours), 0), 3) AS gpu_hours_lost
    FROM ran LEFT JOIN attempts USING (job, attempt) LEFT JOIN blames USING (job, attempt, node)
        LEFT JOIN suspicions USING (job, attempt, node) LEFT JOIN paces USING (job, attempt, node)
    GROUP BY node
"""


def worst_nodes(store: Database, since: str | None = None) -> list[Offender]:
    oldest = datetime.min if since is None else parse_since(since)
    rows = store.rows(_RECORDS, {"since": oldest, "slow": SLOW_PACE})
    return worst_first([from_plain(Offender, row) for row in rows])
