"""Telemetry in: files of many formats, and Kafka."""

from laggard.ingest.load import Logs, read_logs

__all__ = ["Logs", "read_logs"]
