import io
import subprocess
import time
from contextlib import closing
from types import SimpleNamespace

import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kafka import KafkaProducer

from laggard.ingest.live import rows as live_rows
from laggard.kafka import telemetry
from laggard.kafka.fast_arrow import shape, stack
from laggard.kafka.sender import home_partition
from laggard.kafka.telemetry import arrow_parts, decode, headers_for, read_arrow
from laggard.schema.tables import TABLES
from scripts.kafka.broker import free_port
from tests.service.live import comparable, until

STEP = b'{"rank": 0, "step": 1, "start_ns": 1772421160000000001, "end_ns": 1772421165000000003}'
JSONL = headers_for("steps") | {"encoding": b"jsonl"}


def message(value, headers=JSONL, key=b"job"):
    return SimpleNamespace(key=key, value=value, headers=list(headers.items()))


def arrow(rows):
    [value] = arrow_parts(rows, 1 << 20)
    return value


def heartbeats(node):
    rows = {"job": "job", "group": [f"tp{node}", "dp", "é"], "rank": node, "time_ns": 2**60 + node}
    return TABLES["progress"].frame(
        rows
        | {"entered_seq": 2, "finished_seq": 1, "p2p": [node % 2 == 0, None, True], "op": [None, "send", "x"]}
    )


def test_a_batch_is_split_to_fit_and_keeps_its_order():
    names = ["n" * (2000 if rank % 97 == 0 else 1) for rank in range(3000)]
    rows = pl.DataFrame({"rank": range(3000), "node": names})
    parts = list(arrow_parts(rows, 5000))
    assert max(map(len, parts)) <= 5000
    assert pl.concat(pl.DataFrame(read_arrow(part)) for part in parts).equals(rows)


@given(st.data())
def test_stacking_gives_what_arrow_gives(data):
    rows = data.draw(st.integers(1, 20))
    kinds = {
        pa.int32(): st.integers(-9, 9),
        pa.float64(): st.floats(allow_nan=False),
        pa.bool_(): st.booleans(),
        pa.string(): st.text(max_size=3),
        pa.large_string(): st.sampled_from(["", "é"]),
    }
    columns = {
        str(kind): pa.array(data.draw(st.lists(st.none() | values, min_size=rows, max_size=rows)), kind)
        for kind, values in kinds.items()
    }
    values = []
    for _ in range(3):
        sink, table = pa.BufferOutputStream(), pa.table(columns).take(data.draw(st.permutations(range(rows))))
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        values.append(sink.getvalue().to_pybytes())
    assert len(set(map(shape, values))) == 1
    assert stack(values).to_pylist() == [row for value in values for row in read_arrow(value).to_pylist()]


@settings(max_examples=100)
@given(st.integers(0, 10**6), st.integers(1, 255), st.sampled_from([1, 8]))
def test_a_damaged_message_costs_no_other_its_rows(at, flip, copies):
    good = [heartbeats(node) for node in range(10, 20)]
    damaged = bytearray(arrow(heartbeats(20)))
    damaged[at % len(damaged)] ^= flip
    values = [*map(arrow, good), *[bytes(damaged)] * copies]
    decoded = decode([message(value, headers_for("progress")) for value in values])
    rows = pl.concat(batch.rows for batch in decoded.batches())
    assert set(pl.concat(good).rows()) <= set(rows.rows())
    assert len(decoded.dead) in (0, copies)


@pytest.mark.parametrize("write", ["write_ipc", "write_ipc_stream"])
@pytest.mark.parametrize("compression", ["uncompressed", "zstd"])
def test_other_writers_arrow_is_read(write, compression):
    value, rows = io.BytesIO(), heartbeats(1)
    getattr(rows, write)(value, compression=compression)
    [batch] = decode([message(value.getvalue(), headers_for("progress"))] * 9).batches()
    assert batch.rows.equals(pl.concat([rows] * 9))


def test_bad_rows_are_counted_and_the_rest_of_their_message_is_kept():
    foreign = STEP.replace(b"{", b'{"job": "other",')
    decoded = decode([message(b"\n".join([STEP, b"{oops", b'{"step": -1}', foreign])), message(STEP)])
    rows = pl.concat(batch.rows for batch in decoded.batches())
    assert rows.select("job", "end_ns").rows() == [("job", 1772421165000000003)] * 2
    assert (decoded.rejected_rows, decoded.dead) == (3, [])


@pytest.mark.parametrize("encoding", ["arrow", "jsonl"])
@pytest.mark.parametrize("flawed", [False, True])
def test_many_jobs_messages_are_read_together_and_each_row_keeps_its_key(encoding, flawed, monkeypatch):
    calls, conform = [], live_rows.conform
    monkeypatch.setattr(live_rows, "conform", lambda *args, **more: calls.append(1) or conform(*args, **more))
    frames = {f"job{n}": {"job": [None, f"job{n}"][: 1 + n % 2], "step": n} for n in range(20)}
    expected = sorted((job, rows["step"]) for job, rows in frames.items() for _ in rows["job"])
    if flawed:
        frames["job4"], frames["job6"] = {"job": [None, "job5"], "step": 4}, {"job": None, "step": [-1, 6]}
    write = arrow if encoding == "arrow" else lambda rows: rows.write_ndjson().encode()
    headers = headers_for("steps") | {"encoding": encoding.encode()}
    decoded = decode(
        [message(write(pl.DataFrame(one)), headers, job.encode()) for job, one in frames.items()]
    )
    assert sorted(row for batch in decoded.batches() for row in batch.rows["job", "step"].rows()) == expected
    assert (decoded.rejected_rows, decoded.dead) == (2 * flawed, []) and (flawed or len(calls) <= 2)


def test_bad_messages_go_to_the_dead_letters_and_the_stream_goes_on(site, run):
    site.configure(kafka={"max_message_bytes": telemetry.MAX_MESSAGE_BYTES + 10_000})
    bad = {
        "upgrade Laggard": (b"hot", STEP, JSONL | {"format": b"2"}),
        "no `table` header": (b"hot", STEP, {}),
        "the tables are": (b"hot", STEP, JSONL | {"table": b"stepz"}),
        "not arrow or jsonl": (b"hot", STEP, JSONL | {"encoding": b"avro"}),
        "no key": (None, STEP, JSONL),
        "not whole JSON": (b"hot", b"\xff\x00 oops", JSONL),
        "it is empty": (b"hot", None, JSONL),
        "not arrow": (b"hot", arrow(heartbeats(1))[:-100], headers_for("steps")),
        "needs the column": (b"hot", arrow(pl.DataFrame({"rank": [1]})), headers_for("steps")),
        "over the limit": (b"hot", STEP + b" " * telemetry.MAX_MESSAGE_BYTES, JSONL),
    }
    site.publish(run.part(0, 0.5))
    site.send_raw(bad.values())
    site.publish(run.part(0.5, 1))
    site.configure()
    assert comparable(site.end_of_input().findings.to_dicts()) == run.findings
    reasons = [dict(record.headers)["reason"].decode() for record in site.read("dead")]
    assert len(reasons) == len(bad) == site.service.status.dead_letters
    for words in bad:
        assert any(words in reason for reason in reasons), words


def test_records_are_unpacked_as_the_client_unpacks_them(site, monkeypatch):
    site.broker.topics()
    messages = [(None, b"v" * 70_000, []), (b"k", None, [("é", b"")]), (b"", b"", [("a", b"1"), ("a", b"2")])]
    for options in ({}, {"linger_ms": 50}, {"compression_type": "gzip"}, {}):
        with closing(KafkaProducer(bootstrap_servers=site.address, **options)) as producer:
            for number, (key, value, headers) in enumerate(messages * 2):
                for topic in (site.topic, f"{site.topic}.dead"):
                    producer.send(
                        topic, value, key, headers, partition=0, timestamp_ms=time.time_ns() // 10**6 - number
                    )

    def read():
        return [record[:9] for topic in ("telemetry", "dead") for record in site.read(topic)]

    quick = read()
    monkeypatch.setattr("laggard.kafka.broker.use_fast_fetch", lambda consumer: None)
    assert len(quick) == 48
    assert quick == read()


def test_kcat_can_produce_json_lines(kcat, site, run):
    """With kcat's own hash and a codec that the Python client lacks, as a user might run it."""
    site.configure(kafka={"partitions": 3})
    site.broker.telemetry_topic()
    for table in ("ranks", "groups", "gpus", "nics", "stacks", "transfers", "collectives", "steps", "events"):
        rows = pl.concat(batch.rows for batch in run.batches if batch.table == table).filter(job="hot")
        files = [site.folder / f"{table}-{n}.jsonl" for n in range(0, rows.height, 2000)]
        for file, part in zip(files, rows.iter_slices(2000), strict=True):
            part.write_ndjson(file)
        headers = ["-H", f"table={table}", "-H", "encoding=jsonl", "-H", "format=1"]
        command = ["kcat", "-P", "-b", site.address, "-t", site.topic, "-k", "hot", "-z", "snappy"]
        subprocess.run([*command, *headers, *files], check=True)
    assert site.read("telemetry")[0].partition != home_partition(b"hot", 3)
    found = site.end_of_input().findings.filter(kind="rank_slow")
    assert comparable(found.to_dicts()) == {k: f for k, f in run.findings.items() if f["kind"] == "rank_slow"}


def test_the_emulator_keeps_to_its_speed(site, cli):
    (scenario := site.folder / "small.toml").write_text("steps = 8\ncluster.nodes = 1\n[[jobs]]")
    assert cli("simulate", scenario, *site.flags, "--speed", 0).status == 2
    began_ns = time.time_ns()
    sent = cli("simulate", scenario, *site.flags, "--speed", 25, "--json").json
    elapsed_ns, batches = time.time_ns() - began_ns, decode(site.read("telemetry")).batches()
    assert sum(batch.rows.height for batch in batches) == sent["rows"]
    steps = pl.concat(batch.rows for batch in batches if batch.table == "steps")
    assert abs(steps["start_ns"].min() - began_ns) < elapsed_ns + 10**10
    assert elapsed_ns * 25 >= steps["end_ns"].max() - steps["start_ns"].min() - 10**9


def test_tls_and_sasl_come_from_the_environment_and_no_secret_is_printed(site, kafka, run, cli, monkeypatch):
    settings = {"SECURITY_PROTOCOL": "SASL_SSL", "SSL_CAFILE": kafka.certificate, "SASL_USERNAME": "agent"}
    for key, value in settings.items():
        monkeypatch.setenv(f"LAGGARD_KAFKA_{key}", str(value))
    flags = [run.folder, *site.flags, "--kafka", f"127.0.0.1:{kafka.secure_port}"]
    site.configure(kafka={"sasl_password": "wrong-secret", "retry_s": 3})
    refused = until(
        lambda: "password" in (ran := cli("publish", *flags)).err and ran
    )  # TLS may start slowly.
    assert refused.status == 2
    site.configure(kafka={"sasl_password": "wrong-secret"})
    monkeypatch.setenv("LAGGARD_KAFKA_SASL_PASSWORD", "open-sesame")
    sent = cli("publish", *flags)
    assert sent.status == 0, sent.err
    shown = refused.err + sent.out + sent.err + repr(site.broker.config)
    assert "secret" not in shown.replace("SecretStr", "") and "sesame" not in shown


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--kafka", f"127.0.0.1:{free_port()}"], "does not answer"),
        (["--kafka", "kafka://me:secret@127.0.0.1"], "HOST:PORT"),
        (["--topic", "a b"], "letters"),
    ],
    ids=["away", "url", "topic"],
)
def test_a_producer_that_cannot_start_says_why(offline, run, cli, flags, words):
    offline.configure(kafka={"retry_s": 1})
    ran = cli("publish", run.folder, *offline.flags, *flags)
    assert ran.status == 2
    assert words in ran.err and "secret" not in ran.err


def test_a_later_releases_column_is_passed_over_and_its_table_costs_no_other_message():
    rows = heartbeats(1)
    wider = rows.with_columns(added_later=7)
    decoded = decode(
        [
            message(arrow(wider), headers_for("progress")),
            message(wider.write_ndjson().encode(), headers_for("progress") | {"encoding": b"jsonl"}),
            message(arrow(wider), headers_for("added_later")),
        ]
    )
    assert [batch.rows.equals(rows) for batch in decoded.batches()] == [True, True]
    assert (decoded.rejected_rows, len(decoded.dead)) == (0, 1)
