"""The database's format.

`formats/N/` holds the SQL files that lead from format N-1 to format N; they run in name order. A folder that
has been released is never edited.
"""

from pathlib import Path

import duckdb

from laggard.schema.errors import LaggardError

FORMATS = Path(__file__).parent / "formats"


def newest_format() -> int:
    return max(int(folder.name) for folder in FORMATS.iterdir() if folder.name.isdigit())


def stored_format(connection: duckdb.DuckDBPyConnection, path: Path) -> int:
    """0 for a database with nothing in it. One that is not ours, or is newer, is refused."""
    tables = {
        name for (name,) in connection.execute("SELECT table_name FROM information_schema.tables").fetchall()
    }
    if not tables:
        return 0
    if "laggard_format" not in tables:
        raise LaggardError(f"{path}: a DuckDB database, but not one of Laggard's; it was left as it is")
    [(version,)] = connection.execute("SELECT coalesce(max(version), 0) FROM laggard_format").fetchall()
    if version > newest_format():
        raise LaggardError(
            f"{path}: written by a newer Laggard (format {version}; this one reads up to {newest_format()}). "
            "Upgrade Laggard"
        )
    return int(version)


def migrate(connection: duckdb.DuckDBPyConnection, path: Path) -> None:
    """Takes every missing step in one transaction, so a failure leaves the database as it was."""
    steps = range(stored_format(connection, path) + 1, newest_format() + 1)
    if not steps:
        return
    connection.begin()
    try:
        connection.execute("CREATE TABLE IF NOT EXISTS laggard_format (version BIGINT NOT NULL)").complete()
        for version in steps:
            for script in sorted((FORMATS / str(version)).glob("*.sql")):
                connection.execute(script.read_text(encoding="utf-8")).complete()
            connection.execute("INSERT INTO laggard_format VALUES (?)", [version]).complete()
    except duckdb.Error as error:
        connection.rollback()
        raise LaggardError(
            f"{path}: cannot upgrade to format {steps[-1]}, so nothing changed: {error}"
        ) from None
    connection.commit()
