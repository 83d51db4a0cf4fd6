"""The README's commands work, and the manual's links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.readme import TEXT, assert_prints
from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "examples" / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def commands(program):
    blocks = re.findall(r"```sh\n(.*?)```", TEXT, re.DOTALL)
    lines = (line.split("#")[0].strip() for block in blocks for line in block.splitlines())
    return [line for line in lines if line.startswith(f"{program} ")]


def shell(command, folder, **variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "MAKEFLAGS": ""} | variables
    done = subprocess.run(command, shell=True, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_make_commands(tmp_path):
    demo, *tests = commands("make")
    assert tests
    # With -o, make does not reinstall the environment that the tests are running in.
    said = shell(f"{demo} -o .venv/product", ROOT, DEMO_OUT=str(tmp_path))
    assert "with 0 wrong blames" in said
    assert_prints("laggard demo", said)
    assert (tmp_path / "report.html").is_file()
    # They cannot be run from inside themselves.
    assert all(f"{test} ARGS=" in (ROOT / ".ci" / "run").read_text() for test in tests)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
