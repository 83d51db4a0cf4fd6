from datetime import UTC, datetime

import pytest

from laggard.schema.findings import Finding, JobSummary
from laggard.schema.results import RESULT_TABLES, Results
from laggard.service.context import Service
from laggard.service.server import run as server
from laggard.service.web.view_data import ViewData
from laggard.service.web.views import draw
from laggard.store import Store

NOW = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
FLEET = [f"n{number}" for number in range(8)]


def ran(name, nodes, findings=(), slow=None, at=NOW):
    whose = {"job": name, "attempt": 0}
    job = JobSummary(
        **whose,
        verdict="healthy",
        ranks=len(nodes),
        nodes=len(nodes),
        steps=3600,
        step_seconds=1,
        updated_at=at,
    )
    placed = whose | {"rank": range(len(nodes)), "node": nodes}
    means = placed | {
        "factor": [1.07 if n == slow else 1.0 for n in nodes],
    }
    frames = [
        (table, RESULT_TABLES[table].frame(rows))
        for table, rows in (("placements", placed), ("rank_means", means))
    ]
    found = [
        Finding(id=f"{name}-{number}", **whose, kind="rank_slow", summary="", updated_at=at, **fields)
        for number, fields in enumerate(findings)
    ]
    return Results([job], found, frames)


@pytest.fixture
def db(tmp_path):
    blame = {"nodes": ["lemon"], "gpu_hours_lost": 2.0}
    with Store.open(tmp_path / "results.duckdb") as store:
        for number in range(6):
            # Two findings in one job are one mark.
            store.write(ran(f"a{number}", [*FLEET, "lemon"], [blame] * (number % 2 * 2), slow="n5"))
        for number in range(30):
            busy = [{"nodes": ["busy"], "gpu_hours_lost": 9.0}] * (number < 3)
            store.write(ran(f"b{number}", ["busy", "n0"], busy))
        for number in range(2):
            store.write(
                ran(f"c{number}", FLEET, [{"suspects": ["n3"]}, {"nodes": ["n4"], "status": "withdrawn"}])
            )
        store.write(ran("once", FLEET, [{"suspects": ["n6"]}]))
        store.write(ran("old", ["gone"], [{"nodes": ["gone"]}], at="2020-01-01T00:00:00Z"))
    return tmp_path / "results.duckdb"


def test_nodes_are_ranked_against_how_much_they_ran(db, cli):
    nodes = {one["node"]: one for one in cli("nodes", "--worst", "--db", db, "--json").json["nodes"]}
    assert set(nodes) == {"lemon", "gone", "busy", "n5", "n3"}
    assert next(iter(nodes)) == "lemon" and nodes["busy"]["score"] < 1.5 < nodes["lemon"]["score"]
    expected = {"jobs": 6, "hours": 6, "blamed": 3, "gpu_hours_lost": 12}
    assert {name: nodes["lemon"][name] for name in expected} == expected
    assert (nodes["n5"]["blamed"], nodes["n5"]["slow"], nodes["n3"]["suspected"]) == (0, 6, 2)


def test_since_leaves_out_older_jobs(db, cli):
    said = cli("nodes", "--worst", "--since", "30d", "--db", db).out
    assert "blamed in 3 of 6 jobs" in said and "gone" not in said
    assert cli("nodes", "--since", "30d", "--db", db).status == 2
    assert cli("nodes", "--worst", "--since", "soon", "--db", db).status == 2


def test_the_plain_list_the_server_and_the_fleet_view_show_them_too(db, cli):
    assert "lemon is in service, and was blamed in 3 of 6 jobs." in cli("nodes", "--db", db).out
    expected = cli("nodes", "--worst", "--db", db, "--json").json
    with Store.open(db) as store, server.listen("127.0.0.1", 0) as port:
        assert "Blamed in 3 of 6 jobs" in draw(ViewData(store), "fleet")
        with server.answering(Service(store), port) as url:
            assert cli("nodes", "--worst", "--url", url, "--json").json == expected
