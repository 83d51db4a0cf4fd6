"""Real parts as fixtures, the summary of what was skipped, and the `alone` marker.

A test declares a real part by taking its fixture, itself or through another fixture. The fixture has the name
of the part's row in scripts/parts.py. Such tests get the marker `parts`, and skip if the part is missing.
"""

import fcntl
from collections import Counter
from pathlib import Path

import pytest

from scripts.parts import PARTS, MissingPart


def part_fixture(name, part):
    @pytest.fixture(name=name, scope="session")
    def fixture():
        try:
            return part.find()
        except MissingPart as remedy:
            pytest.skip(f"{part.title}: {remedy}")

    return fixture


globals().update({name: part_fixture(name, part) for name, part in PARTS.items()})


def pytest_addoption(parser):
    parser.addoption(
        "--may-skip",
        choices=("any", "parts", "none"),
        default="any",
        help="which tests may skip; any other that does fails. `parts` means those that declare a real part.",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "parts: takes the fixture of a real part; set automatically")
    config.addinivalue_line("markers", "alone: its timing matters, so no other test runs at the same time")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if PARTS.keys() & item.fixturenames:
            item.add_marker("parts")
    # Files with such tests go last, so that the others do not take turns with them.
    last = {item.path for item in items if item.get_closest_marker("alone")}
    items.sort(key=lambda item: item.path in last)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    """A readers-writer lock among xdist's workers. The turnstile keeps the writer from starving."""
    if not hasattr(item.config, "workerinput"):
        return (yield)
    shared = Path(item.config.option.basetemp).parent
    with (shared / "running.lock").open("w") as running:
        with (shared / "turnstile.lock").open("w") as turnstile:
            fcntl.flock(turnstile, fcntl.LOCK_EX)
            fcntl.flock(running, fcntl.LOCK_EX if item.get_closest_marker("alone") else fcntl.LOCK_SH)
        return (yield)


def skip_reason(report):
    return report.longrepr[2].removeprefix("Skipped: ")


def fail_if_it_may_not_skip(node, report):
    may_skip = node.config.getoption("may_skip")
    allowed = may_skip == "any" or (may_skip == "parts" and node.get_closest_marker("parts"))
    if report.skipped and not allowed and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"{skip_reason(report)} (--may-skip={may_skip})"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return fail_if_it_may_not_skip(item, (yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return fail_if_it_may_not_skip(collector, (yield))


def pytest_terminal_summary(terminalreporter):
    if reasons := Counter(map(skip_reason, terminalreporter.stats.get("skipped", []))):
        terminalreporter.section("skipped; `make test-all` installs the real parts and runs these too")
        for reason, count in reasons.most_common():
            terminalreporter.line(f"{count:4} {'test needs' if count == 1 else 'tests need'} {reason}")
