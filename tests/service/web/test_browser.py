"""The dashboard and the report, driven in headless Chromium."""

import re
from contextlib import ExitStack, contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from laggard.api.report import write_report
from laggard.schema.results import Results
from laggard.service.context import Service
from laggard.service.freshness import FeedStatus
from laggard.service.server import run
from laggard.store import Store
from tests.service.web.clusters import JOB, MARKUP, finding, job, small_cluster

TOKEN = "open-sesame"
FLAGS = (
    "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"
)
PHONE = {"width": 360, "height": 740}

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser(chromium):
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS.split())


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    path = small_cluster(tmp_path_factory.mktemp("cluster"))
    write_report(path.with_name("report.html"), path)
    return path


@contextmanager
def serving(service, port=0):
    with run.listen("127.0.0.1", port) as listener, run.answering(service, listener) as url:
        yield f"{url}/"


@contextmanager
def visiting(browser, url, **settings):
    """Fails if the page reports an error, opens a dialog, or asks anyone but `url` for anything."""
    with browser.new_context(**settings) as context:
        page, troubles = context.new_page(), []
        page.on("console", lambda message: message.type == "error" and troubles.append(message.text))
        page.on("pageerror", lambda error: troubles.append(error))
        page.on("dialog", lambda dialog: troubles.append(dialog.message))
        page.on(
            "request", lambda ask: ask.url.startswith((url, "data:", "blob:")) or troubles.append(ask.url)
        )
        page.goto(url)
        yield page
        assert troubles == []


@pytest.fixture(params=["report", "dashboard"])
def page(request, browser, db):
    with ExitStack() as stack:
        if request.param == "report":
            url, settings = db.with_name("report.html").as_uri(), {"offline": True}
        else:
            store = stack.enter_context(Store.open(db, read_only=True))
            url = stack.enter_context(serving(Service(store, token=TOKEN)))
            settings = {"http_credentials": {"username": "anyone", "password": TOKEN}}
        yield stack.enter_context(visiting(browser, url, **settings))


def arrive(page, link, heading, charts):
    link.first.click()
    expect(page.locator("h1")).to_contain_text(heading)
    expect(page.locator(".chart:has(.cartesianlayer .xtick)")).to_have_count(charts)


def test_the_overview_leads_to_the_evidence_and_a_job_called_script_is_text(page):
    card = page.locator("article", has_text="node2")
    for words in ("Slow rank in <script>", "thermal", "GPU-hours lost", "Leave node2 out"):
        expect(card).to_contain_text(words)

    arrive(page, card.get_by_role("link", name="Evidence"), "node2", charts=2)
    expect(page.locator(".legendtext")).to_have_text([re.compile("node2/gpu"), "median of 31 peers"])
    expect(page.get_by_role("row", name="SM clock")).to_be_visible()
    expect(page.locator(".party.blamed").first).to_contain_text("node2")

    arrive(page, page.get_by_role("link", name="Open the job"), JOB, charts=3)
    expect(page.locator(".annotation-text", has_text="node2")).to_be_visible()
    heat_map = page.get_by_role("img", name="Heat map")
    expect(heat_map.locator(".ytick")).to_have_text(["node0", "node1", "▸ node2", "node3"])
    plot = heat_map.locator(".nsewdrag")
    size = plot.bounding_box()
    plot.hover(position={"x": size["width"] * 0.8, "y": size["height"] * 0.62})
    expect(heat_map.locator(".hovertext")).to_contain_text(re.compile(r"node2.*1\.[45]\dx"))

    page.go_back()
    expect(page.locator("h1")).to_contain_text("node2")


def test_every_view_shows_markup_as_text_and_fits_a_phone(page):
    page.set_viewport_size(PHONE)
    main, tabs = page.locator("main"), page.get_by_role("navigation")

    def check(link, heading, charts):
        arrive(page, link, heading, charts)
        expect(page.locator("main img, main script, .chart a")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]

    check(tabs.get_by_text("Incidents"), "2 incidents need you", 0)
    check(main.locator("article", has_text="<img").get_by_role("link", name="Evidence"), MARKUP, 3)
    expect(page.locator(".legendtext").first).to_have_text(MARKUP)
    check(main.get_by_role("link", name="Open the job"), MARKUP, 2)
    check(tabs.get_by_text("Fleet"), "1 of 6 nodes", 0)
    page.get_by_label("Node", exact=True).fill(MARKUP)
    check(main.get_by_role("button"), MARKUP, 0)
    expect(main.locator("section", has_text="History")).to_contain_text("quarantined")
    check(tabs.get_by_text("Fabric"), "Link load", 3)
    expect(main).to_contain_text("leaf3>spine1")
    check(main.get_by_role("link", name="RailX"), "Link load", 5)
    check(tabs.get_by_text("Evaluation"), "False alarms", 1)
    expect(page.locator(".legendtext")).to_have_text([MARKUP])


def test_a_live_page_follows_the_server_and_says_when_it_is_stale_or_gone(browser, tmp_path):
    with Store.open(tmp_path / "live.duckdb") as store, browser.new_context() as context:
        service = Service(store, status=FeedStatus(caught_up=True), examine=lambda nodelist: None)
        page = context.new_page()
        page.clock.install()
        heading, notice = page.locator("h1"), page.get_by_role("status")

        def wait_for_a_refresh():
            page.clock.fast_forward("10:00")

        with serving(service) as url:
            page.goto(url)
            expect(heading).to_have_text("No job has been seen yet")
            expect(notice).to_be_empty()

            store.write(Results([job()], [finding("a", nodes=["gpu-7"], action="restart_now")]))
            service.status.reachable = False
            wait_for_a_refresh()
            expect(notice).to_contain_text("what you see is stale")
            expect(page.locator("article")).to_contain_text("Restart now, without gpu-7.")

        wait_for_a_refresh()
        expect(notice).to_contain_text(re.compile(r"Disconnected.*What you see is from \d\d:\d\d"))
        expect(page.locator("article")).to_be_visible()

        service.status.reachable = True
        with serving(service, int(url.strip("/").rpartition(":")[2])):
            wait_for_a_refresh()
            expect(notice).to_be_empty()
            expect(page.locator("#freshness")).to_contain_text("Live")
