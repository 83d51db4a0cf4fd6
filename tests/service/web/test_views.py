"""What the views say, read without a browser."""

import html
import json
import re
import time
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import polars as pl
import pytest

from laggard.api import plan as planning
from laggard.schema.config.policy import PolicyConfig
from laggard.schema.findings import Evidence, Wait
from laggard.schema.node_health import Decision, Entry, Fleet, Order
from laggard.schema.results import Results
from laggard.service.context import Service
from laggard.service.freshness import FeedStatus
from laggard.service.node_health.loop import HealthLoop
from laggard.service.server import run
from laggard.service.web import page
from laggard.service.web.view_data import ViewData
from laggard.service.web.views import draw
from laggard.store import Store, health, stream
from laggard.store.plans import write_plan
from tests.service.web.clusters import add_large_job, finding, job, rows

FEED = FeedStatus(caught_up=True)


@pytest.fixture
def store(tmp_path):
    with Store.open(tmp_path / "results.duckdb") as store:
        yield store


def text(store, address="overview", **source):
    markup = re.sub(r"data-figure='[^']*'", "", draw(ViewData(store, **source), address))
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


def figures(view):
    return [json.loads(html.unescape(found)) for found in re.findall(r"data-figure='([^']*)'", view)]


def embedded_views(report):
    return json.loads(re.search(r'id="views">(.*?)</script>', report)[1])


@pytest.mark.parametrize(
    ("address", "says"),
    [
        ("overview", "No job has been seen yet"),
        ("fleet", "No node is known yet"),
        ("fabric", "No plan is stored"),
        ("evaluation", "No evaluation is stored"),
        ("job?name=gone", "Nothing is stored of a job 'gone'"),
        ("incident?id=gone", "No finding's id starts with 'gone'"),
        ("node?name=gone", "Nothing is known of a node 'gone'"),
        ("job?name=llm&attempt=x", "There is no view"),
        ("job?source=x", "There is no view"),
        ("search?q=%25", "None was found"),
        ("jobs?page=0", "There is no page 0"),
        ("nowhere", "There is no view"),
    ],
)
def test_an_empty_view_or_a_wrong_address_says_so(store, address, says):
    assert says in text(store, address)


def test_incidents_are_ranked_by_cost_but_a_cheap_urgent_one_leads(store):
    findings = [
        finding("cheap", nodes=["n1"], gpu_hours_lost=1, action="restart_now"),
        finding("costly", kind="stage_imbalance", gpu_hours_lost=50),
        finding("over", status="resolved", gpu_hours_lost=900),
        *(finding(f"shared{n}", incident="shared0", nodes=[f"s{n}"], gpu_hours_lost=30) for n in range(2)),
    ]
    store.write(Results([job()], findings))
    said = text(store)
    assert re.findall(r"Summary of (\w+)", said) == ["cheap", "shared0", "costly", "cheap", "over"]
    assert said.startswith("1 incident needs you")
    assert "about 111 GPU-hours" in said


def test_a_node_whose_finding_is_over_is_not_restarted_with_the_rest_of_its_incident(store):
    both = {"incident": "a", "action": "restart_now"}
    findings = [
        finding("a", nodes=["cured"], status="resolved", **both),
        finding("b", nodes=["sick"], evidence=Evidence(advice="Check the fans."), **both),
        finding("c", nodes=["mild"], incident="a", action="watch"),
    ]
    store.write(Results([job()], findings))
    for address in ("overview", "incident?id=b", "incident?id=c"):
        assert "Restart now, without mild, sick. Check the fans." in text(store, address)
    assert "Restart" not in text(store, "incident?id=a")


def test_the_open_finding_of_a_job_that_is_long_gone_or_restarted_pages_nobody(store):
    store.write(Results([job(ended=True)], [finding("a", nodes=["n1"], action="restart_now")]))
    assert "Leave n1 out when you restart" in text(store, feed=FEED)
    assert "Open incidents" not in text(store, feed=FEED)
    next_day = time.time() + 86400
    assert text(store, feed=FEED, now_s=next_day).startswith("No job is reporting")
    assert "Leave n1 out" in text(store, now_s=next_day), "a report on an old replay still has its verdict"
    store.write(Results([job(attempt=1, verdict="healthy")]))
    assert re.match("No open incident.*Job restarted", text(store))


def test_a_silent_or_unknown_job_never_reads_as_all_clear(store):
    store.write(Results([job(verdict="healthy")]))
    stream.write_heard(store, ["llm"], time.time())
    assert text(store, feed=FEED).startswith("No open incident")
    assert re.match("Cannot tell.*Stale: no data for 10 min", text(store, feed=FEED, now_s=time.time() + 600))
    assert text(store, feed=FeedStatus(reachable=False)).startswith("Cannot tell")
    store.write(Results([job(verdict="unknown")]))
    assert text(store).startswith("Cannot tell")


def test_what_the_overview_leaves_out_is_on_later_pages(store):
    old = [finding(f"f{n}", job=f"j{n}", status="resolved", gpu_hours_lost=n) for n in range(130)]
    store.write(Results([job(one.job) for one in old], old))
    assert "105 more incidents" in text(store) and "Summary of f129." in text(store)
    pages = [set(re.findall(r"Summary of (\w+)", text(store, f"incidents?page={n}"))) for n in (1, 2)]
    assert pages == [{one.id for one in old[30:]}, {one.id for one in old[:30]}]
    assert len(re.findall(r"\bj\d+", text(store, "jobs?page=2"))) == 30
    assert "the last is 2" in text(store, "jobs?page=3")


def test_a_job_with_only_dumps_says_what_it_cannot_draw(store):
    store.write(Results([job(steps=0, nodes=0)], [finding("a", kind="rank_hang", ranks=[3])]))
    assert re.search("No step times are stored.*No times per rank", text(store, "job?name=llm&attempt=0"))
    assert "rank 3" in text(store, "incident?id=a")


def test_a_long_run_is_paged_and_an_incident_opens_at_its_own_steps(store):
    seconds = [500 if step == 50_001 else 5 for step in range(100_000)]
    times = rows("step_times", "llm", step=range(100_000), duration_ns=[value * 10**9 for value in seconds])
    store.write(Results([job()], [finding("a", first_step=30_000, last_step=30_100)], [times]))
    whole, latest = figures(draw(ViewData(store), "job?name=llm&attempt=0"))
    assert len(whole["data"][0]["x"]) <= 500
    assert whole["data"][1]["customdata"] == [500], "one long step among many stays in sight"
    assert latest["data"][0]["x"][0] == 98_000
    address = html.unescape(
        re.search(r'href="#([^"]*)">Open the job', draw(ViewData(store), "incident?id=a"))[1]
    )
    assert figures(draw(ViewData(store), address))[1]["data"][1]["x"] == [30_000, 30_100]


@pytest.mark.parametrize(
    ("fabric", "grids"),
    [
        ({"leaves": 4, "spines": 2, "nodes_per_leaf": 4}, 2),
        ({"leaves": 2, "spines": 2, "nodes_per_leaf": 4, "pods": 2, "cores": 2}, 4),
        ({"leaves": 130, "spines": 2, "nodes_per_leaf": 1}, 2),
        ({"kind": "railx", "mesh": 2, "ports": 2}, 4),
    ],
)
def test_the_busiest_link_drawn_takes_the_plans_time(store, fabric, grids):
    flows = pl.DataFrame(
        [{"src": f"node{n}", "dst": f"node{(n + 7) % 16}", "bytes": 10**9} for n in range(16)]
    )
    write_plan(store, plan := planning.plan({"kind": "clos"} | fabric, flows))
    *maps, curve = figures(draw(ViewData(store), "fabric"))
    assert curve["data"][1]["y"][0] == pytest.approx(plan.seconds.planned * 1e3, rel=1e-3)
    assert len(maps) == grids
    assert len({one["data"][0]["zmax"] for one in maps}) == 1, "ECMP and the plan share one scale"
    assert all(max(map(max, one["data"][0]["z"])) > 0 for one in maps)


def test_one_slow_gpu_of_16384_stands_out_and_the_report_is_small(store):
    add_large_job(store)
    report = page.report(ViewData(store))
    assert len(report.encode()) < 6_000_000
    _, slowest, everyone = figures(embedded_views(report)["job?name=llm&attempt=0"])
    assert slowest["layout"]["yaxis"]["ticktext"][0] == "node1500"
    for heat_map in (slowest["data"][0], everyone["data"][0]):
        hot = [
            name for name, row in zip(heat_map["meta"]["rows"], heat_map["z"], strict=True) if max(row) > 1.1
        ]
        assert [name.split()[0] for name in hot] == ["node1500"]
    assert slowest["data"][0]["z"][0][40:] == [1.4] * 40


def test_a_report_stays_under_10_mb_however_much_is_stored(store):
    evidence = Evidence(facts=["é" * 50_000])
    findings = [finding(f"{n:03}", gpu_hours_lost=n, evidence=evidence) for n in range(40)]
    store.write(Results([job()], findings))
    report = page.report(ViewData(store))
    assert len(report.encode()) < 10_000_000
    views = embedded_views(report)
    assert "incident?id=039" in views
    assert "incident?id=000" not in views


def test_report_asks_a_server_which_shows_nothing_without_its_token(store, cli, tmp_path, monkeypatch):
    store.write(Results([job()], [finding("a")]))
    out = tmp_path / "new" / "night.html"
    service = Service(
        store, token="secret", status=FeedStatus(reachable=False), examine=lambda nodelist: None
    )
    with run.listen("127.0.0.1", 0) as listener, run.answering(service, listener) as url:
        for path in ("/", "/web/view?address=overview", "/web/report"):
            with pytest.raises(HTTPError, match="401"):
                build_opener(ProxyHandler({})).open(url + path)
        monkeypatch.setenv("LAGGARD_TOKEN", "secret")
        said = cli("report", "--url", url, "--out", out, "--json").json
    assert said == {"path": str(out), "bytes": out.stat().st_size}
    report = out.read_text(encoding="utf-8")
    assert "incident?id=a" in embedded_views(report)
    assert "what you see is stale" in report


def test_report_neither_overwrites_the_database_nor_makes_one(cli, tmp_path):
    db, out = tmp_path / "results.db", tmp_path / "report.html"
    ran = cli("report", "--db", db, "--out", out)
    assert (ran.status, db.exists(), out.exists()) == (2, False, False)
    Store.open(db).close()
    assert "names a database" in cli("report", "--db", db, "--out", db).err
    assert cli("report", "--db", db, "--out", tmp_path).status == 2
    assert cli("report", "--db", db, "--out", out).status == 0
    assert "No job has been seen yet" in out.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("kind", "verdict", "badge"),
    [
        ("rank_crash", "failed", "Job failed"),
        ("collective_mismatch", "hung", "Job hung"),
        ("stall", "unknown", "Job stalled"),
    ],
)
def test_a_stopped_job_needs_a_person_until_its_finding_is_marked_wrong(store, kind, verdict, badge):
    store.write(Results([job(verdict=verdict)], [finding("a", kind=kind)]))
    assert re.match(f"1 incident needs you.*{badge}.*Why Summary of a", text(store, feed=FEED))
    review(store, "acknowledge", "a")
    assert text(store, feed=FEED).startswith("1 incident is acknowledged, and still open")
    review(store, "wrong", "a")
    assert "<article" not in draw(ViewData(store, feed=FEED), "overview")
    assert "with 0 open incidents" in text(store, feed=FEED)


def review(store, order, id):
    HealthLoop(store, PolicyConfig()).apply_order(Order(order, "on-call", "I <looked>", finding=id))


@pytest.mark.parametrize(("order", "says"), [("wrong", "Marked wrong"), ("acknowledge", "Acknowledged")])
def test_a_review_shows_wherever_its_finding_does(store, order, says):
    found = finding("a", nodes=["n1"], first_step=1, gpu_hours_lost=7, action="restart_now")
    store.write(Results([job()], [found], [rows("step_times", "llm", step=[1, 2], duration_ns=10**9)]))
    review(store, order, "a")
    for address in ("overview", "incidents", "incident?id=a", "job?name=llm", "node?name=n1"):
        assert re.search(f"{says} by on-call at .*: I <looked>", text(store, address)), address
    (chart,) = figures(draw(ViewData(store), "job?name=llm"))[-1:]
    assert chart["layout"]["annotations"][0]["text"] == f"1. n1 ({says.lower()})"
    counts = order == "acknowledge"
    assert ("7.0 GPU-h" in text(store)) == ("Blamed: Slow rank" in text(store, "fleet")) == counts


def test_a_nodes_long_lists_go_on_in_pages_of_their_own(store):
    names = [f"j{n:03}" for n in range(130)]
    jobs = [job(name, updated_at=f"2026-03-01T{n // 60:02}:{n % 60:02}:00Z") for n, name in enumerate(names)]
    found = [finding(name, job=name, suspects=["n1"], status="resolved") for name in names]
    frames = [rows("placements", name, rank=[0], node=["n1"]) for name in names]
    store.write(Results([*jobs, job("elsewhere")], [*found, finding("other", nodes=["n2"])], frames))
    lines = [Entry(n, "policy", "watched", f"line{n:03}", "n1") for n in range(130)]
    health.commit(store, Fleet(), Decision(Fleet(), entries=lines))

    later = re.findall(r'href="#([^"]*)">Next', draw(ViewData(store), "node?name=n1"))
    first, *rest = (text(store, html.unescape(address)) for address in ("node?name=n1", *later))
    said = " ".join([first, *rest])
    assert sorted(re.findall(r"Summary of (\w+)", said)) == names
    assert re.findall(r"line(\d+)", said) == [f"{n:03}" for n in reversed(range(130))]
    assert re.findall(r"(\w+) Degraded", said) == names[::-1]


def test_every_attempt_of_a_job_can_be_reached(store):
    store.write(Results([job(attempt=number) for number in range(40)]))

    def offered(attempt):
        view = draw(ViewData(store), f"job?name=llm&attempt={attempt}")
        return set(map(int, re.findall(r"attempt=\d+\"[^>]*>(\d+)<", view)))

    assert 15 in offered(27) and offered(39) | offered(27) | offered(15) | offered(3) == set(range(40))


def test_a_node_that_only_a_kernel_log_names_is_in_the_fleet_and_the_report(store):
    store.write(Results([], [finding("a", job="", kind="hardware_warning", suspects=["idle7", "rank 3"])]))
    views = embedded_views(page.report(ViewData(store)))
    assert "Summary of a" in views["node?name=idle7"] and "node?name=idle7" in views["fleet"]
    assert "0 of 1 node" in views["fleet"]


@pytest.mark.parametrize(("nodes", "role"), [(["n5"], "blamed"), ([], "holds the job up")])
def test_a_culprit_is_marked_apart_from_the_others_that_are_waited_for(store, nodes, role):
    evidence = Evidence(chain=[Wait("41", [9], [0, 1, 2, 5])])
    placed = rows("placements", "llm", rank=range(10), node=[f"n{rank}" for rank in range(10)])
    store.write(Results([job()], [finding("a", ranks=[5], nodes=nodes, evidence=evidence)], [placed]))
    assert f"rank 9 n9 waits in group 41 rank 5 n5 ({role}) and 3 other ranks" in text(store, "incident?id=a")
