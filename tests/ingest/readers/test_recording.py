import gzip
import json
import re

import polars as pl
import pytest

from laggard.files import input_file
from laggard.schema.errors import LaggardError
from tests.ingest.helper import EPOCH_NS, job_tables, kinds, read, reasons, verdicts, write, write_lines

RANKS, STEPS = job_tables()["ranks"], job_tables()["steps"]


def with_header(change):
    return lambda text: change(text.partition("\n")[0]) + "\n" + text.partition("\n")[2]


SAVED = {
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "spaces after commas": lambda text: text.replace(",", ", "),
    "upper-case header": with_header(str.upper),
    "header in words": with_header(lambda header: header.replace("_", " ").title()),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "Windows code page": lambda text: text.encode("cp1252"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "title": lambda text: "Exported ranks, steps and more\n\n" + text,
    "blank rows": lambda text: text.replace("\n", "\n\n,,,\n"),
    "no last line end": str.rstrip,
    "all quoted": lambda text: re.sub(r"[^,\n]+", lambda cell: f'"{cell[0]}"', text),
    "header repeated": lambda text: text + text.partition("\n")[0] + "\n",
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_csv_file_reads_the_same_however_it_was_saved(tmp_path, way):
    for name, rows in (("ranks", RANKS), ("steps", STEPS)):
        saved = SAVED[way](rows.write_csv())
        (tmp_path / f"{name}.csv").write_bytes(saved if isinstance(saved, bytes) else saved.encode())
    tables, report = read(tmp_path)
    assert tables["ranks"].equals(RANKS)
    assert tables["steps"].equals(STEPS.sort("rank", "step"))
    assert (report.rejected_rows, report.skipped_files, report.notes) == (0, [], [])


@pytest.mark.parametrize("ext", ["csv", "jsonl"])
def test_a_block_may_end_inside_a_line_end_a_letter_or_a_quoted_cell(tmp_path, monkeypatch, ext):
    events = pl.DataFrame({"job": "œ", "time_ns": range(20), "event": "crashed", "message": "a,\nb"})
    path = write(tmp_path / f"events.{ext}", events)
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    for size in range(61, 67):
        monkeypatch.setattr(input_file, "CHUNK_CHARS", size)
        assert read(path)[0]["events"].select(events.columns).equals(events)


@pytest.mark.parametrize("other_line", ["", "\n", "{not json\n"])
def test_nanoseconds_in_json_never_pass_through_a_float(tmp_path, other_line):
    lines = [
        f'{{"step": {n}, "end_ns": {t}}}\n'
        for n, t in enumerate([EPOCH_NS, f"{EPOCH_NS}.0", f'"{EPOCH_NS}"'])
    ]
    (tmp_path / "steps.jsonl").write_text("".join(lines) + other_line)
    assert read(tmp_path)[0]["steps"]["end_ns"].to_list() == [EPOCH_NS] * 3


def test_bad_rows_are_counted_with_their_file_and_line(tmp_path):
    write(tmp_path / "steps-0.csv", STEPS)
    (tmp_path / "steps-1.csv").write_text("Title\njob,step,end_ns\n\nllm,1,5\nllm,two,5\nllm,3,5,6\nllm,4")
    (tmp_path / "steps-2.jsonl").write_text('{"job": "llm", "step": 9}\n\n{"job": "llm", "st')
    _, report = read(tmp_path)
    assert (report.rows, report.rejected_rows) == (STEPS.height + 2, 4)
    notes = "\n".join(report.notes)
    assert re.search(r"`step` is not a number \('two'\), first in .*steps-1.csv, line 5", notes)
    assert re.search(r"more cells .*steps-1.csv, line 6", notes)
    assert re.search(r"cut short .*steps-1.csv, line 7", notes)
    assert re.search(r"not whole JSON .*steps-2.jsonl, line 3", notes)


def test_small_files_that_are_joined_keep_their_own_spelling_encoding_and_damage(tmp_path):
    lines = {rank: f'{{"job":"llm","rank":{rank},"step":1,"end_ns":7}}\n' for rank in range(70)}
    lines[3], lines[40] = lines[3].replace("end_ns", "End NS"), lines[40] + '{"job":"llm","ra'
    lines[50] = lines[50].replace("\n", "\r\n")
    for rank, text in lines.items():
        (tmp_path / f"steps-{rank:02}.jsonl").write_bytes(text.encode("utf-16" if rank == 60 else "ascii"))
    tables, report = read(tmp_path)
    assert tables["steps"]["rank", "end_ns"].rows() == [(rank, 7) for rank in lines]
    assert report.rejected_rows == 1 and "steps-40.jsonl, line 2" in report.notes[0]


def test_a_bad_file_among_small_ones_is_listed_and_the_rest_is_read(tmp_path):
    for rank in range(4):
        write(tmp_path / f"steps-{rank}.parquet", STEPS.filter(rank=rank).drop(["phase", "tokens"][rank % 2]))
    cut = tmp_path / "steps-2.parquet"
    cut.write_bytes(cut.read_bytes()[:-40])
    tables, report = read(tmp_path)
    assert set(tables["steps"]["rank"]) == {0, 1, 3}
    assert [file.path for file in report.skipped_files] == [str(cut)]


def test_the_rows_before_the_end_of_a_cut_gzip_file_are_kept(tmp_path):
    gzipped = gzip.compress(job_tables(steps=500)["steps"].write_ndjson().encode())
    (tmp_path / "steps.jsonl.gz").write_bytes(gzipped[: len(gzipped) // 2])
    tables, report = read(tmp_path)
    assert 500 < tables["steps"].height < 2000
    assert "cut short" in reasons(report)
    assert f"{tables['steps'].height:,} rows before that were kept" in reasons(report)


def test_truth_manifests_and_hidden_files_are_passed_over_in_silence(tmp_path):
    write(tmp_path / "steps.csv", STEPS)
    (tmp_path / "loop").symlink_to(tmp_path)
    for name in ("truth.jsonl", "manifest.json", ".steps.csv", "notes.txt"):
        (tmp_path / name).write_text("?")
    _, report = read(tmp_path, tmp_path / "steps.csv")
    assert [file.path for file in report.skipped_files] == [str(tmp_path / "notes.txt")]
    assert report.rows == STEPS.height


def test_a_newer_format_is_refused(tmp_path):
    STEPS.write_parquet(tmp_path / "steps-new.parquet", metadata={"laggard.format": "2"})
    STEPS.write_parquet(tmp_path / "steps-now.parquet", metadata={"laggard.format": "1"})
    write_lines(tmp_path / "ranks-new.jsonl", [{"format": 2}, *RANKS.to_dicts()])
    write_lines(tmp_path / "ranks-now.jsonl", [{"format": 1}, *RANKS.to_dicts()])
    _, report = read(tmp_path)
    assert (report.rows, report.rejected_rows) == (STEPS.height + RANKS.height, 0)
    assert reasons(report).count("format 2") == 2


def test_rows_without_a_job_take_the_given_one_or_the_folders_name(tmp_path):
    folder = write(tmp_path / "run [7]*" / "steps.parquet", STEPS.drop("job")).parent
    assert set(read(folder)[0]["steps"]["job"]) == {"run [7]*"}
    write(folder / "ranks.csv", RANKS)
    tables, _ = read(folder, job="given")
    assert (set(tables["steps"]["job"]), set(tables["ranks"]["job"])) == ({"given"}, {"llm"})


def test_operations_with_unknown_names_are_kept_and_shown(tmp_path):
    rows = job_tables()["collectives"].with_columns(op=pl.lit("Fused_Shuffle"))
    tables, report = read(write(tmp_path / "collectives.parquet", rows))
    assert set(tables["collectives"]["op"]) == {"fused_shuffle"}
    assert "fused_shuffle (24 rows)" in report.notes[0]


@pytest.mark.parametrize("table", ["steps", "collectives"])
def test_timings_that_are_all_nan_give_a_data_gap_not_an_error(tmp_path, cli, table):
    rows = job_tables(steps=30)[table].to_dicts()
    spoiled = [
        {name: float("nan") if name.endswith("_ns") else cell for name, cell in row.items()} for row in rows
    ]
    ran = cli("replay", write_lines(tmp_path / f"{table}.jsonl", spoiled), "--json")
    assert (verdicts(ran), kinds(ran), ran.json["input"]["rejected_rows"]) == (
        ["unknown"],
        [("data_gap", [])],
        0,
    )


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("steps.csv", "", "it is empty"),
        ("steps.csv", "a,b\n1,2\n", "no header"),
        ("steps.csv", "job,rank\nllm,2\n", "needs the column `step`"),
        ("steps.jsonl", json.dumps([{"step": 1}]), "not a JSON object"),
        ("steps.parquet", "job,step\n", "not Parquet"),
        ("timings.csv", "job,step\nllm,1\n", "named after its table"),
    ],
)
def test_nothing_usable_is_exit_2_with_the_file_and_the_cause(tmp_path, cli, name, content, cause):
    (tmp_path / name).write_text(content)
    ran = cli("replay", tmp_path)
    assert ran.status == 2
    assert name in ran.err
    assert cause in ran.err


def test_a_path_that_does_not_exist_is_an_error(tmp_path):
    with pytest.raises(LaggardError, match="absent: No such file"):
        read(write(tmp_path / "steps.csv", STEPS), tmp_path / "absent")
