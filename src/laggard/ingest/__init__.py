"""Telemetry in: files of many formats, and Kafka."""

from laggard.ingest.load import JobRows, Logs, read_logs

__all__ = ["JobRows", "Logs", "read_logs"]
