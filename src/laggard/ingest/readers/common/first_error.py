"""Why an attempt crashed, by the events that were read."""

import polars as pl

from laggard.ingest.merge.order import AttemptRows
from laggard.schema.exit_reasons import ECHOES, Reason, classify


def first_error(attempt: AttemptRows | None) -> tuple[Reason | None, str]:
    """The reason and the message of the earliest crash that is no echo, or else of the earliest."""
    if attempt is None:
        return None, ""
    crashes = attempt.table("events").filter(event="crashed").sort("time_ns")
    stated = crashes.select("reason", pl.col("message").fill_null("")).unique(maintain_order=True)
    errors = [(reason or classify(message), message) for reason, message in stated.iter_rows()]
    return min(errors, key=lambda error: error[0] in ECHOES or not error[1], default=(None, ""))
