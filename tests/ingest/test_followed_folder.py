import os
import shutil

import pytest

from laggard.ingest.live import recordings
from laggard.ingest.live.recordings import FollowedFolder

RANKS = 8


def append(folder, table, rank, step, end="\n"):
    what = '"group":"dp","seq":1,"op":"barrier","start_ns":1,"end_ns":2,' if table == "collectives" else ""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f"{table}-{rank}.jsonl").open("a") as file:
        file.write(f'{{"job":"llm",{what}"rank":{rank},"step":{step}{"}" if end else ""}{end}')


def poll(followed, **options):
    batches = followed.read(**options).batches()
    return [
        (batch.table, *row) for batch in batches for row in batch.rows["rank", "step"].sort("rank").rows()
    ]


@pytest.fixture
def quiet(tmp_path, monkeypatch):
    """A folder that has been read, and is so large that an idle poll looks at a quarter of it."""
    monkeypatch.setattr(recordings, "_FILES_PER_IDLE_POLL", 1)
    for rank in range(RANKS):
        append(tmp_path / "llm", "collectives", rank, 0)
        append(tmp_path / "llm", "steps", rank, 0)
    followed = FollowedFolder(tmp_path, {})
    assert len(poll(followed)) == 2 * RANKS and not poll(followed)
    return followed


def test_a_row_in_any_one_file_is_read_within_four_polls_whatever_the_files_times(quiet, tmp_path):
    for rank in range(RANKS):
        append(tmp_path / "llm", "steps", rank, 1)
        os.utime(tmp_path / "llm" / f"steps-{rank}.jsonl", (0, 0))
        assert [row for _ in range(4) for row in poll(quiet)] == [("steps", rank, 1)]
        assert not poll(quiet)
        append(tmp_path / "llm", "steps", rank, 2)
        assert poll(quiet, thorough=True) == [("steps", rank, 2)] and not poll(quiet)


def test_a_step_never_comes_before_its_collectives(quiet, tmp_path):
    for rank in range(RANKS):
        append(tmp_path / "llm", "collectives", rank, 1)
        append(tmp_path / "llm", "steps", (rank + 1) % RANKS, 1)
        (rows,) = filter(None, (poll(quiet) for _ in range(5)))
        assert [table for table, *_ in rows] == ["collectives", "steps"]


def test_an_idle_poll_opens_nothing_though_a_line_is_torn(quiet, tmp_path, monkeypatch):
    append(tmp_path / "llm", "steps", 3, 1, end="")
    assert not poll(quiet, thorough=True)
    with monkeypatch.context() as patch:
        patch.setattr(quiet._tailer, "read", None)
        assert not any(poll(quiet) for _ in range(4))
    with (tmp_path / "llm" / "steps-3.jsonl").open("a") as file:
        file.write("}\n")
    assert [row for _ in range(4) for row in poll(quiet)] == [("steps", 3, 1)]


def test_new_and_deleted_files_are_seen_at_once(quiet, tmp_path):
    append(tmp_path / "llm" / "deeper", "steps", 9, 0)
    (tmp_path / "gpus.csv").touch()
    assert poll(quiet) == [("steps", 9, 0)] and quiet.untailed == [tmp_path / "gpus.csv"]
    shutil.rmtree(tmp_path / "llm")
    assert not poll(quiet) and not quiet._tailer.positions
