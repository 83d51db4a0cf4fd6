"""Labels: what sweeps and operators said of nodes, for the next model version."""

from collections.abc import Iterable

from laggard.schema.node_health import Label
from laggard.store.database import Database


def write_labels(store: Database, labels: Iterable[Label]) -> None:
    for label in labels:
        store.execute(
            "INSERT INTO labels VALUES (?, ?, ?, ?, make_timestamp(?::BIGINT))",
            [label.node, label.healthy, label.source, label.reason, round(label.time_s * 1e6)],
        )
