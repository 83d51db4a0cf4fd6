"""Every command on every page is run as it is printed, from another folder."""

import html
import json
import re
import subprocess
import threading
from contextlib import contextmanager
from dataclasses import asdict, replace

import pytest

import laggard
from laggard.schema.errors import LaggardError
from laggard.schema.findings import Evidence
from laggard.schema.node_health import Breaker, Decision, Fleet, Memory, Node
from laggard.schema.results import Results
from laggard.service import address
from laggard.service.client import Client
from laggard.service.context import Service
from laggard.service.server import run
from laggard.store import Store, health
from tests.service.live import until
from tests.service.web.clusters import MARKUP, finding, job, rows
from tests.service.web.default_server import default_server

NODES = ["node5", "--help", "a  b; touch $(echo pwned) 'c", MARKUP]
TABS = ["overview", "fleet", "fabric", "evaluation", "node?name=zzz", "incident?id=zzz"]
ADVICE = "Run `laggard doctor`. `laggard place` keeps a restart away."
FABRIC = '[fabric]\nkind = "clos"\nleaves = 2\nspines = 2\nnodes_per_leaf = 4\n'


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """It holds the database, and the test runs in another."""
    folder, elsewhere = tmp_path / "ada's $HOME", tmp_path / "elsewhere"
    for one in (folder, elsewhere):
        one.mkdir()
    monkeypatch.chdir(elsewhere)
    monkeypatch.delenv("LAGGARD_TOKEN", raising=False)
    (tmp_path / "fabric.toml").write_text(FABRIC)
    blames = [
        finding(f"f{n}", job=MARKUP, nodes=[name], evidence=Evidence(advice=ADVICE))
        for n, name in enumerate(NODES)
    ]
    traffic = {
        "src_rank": [0],
        "dst_rank": 1,
        "connection": "",
        "src": "node0",
        "dst": "node7",
        "src_nic": "0",
        "dst_nic": "0",
        "bytes": 10**9,
    }
    frames = [
        rows("placements", MARKUP, rank=list(range(len(NODES))), node=NODES),
        rows("traffic", MARKUP, **traffic),
    ]
    failed = Node("failed", "triage", sweep="fail", held=True)
    with Store.open(folder / "laggard.duckdb") as store:
        store.write(Results([job(MARKUP)], blames, frames))
        fleet = Fleet({"failed": failed}, memory=Memory(Breaker(True, 1e9, "too many")))
        health.commit(store, Fleet(), Decision(fleet))
    return folder


def printed(views):
    """Whatever stands in <code> and starts with our name. No command may be left in backticks."""
    assert not [view for view in views if "`laggard " in view]
    codes = {code for view in views for code in re.findall(r"<code[^>]*>(laggard .*?)</code>", view, re.S)}
    return sorted(html.unescape(code.replace("<var>FABRIC</var>", "../fabric.toml")) for code in codes)


def dashboard_views(client):
    views, waiting = {}, list(TABS)
    while waiting:
        if (where := waiting.pop()) not in views:
            views[where] = client.get("/web/view", address=where)["view"]
            waiting += map(html.unescape, re.findall(r'<a [^<>]*?href="#([^"]+)"', views[where]))
    return list(views.values())


def report_views(cli, db):
    assert cli("report", "--db", db, "--out", "../report.html").status == 0
    page = (db.parent.parent / "report.html").read_text()
    views = json.loads(re.search(r'id="views">(.*?)</script>', page, re.S)[1])
    assert "<dialog" not in page and not [view for view in views.values() if "data-verb" in view]
    return list(views.values())


def run_all(cli, commands):
    """A real shell splits each one. Gives the words before the first flag, and how the command ended."""
    for command in commands:
        shell = subprocess.run(
            ["sh", "-c", f"laggard() {{ printf '%s\\0' \"$@\"; }}; {command}"], capture_output=True
        )
        words = shell.stdout.decode().split("\0")[:-1]
        quickly = ["--jobs", 1, "--detector", "default", "--part", "small"] if words[0] == "evaluate" else []
        yield " ".join(words[: 2 if words[0] in ("node", "breaker") else 1]), cli(*words, *quickly)


def out_of_service(cli, db):
    return {one["name"] for one in cli("nodes", "--json", "--db", db).json["nodes"] if one["held"]}


def test_the_dashboards_commands_work_beside_a_default_server(cli, folder, tmp_path, monkeypatch):
    db = folder / "laggard.duckdb"
    (folder / "shared").mkdir()
    with default_server(folder, "--follow", "shared") as server:
        client = Client(server.url)
        until(lambda: client.get("/healthz")["caught_up"])
        ran = list(run_all(cli, printed(dashboard_views(client))))
        # Nobody reports to this server, which `doctor` says with its own status.
        assert [(name, one.err) for name, one in ran if one.status != (3 if name == "doctor" else 0)] == []
        assert {name for name, _ in ran} == {
            *("breaker reset", "node quarantine", "node release", "nodes", "findings"),
            *("doctor", "evaluate", "explain", "plan"),
        }
        assert out_of_service(cli, db) == set(NODES)
        assert [name for name, _ in ran].count("explain") == len(NODES)

        again = printed(dashboard_views(client))
        assert not [one for one in again if re.match("laggard (breaker|evaluate|plan) ", one)]
        assert {one.status for _, one in run_all(cli, [one for one in again if " release " in one])} == {0}
        assert out_of_service(cli, db) == set()
        assert set(printed(report_views(cli, db))) <= set(printed(dashboard_views(client)))
        assert list((tmp_path / "elsewhere").iterdir()) == []

        monkeypatch.chdir(folder)
        assert "node5 is quarantined" in cli("node", "quarantine", "node5").out
        assert cli("finding", "wrong", "f0", "--reason", "a profiler ran").status == 0
        for shown in (cli("explain", "f0"), cli("findings")):
            assert re.search(r"Marked wrong by .* UTC: a profiler ran", shown.out)
        assert laggard.open_results().findings.filter(review="wrong")["id"].to_list() == ["f0"]
        assert str(folder / "laggard.duckdb.token") in cli("finding", "undo", "f0", "--url", server.url).err

    # It was killed, so its address is still there, and must not be used.
    assert (folder / "laggard.duckdb.server").exists() and address.find_server(db) is None
    assert cli("finding", "undo", "f0").status == 0


def test_a_reports_commands_work_on_its_database(cli, folder):
    db = folder / "laggard.duckdb"
    commands = [
        one for one in printed(report_views(cli, db)) if not re.match("laggard (doctor|evaluate)", one)
    ]
    assert {one.status for _, one in run_all(cli, commands)} == {0}
    assert out_of_service(cli, db) == set(NODES)


@contextmanager
def served(db, **access):
    stop = threading.Event()
    with Store.open(db) as store, run.listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=run.serve, args=(Service(store, **access), listener, [], stop))
        thread.start()
        try:
            until(lambda: address.find_server(db))
            yield
        finally:
            stop.set()
            thread.join()


def test_a_token_from_the_environment_is_written_nowhere_and_is_still_needed(cli, folder, monkeypatch):
    db = folder / "laggard.duckdb"
    with served(db, token="sesame"):
        assert "LAGGARD_TOKEN" in cli("explain", "f0", "--db", db).err
        monkeypatch.setenv("LAGGARD_TOKEN", "sesame")
        assert cli("finding", "acknowledge", "f0", "--db", db).status == 0
        assert "sesame" not in (folder / "laggard.duckdb.server").read_text()
    assert [path.name for path in folder.iterdir()] == ["laggard.duckdb"]


def test_a_servers_own_token_lasts_unless_others_could_have_read_it(folder):
    db = folder / "laggard.duckdb"
    token, path = address.own_token(db)
    assert path.stat().st_mode & 0o777 == 0o600 and address.own_token(db)[0] == token
    path.chmod(0o644)
    assert address.own_token(db)[0] != token and path.stat().st_mode & 0o777 == 0o600


def test_a_server_on_another_machine_is_not_looked_for_on_this_one(folder):
    db, path = folder / "laggard.duckdb", folder / "laggard.duckdb.server"
    theirs = address.Address("login-2", "127.0.0.1", 1, None)
    with run.listen("127.0.0.1", 0) as listener, address.advertised(db, listener, None):
        path.write_text(json.dumps(asdict(theirs)))
        with pytest.raises(LaggardError, match="only on login-2"):
            address.find_server(db)
        path.write_text(json.dumps(asdict(replace(theirs, host="0.0.0.0"))))
        assert address.find_server(db) == ("http://login-2:1", None)
