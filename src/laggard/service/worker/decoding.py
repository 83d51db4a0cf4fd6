"""Decodes the messages of several partitions at once, because validation costs the same for few rows."""

from collections.abc import Mapping

import polars as pl

from laggard.kafka.telemetry import Decoded, Record, decode
from laggard.schema.validation import Conformed


def decode_together(gathered: Mapping[int, list[Record]]) -> dict[int, Decoded]:
    """By partition. Empty unless all is valid, since each partition keeps its own count of defects."""
    owners = {(record.key, number) for number, records in gathered.items() for record in records}
    partitions = {key.decode(errors="replace"): number for key, number in owners}
    if len(gathered) < 2 or len(partitions) < len(owners):
        return {}
    decoded = decode([record for records in gathered.values() for record in records])
    if decoded.dead or decoded.notes:
        return {}
    shares = {number: Decoded() for number in gathered}
    for batch in decoded.batches():
        rows = batch.rows
        keys = rows["job"].fill_null(rows["node"]) if "node" in rows.columns else rows["job"]
        numbers = keys.replace_strict(partitions, default=None, return_dtype=pl.Int64)
        if numbers.has_nulls():
            return {}
        for own in rows.hstack([numbers.alias("partition")]).partition_by("partition"):
            shares[own.drop_in_place("partition")[0]].add(batch.table, Conformed(own, []))
    return shares
