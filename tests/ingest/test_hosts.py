import pytest

from laggard.schema.errors import LaggardError
from tests.ingest.helper import job_tables, read, write


@pytest.fixture
def run(tmp_path):
    return write(tmp_path / "steps.parquet", job_tables(ranks=4)["steps"]).parent


def places(tables):
    return tables["ranks"].select("node", "gpu").rows()


@pytest.mark.parametrize(
    "text", ["b\na\n", "b\nb\na\na\n", "\ufeff# mine\r\nb slots=2\r\n\r\na slots=2 max_slots=2", "b:2\na:2"]
)
def test_a_hosts_file_names_each_node_or_each_rank(run, text):
    (run / "hosts").write_text(text)
    tables, report = read(run, hosts=run / "hosts")
    assert places(tables) == [("b", 0), ("b", 1), ("a", 0), ("a", 1)]
    assert report.skipped_files == []


def test_a_node_list_keeps_its_padding_and_its_order(run):
    nodes = read(run, nodelist="z1,gpu-[009-010],a")[0]["ranks"]["node"]
    assert nodes.to_list() == ["z1", "gpu-009", "gpu-010", "a"]


def test_e11_a_log_that_names_one_rank_gets_no_guessed_node(cli, tmp_path):
    error = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
    (tmp_path / "job.err").write_text(f"[rank3]: Traceback (most recent call last):\n[rank3]: {error}\n")
    found = cli("replay", tmp_path / "job.err", "--nodelist", "n[1-4]", "--json").json
    assert [(one["ranks"], one["nodes"], one["suspects"]) for one in found["findings"]] == [([3], [], [])]
    assert "slots=8" in found["input"]["notes"][0]
    (tmp_path / "hosts").write_text("n[1-4] slots=8")
    found = cli("replay", tmp_path / "job.err", "--hosts", tmp_path / "hosts", "--json").json
    assert found["findings"][0]["nodes"] == ["n1"]


def test_recorded_nodes_are_kept(run):
    write(run / "ranks.csv", job_tables()["ranks"].head(2))
    assert read(run, nodelist="a,b")[0]["ranks"]["node"].to_list() == ["nœud-0", "nœud-0", "b", "b"]


def test_the_stated_world_size_places_ranks_when_only_some_report(run):
    write(run / "events.csv", job_tables(ranks=16)["events"])
    assert places(read(run, nodelist="a,b")[0]) == [("a", gpu) for gpu in range(4)]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"nodelist": "n[1-3]"}, "3 names for 4 ranks"),
        ({"nodelist": "n[1-"}, "not a node list"),
        ({"nodelist": "n[1-9999999999]"}, "more than 1,048,576"),
        ({"nodelist": ""}, "names no host"),
        ({"nodelist": "a", "hosts": "hosts"}, "not both"),
        ({"hosts": "absent"}, "absent: there is no such file"),
    ],
)
def test_hosts_that_cannot_be_right_are_refused(run, options, cause):
    with pytest.raises(LaggardError, match=cause):
        read(run, **options)
