"""tests/plugin.py, on a small suite of its own."""

import pytest

from tests.support import ROOT

SUITE = """
import pytest

@pytest.fixture
def trace(real_data):
    return real_data / "trace"

def test_direct(real_data): assert real_data.is_dir()
def test_through_a_fixture(trace): assert trace.parent.is_dir()
def test_undeclared(): pytest.skip("something else")
def test_plain(): pass
"""

OVERLAP = """
import time, pytest
from pathlib import Path

@pytest.mark.parametrize("turn", range(4))
{marker}
def test_it(turn):
    start = time.monotonic()
    time.sleep(0.05)
    Path(f"{{__name__}}-{{turn}}.span").write_text(f"{{start}} {{time.monotonic()}}")
"""


@pytest.fixture
def run(pytester, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    for name in ("LAGGARD_REAL_DATA", "PYTEST_XDIST_WORKER"):
        monkeypatch.delenv(name, raising=False)
    return lambda *args: pytester.runpytest_subprocess("-p", "tests.plugin", *args)


def test_a_missing_part_is_skipped_and_summed_up_with_its_remedy(pytester, run):
    pytester.makepyfile(SUITE)
    ran = run()
    ran.assert_outcomes(passed=1, skipped=3)
    ran.stdout.fnmatch_lines(["   2 tests need Public recordings: set LAGGARD_REAL_DATA *"])


def test_ci_lets_only_declared_parts_skip_and_then_nothing(pytester, run, monkeypatch):
    pytester.makepyfile(SUITE)
    run("--may-skip=parts").assert_outcomes(passed=1, skipped=2, failed=1)
    run("--may-skip=none", "-m", "parts").assert_outcomes(errors=2, deselected=2)
    monkeypatch.setenv("LAGGARD_REAL_DATA", str(pytester.path))
    run("--may-skip=none", "-m", "parts").assert_outcomes(passed=2, deselected=2)


def test_no_other_worker_runs_a_test_during_one_marked_alone(pytester, run):
    pytester.makepyfile(test_a=OVERLAP.format(marker="@pytest.mark.alone"), test_b=OVERLAP.format(marker=""))
    run("-p", "xdist.plugin", "-n", "2", "--dist", "loadfile").assert_outcomes(passed=8)
    times = sorted([*map(float, path.read_text().split())] for path in pytester.path.glob("*.span"))
    flat = [moment for span in times for moment in span]
    assert len(flat) == 16 and flat == sorted(flat)
