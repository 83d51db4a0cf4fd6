"""What release 1 left on a node: the recorder's files and the agent's state."""

import json
import shutil
from types import SimpleNamespace

import polars as pl

import laggard
from laggard.schema.config import Config
from laggard.service.agent.shipping import Agent, Sources
from tests.stored.released import RELEASE_1, moved, read_json


def test_a_recorders_folder_replays():
    results = laggard.replay(RELEASE_1 / "recorder")
    [slow] = results.findings.filter(kind="rank_slow").to_dicts()
    assert (slow["ranks"], slow["first_step"], slow["status"]) == ([2], 30, "open")
    assert results.placements["node"].to_list() == ["node0", "node1", "node2", "node3"]
    assert results.jobs.select("job", "steps", "ended").rows() == [("ddp", 70, True)]
    assert (results.input.rows, results.input.rejected_rows, results.input.skipped_files) == (683, 0, [])


def test_an_agent_ships_only_what_it_had_not(tmp_path):
    recordings = shutil.copytree(RELEASE_1 / "recorder", tmp_path / "recorder")
    inspector = shutil.copytree(RELEASE_1 / "agent" / "inspector", tmp_path / "inspector")
    state = read_json(RELEASE_1 / "agent" / "state.json")
    state["recordings"] = moved(state["recordings"], recordings)
    state["inspector"] = moved(state["inspector"], inspector)
    state["processes"] = dict(zip(state["inspector"], state["processes"].values(), strict=True))
    (tmp_path / "state.json").write_text(json.dumps(state))

    sent = []
    agent = Agent(Sources("node0", recordings, [inspector]), tmp_path / "state.json", Config().service)
    agent.run_once(SimpleNamespace(send=sent.append, flush=lambda: None))

    def shipped(table):
        return pl.concat(batch.rows for batch in sent if batch.table == table)

    assert {batch.table for batch in sent} == {"steps", "collectives", "progress", "events"}
    assert sorted(shipped("steps")["step"]) == sorted([*range(50, 70)] * 4)
    # The line is of a small communicator. Only the state knows the process's rank in its widest.
    assert shipped("collectives").filter(group="0xa1").select("job", "rank").rows() == [("run-5/0xb2", 9)]
