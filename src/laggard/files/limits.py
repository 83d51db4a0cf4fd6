"""What a file may cost. Each limit is far above real use, and docs/telemetry.md states it."""

MIB = 1 << 20

LINE_BYTES = 16 * MIB
DOCUMENT_BYTES = 1024 * MIB
"""A profiler trace or a dump is parsed whole."""
NESTING = 200

UNPACKED_FREE_BYTES = 64 * MIB
UNPACKED_RATIO = 300
"""Past the free bytes. Logs compress 10 to 50 times; gzip itself stops near 1,000."""
ARCHIVE_MEMBERS = 100_000
COPIED_BYTES = 16 << 30
"""A pipe or an archive's member is copied to a temporary file."""

PARQUET_FREE_ROWS = 10_000_000
PARQUET_ROWS_PER_BYTE = 20
"""Past the free rows. Real timings take several bytes a row."""
