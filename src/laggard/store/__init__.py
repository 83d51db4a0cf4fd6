"""The DuckDB file of findings and summaries."""

from laggard.store.results import Store

__all__ = ["Store"]
