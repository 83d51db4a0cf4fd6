import gzip
import os
import pickle

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from laggard.files import limits
from laggard.ingest.readers.common.safe_pickle import load_plain
from laggard.schema.errors import LaggardError
from tests.ingest.helper import job_tables, read, write

DEEP = 100_000


@pytest.mark.parametrize(
    ("name", "make", "cause"),
    [
        ("steps.csv", lambda: b"job,step\n" + b"7" * (limits.LINE_BYTES + 1) + b"\n", "longer than 16 MiB"),
        ("job.log", lambda: b"x" * (limits.LINE_BYTES + 1), "longer than 16 MiB"),
        (
            "trace.json.gz",
            lambda: gzip.compress(b'{"traceEvents":') + gzip.compress(b" " * 2**24) * 500,
            "unpacks",
        ),
        ("steps.jsonl", lambda: b'{"step": 1, "x": ' + b"[" * DEEP + b"]" * DEEP + b"}\n", "nests more"),
        ("trace.json", lambda: b'{"traceEvents": ' + b"[" * DEEP, "nests more"),
        ("trace.json", lambda: b'{"traceEvents": ' + b"9" * DEEP + b"}", "number that is too long"),
        ("trace_0", lambda: b"\x80\x02" + b"(" * DEEP, "nests more"),
        ("trace_0", lambda: b"\x80\x02})" + b"\x85" * DEEP + b"Ns.", "damaged"),
        ("trace_0", lambda: b"\x80\x02Nr\xff\xff\xff\xff.", "not a Flight Recorder dump"),
        ("trace_99999999", lambda: pickle.dumps({"entries": []}), "not between 0 and 1,048,575"),
    ],
)
def test_a_file_past_a_limit_is_refused_with_the_limit(tmp_path, name, make, cause):
    (tmp_path / name).write_bytes(make())
    with pytest.raises(LaggardError, match=cause):
        read(tmp_path)


def test_a_parquet_file_that_unpacks_hugely_is_refused_by_its_footer(tmp_path):
    ones = pl.select(step=pl.repeat(1, limits.PARQUET_FREE_ROWS + 1, dtype=pl.Int8))
    with pytest.raises(LaggardError, match="rows for each byte"):
        read(write(tmp_path / "steps.parquet", ones))


def test_a_pipe_is_not_waited_on(tmp_path):
    write(tmp_path / "steps.csv", job_tables()["steps"])
    os.mkfifo(tmp_path / "steps-1.csv")
    assert read(tmp_path)[1].skipped_files[0].reason == "it is not a regular file"


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_pickle_runs_no_code(tmp_path, protocol):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "trace_0").write_bytes(pickle.dumps({"entries": [MakesFolder()]}, protocol))
    with pytest.raises(LaggardError, match="more than plain data"):
        read(tmp_path)
    assert not (tmp_path / "ran").exists()


PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: (
        st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text() | st.integers(), inner)
    ),
    max_leaves=8,
)


@given(PLAIN, st.integers(2, 5))
def test_plain_data_loads_as_with_the_standard_unpickler(value, protocol):
    shared = [value, value, *([str(n)] * 2 for n in range(300))]
    assert load_plain(pickle.dumps(shared, protocol)) == shared
