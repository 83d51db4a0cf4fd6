import polars as pl

from laggard.schema.tables import Batch
from laggard.service.agent.pacing import Shipment
from tests.detectors.failures.story import TIMEOUT, Story
from tests.detectors.toy import SECOND


def beat(second, seq):
    counters = {"entered_seq": seq, "finished_seq": seq}
    return Batch.of(
        "progress", {"job": "a", "group": "dp", "rank": [0], "time_ns": second * SECOND} | counters
    )


def test_a_node_ships_once_a_step_until_a_step_is_overdue():
    shipment, shipped = Shipment(), {}
    for second in range(4, 22):
        shipment.add([beat(second, min(second, 12))], second)
        if second in (4, 8, 12):
            shipment.add(
                [Batch.of("steps", {"job": "a", "step": [second], "duration_ns": 4 * SECOND})], second
            )
        if shipment.is_due(second):
            shipped[second] = {batch.table: batch.rows.height for batch in shipment.take(second)}
    assert shipped == {
        **{second: {"progress": 1, "steps": 1} for second in (4, 8, 12)},
        17: {"progress": 5},
        **{second: {"progress": 1} for second in range(18, 22)},
    }


def test_a_fault_in_a_sample_is_not_held():
    for table, fine, bad in [
        ("gpus", {"xid": [None]}, {"xid": [79]}),
        ("nics", {"link_up": [True]}, {"link_up": [False]}),
    ]:
        shipment = Shipment()
        shipment.add([Batch.of("steps", {"job": "a", "step": [1], "duration_ns": 4 * SECOND})], 0)
        shipment.take(0)
        for sample, due in [(fine, False), (bad, True)]:
            shipment.add([Batch.of(table, sample)], 1)
            assert shipment.is_due(1) == due


def test_thinner_heartbeats_change_no_finding():
    story = Story(labels=True).begin().train(4).stand(20, held_by=[2, 3], silent=[2, 3])
    expected, rows = (
        story.told()[0].findings,
        sum(b.rows.height for chapter in story.chapters for b in chapter),
    )
    for chapter in story.chapters:
        (shipment := Shipment()).add(chapter, 0)
        chapter[:] = shipment.take(0)
    assert sum(batch.rows.height for chapter in story.chapters for batch in chapter) < rows
    assert story.told()[0].findings == expected and expected[0].nodes == ["n2"]


def dead_node(seconds, unshipped_s=0, late_s=None):
    """Node n2 falls silent when the job stops, less its last rows; or its agent is only late."""
    story = Story().begin().stand(seconds, held_by=[2, 3], silent=[] if late_s else [2, 3])
    heard_s = story.now - late_s if late_s else 30 - unshipped_s
    for chapter in story.chapters:
        for at, batch in enumerate(chapter):
            if batch.table in ("steps", "progress"):
                time_ns = pl.col("end_ns" if batch.table == "steps" else "time_ns")
                is_lost = pl.col("rank").is_in([2, 3]) & (time_ns > story.zero_ns + heard_s * SECOND)
                chapter[at] = Batch(batch.table, batch.rows.filter(~is_lost))
    return [(one.kind, one.nodes) for one in story.told()[0].findings if one.status == "open"]


def test_a_node_is_dead_after_15_seconds_though_its_last_rows_were_lost_and_a_late_agent_is_not():
    assert dead_node(14) == dead_node(17, late_s=9) == [("stall", [])]
    assert dead_node(17) == dead_node(17, unshipped_s=3) == [("rank_hang", ["n2"])]


def test_a_hang_keeps_its_id_at_the_timeout_though_the_dead_nodes_last_steps_were_lost():
    dead = [4, 5, 6, 7]
    story = Story().begin().stand(20, held_by=dead, silent=dead).end(dict.fromkeys(range(4), TIMEOUT))
    story.chapters[1] = [
        Batch(batch.table, batch.rows.filter(~pl.col("rank").is_in(dead) | (pl.col("step") < 29)))
        for batch in story.chapters[1]
    ]
    assert {(one.first_step, one.status) for one in story.told()[1]} == {(30, "open")}
