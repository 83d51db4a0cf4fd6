"""A DGX cluster with a switch on each rail, of which Slurm's topology shows only the blocks."""

import random

import polars as pl
import pytest

NICS = [f"mlx5_{number}" for number in (0, 3, 4, 5, 6, 9, 10, 11)]
NODES = [f"dgx{number:02}" for number in range(8)]
BLOCKS = "BlockName=b1 Nodes=dgx[00-03]\nBlockName=b2 Nodes=dgx[04-07]\n"
MS = 1_000_000


def write_job(folder, is_slow):
    """Two stages of four nodes, and no emulator. From step 20, the NICs that `is_slow` picks take 3x."""
    rng, tables, start = random.Random(0), {"ranks": [], "groups": [], "steps": [], "collectives": []}, 0
    places = [(8 * node + rail, node, rail) for node in range(8) for rail in range(8)]
    for rank, node, rail in places:
        tables["ranks"].append({"rank": rank, "node": NODES[node], "gpu": rail, "nic": NICS[rail]})
        for kind, number in (("tp", node), ("dp", f"{node // 4}_{rail}"), ("pp", f"{node % 4}_{rail}")):
            tables["groups"].append({"group": f"{kind}{number}", "rank": rank, "kind": kind})

    def took(ms, nodes, rail, step):
        factor = 3 if step >= 20 and any(is_slow(node, rail) for node in nodes) else 1
        return int(ms * MS * factor * rng.uniform(1, 1.02))

    for step in range(40):
        end = start + (700 if step >= 20 else 500) * MS
        for rank, node, rail in places:
            stage, other = node // 4, (node + 4) % 8
            times = {"rank": rank, "step": step, "start_ns": start, "end_ns": end}
            tables["steps"].append(times | {"compute_ns": took(300, [], rail, step)})
            send = {"group": f"pp{node % 4}_{rail}", "op": ("send", "recv")[stage], "peer": 8 * other + rail}
            ring = {"group": f"dp{stage}_{rail}", "op": "all_reduce", "peer": None}
            for row, ms, nodes in ((send, 4, [node, other]), (ring, 100, range(4 * stage, 4 * stage + 4))):
                sizes = {"seq": step, "bytes": 20 * ms * MS, "duration_ns": took(ms, nodes, rail, step)}
                tables["collectives"].append(times | row | sizes)
        start = end
    folder.mkdir()
    for name, rows in tables.items():
        pl.DataFrame(rows).write_csv(folder / f"{name}.csv")


@pytest.fixture
def replay(tmp_path, cli):
    def run(is_slow, topology, *options):
        write_job(tmp_path / "job", is_slow)
        (tmp_path / "topology.conf").write_text(topology)
        return cli("replay", tmp_path / "job", "--fabric", tmp_path / "topology.conf", *options)

    return run


def test_a_slow_switch_is_placed_on_its_rail_and_in_its_block(replay):
    (finding,) = replay(lambda node, rail: node < 4 and rail == 2, BLOCKS, "--json").json["findings"]
    assert "a switch on rail mlx5_4 in b1" in finding["summary"]
    assert (finding["suspects"], finding["nodes"]) == (NODES[:4], [])


def test_the_restart_leaves_out_the_one_suspect_and_a_fabric_of_other_hosts_is_noted(replay):
    printed = " ".join(replay(lambda *nic: nic == (1, 5), BLOCKS.replace("dgx", "gpu")).out.split())
    assert "dgx01/mlx5_9" in printed and "Restart now, without dgx01." in printed
    assert "The fabric lacks dgx00, dgx01" in printed and "Its nodes are gpu00" in printed
