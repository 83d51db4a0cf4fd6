"""A sign from a node counts only where it can explain why the job stopped."""

import polars as pl
import pytest

from laggard.schema.tables import Batch
from tests.detectors.failures.story import NODES, RANKS, Story
from tests.detectors.toy import batches

EVERY_AGENT = ("n1", "n2", "n3", "n4")


def blamed(story):
    return [
        node for finding in story.told()[0].findings if finding.status == "open" for node in finding.nodes
    ]


def add(story, table, rows):
    story.chapters.append(batches({table: pl.DataFrame(rows)}, story.job))
    return story


def add_stacks(story, places):
    """`places` are of the ranks that hold the job up."""
    waiting = "train.py:main:9;distributed_c10d.py:all_reduce:5"
    at = [{"rank": rank, "time_ns": story.time_ns(NODES[rank], 0.6)} for rank in RANKS]
    return add(story, "stacks", [row | {"stack": places.get(row["rank"], waiting)} for row in at])


def with_rank_5_alone_on_n3(story):
    (ranks,) = (batch for batch in story.chapters[0] if batch.table == "ranks")
    node = pl.when(pl.col("rank") == 4).then(pl.lit("n5")).otherwise("node")
    story.chapters[0] = [batch for batch in story.chapters[0] if batch is not ranks]
    story.chapters[0].append(Batch("ranks", ranks.rows.with_columns(node=node)))
    return story


@pytest.mark.parametrize("states", [[False], [True, False]], ids=["never up", "went down"])
def test_a_link_that_the_job_trained_without_explains_no_stall(states):
    story = Story().begin().link(5, states, 1).train(10).link(5, [False], 1)
    assert blamed(story.stand(8, [5])) == []


def test_a_link_that_is_down_in_its_first_sample_explains_a_hang_but_no_error_of_the_program():
    assert blamed(Story().begin().link(5, [False], 0).stand(8, [])) == ["n3"]
    assert blamed(Story().begin().link(5, [False], 0).end({5: "KeyError: 'x'"})) == []


@pytest.mark.parametrize(
    ("error", "nodes"),
    [("ModuleNotFoundError: No module named 'x'", []), ("RuntimeError: CUDA error: unknown error", ["n3"])],
)
def test_a_gauge_that_was_already_set_explains_only_a_cuda_error(error, nodes):
    story = Story().begin()
    sample = {"node": "n3", "gpu": 1, "time_ns": story.time_ns("n3"), "temperature_c": 50.0, "xid": 79}
    assert blamed(add(story, "gpus", [sample]).wait(1).end({5: error})) == nodes


@pytest.mark.parametrize(("agent_ran", "nodes"), [("until the stop", ["n3"]), ("earlier", []), ("never", [])])
def test_a_lone_rank_is_a_dead_node_only_if_its_agent_fell_silent_with_it(agent_ran, nodes):
    story = with_rank_5_alone_on_n3(Story().begin())
    if agent_ran == "never":
        story.xids(5, 63, 63)
    else:
        story.stand(6, [], agents=EVERY_AGENT).train(40 if agent_ran == "earlier" else 4)
    assert blamed(story.stand(25, [5], silent=[5])) == nodes


@pytest.mark.parametrize("codes", [(63, 63), (13, 13)], ids=["harmless", "another program's"])
def test_old_xids_do_not_hide_a_dead_node(codes):
    story = Story().xids(5, codes[0], seconds=-500).xids(5, codes[1], seconds=-100).begin()
    assert blamed(story.stand(25, [4, 5], silent=[4, 5])) == ["n3"]


@pytest.mark.parametrize(("agents", "nodes"), [(EVERY_AGENT, ["n3"]), ((), [])])
def test_a_checkpoint_can_silence_a_nodes_ranks_but_not_its_agent(agents, nodes):
    story = Story(labels=True).begin().stand(6, [], agents=agents).train(4)
    (beats,) = story.stand(25, [4, 5], silent=[4, 5]).chapters[-1]
    story.chapters[-1] = [Batch("progress", beats.rows.with_columns(phase=pl.lit("checkpoint")))]
    assert blamed(story) == nodes


@pytest.mark.parametrize(
    ("other", "nodes"), [("model.py:forward:3", ["n3"]), ("serialization.py:save:7", [])]
)
def test_the_last_stacks_of_a_silent_node_explain_it_only_if_they_agree(other, nodes):
    places = {4: f"train.py:main:4;{other}", 5: "train.py:main:4;serialization.py:save:7"}
    story = add_stacks(Story().begin(), places).stand(1, [4, 5])
    assert blamed(story.stand(25, [4, 5], silent=[4, 5])) == nodes


@pytest.mark.parametrize(
    ("rank", "in_debugger", "kind"), [(5, False, "rank_hang"), (5, True, "stall"), (0, False, "stall")]
)
def test_the_train_label_shortens_the_grace_only_where_nothing_in_the_job_explains(rank, in_debugger, kind):
    story = Story(labels=True).begin().stand(69, [rank])
    if in_debugger:
        add_stacks(story, {rank: "train.py:main:4;pdb.py:interaction:3"})
    assert story.stand(1, [rank]).told()[0].only(kind).ranks == [rank]
