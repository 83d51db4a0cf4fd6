import json

import pytest

from tests.ingest.readers.job_output.messages import nccl_start, prefixed

HEAD = """NCCL version 2.26.2 compiled with CUDA 12.8

Job summary
===========

  Nodes  Processes         GPUs  Processes     GPUs
(total)   per node  per process    (total)  (total)
      4          4            1         16       16

Communicators... (0.01s)
=============

Group     Comms     Nodes     Ranks     Ranks     Ranks    Status  Errors
    #  in group  per comm  per node  per comm  in group
    0         1         4         4        16        16   RUNNING  MISMATCH
    1         4         1         4         4        16   RUNNING  OK

"""
DEAD = """DEAD
  1 job process is considered dead (unreachable via the RAS network)
  Process 706 on node 10.1.0.1 managing GPU 2

#1-0 (00aa) INCOMPLETE
  Missing communicator data from 1 rank
  Rank 2 -- GPU 2 managed by process 706 on node 10.1.0.1

#0-0 (12ab) INCOMPLETE
  Missing communicator data from 1 rank
  Rank 6 -- GPU 2 managed by process 706 on node 10.1.0.1
"""


def text_report(usual, odd):
    return (
        f"{HEAD}#0-0 (12ab) MISMATCH\n  Communicator ranks have different AllReduce operation counts\n"
        f"  15 ranks have launched up to operation {usual}\n"
        f"  Rank 6 has launched up to operation {odd} -- GPU 2 managed by process 706 on node 10.1.0.1\n"
    )


def json_report(usual, odd, minute=0):
    """With `odd` None, rank 6 does not answer."""
    ranks = [
        {"rank": rank, "host": f"10.1.0.{rank // 4}", "pid": 700 + rank, "nvml_dev": rank % 4}
        | {"collective_counts": {"Broadcast": 2, "AllReduce": odd if rank == 6 else usual}}
        for rank in range(16)
    ]
    missing = [ranks.pop(6) | {"status": {"unresponsive": True}}] if odd is None else []
    communicator = {"hash": "0x12ab", "size": 16, "ranks": ranks, "missing_ranks": missing}
    report = {"nccl_version": "2.30.7", "timestamp": f"2026-03-02 03:{minute:02}:00"}
    return json.dumps(report | {"communicators": [communicator]}, indent=2) + "\n"


BEHIND = ("hung", [("rank_hang", [6], ["10.1.0.1"])])
NO_PROOF = ("unknown", [])


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (HEAD + DEAD, BEHIND),
        (prefixed("elm0: ", HEAD + DEAD), BEHIND),
        (nccl_start() + HEAD + DEAD, ("hung", [("rank_hang", [6], ["elm1"])])),
        (json_report(101, None), BEHIND),
        (HEAD, NO_PROOF),
        (HEAD + DEAD + HEAD, NO_PROOF),
        (text_report(101, 100), NO_PROOF),
        (json_report(101, 100), NO_PROOF),
        (json_report(101, 100) * 2, NO_PROOF),
        (text_report(101, 100) + text_report(161, 160), NO_PROOF),
        (text_report(101, 100) * 2, BEHIND),
        (json_report(101, 100) + json_report(101, 100, minute=1), BEHIND),
        (text_report(100, 101) * 2, ("hung", [("collective_mismatch", [], [])])),
    ],
    ids=lambda value: "",
)
def test_only_silence_or_counts_that_stand_still_are_a_hang(tmp_path, cli, output, expected):
    (tmp_path / "ras.txt").write_text(output)
    said = cli("replay", tmp_path, "--json").json
    (job,) = said["jobs"]
    assert (job["verdict"], [(f["kind"], f["ranks"], f["nodes"]) for f in said["findings"]]) == expected
    assert (job["ranks"], job["ended"]) == (16, False)
    assert all(finding["quotes"] for finding in said["findings"])


@pytest.mark.parametrize(("odd", "word"), [(100, "behind"), (102, "ahead")])
def test_one_report_says_which_way_the_minority_differs(tmp_path, cli, odd, word):
    (tmp_path / "ras.txt").write_text(text_report(101, odd))
    assert f"rank 6 on 10.1.0.1 is {word}" in cli("replay", tmp_path).out


def test_json_that_is_cut_short_is_refused_with_its_line(tmp_path, cli):
    (tmp_path / "ras.json").write_text("\n" + json_report(1, 1)[:-99])
    assert "ras.json: the RAS report at line 2 is cut short" in cli("replay", tmp_path).err
