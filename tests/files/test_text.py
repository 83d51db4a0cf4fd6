import io
import json
import pickle
import zipfile

import numpy as np
import pytest

from laggard.files import input_file
from laggard.schema.config import load_config
from laggard.schema.errors import LaggardError
from laggard.schema.text import read_text
from tests.ingest.helper import iteration, job_tables, read, write

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
BAR = " 45%|████▏     | 45/100 [00:01<00:02, 3.1it/s]\r".encode()
WEIGHTS = np.random.default_rng(0).normal(size=50_000)


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_in_each_encoding(tmp_path, encoding, line_end):
    text = "job;rank;node\nllm;0;nœud-0\nllm;1;Müller\n"
    (tmp_path / "file").write_text(text, encoding, newline=line_end)
    assert read_text(tmp_path / "file") == text


def test_a_config_file_may_be_utf_16(tmp_path):
    (tmp_path / "config.toml").write_text("[service]\nsample_every_s = 7\n", "utf-16")
    assert load_config(tmp_path / "config.toml").service.sample_every_s == 7


@pytest.mark.parametrize("shift", range(3))
def test_utf_8_is_recognised_wherever_the_sample_ends(tmp_path, shift):
    text = "x" * shift + ("█" * 50 + "\n") * 8000
    (tmp_path / "file").write_text(text, "utf-8")
    assert read_text(tmp_path / "file") == text


@pytest.mark.parametrize("noise", [BAR * 20 + BAR[:7], b"\x1b[1;36m\x1b[0m\n" * 20, b"\xff\x81", bytes(4096)])
@pytest.mark.parametrize("shift", range(2))
def test_a_log_with_colours_or_damaged_bytes_is_read(tmp_path, noise, shift):
    before, after = ("".join(map(iteration, steps)).encode() for steps in (range(6), range(6, 9)))
    (tmp_path / "job.log").write_bytes(before + noise + b" " * shift + b"\n" + after)
    assert read(tmp_path)[0]["steps"].height == 9


def binary_files():
    header = json.dumps({f"layer{n}": {"dtype": "F32", "shape": [1, 2]} for n in range(2000)}).encode()
    array, archive = io.BytesIO(), io.BytesIO()
    np.save(array, WEIGHTS)
    with zipfile.ZipFile(archive, "w") as checkpoint:
        checkpoint.writestr("model/data/0", WEIGHTS.tobytes())
    return {
        "model.safetensors": len(header).to_bytes(8, "little") + header + WEIGHTS.tobytes(),
        "weights.npy": array.getvalue(),
        "model.pt": archive.getvalue(),
        "old_model_0.pt": pickle.dumps(0x1950A86A20F9469CFC6C, 2) + WEIGHTS.tobytes(),
        "floats.bin": WEIGHTS.astype("f4").tobytes(),
        "halves.bin": WEIGHTS.astype("f2").tobytes(),
        "tokens.bin": np.random.default_rng(0).integers(50_000, size=50_000, dtype="u2").tobytes(),
        "core.123": b"\x7fELF\x02\x01\x01" + bytes(9) + WEIGHTS.tobytes(),
    }


@pytest.mark.parametrize("name", binary_files())
def test_only_the_head_of_a_binary_file_is_read(tmp_path, monkeypatch, name):
    write(tmp_path / "steps.parquet", job_tables()["steps"])
    (tmp_path / name).write_bytes(binary_files()[name])
    for owner, reader in ((input_file, "read_chunks"), (input_file.InputFile, "whole")):
        monkeypatch.setattr(owner, reader, lambda *_: pytest.fail(f"{name} was read"))
    assert [file.path for file in read(tmp_path)[1].skipped_files] == [str(tmp_path / name)]


def test_a_binary_file_in_place_of_text_is_refused_by_name(tmp_path):
    (tmp_path / "config.toml").write_bytes(np.arange(1000).tobytes())
    with pytest.raises(LaggardError, match=r"config\.toml: it is not text"):
        load_config(tmp_path / "config.toml")
