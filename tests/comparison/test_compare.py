import numpy as np
import polars as pl
import pytest

import laggard
from laggard.comparison.intervals import margin
from laggard.service.context import Service
from laggard.service.server import run as server
from laggard.service.web import page
from laggard.service.web.view_data import ViewData
from laggard.store import Store
from tests.detectors.toy import Job, ns


def record(folder, seed=0, steps=40, input_s=0.0, slow_rank=None, torch="2.5.1", spare=False):
    job = Job(ranks=8, steps=steps, seed=seed)
    if slow_rank is not None:
        job.own[:, slow_rank] *= 1.3
    job.own += input_s
    job.extra["input_ns"] = np.full(job.own.shape, ns(input_s))
    job.nodes = [node.replace("n1", "spare") if spare else node for node in job.nodes]
    tables = job.tables(blocked=True)
    tables["settings"] = pl.DataFrame({"name": ["torch", "nccl"], "value": [torch, "2.21"]})
    samples = {
        f"train.py:main:{10 + seed};model.py:forward:5": 112,
        "train.py:main:9;data.py:decode:7": 100 * input_s,
    }
    tables["stacks"] = pl.concat(
        job.frame(time_ns=job.clocks()[0] + 5, stack=np.array(stack), samples=int(count))
        for stack, count in samples.items()
        if count
    )
    folder.mkdir()
    for name, rows in tables.items():
        rows.write_parquet(folder / f"{name}.parquet")
    return folder


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    record(root / "old")
    record(root / "same", seed=1)
    record(root / "new", seed=2, input_s=0.3, torch="<b>2.6</b>", spare=True)
    for name in ("old", "new"):
        laggard.replay(root / name, db=root / "laggard.duckdb")
    return root


def test_it_says_which_part_function_setting_and_node_differ(runs, cli):
    ran = cli("compare", runs / "old", runs / "new", "--json", "--check")
    said = ran.json
    assert (ran.status, said["regression"]) == (1, True)
    assert said["step_seconds"] == pytest.approx([1.125, 1.425], abs=0.005)
    assert (said["changes"][0]["part"], said["changes"][0]["seconds"]) == ("input", pytest.approx(0.3))
    assert sum(change["seconds"] for change in said["changes"]) == pytest.approx(said["seconds"], abs=1e-5)
    assert said["interval"][0] < 0.3 < said["interval"][1]
    assert [one["function"] for one in said["functions"]] == ["decode (data.py)"]
    assert said["settings"] == [{"name": "torch", "before": "2.5.1", "after": "<b>2.6</b>"}]
    assert (said["ranks"], said["nodes_removed"], said["nodes_added"]) == ([], ["n1"], ["spare"])
    assert "decode (data.py)" in cli("compare", runs / "old", runs / "new").out


def test_the_check_passes_a_like_run_a_faster_one_and_one_under_the_threshold(runs, cli):
    for arguments in (("old", "same"), ("new", "old")):
        assert cli("compare", *(runs / name for name in arguments), "--check").status == 0
    assert laggard.compare(runs / "old", runs / "new", threshold=0.3).regression is False


def test_one_slow_rank_is_named_and_shows_as_waiting(runs, tmp_path):
    result = laggard.compare(runs / "old", record(tmp_path / "slow", seed=3, slow_rank=5))
    assert result.changes[0].part == "waiting"
    assert [(one.rank, one.nodes) for one in result.ranks] == [(5, ("n1", "n1"))]


def test_too_few_steps_cannot_tell(runs, cli, tmp_path):
    assert cli("compare", runs / "old", record(tmp_path / "short", steps=2), "--check").status == 3


def test_a_log_of_step_times_is_compared_as_a_whole(runs, tmp_path):
    rows = "".join(f"{step},{2_000_000_000 + step % 3}\n" for step in range(20))
    (tmp_path / "steps.csv").write_text(f"step,duration_ns\n{rows}")
    result = laggard.compare(runs / "old", tmp_path)
    assert ([change.part for change in result.changes], result.regression) == (["other"], True)
    assert result.changes[0].seconds == pytest.approx(result.seconds)


def test_it_says_what_it_leaves_out(runs, tmp_path):
    job = Job(ranks=8, steps=40)
    job.own[[10, 30]] += 5
    job.tables()["steps"].write_parquet(tmp_path / "steps.parquet")
    long_steps, *parts = laggard.compare(runs / "old", tmp_path).notes[:3]
    assert long_steps.endswith("none in the first run, 2 (12.3 s in all) in the second.")
    assert [note.split("`")[1] for note in parts] == ["input", "communication"]


def test_stored_jobs_a_server_and_the_report_give_the_same(runs):
    db = runs / "laggard.duckdb"
    expected = laggard.compare(runs / "old", runs / "new")
    assert laggard.compare("old", "new@0", db=db) == expected
    with Store.open(db) as store, server.listen("127.0.0.1", 0) as port:
        with server.answering(Service(store), port) as url:
            assert laggard.compare(runs / "old", "new", url=url) == expected
        report = page.report(ViewData(store))
    assert "decode (data.py)" in report and "&lt;b&gt;2.6" in report and "<b>2.6" not in report


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["old", "nowhere"], "nowhere: no such file, folder or stored job; those stored are new, old"),
        (["old", "new@3"], "attempt 3, has no times of training steps"),
        (["old", "new", "--threshold", "-1"], "give a share of the step"),
        (["old", "new", "--threshold", "5"], "such as 0.05 for 5%"),
        (["old", "new", "--job", "other"], "neither run holds it"),
    ],
)
def test_bad_arguments_are_named(runs, cli, arguments, says):
    ran = cli("compare", *arguments, "--db", runs / "laggard.duckdb")
    assert (ran.status, says in ran.err) == (2, True), ran.err


def test_the_interval_holds_for_steps_that_resemble_their_neighbours():
    rng = np.random.default_rng(0)
    noise = rng.standard_normal((1000, 200))
    for step in range(1, 200):
        noise[:, step] += 0.7 * noise[:, step - 1]
    held = [abs(a.mean() - b.mean()) <= margin(a, b) for a, b in zip(noise[::2], noise[1::2], strict=True)]
    assert 0.91 <= np.mean(held) <= 0.99
