"""The dashboard and the report, driven in headless Chromium."""

import re
import time
from contextlib import ExitStack, contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from laggard.api.report import write_report
from laggard.detectors.stats.history import DEPTH
from laggard.schema.results import Results
from laggard.service.context import Service
from laggard.service.freshness import FeedStatus
from laggard.service.server import run
from laggard.store import Store, stream
from tests.service.live import until, until_read
from tests.service.web.clusters import (
    BUSY_JOBS,
    JOB,
    MARKUP,
    ONSET,
    busy_cluster,
    finding,
    job,
    small_cluster,
)

TOKEN = "open-sesame"
FLAGS = (
    "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"
)
PHONE, LAPTOP = {"width": 360, "height": 740}, {"width": 1280, "height": 720}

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


@pytest.fixture(scope="module")
def busy_db(tmp_path_factory):
    path = busy_cluster(tmp_path_factory.mktemp("busy"))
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


@contextmanager
def viewing(browser, db, medium):
    with ExitStack() as stack:
        if medium == "report":
            url, settings = db.with_name("report.html").as_uri(), {"offline": True}
        else:
            store = stack.enter_context(Store.open(db, read_only=True))
            url = stack.enter_context(serving(Service(store, token=TOKEN)))
            settings = {"http_credentials": {"username": "anyone", "password": TOKEN}}
        yield stack.enter_context(visiting(browser, url, **settings))


@pytest.fixture(scope="module", params=["report", "dashboard"])
def tabs(request, browser, db, busy_db):
    """Tests share them, because the charting script takes seconds to load."""
    with viewing(browser, db, request.param) as small, viewing(browser, busy_db, request.param) as busy:
        yield small, busy


def at_the_overview(page):
    page.set_viewport_size(LAPTOP)
    page.get_by_role("link", name="Laggard", exact=True).click()
    expect(page.locator("h1")).to_contain_text("need you")
    return page


@pytest.fixture
def page(tabs):
    return at_the_overview(tabs[0])


@pytest.fixture
def busy_page(tabs):
    return at_the_overview(tabs[1])


def arrive(page, link, heading, charts):
    link.first.click()
    expect(page.locator("h1")).to_contain_text(heading)
    expect(page.locator(".chart:has(.cartesianlayer .xtick)")).to_have_count(charts)


def search(page, text):
    page.get_by_role("searchbox").fill(text)
    page.keyboard.press("Enter")


def refresh(page):
    page.evaluate("refresh()")


def x_range(chart):
    return chart.evaluate("chart => chart._fullLayout.xaxis.range")


def zoom(page, chart, midway=lambda: None):
    """Drags over the second quarter of the chart, and gives the steps that it then shows."""
    plot = chart.locator(".nsewdrag").first
    plot.scroll_into_view_if_needed()
    box = plot.bounding_box()
    y = box["y"] + box["height"] / 2
    page.mouse.move(box["x"] + box["width"] / 4, y)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] / 3, y, steps=2)
    midway()
    page.mouse.move(box["x"] + box["width"] / 2, y, steps=2)
    page.mouse.up()
    expect(page.get_by_role("button", name="Reset zoom").first).to_be_visible()
    return x_range(chart)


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

    check(tabs.get_by_text("Incidents"), "3 incidents need you", 0)
    check(main.locator("article", has_text="<img").get_by_role("link", name="Evidence"), MARKUP, 3)
    expect(page.locator(".legendtext").first).to_have_text(MARKUP)
    check(main.get_by_role("link", name="Open the job"), MARKUP, 2)
    check(tabs.get_by_text("Fleet"), "1 of 10 nodes", 0)
    check(main.get_by_role("link", name="as a list"), "All nodes", 0)
    search(page, MARKUP)
    expect(page.locator("h1")).to_contain_text(MARKUP)
    expect(main.locator("td.title")).to_have_text([MARKUP, MARKUP])
    check(main.locator("td.title a").last, MARKUP, 0)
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
            expect(page.locator("#freshness")).to_have_text("No job is sending telemetry")
            for age_s, says in ((0, "Live, last data"), (600, "No telemetry from jobs for 10 min")):
                stream.write_heard(store, ["llm"], time.time() - age_s)
                wait_for_a_refresh()
                expect(page.locator("#freshness")).to_contain_text(says)


def test_the_wait_chain_marks_the_culprit_and_names_the_group(page):
    page.locator("article", has_text="Hung collective").get_by_role("link", name="Evidence").click()
    expect(page.locator("h1")).to_contain_text("node5")
    expect(page.locator(".party.blamed")).to_have_text(re.compile(r"^rank \d+node5 \(blamed\)$"))
    expect(page.locator(".arrow")).to_have_text("waits in group world")


def test_the_own_time_chart_starts_before_the_onset(page):
    arrive(page, page.locator("article", has_text="node2").get_by_role("link", name="Evidence"), "node2", 2)
    chart = page.get_by_role("img", name="The culprit beside its peers")
    steps, seconds = chart.evaluate("chart => [chart.data[0].x, chart.data[0].y]")
    assert steps[0] < ONSET and steps[-1] > ONSET + DEPTH and seconds[-1] > 1.3 * seconds[0]
    expect(chart.locator(".shape-label-text")).to_have_text(["began", "found"])


def test_a_job_that_its_own_bug_stopped_comes_before_a_slowdown_and_a_warning_leads_to_its_node(busy_page):
    page = busy_page
    expect(page.locator("h1")).to_have_text("3 incidents need you")
    badges = page.locator("article .kicker .badge")
    expect(badges).to_have_text(["Job failed", "Job hung", "Act at a checkpoint"])

    page.get_by_role("navigation").get_by_text("Fleet").click()
    warned = page.locator("section", has_text="still in service").get_by_role("row", name="Hardware warning")
    arrive(page, warned.get_by_role("link", name="gpu-199"), "gpu-199", 0)
    expect(page.locator("main")).to_contain_text("Suspected in an open incident")


def test_every_job_can_be_reached_and_a_node_lists_its_own_newest_first(busy_page):
    page = busy_page
    names = page.locator("main td.title")
    arrive(page, page.get_by_role("link", name="all jobs"), "All jobs", 0)
    listed = names.all_inner_texts()
    page.get_by_role("link", name="Next").first.click()
    expect(page.locator(".pager").first).to_contain_text("101 to 112 of 112")
    assert listed + names.all_inner_texts() == BUSY_JOBS[::-1]

    search(page, "GPU-0")
    arrive(page, page.get_by_role("link", name="gpu-0", exact=True), "gpu-0", 0)
    jobs = page.locator("section", has_text="32 jobs on it")
    expect(jobs.locator("td.title")).to_have_text(BUSY_JOBS[:32][::-1])
    expect(jobs.get_by_role("row", name="run-031")).to_contain_text("2026-02-01 00:00:00 UTC")


def test_one_search_finds_jobs_and_nodes_by_part_of_a_name(busy_page):
    page = busy_page
    found = {
        "N-00": BUSY_JOBS[:10][::-1],
        "108": ["run-108", "gpu-108"],
        "%": ["Über_50%"],
        "_": ["Über_50%"],
        " üBER": ["Über_50%"],
        "r.n&x=?#": [],
    }
    for text, names in found.items():
        search(page, text)
        expect(page.locator("h1")).to_contain_text(f"“{text.strip()}”")
        expect(page.locator("main td.title")).to_have_text(names)
        expect(page.get_by_text("None was found")).to_be_visible(visible=not names)


def test_back_and_a_reload_return_to_the_same_place(page):
    page.set_viewport_size({"width": 1000, "height": 500})
    arrive(page, page.locator("article", has_text="node2").get_by_role("link", name="Evidence"), "node2", 2)
    chart, peers = page.get_by_role("img", name="The culprit"), page.locator(".legendtoggle").last
    zoomed = zoom(page, chart)
    peers.click()
    expect(chart.locator(".scatterlayer .trace")).to_have_count(1)
    link = page.get_by_role("link", name="Open the job")
    link.scroll_into_view_if_needed()
    scrolled = page.evaluate("scrollY")
    arrive(page, link, JOB, charts=3)
    assert scrolled > 0 == page.evaluate("scrollY")

    for come_back in (page.go_back, page.reload):
        come_back()
        expect(chart.locator(".scatterlayer .trace")).to_have_count(1)
        assert (page.evaluate("scrollY"), x_range(chart)) == (scrolled, zoomed)
    chart.locator(".nsewdrag").dblclick()
    expect(page.get_by_role("button", name="Reset zoom")).to_have_count(0)
    assert x_range(chart)[1] > zoomed[1]


def test_a_refresh_keeps_the_selection_the_focus_the_typing_and_the_place(browser, tmp_path):
    def slow(name, hours, factor=1.5):
        summary = f"At {factor}x, host-{name} has cost {hours} hours."
        return finding(name, nodes=[name], gpu_hours_lost=hours, summary=summary, action="watch")

    with Store.open(tmp_path / "live.duckdb") as store, serving(Service(store)) as url:
        store.write(Results([job()], [slow(f"n{n:02}", 100 - n) for n in range(30)]))
        with visiting(browser, url) as page:
            row, box = page.locator("li", has_text="host-n15"), page.get_by_role("searchbox")
            box.fill("half a na")
            row.get_by_role("link").focus()
            row.locator("p").evaluate(
                "p => getSelection().setBaseAndExtent(p.firstChild, 9, p.firstChild, 17)"
            )
            row.get_by_role("link").focus()
            row.evaluate("row => row.scrollIntoView()")
            top = row.bounding_box()["y"]

            # Its own sentence changes on both sides of the selection, it moves up, and a card appears above.
            crash = finding("crash", kind="rank_crash")
            store.write(Results([job()], [slow("n15", 86.5, factor=1.625), crash]))
            refresh(page)
            expect(row).to_contain_text("At 1.625x, host-n15 has cost 86.5 hours.")
            expect(page.locator("li").nth(14)).to_contain_text("host-n15")
            assert page.evaluate("getSelection().toString()") == "host-n15"
            expect(row.get_by_role("link")).to_be_focused()
            expect(box).to_have_value("half a na")
            assert abs(row.bounding_box()["y"] - top) <= row.bounding_box()["height"] + 1


def test_a_zoom_holds_while_steps_arrive_through_kafka(browser, site, run):
    with site.serving() as client, site.working(), visiting(browser, f"{client.url}/") as page:
        header = page.locator("#freshness")
        expect(header).to_have_text(re.compile("No job is sending telemetry|Catching up"))

        def send(start, stop):
            site.publish(run.part(start, stop))
            until_read(client, run.part(0, stop))
            refresh(page)

        send(0, 0.25)
        arrive(page, page.get_by_role("link", name="hot", exact=True), "hot", charts=3)
        expect(header).to_contain_text("Live")
        chart, heat_map = page.get_by_role("img", name="Step time"), page.get_by_role("img", name="Heat map")
        first, last = x_range(chart)
        zoomed = zoom(page, chart, midway=lambda: send(0.25, 0.3))
        assert zoomed == pytest.approx([first + (last - first) / 4, (first + last) / 2], abs=0.5)

        send(0.3, 0.5)
        until(lambda: chart.evaluate("chart => refresh().then(() => chart.data[0].x.at(-1))") > last + 5)
        assert x_range(chart) == x_range(heat_map) == zoomed
        page.get_by_role("button", name="Reset zoom").first.click()
        assert x_range(chart)[1] > last + 5
