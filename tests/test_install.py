"""The package as users get it: from a wheel or a git URL, outside the checkout."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from importlib.metadata import Distribution, distribution, distributions

import pytest
from packaging.requirements import Requirement

from tests.readme import EXAMPLES, assert_prints
from tests.support import ROOT

PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-cache-dir")
OFFLINE = ("--no-index", "--no-deps", "--no-build-isolation")


def run(*command, **settings):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **settings)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path / "checkout"
    shutil.copytree(ROOT / "src", folder / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for pattern in ("pyproject.toml", "README.md", "LICENSE*", ".gitignore"):
        for path in ROOT.glob(pattern):
            shutil.copy(path, folder)
    return folder


def link_dependencies(package: Distribution, site, extras=("",), linked=None):
    """Lends the packages that are installed here, but only the declared ones, to spare a download."""
    linked = set() if linked is None else linked
    for wanted in map(Requirement, package.requires or []):
        needed = not wanted.marker or any(wanted.marker.evaluate({"extra": extra}) for extra in extras)
        if needed and (key := (wanted.name, *sorted(wanted.extras))) not in linked:
            linked.add(key)
            found = distribution(wanted.name)
            for name in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                if not (site / name).is_symlink():
                    (site / name).symlink_to(found.locate_file(name))
            link_dependencies(found, site, ("", *wanted.extras), linked)


def files_in(package):
    paths = (path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(package) for path in paths}


def install(source, site):
    run(*PIP, "install", *OFFLINE, "--no-compile", "--target", site, source)


def installed_command(site, folder):
    """Runs a `laggard ...` line in `folder`, which has the checkout's examples and nothing else of it."""
    (installed,) = distributions(path=[str(site)])
    link_dependencies(installed, site)
    shutil.copytree(ROOT / "examples", folder / "examples")
    # Without `site`, Python sees neither the checkout nor the packages for development.
    program, env = (sys.executable, "-S", site / "bin" / "laggard"), os.environ | {"PYTHONPATH": str(site)}
    return lambda line: run(*program, *shlex.split(line)[1:], cwd=folder, env=env)


def test_an_install_from_a_git_url_has_every_file_and_runs(git, checkout, tmp_path):
    """A file that git ignores would be missing."""
    settings = ("-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--no-verify", "-m", "Test"]):
        run(git, *settings, *command)
    install(f"git+{checkout.as_uri()}", tmp_path / "site")
    assert files_in(tmp_path / "site" / "laggard") == files_in(checkout / "src" / "laggard")
    first = next(iter(EXAMPLES))
    assert_prints(first, installed_command(tmp_path / "site", tmp_path)(first))


def test_the_readmes_commands_run_from_an_installed_wheel(checkout, tmp_path):
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, checkout)
    (wheel,) = tmp_path.glob("laggard-*.whl")
    install(wheel, site := tmp_path / "site")
    assert files_in(site / "laggard") == files_in(checkout / "src" / "laggard")

    laggard = installed_command(site, tmp_path)
    *examples, demo = EXAMPLES
    for command in examples:
        assert_prints(command, laggard(command))
    said = json.loads(laggard(f"{demo} --json"))

    report = (tmp_path / said["report"]).read_text(encoding="utf-8")
    blamed = {node for finding in said["findings"] for node in finding["nodes"]}
    assert blamed
    assert all(f"node?name={node}" in report for node in blamed)
    assert said["plan_seconds"]["planned"] < said["plan_seconds"]["ecmp"]


def test_python_3_10_installs_the_recorder_and_nothing_else(old_torch_python, checkout, tmp_path):
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, checkout)
    (wheel,) = tmp_path.glob("laggard-*.whl")
    run(old_torch_python, *PIP[1:], "install", "--no-index", "--target", site := tmp_path / "site", wheel)
    assert [package.name for package in distributions(path=[str(site)])] == ["laggard"]
    env = os.environ | {"PYTHONPATH": str(site)}
    assert "usage:" in run(old_torch_python, "-m", "laggard.recorder", "--help", env=env)
    refused = subprocess.run([site / "bin" / "laggard"], env=env, capture_output=True, text=True)
    assert refused.returncode and "needs Python 3.11" in refused.stderr
