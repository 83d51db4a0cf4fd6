"""Whatever happens to the recorder, training goes on unchanged."""

import pytest

from tests.recorder.jobs import TRAIN


@pytest.mark.parametrize("parallel", ["ddp", "fsdp2", "tp-dp"])
def test_losses_are_bit_identical_with_the_recorder_on_and_off(launcher, tmp_path, parallel):
    args = ["--parallel", parallel, "--steps", 12, "--work-ms", 0]
    off = launcher.start(tmp_path / "off", [TRAIN, *args]).wait()
    on = launcher.train(tmp_path / "on", *args, env={"LAGGARD_SAMPLE_EVERY": 2}).wait()
    losses = [[line for line in job.log(0).splitlines() if line.startswith("step")] for job in (off, on)]
    assert losses[0] == losses[1] and len(set(losses[0])) == 12
    assert on.rows("collectives") and not off.recording.exists()


def test_a_full_disk_is_logged_once_counted_and_leaves_whole_lines(scenario):
    job = scenario("full_disk").wait()
    assert job.log(0).count("could not write rows (OSError") == 1
    assert all(path.read_text().endswith("\n") for path in job.recording.rglob("*.jsonl"))
    steps = [row["step"] for row in job.rows("steps", rank=0)]
    assert steps[0] == 0 and steps[-5:] == [60, 61, 62, 63, 64] and len(steps) < 65
    assert "write rows (" in job.rows("events", rank=0, event="finished")[0]["message"]


def test_a_folder_that_cannot_be_made_and_bad_settings_stop_nothing(scenario, tmp_path):
    (tmp_path / "file").touch()
    job = scenario("plain", LAGGARD_DIR=tmp_path / "file" / "below", LAGGARD_MAX_MB="lots").wait()
    assert job.log(0).count("NotADirectoryError") == 1
    assert "'lots' is not a positive number" in job.log(0)


@pytest.mark.parametrize(
    ("target", "says", "lacks"),
    [
        ("torch._C._distributed_c10d._dump_fr_trace_json", "see unfinished collectives", None),
        ("torch.distributed.ProcessGroup._get_sequence_number_for_group", "count collectives", "progress"),
        ("torch._C._dispatch_keyset_full_after", "time waits for peers", "collectives"),
        ("torch.distributed._broadcast_coalesced", "time waits for peers", "collectives"),
        ("laggard.recorder.timeline.Timeline.add", "time a wait", "collectives"),
        ("laggard.recorder.timeline.Timeline.read", "time a step", "collectives"),
        ("laggard.recorder.heartbeat.Heartbeat.beat", "take a heartbeat", "progress"),
    ],
)
def test_a_missing_api_or_a_bug_of_ours_records_less_and_says_so_once(scenario, target, says, lacks):
    job = scenario("broken", target).wait()
    assert job.log(0).count(f"could not {says}") == 1
    steps = job.rows("steps", rank=0)
    assert len(steps) == 6
    assert not lacks or not job.rows(lacks)
    # Own time that might include waiting would make a sick job look healthy.
    assert any("compute_ns" in step for step in steps) == (lacks != "collectives")


def test_a_flight_recorder_that_is_off_is_reported(launcher, tmp_path):
    job = launcher.train(
        tmp_path, "--steps", 4, "--work-ms", 400, ranks=2, env={"TORCH_FR_BUFFER_SIZE": 0}
    ).wait()
    assert "TORCH_FR_BUFFER_SIZE=2000" in job.log(0)
    assert job.rows("progress", rank=0)[-1]["entered_seq"] > 4


def test_the_off_switch_writes_nothing(scenario):
    assert not scenario("plain", LAGGARD_DISABLE=1).wait().recording.exists()
