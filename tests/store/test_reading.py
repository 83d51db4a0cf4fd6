import csv

import polars as pl
import pytest

import laggard
from laggard.schema.results import Results
from laggard.store import Store
from tests.store.samples import finding, job, results


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Writes to the default database of a new working folder."""
    monkeypatch.chdir(tmp_path)

    def write(more):
        with Store.open("laggard.duckdb") as store:
            store.write(more)

    write(results())
    return write


def test_findings_say_who_why_what_it_costs_and_what_to_do(stored, cli):
    out = cli("findings").out
    for words in (
        "DEGRADED",
        "gpu-041 (rank 331)",
        "1.27x longer",
        "42 GPU-hours",
        "Restart now, without gpu-041",
    ):
        assert words in out
    assert "laggard explain 9f2c41d0" in out


def test_a_dead_job_is_not_told_to_restart_now(stored, cli):
    stored(Results([job(verdict="failed", ended=True)]))
    assert "Leave gpu-041 out when you restart" in cli("findings").out


def test_an_incident_is_shown_and_costed_once(stored, cli):
    stored(Results(findings=[finding(id=f"a{n}", nodes=[f"gpu-{n}"], ranks=[n]) for n in range(100, 140)]))
    out = cli("findings").out
    assert out.count("GPU-hours") == 1
    assert "and 29 more" in out


@pytest.mark.parametrize(
    ("flags", "ids"),
    [
        (["--job", "other"], ["b"]),
        (["--node", "gpu-041"], ["9f2c41d07be3a655"]),
        (["--node", "gpu-007"], ["b"]),
        (["--open"], ["9f2c41d07be3a655"]),
        (["--since", "2026-03-02T04:00"], ["b"]),
        (["--since", "2026-03-02T04:00+01:00"], ["9f2c41d07be3a655", "b"]),
        (["--job", "other", "--since", "1h"], ["b"]),
        (["--job", "nobody"], []),
    ],
)
def test_filters(stored, cli, flags, ids):
    other = finding(id="b", job="other", status="resolved", nodes=[], suspects=["gpu-007"], updated_at=None)
    stored(Results([job(job="other")], [other]))
    assert [one["id"] for one in cli("findings", "--json", *flags).json["findings"]] == ids


def test_explain_shows_every_kind_of_evidence(stored, cli):
    out = " ".join(cli("explain", "9f2").out.split())
    for words in (
        "8 steps running",
        "ranks 0-3 and 123 more",
        "ranks 328-330, 332 and 507 more; not at fault",
        "118 5.1 4 1.27x",
        "temperature_c 81 62",
        "tp-41 ranks 328-329 rank 331",
        "gpu-042/3 1.90x",
        "Check its fans.",
    ):
        assert words in out
    assert cli("explain", "9f2", "--json").json["evidence"]["peer_count"] == 127


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["explain", "9f"], "more than one"),
        (["explain", "00"], "no finding"),
        (["findings", "--since", "yesterday"], "90m"),
        (["findings", "--db", "absent.duckdb"], "no such database"),
        (["findings", "--url", "ftp://127.0.0.1"], "address"),
        (["export", "laggard.duckdb"], "laggard.duckdb"),
    ],
)
def test_bad_requests_get_one_plain_message(stored, cli, args, message):
    stored(Results(findings=[finding(id="9f00")]))
    ran = cli(*args)
    assert (ran.status, ran.out) == (2, "")
    assert message in ran.err


def test_names_from_logs_cannot_drive_the_terminal(stored, cli):
    name = "\x1b[2J[red]x"
    stored(Results([job(job=name)], [finding(id="e", job=name, nodes=[name], summary=name)]))
    for out in (cli("findings").out, cli("explain", "e").out):
        assert "\x1b" not in out
        assert "[red]x" in out


def test_csv_holds_no_formula(stored, cli, tmp_path):
    stored(Results(findings=[finding(id="e", job="=1+1", nodes=["@a", "b"], summary=" -2", factor=-1.0)]))
    assert cli("export", "out").status == 0
    with (tmp_path / "out/findings.csv").open() as file:
        row = next(row for row in csv.DictReader(file) if row["id"] == "e")
    assert [row[name] for name in ("job", "nodes", "summary", "factor")] == ["'=1+1", "'@a b", "' -2", "-1.0"]


def test_exports_and_frames_keep_nanoseconds(stored, cli):
    opened = laggard.open_results()
    assert opened.findings["nodes"].to_list() == [["gpu-041"]]
    assert opened.step_times["end_ns"][0] == 1_772_421_160_000_000_001
    for name, read in {"parquet": pl.read_parquet, "jsonl": pl.read_ndjson, "csv": pl.read_csv}.items():
        cli("export", "out", "--format", name)
        assert read(f"out/step_times.{name}").rows() == opened.step_times.rows()
