import polars as pl
import pytest

import laggard
from laggard.schema.truth import read_truth

SMALL = ("--nodes", 2, "--steps", 10)


def test_the_folder_holds_what_the_command_says(cli, tmp_path):
    said = cli("simulate", "heat", "--out", tmp_path, *SMALL, "--json").json
    assert said["gpus"] == 16 and said["rows"]["steps"] == 160
    assert said["rows"] == {table: len(pl.read_parquet(tmp_path / f"{table}-*")) for table in said["rows"]}
    assert [truth.public() for truth in read_truth(tmp_path / "truth.jsonl")] == said["truth"]
    assert said["truth"][0]["cause"] == "thermal"


def test_one_seed_gives_the_same_files(tmp_path):
    first, second = (laggard.simulate("lossy", tmp_path / name, seed=5, nodes=2, steps=10) for name in "ab")
    files = sorted(first.path.iterdir())
    assert len(files) == 7
    assert [path.read_bytes() for path in files] == [(second.path / path.name).read_bytes() for path in files]


def test_an_earlier_emulation_is_replaced_whole(tmp_path):
    laggard.simulate("heat", tmp_path, nodes=2, steps=10)
    laggard.simulate({"steps": 3, "telemetry": {"tables": ["steps"]}}, tmp_path, nodes=1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["steps-000000.parquet", "truth.jsonl"]
    assert read_truth(tmp_path / "truth.jsonl") == []


@pytest.mark.parametrize("name", ["steps-000000.parquet", "truth.jsonl", "notes.txt", "broken.parquet"])
def test_other_peoples_files_are_neither_lost_nor_mixed_in(cli, tmp_path, name):
    pl.DataFrame({"job": ["real"]}).write_parquet(tmp_path / name)
    if name == "broken.parquet":
        (tmp_path / name).write_text("half a file")
    before = (tmp_path / name).read_bytes()
    ran = cli("simulate", "heat", "--out", tmp_path, *SMALL)
    assert ran.status == 2 and name in ran.err
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("stpes = 3", "stpes: unknown key (did you mean 'steps'?)"),
        ("[[jobs]]\nmicrobatchs = 3", "jobs.0.microbatchs: unknown key (did you mean 'microbatches'?)"),
        ("[[jobs]]\ntp = 3", "128 GPUs (16 nodes) are not a multiple of tp 3"),
        ("[[jobs]]\npp = 8\nlayers = 4", "pp = 8 stages cannot share layers = 4"),
        ("[[jobs]]\nnodes = 20", "the jobs need 20 nodes"),
        ("[[jobs]]\n[[jobs]]", "2 jobs are named 'train'"),
        ("[cluster]\nnodes = 100000000", "the limit is"),
        ("[telemetry]\ntables = ['step']", "telemetry.tables.0"),
        ("[fabric]\nleaves = 2\nspines = 1\nnodes_per_leaf = 2", "the fabric has 4 nodes"),
        ("[fabric]\nleaves = 2\nspnies = 1\nnodes_per_leaf = 8", "spnies"),
        (
            "[fabric]\nleaves = 2\nspines = 1\nnodes_per_leaf = 8\nfailed = ['leaf0>spine0']",
            "no path is left",
        ),
        ("[cluster]\ngpu_tflops = 0.001", "days for a step"),
        ("[[faults]]\nkind = 'haet'", "faults.0.kind"),
        ("[[faults]]\nkind = 'heat'\nnode = 'node99'", "faults.0: host 'node99'"),
        ("[[faults]]\nkind = 'heat'\nnode = -1", "node -1 is not in the cluster"),
        ("[[faults]]\nkind = 'heat'\ngpu = 8", "GPUs 0 to 7"),
        ("[[faults]]\nkind = 'heat'\nrank = 128", "no rank 128"),
        ("[[faults]]\nkind = 'heat'\njob = 'x'", "no job 'x'"),
        ("[[faults]]\nkind = 'heat'\nlink = 'a>b'", "'link' does not apply"),
        ("[[faults]]\nkind = 'heat'\nramp = 5", "'ramp' needs shape = 'creeping'"),
        ("[[faults]]\nkind = 'heat'\nstart = 80.0", "faults.0.start: give a step"),
        ("[[faults]]\nkind = 'heat'\nstart = 9\nend = 3", "ends at step 3"),
        ("[[faults]]\nkind = 'link'\nlink = 'leaf0>spine99'", "no link 'leaf0>spine99'"),
        ("steps = ", "not valid TOML"),
    ],
)
def test_a_bad_scenario_is_named_before_an_earlier_run_is_removed(cli, tmp_path, text, named):
    earlier = laggard.simulate("healthy", tmp_path / "out", nodes=1, steps=1)
    (tmp_path / "bad.toml").write_text(text)
    ran = cli("simulate", tmp_path / "bad.toml", "--out", earlier.path)
    assert ran.status == 2 and named in ran.err and "bad.toml" in ran.err
    assert (earlier.path / "truth.jsonl").exists()


def test_a_misspelt_name_gets_a_hint_and_the_list_has_the_right_one(cli, tmp_path):
    assert "did you mean 'mixed'?" in cli("simulate", "mixd", "--out", tmp_path).err
    assert {"healthy", "mixed"} < {
        row["name"] for row in cli("simulate", "--list", "--json").json["scenarios"]
    }


@pytest.mark.parametrize(
    ("line", "named"), [("{", "not valid JSON"), ("[]", "object"), ('{"job": "a"}', "kind")]
)
def test_bad_truth_is_refused_with_its_line(tmp_path, line, named):
    (tmp_path / "truth.jsonl").write_text(
        '{"job": "a", "kind": "rank_slow", "ranks": null, "note": 1}\n' + line
    )
    with pytest.raises(laggard.LaggardError, match=f"line 2: .*{named}"):
        read_truth(tmp_path / "truth.jsonl")
