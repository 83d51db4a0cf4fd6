import re
from pathlib import Path


def rows_of(printed, experiment):
    return [row for row in printed["rows"] if row["experiment"] == experiment]


def test_the_c4p_study_measures_the_gains(cli):
    printed = cli("study", "c4p", "--quick", "--json").json
    full, halved = rows_of(printed, "concurrent_jobs")
    assert full["ecmp"] < 0.7 and full["planned"] >= 0.95 and halved["planned"] <= 0.5001
    assert all(row["planned"] >= 0.95 > row["ecmp"] for row in rows_of(printed, "dual_port"))
    after_failure = [row["of_ideal"] for row in rows_of(printed, "failed_uplink")]
    assert after_failure == sorted(after_failure) and 0.9 <= after_failure[-1] <= 1
    steps = rows_of(printed, "training_steps")
    assert 0 < steps[0]["gain"] < 0.05 < steps[-1]["gain"] < 2 * steps[-1]["communication_share"]


def test_the_railx_study_shows_the_papers_trends(cli):
    printed = cli("study", "railx", "--quick", "--json").json
    assert all(row["name"] for row in printed["rows"])
    assert [row["limited_by"] for row in rows_of(printed, "all_to_all")[::5]] == ["mesh", "rails"]
    assert all(
        r["hierarchical_ms"] < r["ring_2d_ms"] < r["ring_1d_ms"] for r in rows_of(printed, "all_reduce")
    )
    short, *_, long = rows_of(printed, "rail_split")
    assert short["dp_rails"] > short["cp_rails"] and long["dp_rails"] < long["cp_rails"]


def test_the_page_has_a_plot_for_each_table_and_loads_nothing(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli("study", "railx", "--quick", "--out", "plots/railx.html").out.count("Differences:") == 5
    page = Path("plots/railx.html").read_text()
    assert page.count("<table>") == page.count('class="plotly-graph-div"') == 5
    assert not re.search(r"<script[^>]*\ssrc=", page)


def test_an_unknown_study_lists_the_known_ones(cli):
    ran = cli("study", "_report")
    assert ran.status == 2 and "c4p" in ran.err
