"""Orders given from the page, in headless Chromium."""

import subprocess
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.request import urlopen

import pytest
from playwright.sync_api import expect

from laggard.health import schedulers
from laggard.schema.config import Config
from laggard.schema.node_health import Decision, Fleet, Node
from laggard.schema.results import Results
from laggard.service.context import Service
from laggard.store import Store, health, stream
from tests.health import bench
from tests.service.web.clusters import MARKUP, finding, job, rows
from tests.service.web.default_server import default_server
from tests.service.web.test_browser import PHONE, TOKEN, browser, serving  # noqa: F401

NODES = [f"n{number}" for number in range(8)]


def fill(store, *findings):
    store.write(
        Results(
            [job("train")], list(findings), [rows("placements", "train", rank=list(range(8)), node=NODES)]
        )
    )


@contextmanager
def opened(browser, url, **settings):  # noqa: F811
    with browser.new_context(**settings) as context:
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        page.route("**/plotly.js", lambda route: route.abort())  # It takes a second to load.
        page.goto(url)
        yield page
        assert errors == []


def press(page, name):
    page.locator("main").get_by_role("button", name=name, exact=True).first.click()
    return page.get_by_role("dialog")


def send(dialog, reason=None, token=None):
    if reason is not None:
        dialog.get_by_label("Reason").fill(reason)
    if token is not None:
        dialog.get_by_label("Your name").fill("ada")
        dialog.get_by_label("token").fill(token)
    dialog.locator(".primary").click()


def finish(dialog, *said):
    for words in said:
        expect(dialog).to_contain_text(words)
    dialog.get_by_role("button", name="Close").click()


@pytest.fixture
def acting(tmp_path, monkeypatch):
    """A server with a token that acts, and has drained n5. Gives its service, scheduler and URL."""
    cluster = bench.Cluster()
    monkeypatch.setattr(schedulers, "connect", lambda _: cluster)
    with Store.open(tmp_path / "acting.duckdb") as store:
        service = Service(store, Config(policy={"mode": "act", "scheduler": "slurm"}), TOKEN)
        now_s = time.time()
        fill(store, bench.finding(now_s, ["n5"], id="hot"))
        stream.write_heard(store, ["train"], now_s)
        service.health.tick()
        assert cluster.writes == [("drain", "n5")]
        with serving(service) as url:
            yield service, cluster, url


LOGGED_IN = {"http_credentials": {"username": "anyone", "password": TOKEN}}


def test_a_default_server_asks_once_for_its_token_and_says_that_it_only_observes(browser, tmp_path):  # noqa: F811
    with Store.open(tmp_path / "laggard.duckdb") as store:
        fill(store, finding("hot", job="train", nodes=["n5"], action="restart_now"))
    with default_server(tmp_path) as server, opened(browser, server.url, viewport=PHONE) as page:
        dialog = press(page, "Quarantine n5")
        expect(dialog).to_contain_text("only observes, so nothing is sent to the scheduler")
        token = subprocess.check_output(dialog.locator("code").inner_text(), shell=True, text=True).strip()
        assert token not in page.content() and token not in server.log
        assert dialog.evaluate("box => box.scrollWidth <= box.clientWidth && box.offsetWidth < innerWidth")

        send(dialog, MARKUP, "a guess")
        expect(dialog).to_contain_text("not this server's token, so nothing was done")
        expect(dialog.get_by_label("Reason")).to_have_value(MARKUP)
        send(dialog, token=token)
        finish(dialog, "n5 is quarantined", "Nothing was sent to the scheduler")
        expect(page.locator("article")).to_contain_text("n5 is quarantined, not drained")

        page.goto(f"{server.url}/?again#node?name=n5")
        expect(page.get_by_role("row", name="held")).to_contain_text(["ada"])
        expect(page.locator("article")).to_contain_text(MARKUP)
        send(dialog := press(page, "Release"), "fan replaced")
        finish(dialog, "n5 is in service, on probation")
        expect(page.locator("article")).to_contain_text("fan replaced")

        press(page, "Quarantine").get_by_role("button", name="Forget the token").click()
        expect(dialog.get_by_label("token")).to_be_visible()
        assert token not in page.evaluate("JSON.stringify(localStorage)")


def test_a_finding_is_acknowledged_marked_wrong_and_restored(browser, acting):  # noqa: F811
    service, cluster, url = acting

    def alerts():
        service.open_reads = True
        with urlopen(f"{url}metrics") as answer:
            metrics = answer.read().decode()
        service.open_reads = False
        return 'node="n5"} 1.0' in metrics, 'laggard_jobs{verdict="degraded"} 1.0' in metrics

    with opened(browser, url, **LOGGED_IN) as page:
        main = page.locator("main")
        send(dialog := press(page, "Acknowledge"), token=TOKEN)
        finish(dialog, "ada has this incident")
        expect(main.locator("article")).to_contain_text("Acknowledged by ada")
        assert alerts() == (True, True)

        dialog = press(page, "This finding is wrong")
        dialog.get_by_label("Reason").press_sequentially("a prof")
        service.store.write(Results([job("another")]))
        page.evaluate("refresh()")
        expect(main).to_contain_text("another")
        page.keyboard.type("iler ran")
        send(dialog)
        finish(dialog, "marked wrong", "n5 is in service", "The scheduler has resumed it")
        expect(main.locator("article")).to_have_count(0)
        assert cluster.writes[1:] == [("resume", "n5")] and alerts() == (False, False)

        for view in ("overview", "incidents", "job?name=train", "node?name=n5", "incident?id=hot"):
            page.evaluate("view => { location.hash = view; return refresh(); }", view)
            expect(main.locator(".badge", has_text="Marked wrong")).to_be_visible()
            expect(main).to_contain_text("UTC: a profiler ran")
        send(dialog := press(page, "Undo: it was right"))
        finish(dialog, "back as the detectors left it")
        expect(main.locator("article")).to_contain_text("Act now")
        assert alerts() == (True, True)


def test_an_unknown_node_and_a_failed_one_each_need_a_second_look(browser, acting):  # noqa: F811
    service, cluster, url = acting
    before = health.load_fleet(service.store)
    failed = Node("n7", "triage", sweep="fail")
    health.commit(service.store, before, Decision(Fleet({"n7": failed}, before.pending, before.memory)))
    with opened(browser, f"{url}#fleet", **LOGGED_IN) as page:
        dialog = press(page, "Quarantine a node")
        expect(dialog).to_contain_text("this reaches the scheduler")
        dialog.get_by_label("Node").fill("N3")
        send(dialog, "fan alarm", TOKEN)
        expect(dialog).to_contain_text("did you mean n3?")
        assert "N3" not in health.load_fleet(service.store).nodes
        dialog.get_by_label("Node").fill("n3")
        send(dialog)
        finish(dialog, "The scheduler has drained it")
        assert cluster.writes[1:] == [("drain", "n3")]

        page.goto(f"{url}#node?name=N3")
        expect(page.locator("main")).to_contain_text("did you mean n3?")
        page.goto(f"{url}#node?name=n7")
        send(dialog := press(page, "Release"), "the sweep was at fault")
        assert health.load_fleet(service.store).nodes["n7"].out
        dialog.get_by_label("although it failed its last sweep").check()
        send(dialog)
        finish(dialog, "n7 is in service")


def test_another_site_can_neither_give_an_order_nor_frame_the_page(browser, acting):  # noqa: F811
    service, _, url = acting
    order = '{"verb": "release", "who": "x", "reason": "x", "node": "n5"}'

    class OtherSite(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(f'<iframe src="{url}"></iframe>'.encode())

    other = HTTPServer(("127.0.0.1", 0), OtherSite)
    threading.Thread(target=other.serve_forever, args=(0.01,), daemon=True).start()
    with other, opened(browser, url, **LOGGED_IN) as page:
        send(dialog := press(page, "Acknowledge"), token=TOKEN)
        finish(dialog)
        post = """([url, body, settings]) => fetch(`${url}v1/orders`, {method: "POST", body, ...settings})
            .then((answer) => answer.status, () => "blocked")"""
        as_json = {"credentials": "include", "headers": {"Content-Type": "application/json"}}
        # The browser remembers the password, and that is not enough even from the page itself.
        assert page.evaluate(post, [url, order, as_json]) == 401

        page.goto(f"http://127.0.0.1:{other.server_port}/")
        assert page.evaluate(post, [url, order, as_json]) == "blocked"
        assert page.evaluate(post, [url, order, {"credentials": "include", "mode": "no-cors"}]) == 0
        assert page.frames[1].locator("dialog").count() == 0
        other.shutdown()
    assert health.load_fleet(service.store).nodes["n5"].out
