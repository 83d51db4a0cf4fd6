"""Labels: what sweeps and operators said of nodes, and the candidates that they teach the model about."""

import json
from collections.abc import Iterable

from laggard.schema.node_health import Label
from laggard.store.database import Database

# For each label, the strongest candidate of its node: during the wrong finding that the label comes from, or
# else in the node's last job before the label.
_PAIRED = """
    WITH earlier AS (
        SELECT s.*, l.healthy, l.time, l.rowid AS label,
            max(s.stored_at) OVER (PARTITION BY l.rowid, s.job, s.attempt) AS job_stored_at
        FROM labels l JOIN node_scores s ON s.node = l.node LEFT JOIN findings f ON f.id = l.finding
        WHERE NOT EXISTS (FROM labelled_candidates k WHERE k.node = l.node AND k.time = l.time) AND if(
            l.finding IS NULL,
            s.stored_at <= l.time,
            f.kind = 'rank_slow' AND s.job = f.job AND s.attempt = f.attempt
            AND s.step >= coalesce(f.first_step, 0)
            AND (f.last_step IS NULL OR s.step <= greatest(f.last_step, f.detected_step))
        )
    )
    SELECT job, attempt, node, features, score, healthy, time FROM earlier
    QUALIFY row_number() OVER (PARTITION BY label ORDER BY job_stored_at DESC, score DESC, step) = 1
"""


def write_labels(store: Database, labels: Iterable[Label]) -> None:
    for label in labels:
        store.execute(
            "INSERT INTO labels VALUES (?, ?, ?, ?, make_timestamp(?::BIGINT), ?)",
            [label.node, label.healthy, label.source, label.reason, round(label.time_s * 1e6), label.finding],
        )


def drop_labels(store: Database, findings: list[str]) -> None:
    """Those that come from these findings."""
    theirs = "FROM labels WHERE list_contains(?::VARCHAR[], finding)"
    store.execute(
        f"DELETE FROM labelled_candidates k USING ({theirs}) l WHERE k.node = l.node AND k.time = l.time",
        [findings],
    )
    store.execute(f"DELETE {theirs}", [findings])


def keep_labelled_candidates(store: Database) -> None:
    """Copies them out of `node_scores`, whose rows expire."""
    store.execute(f"INSERT INTO labelled_candidates {_PAIRED}")


def labelled_candidates(store: Database) -> list[tuple[dict[str, float], bool, float]]:
    """Features, whether the node was faulty, and the score at the time; the oldest label first.

    A later label on the same node and job corrects an earlier one.
    """
    rows = store.rows(
        f"""
        FROM (FROM labelled_candidates UNION ALL ({_PAIRED}))
        QUALIFY row_number() OVER (PARTITION BY job, attempt, node ORDER BY time DESC) = 1
        ORDER BY time, node
        """
    )
    return [(json.loads(row["features"]), not row["healthy"], row["score"]) for row in rows]


def labels_version(store: Database) -> tuple[object, ...]:
    """It changes when a label comes or goes, and when a score arrives that a wrong finding's label awaits."""
    sql = """
        SELECT count(*), max(time), (
            SELECT count(*) FROM labels l JOIN findings f ON f.id = l.finding AND f.kind = 'rank_slow'
            SEMI JOIN node_scores s ON s.node = l.node AND s.job = f.job AND s.attempt = f.attempt
        ) FROM labels
    """
    return store.query(sql).row(0)
