import pickle

import pytest


def findings(cli, path):
    return cli("replay", path, "--json").json["findings"]


def test_the_slowed_worker_of_a_real_trace_is_named_alone(cli, real_data):
    (finding,) = findings(cli, real_data / "op-traces/trace-AR.parquet")
    assert (finding["kind"], finding["ranks"], finding["action"]) == ("rank_slow", [0], "restart_now")
    assert finding["job_slowdown"] == pytest.approx(1.97, rel=0.15)
    assert finding["factor"] == pytest.approx(2.35, abs=0.02)


def test_a_real_heavy_stage_blames_nobody(cli, real_data):
    (finding,) = findings(cli, real_data / "op-traces/trace-ST.parquet")
    assert (finding["kind"], finding["ranks"], finding["nodes"]) == ("stage_imbalance", [], [])
    assert finding["job_slowdown"] == pytest.approx(1.18, rel=0.1)


@pytest.mark.parametrize(("case", "culprits"), [("gpu_error_1st", [12, 14]), ("lock_gil_1st", [9, 14])])
def test_real_dumps_give_exactly_the_hung_ranks_even_without_group_descriptions(
    cli, real_data, tmp_path, case, culprits
):
    for path in (real_data / "flight-recorder" / case).iterdir():
        dump = pickle.loads(path.read_bytes())
        for group in dump["pg_config"].values():
            group["desc"] = ""
        for entry in dump.get("entries", []):
            entry["process_group"] = (entry["process_group"][0], "")
        (tmp_path / path.name).write_bytes(pickle.dumps(dump))
    for folder in (real_data / "flight-recorder" / case, tmp_path):
        found = findings(cli, folder)
        assert sorted((f["kind"], *f["ranks"]) for f in found) == [("rank_hang", rank) for rank in culprits]
