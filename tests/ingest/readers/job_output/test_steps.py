import json
import textwrap
from datetime import UTC, datetime

import pytest

from tests.ingest.helper import iteration, kinds, read


def test_the_bloom_excerpt_shows_its_rise_and_names_no_rank(real_data, cli):
    path = real_data / "training-logs" / "bloom_2022-04-28_slow_gpu.log"
    steps = read(path)[0]["steps"]
    assert steps["step"].to_list() == list(range(42780, 42785))
    assert (steps["duration_ns"] // 10**7).to_list() == [10516, 10517, 10625, 11017, 11114]
    ran = cli("replay", path, "--json")
    assert kinds(ran) == [("job_slow", [])]
    assert "105 s to 111 s" in ran.json["findings"][0]["summary"]


def test_two_real_logs_in_one_folder_are_two_jobs(real_data):
    steps = read(real_data / "training-logs")[0]["steps"]
    other = steps.filter(job="training-logs/meg_ds_3d_gpt2_perf_n16-ds-on")
    assert other["step"].to_list() == list(range(1, 50))
    assert (other["duration_ns"][0], other["duration_ns"][-1]) == (159_778_900_000, 136_328_800_000)


def test_a_line_wrapped_anywhere_is_read(tmp_path):
    for width in (31, 50, 77, 82):
        (tmp_path / "job.out").write_text(textwrap.fill(iteration(5), width))
        assert read(tmp_path)[0]["steps"]["duration_ns"].to_list() == [1_500_500_000]


def test_a_timestamp_ends_the_iteration(tmp_path):
    (tmp_path / "job.out").write_text(iteration(5, prefix="gpu-07: [2001-09-09 01:46:40.25]"))
    assert read(tmp_path)[0]["steps"].select("start_ns", "end_ns").rows() == [
        (10**18 - 1_250_500_000, 10**18 + 250_000_000)
    ]


def test_a_count_that_goes_back_is_a_new_attempt_and_a_copy_is_not(tmp_path):
    for name in ("job.out", "copy.out"):
        (tmp_path / name).write_text(iteration(5) + iteration(6) + iteration(4, 9) + iteration(5, 9))
    assert read(tmp_path)[0]["steps"].select("attempt", "step").rows() == [(0, 5), (0, 6), (1, 4), (1, 5)]


def stamp(seconds, form="%Y-%m-%d %H:%M:%S,%f"):
    return datetime.fromtimestamp(1_750_000_000 + seconds, UTC).strftime(form)


def bar(step, total, seconds, took, title="", extra=""):
    clock = f"{int(seconds) // 60:02}:{int(seconds) % 60:02}"
    return f"\r{title}{100 * step // total:3}%|##  | {step}/{total} [{clock}<10:00, {took:5.2f}s/it{extra}]"


def mllog(seconds, key, value, **metadata):
    record = {"namespace": "", "time_ms": round(1e3 * (1_750_000_000 + seconds)), "key": key, "value": value}
    return f" 0: :::MLLOG {json.dumps(record | {'metadata': metadata})}\n"


def trainer(step, now, took):
    evaluation = "".join(bar(n, 8, n / 5, 0.2) for n in range(1, 9)) if step % 50 == 0 else ""
    return bar(step, 900, now, took) + evaluation


STYLES = {
    "Trainer with evaluations": trainer,
    "a bar for each epoch": lambda step, now, took: bar((step - 1) % 50 + 1, 50, now, took, "Train: "),
    "Lightning": lambda step, now, took: bar(step, 900, now, now / step, "Epoch 0: ", ", v_num=1"),
    "torchtitan on every rank": lambda step, now, took: "".join(
        f"[rank{rank}]:[titan] {stamp(now)} - root - INFO - \x1b[31mstep: {step:2}  \x1b[32mloss:  7.0\n"
        for rank in range(2)
    ),
    "torchtitan with no year": lambda step, now, took: (
        f"I{stamp(now, '%m%d %H:%M:%S.%f')} 9 metrics.py:4] step: {step}  loss: 7.0\n"
    ),
    "NeMo 2": lambda step, now, took: (
        f"llama/0 [default0]:Training epoch 0, iteration {step}/899 | lr: 3e-05 | global_step: {step} | "
        f"train_step_timing in s: {took}\n"
    ),
    "NeMo 1": lambda step, now, took: bar(
        step, 900, now, 9, "Epoch 0: : ", f", global_step={step}.0, train_step_timing in s={took}"
    ),
    "DeepSpeed every 5 steps": lambda step, now, took: (
        (step % 5 == 0) * f"[{stamp(now)}] [INFO] [logging.py:96:log_dist] [Rank 0] step={step}, skipped=0\n"
    ),
    "DeepSpeed's timer": lambda step, now, took: (
        f"[{stamp(now)}] [INFO] [timer.py:260:stop] epoch=0/micro_step={8 * step}/global_step={step}, "
        "RunningAvgSamplesPerSec=25.9, CurrSamplesPerSec=25.1\n"
    ),
    "DeepSpeed's pipeline": lambda step, now, took: (
        f"steps: {step} loss: 2.1 iter time (s): {took} samples\n"
    ),
    "MLLOG in samples": lambda step, now, took: (
        (step == 1) * mllog(0, "global_batch_size", 128)
        + mllog(now, "tracked_stats", {"throughput": 1.9}, step=128 * step)
    ),
}


@pytest.mark.parametrize("style", STYLES)
def test_each_frameworks_lines_show_steps_going_from_4_to_6_seconds(tmp_path, cli, style):
    lines, now = [bar(1, 2, 4000, 4000, "Loading checkpoint shards: "), "\n"], 0
    for step in range(1, 300):
        took = 4.0 if step < 140 else 6.0
        now += took
        lines.append(STYLES[style](step, now, took))
    (tmp_path / "train.log").write_text("".join(lines))
    ran = cli("replay", tmp_path, "--json")
    (finding,), (job,) = ran.json["findings"], ran.json["jobs"]
    assert (finding["kind"], job["step_seconds"]) == ("job_slow", 6.0)
    assert finding["job_slowdown"] == pytest.approx(1.5, abs=0.01)
    assert 135 <= finding["first_step"] <= 145 and len(finding["quotes"]) == 2


@pytest.mark.parametrize(
    "drawn",
    [
        "{}/90 [00:{:02}<01:00,  2.00s/step]",
        "{}it [00:{:02},  2.00s/it]",
        "{}/? [00:{:02}<00:00,  0.50batch/s]",
    ],
)
def test_a_bar_may_have_another_unit_or_no_total(tmp_path, drawn):
    (tmp_path / "job.out").write_text("".join("\r" + drawn.format(step, 2 * step) for step in range(1, 6)))
    assert read(tmp_path)[0]["steps"]["duration_ns"].to_list() == [2 * 10**9] * 5


def test_step_lines_that_stop_long_before_a_crash_are_no_hang(tmp_path, cli):
    lines = [iteration(step, prefix=f"[{stamp(1.5 * step)}]") for step in range(1, 31)]
    died = f"slurmstepd: error: *** JOB 5 ON a CANCELLED AT {stamp(5000, '%FT%T')} DUE TO NODE FAILURE ***\n"
    (tmp_path / "job.out").write_text("".join(lines) + died)
    (job,) = cli("replay", tmp_path, "--json").json["jobs"]
    assert job["verdict"] == "failed"
    assert job["goodput"] > 0.9


def test_a_log_that_is_named_like_a_table_is_read(tmp_path):
    (tmp_path / "export.csv").write_text(iteration(5) + iteration(6))
    assert read(tmp_path)[0]["steps"]["step"].to_list() == [5, 6]
