import bz2
import gzip
import io
import lzma
import subprocess
import sys
import tarfile
import tempfile
import zipfile

import pytest

from laggard.files import limits
from laggard.files.input_file import zstd
from laggard.schema.errors import LaggardError
from tests.ingest.helper import job_tables, read, reasons, write
from tests.ingest.readers.job_output.messages import OOM, traceback

LOG = traceback(OOM, 1).encode()
COMPRESS = {
    "": bytes,
    ".gz": gzip.compress,
    ".xz": lzma.compress,
    ".zst": zstd.compress,
    ".bz2": bz2.compress,
}


def packed(suffix, files):
    data = io.BytesIO()
    if suffix == ".zip":
        with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
        return data.getvalue()
    with tarfile.open(fileobj=data, mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return COMPRESS[suffix.removeprefix(".tar")](data.getvalue())


@pytest.mark.parametrize("suffix", COMPRESS)
def test_a_compressed_log_or_table_is_read_as_the_plain_one(tmp_path, suffix):
    steps = job_tables()["steps"]
    (tmp_path / f"job.out{suffix}").write_bytes(COMPRESS[suffix](LOG))
    (tmp_path / f"steps.csv{suffix}").write_bytes(COMPRESS[suffix](steps.write_csv().encode()))
    tables, _ = read(tmp_path)
    assert (tables["events"]["message"].to_list(), tables["steps"].height) == ([OOM], steps.height)


@pytest.mark.parametrize("suffix", [".zip", ".tar", ".tar.gz", ".tar.xz", ".tar.zst"])
def test_an_archive_is_a_folder_that_names_its_job_and_is_quoted_by_member(tmp_path, cli, suffix):
    files = {"./logs/job.out": LOG, "logs/._job.out": b"\0\5", "logs/truth.json": b"{}"}
    (tmp_path / f"llm{suffix}").write_bytes(packed(suffix, files))
    said = cli("replay", tmp_path / f"llm{suffix}", "--json").json
    assert (said["jobs"][0]["job"], said["input"]["skipped_files"]) == ("llm", [])
    assert said["findings"][0]["quotes"][0].startswith(f"{tmp_path}/llm{suffix}/logs/job.out:5: ")


def test_parquet_in_an_archive_is_read_and_nothing_is_left_or_written_outside(tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    steps = write(tmp_path / "steps.parquet", job_tables()["steps"]).read_bytes()
    (tmp_path / "run.tar").write_bytes(packed(".tar", {"../../steps.parquet": steps}))
    assert read(tmp_path / "run.tar")[0]["steps"].height == 24
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["run.tar", "scratch", "steps.parquet"]


@pytest.mark.parametrize(
    "data",
    [LOG, lzma.compress(LOG), packed(".tar.gz", {"a": LOG}), packed(".zip", {"a": LOG})],
    ids=["text", "xz", "tar", "zip"],
)
def test_standard_input_may_be_text_compressed_or_an_archive(cli, monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    (finding,) = cli("replay", "-", "--json").json["findings"]
    assert (finding["job"], finding["ranks"]) == ("stdin", [1])


def test_a_pipe_that_is_named_on_the_command_line_is_read():
    command = [sys.executable, "-m", "laggard", "replay", "/dev/stdin"]
    assert b"Rank 1 died" in subprocess.run(command, input=LOG, capture_output=True, check=True).stdout


def test_the_members_before_the_damage_are_kept(tmp_path):
    whole = packed(".tar", {"a.out": LOG, "b.out": LOG * 99})
    (tmp_path / "cut.tar").write_bytes(whole[:4000])
    tables, report = read(tmp_path / "cut.tar")
    assert tables["events"].height == 1 and "cut short" in reasons(report)


@pytest.mark.parametrize("suffix", [".zip", ".tar.zst"])
@pytest.mark.parametrize(
    ("files", "cause"),
    [({"big": bytes(1 << 22)}, "300 times"), (dict.fromkeys("abc", b"KeyError: 1\n"), "more than 2 files")],
)
def test_an_archive_past_a_limit_is_refused_with_the_limit(tmp_path, monkeypatch, suffix, files, cause):
    monkeypatch.setattr(limits, "UNPACKED_FREE_BYTES", 1 << 20)
    monkeypatch.setattr(limits, "ARCHIVE_MEMBERS", 2)
    (tmp_path / f"a{suffix}").write_bytes(packed(suffix, files))
    with pytest.raises(LaggardError, match=cause):
        read(tmp_path)
