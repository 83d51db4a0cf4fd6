import textwrap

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
