import base64
import http.client
import shutil

import polars as pl
import pytest
from fastapi import APIRouter, Depends

import laggard
from laggard.ingest.live.tail import Tailer
from laggard.pipeline import Pipeline
from laggard.schema.config import Config
from laggard.schema.errors import LaggardError
from laggard.schema.results import Results
from laggard.service.client import Client
from laggard.service.context import Service
from laggard.service.http import app, bodies
from laggard.service.http.access import may_change, token_for
from laggard.service.server import run as server
from laggard.service.worker.jobs import JobPipelines
from laggard.store import Store
from laggard.store.results import Page
from tests.service.live import comparable, until_read
from tests.store.samples import finding, job, results


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A server on a copy of `stored.duckdb`, with one more route that changes something."""
    router = APIRouter()
    router.post("/change", dependencies=[Depends(may_change)])(lambda: "done")
    monkeypatch.setattr(app, "ROUTERS", [*app.ROUTERS, router])
    monkeypatch.delenv("LAGGARD_TOKEN", raising=False)
    monkeypatch.chdir(tmp_path)
    with Store.open("stored.duckdb") as store:
        store.write(results())
    with (
        Store.open(shutil.copy("stored.duckdb", "served.duckdb")) as store,
        server.listen("127.0.0.1", 0) as port,
    ):
        service = Service(store)
        with server.answering(service, port) as url:
            yield service, url


def status(url, path, method="GET", body=None, **headers):
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=30)
    connection.request(method, path, body, headers)
    code = connection.getresponse().status
    connection.close()
    return code


@pytest.mark.parametrize(
    "args",
    [
        ["findings", "--json"],
        ["findings", "--json", "--node", "a&b=c", "--open", "--since", "2026-03-02T04:00+01:00"],
        ["explain", "9f"],
        ["explain", "9f", "--json"],
        ["export", "out", "--json"],
    ],
    ids=" ".join,
)
def test_a_server_answers_as_its_database_does(served, cli, args):
    asked = cli(*args, "--url", served[1])
    assert (asked.status, asked.out) == (0, cli(*args, "--db", "stored.duckdb").out)


def test_a_servers_refusal_reaches_the_user(served, cli):
    assert "no finding's id" in cli("explain", "00", "--url", served[1]).err
    assert "90m" in cli("findings", "--since", "then", "--url", served[1]).err


def test_without_a_token_only_local_names_may_read_and_nobody_may_change(served):
    url = served[1]
    assert status(url, "/metrics") == 200
    assert status(url, "/v1/findings", Host="rebound.example") == 403
    assert status(url, "/change", "POST") == 403


def test_a_token_guards_all_but_healthz(served, cli, monkeypatch):
    service, url = served
    service.token = "right"
    browser = "Basic " + base64.b64encode(b"anyone:right").decode()
    assert [status(url, path) for path in ("/healthz", "/metrics", "/v1/findings")] == [200, 401, 401]
    for header, read, change in [("Bearer right", 200, 200), (browser, 200, 401), ("Bearer wröng", 401, 401)]:
        assert status(url, "/metrics", Authorization=header) == read
        assert status(url, "/change", "POST", Authorization=header) == change
    assert "LAGGARD_TOKEN" in cli("findings", "--url", url).err
    monkeypatch.setenv("LAGGARD_TOKEN", "right")
    assert cli("findings", "--url", url).status == 0


def test_a_body_is_refused_unread_without_the_token_or_over_the_limit(served, monkeypatch):
    service, url = served
    service.token = "right"
    promised = {"Content-Length": "300000000"}  # It never comes, so a server that waits for it times out.
    assert status(url, "/v1/orders", "POST", **promised) == 401
    assert status(url, "/v1/orders", "POST", Authorization="Bearer right", **promised) == 413
    monkeypatch.setattr(bodies, "MAX_BODY_BYTES", 10)
    assert status(url, "/v1/orders", "POST", iter([b"[1, 2, 3,", b"4]"]), Authorization="Bearer right") == 413


def test_a_bad_body_gets_a_4xx(served):
    service, url = served
    service.token = "right"
    headers = {"Authorization": "Bearer right", "Content-Type": "application/json"}
    order = b'{"verb": "quarantine", "who": "ada", "node": "n1", "reason": %s}'
    sweep = b'{"measurements": [{"test": "matmul", "setup": "", "nodes": ["n1"], "device": "", "value": %s}]}'
    for value in (b"NaN", b"-Infinity", b"1e999", rb'"\ud800"', b'"\xff"', b'"cut', b"[" * 100_000):
        for path, body in {"orders": order, "sweeps": sweep, "plans": b'{"format": 1, "flows": %s}'}.items():
            assert status(url, f"/v1/{path}", "POST", body % value, **headers) == 422, (path, value[:10])
    assert status(url, "/v1/orders", "POST", order % '"é"'.encode(), **headers) == 200


def test_pages_add_up_to_the_whole_list(served):
    service, url = served
    later = [
        finding(id=f"f{n}", job=f"j{n % 2}", detected_at=f"2026-03-0{n + 1}T00:00:00Z") for n in range(5)
    ]
    service.store.write(Results([job(job="j0", ended=True), job(job="j1")], later))
    client = Client(url)
    for selection, newest in [({}, {"f4", "f3"}), ({"open": True}, {"f3", "f1"})]:
        whole = client.get("/v1/findings", **selection)["findings"]
        pages = [client.get("/v1/findings", limit=2, offset=at, **selection) for at in (0, 2, 4)]
        assert {one["id"] for one in pages[0]["findings"]} == newest
        assert sorted(one["id"] for page in pages for one in page["findings"]) == sorted(
            f["id"] for f in whole
        )
        assert {page["total"] for page in pages} == {len(whole)}
    assert service.store.frame("step_times", Page(1, 1))["step"].to_list() == [2]
    assert [status(url, f"/v1/tables/step_times?{query}") for query in ("limit=1", "limit=-1")] == [200, 422]


def test_any_address_but_loopback_needs_a_token(tmp_path, monkeypatch):
    monkeypatch.delenv("LAGGARD_TOKEN", raising=False)
    assert token_for("::1", None) == (None, None)
    for host in ("0.0.0.0", "", "login-1"):
        with pytest.raises(LaggardError, match="needs a token"):
            token_for(host, None)
    made = [token_for("0.0.0.0", tmp_path / name)[0] for name in ("a", "a", "b")]
    assert made[0] == made[1] != made[2]
    assert not (tmp_path / "a").stat().st_mode & 0o007


def test_a_port_in_use_is_a_plain_error(served, cli):
    ran = cli("serve", "--port", served[1].rpartition(":")[2])
    assert (ran.status, "cannot listen" in ran.err) == (2, True)


def append(folder, batches):
    for batch in batches:
        with (folder / f"{batch.table}-all.jsonl").open("ab") as file:
            batch.rows.write_ndjson(file)


def test_a_followed_folder_gives_what_a_replay_gives_across_a_restart(offline, run):
    (folder := offline.folder / "shared").mkdir()
    append(folder, run.part(0, 0.3))
    with offline.serving(follow=folder) as client:
        append(folder, run.part(0.3, 0.5))
        until_read(client, run.part(0, 0.5))
    for old in folder.iterdir():
        old.unlink()
    (later := folder / "later").mkdir()
    append(later, run.part(0.5, 1))
    stored = offline.end_of_input(follow=folder)
    assert comparable(stored.findings.to_dicts()) == run.findings
    assert stored.input.rows == laggard.replay(run.folder).input.rows


def test_a_followed_folder_may_hold_parquet(offline, run):
    assert comparable(offline.end_of_input(follow=run.folder).findings.to_dicts()) == run.findings


def test_a_backlog_is_read_in_time_order_and_a_torn_line_waits(tmp_path):
    paths = {tmp_path / "dense": 1, tmp_path / "sparse": 50}
    for path, gap in paths.items():
        path.write_text("".join(f'{{"time_ns": {at}}}\n' for at in range(1, 5000, gap)) + '{"time_ns": 50')
    tailer, rounds = Tailer({}), []
    while read := tailer.read(list(paths), round_bytes=1):
        rounds.append(pl.read_ndjson(b"".join(piece.lines for piece in read))["time_ns"].sort())
    assert len(rounds) > 3
    assert pl.concat(rounds).to_list() == sorted([*range(1, 5000), *range(1, 5000, 50)])
    with (tmp_path / "dense").open("a") as file:
        file.write("00}\n")
    assert [piece.lines for piece in tailer.read(list(paths))] == [b'{"time_ns": 5000}\n']


def test_a_job_that_breaks_the_detectors_stops_no_other(run, monkeypatch):
    flush = Pipeline.flush
    monkeypatch.setattr(Pipeline, "flush", lambda self: 1 / 0 if self.jobs() == ["stuck"] else flush(self))
    shard = JobPipelines(Config(), None, {})
    for batch in run.batches:
        shard.feed(batch)
    shard.detect()
    found = {(finding.job, finding.kind) for finding in shard.take_results()[0].findings}
    assert {("hot", "rank_slow"), ("stuck", "data_gap")} <= found
