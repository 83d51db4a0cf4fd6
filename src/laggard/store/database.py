"""One DuckDB file: opening it safely, transactions, queries and bulk inserts."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, Self

import duckdb
import polars as pl

from laggard.schema.errors import LaggardError
from laggard.store.migrations import migrate, newest_format, stored_format

Parameters = Sequence[object] | Mapping[str, object]

# DuckDB would otherwise download an extension for whatever a file looks like.
_SETTINGS: dict[str, Any] = {"autoinstall_known_extensions": False, "python_enable_replacements": False}


class Database:
    """Threads may share it: each call, and each transaction, has the connection to itself.

    Values go in as parameters. Table and column names come from our own code, never from users.
    """

    def __init__(self, connection: duckdb.DuckDBPyConnection, path: Path) -> None:
        self.path = path
        self._connection = connection
        self._lock = threading.RLock()
        self._in_transaction = False

    @classmethod
    def open(cls, path: str | PathLike[str], read_only: bool = False) -> Self:
        """Creates the file unless `read_only`. An older format is upgraded either way."""
        path = Path(path)
        if read_only and not path.exists():
            raise missing_database(path)
        connection = _connect(path, read_only)
        try:
            if not read_only:
                migrate(connection, path)
            elif stored_format(connection, path) < newest_format():
                connection.close()
                cls.open(path).close()
                connection = _connect(path, read_only)
        except BaseException:
            connection.close()
            raise
        return cls(connection, path)

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """All or nothing. One inside another joins the outer one."""
        with self._connected() as connection:
            if self._in_transaction:
                yield
                return
            connection.begin()
            self._in_transaction = True
            try:
                yield
            except BaseException:
                connection.rollback()
                raise
            else:
                connection.commit()
            finally:
                self._in_transaction = False

    def execute(self, sql: str, parameters: Parameters = ()) -> None:
        with self._connected() as connection:
            connection.execute(sql, parameters).complete()

    def rows(self, sql: str, parameters: Parameters = ()) -> list[dict[str, Any]]:
        with self._connected() as connection:
            result = connection.execute(sql, parameters)
            names = [column[0] for column in result.description]
            return [dict(zip(names, row, strict=True)) for row in result.fetchall()]

    def query(self, sql: str, parameters: Parameters = ()) -> pl.DataFrame:
        with self._connected() as connection:
            return pl.DataFrame(connection.sql(sql, params=parameters or None).to_arrow_table())

    def insert(self, table: str, frame: pl.DataFrame) -> None:
        """Columns are matched by name; those left out take their defaults."""
        self.upsert(table, frame, key=())

    def upsert(self, table: str, frame: pl.DataFrame, key: Sequence[str]) -> None:
        """A row replaces any earlier one with its key, in the table or in the frame. Keys are never null."""
        if frame.is_empty():
            return
        if key:
            frame = frame.unique(list(key), keep="last", maintain_order=True)
        same_key = " AND ".join(f'{table}."{name}" = incoming."{name}"' for name in key)
        with self.transaction():
            self._connection.register("incoming", frame.to_arrow())
            if key:
                self.execute(f"DELETE FROM {table} USING incoming WHERE {same_key}")
            self.execute(f"INSERT INTO {table} BY NAME SELECT * FROM incoming")
            self._connection.unregister("incoming")

    @contextmanager
    def _connected(self) -> Iterator[duckdb.DuckDBPyConnection]:
        with self._lock:
            try:
                yield self._connection
            except (duckdb.OperationalError, duckdb.FatalException) as error:  # A full disk, a damaged file.
                raise LaggardError(f"{self.path}: {error}") from None


def missing_database(path: Path) -> LaggardError:
    return LaggardError(
        f"{path.absolute()}: no such database. Name yours with --db, or its server with --url. "
        "`laggard replay PATH --db FILE` makes one"
    )


def _connect(path: Path, read_only: bool) -> duckdb.DuckDBPyConnection:
    if path.is_dir():
        raise LaggardError(f"{path}: a folder, not a database")
    try:
        # The prefix stops DuckDB from reading a meaning into names such as `x.csv` or `md:x`.
        return duckdb.connect(f"duckdb:{path.absolute()}", read_only=read_only, config=_SETTINGS)
    except duckdb.Error as error:
        if "Could not set lock" in str(error) or isinstance(error, duckdb.ConnectionException):
            raise LaggardError(
                f"{path}: in use by another process. If that is `laggard serve`, stop it first; "
                "or, where this command takes --url, ask the server with that"
            ) from None
        raise LaggardError(f"{path}: cannot be opened as a database: {error}") from None
