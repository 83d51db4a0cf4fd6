import json
from dataclasses import asdict, replace

import pytest

from laggard.health.sweep.judge import judge
from laggard.health.sweep.probe import ALL_RAILS, pair_rounds
from laggard.schema.config.policy import Sweeps
from laggard.schema.node_health import Measurement, SweepReadings
from laggard.schema.results import Results

SUSPECTS = [f"n{number}" for number in range(8, 20)]
SLOW_NETWORK = {"kind": "network_slow", "cause": "unknown", "ranks": [], "action": "watch"}


def in_pairs(nodes, is_slow, setup="H100"):
    """`is_slow` takes a node and a rail."""
    return [
        Measurement(
            "collective", setup, pair, f"gpu{rail}", 100 if any(is_slow(n, rail) for n in pair) else 390
        )
        for pairs in pair_rounds(nodes, {})
        for pair in pairs
        for rail in range(4)
    ]


def not_passed(rows, **more):
    verdicts = judge(SweepReadings(rows, **more), Sweeps())
    return {one.node: (one.verdict, one.reason) for one in verdicts if one.verdict != "pass"}


@pytest.mark.parametrize("count", range(3, 14))
def test_three_rounds_settle_any_number_of_nodes(count):
    nodes = [f"n{number}" for number in range(count)]
    schedule = pair_rounds(nodes, {})
    assert len(schedule) == 3
    assert all(len({node for pair in pairs for node in pair}) == 2 * len(pairs) for pairs in schedule)
    for bad in nodes:
        found = not_passed(in_pairs(nodes, lambda node, rail, bad=bad: (node, rail) == (bad, 2)))
        assert list(found) == [bad] and found[bad][0] == "fail" and "on gpu2" in found[bad][1]


def test_pairs_stay_under_their_leaf(cli, tmp_path):
    (tmp_path / "hosts.csv").write_text("host,leaf,spine\n" + "".join(f"n{n},l{n % 2},s\n" for n in range(8)))
    rounds = cli(
        "sweep", "--plan", "--nodelist", "n[0-7]", "--fabric", tmp_path / "hosts.csv", "--json"
    ).json["rounds"]
    assert [len(pairs) for pairs in rounds] == [4, 4, 4]
    assert all(int(one[1]) % 2 == int(other[1]) % 2 for pairs in rounds for one, other in pairs)
    assert "three or more nodes" in cli("sweep", "--plan", "--nodelist", "n1").err


def test_the_nodes_under_a_slow_leaf_are_not_blamed():
    nodes = [f"n{number}" for number in range(12)]
    rows = in_pairs(nodes, lambda node, rail: rail == 1 and node in nodes[3:8])
    found = not_passed(rows)
    assert {verdict for verdict, _ in found.values()} == {"inconclusive"} and set(found) == set(nodes[3:8])
    leaves = {
        node: [f"leaf{rail}{'a' if node in nodes[3:8] else 'b'}" for rail in range(4)] for node in nodes
    }
    assert "all 5 swept nodes under leaf1a are slow" in not_passed(rows, leaves=leaves)["n3"][1]


def test_a_listing_whose_leaf_is_several_switches_does_not_get_their_nodes_blamed():
    nodes = [f"n{number}" for number in range(12)]
    one_block = {node: ["block1"] for node in nodes}
    found = not_passed(in_pairs(nodes, lambda node, rail: rail == 1 and node in nodes[3:8]), leaves=one_block)
    assert {verdict for verdict, _ in found.values()} == {"inconclusive"}
    found = not_passed(in_pairs(nodes, lambda node, rail: (node, rail) == ("n3", 1)), leaves=one_block)
    assert {node: verdict for node, (verdict, _) in found.items()} == {"n3": "fail"}


def test_with_all_rails_at_once_a_shared_nic_fails_and_collisions_do_not():
    nodes = ["a", "b", "c", "d"]
    alone = in_pairs(nodes, lambda *_: False)
    shared = in_pairs(nodes, lambda node, rail: node == "b" and rail < 1, f"H100{ALL_RAILS}")
    assert not_passed(alone + shared)["b"][0] == "fail"
    collided = next(row for row in shared if "b" in row.nodes and row.device == "gpu3")
    assert not_passed(alone + [replace(row, value=190) if row is collided else row for row in shared]) == {}


def test_idle_suspects_are_swept_together_and_only_the_culprit_leaves(bench):
    site = bench()
    for name in SUSPECTS:
        site.cluster.set(name, idle=False)
    site.report(suspects=SUSPECTS, **SLOW_NETWORK)
    site.tick()
    assert {site.node(name).state for name in SUSPECTS} == {"watched"} and not site.fleet.pending

    rows = in_pairs(SUSPECTS, lambda node, rail: (node, rail) == ("n13", 2))
    rows += [Measurement("matmul", "H100", (name,), "gpu0", 500) for name in SUSPECTS]
    (site.folder / "sweep.json").write_text(json.dumps({"format": 1, "measurements": [*map(asdict, rows)]}))
    for name in SUSPECTS:
        site.cluster.set(name, idle=True)
    site.tick(10)
    (sweep,) = site.fleet.pending.values()
    assert sweep.seconds == 300 and {sweep.node, *sweep.others} >= set(SUSPECTS)
    site.until(lambda: site.cluster.writes)
    site.tick(10)
    assert site.cluster.writes == [("drain", "n13")] and site.out() == ["n13"]
    assert {site.node(name).state for name in SUSPECTS if name != "n13"} == {"healthy"}
    assert site.events().count("sweep_started") == 1


def test_a_narrowed_finding_frees_its_other_suspects_and_leaves_the_last_out_of_a_restart(bench):
    site = bench()
    for name in SUSPECTS:
        site.cluster.set(name, idle=False)
    vague = site.report(suspects=SUSPECTS, **SLOW_NETWORK)
    site.tick()
    site.store.write(
        Results(findings=[replace(vague, revision=1, suspects=["n9"], cause="nic", action="restart_now")])
    )
    site.tick()
    assert [name for name in SUSPECTS if site.node(name).state != "healthy"] == ["n9"]
    assert "left_out" in site.events("n9") and site.out() == []


def test_congestion_has_nobody_swept(bench):
    site = bench()
    site.report(suspects=SUSPECTS, **SLOW_NETWORK | {"cause": "congestion"})
    site.tick()
    assert not site.fleet.nodes and not site.fleet.pending
