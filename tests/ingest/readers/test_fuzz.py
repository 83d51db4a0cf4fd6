"""Whatever is done to a file, a replay gives findings or a clear error."""

import gzip
import json
import pickle
import random
import re
from contextlib import suppress

import pytest

from laggard.api.replay import diagnose
from laggard.health.sweep.parse import read_files
from laggard.schema.errors import LaggardError
from tests.files.test_archives import LOG, packed
from tests.health.test_sweep import nccl_log
from tests.ingest.helper import job_tables
from tests.ingest.readers import test_ras
from tests.ingest.readers.job_output.kinds import CASES
from tests.ingest.readers.job_output.test_steps import STYLES

ROUNDS = 12
NUMBERS = [b"0", b"-1", b"1", b"7", b"99999", b"9" * 18, b"9" * 40, b"1e999", b"nan", b"", b"\xd9\xa3"]
DUMP = {
    "version": "2.4",
    "pg_config": {"0": {"ranks": "[0, 1]"}},
    "pg_status": {"0": {"last_enqueued_collective": 5, "last_completed_collective": 4}},
    "entries": [
        {"pg_id": 0, "process_group": ["0", "default_pg"], "collective_seq_id": 5, "state": "scheduled"}
        | {"profiling_name": "nccl:all_reduce", "time_created_ns": 1750000000000000000}
    ],
}
TRACE = {
    "distributedInfo": {"rank": 0, "world_size": 2},
    "traceEvents": [
        {"ph": "X", "cat": "user_annotation", "name": "ProfilerStep#3", "ts": 100, "dur": 900, "tid": 1},
        {"ph": "X", "cat": "kernel", "name": "ncclDevKernel_AllReduce", "ts": 200, "dur": 50, "tid": 7},
    ],
}
INSPECTOR = {
    "header": {"id": "0x1", "rank": 0, "n_ranks": 1},
    "metadata": {"hostname": "elm0", "pid": 7, "dump_timestamp_us": 1750000000000000},
    "coll_perf": {"coll": "AllReduce", "coll_sn": 4, "coll_msg_size_bytes": 8192, "coll_exec_time_us": 50},
}
SAMPLES = {
    "job.out": [case.log for case in CASES.values()],
    "train.log": ["".join(style(n, 4.0 * n, 4.0) for n in range(1, 12)) for style in STYLES.values()],
    "elm1.log": [case.kernel for case in CASES.values() if case.kernel],
    "ras.txt": [test_ras.HEAD + test_ras.DEAD, test_ras.text_report(101, 100) * 2],
    "ras.json": [test_ras.json_report(9, None), test_ras.json_report(9, 8) + test_ras.json_report(9, 8, 1)],
    "logs.tar.gz": [packed(".tar.gz", {"job.out": LOG}), gzip.decompress(packed(".tar.gz", {"a": LOG}))],
    "logs.zip": [packed(".zip", {"job.out": LOG})],
    "steps.csv": [job_tables()["steps"].write_csv()],
    "trace_0": [pickle.dumps(DUMP, 2), json.dumps(DUMP, indent=1)],
    "trace.json": [json.dumps(TRACE, indent=1)],
    "inspector.log": [(json.dumps(INSPECTOR) + "\n") * 3],
    "ops.csv": [
        "rank,dp_rank,stage,step,optype,start_ts,duration\n"
        + "".join(f"{n % 2},{n % 2},0,{n // 2},forward-compute,0.5,1.25\n" for n in range(8))
    ],
    "metrics": ['DCGM_FI_DEV_GPU_TEMP{gpu="0",Hostname="elm0"} 61 1750000000000\n' * 3],
    "smi.csv": ["timestamp, index, temperature.gpu\n" + "2026/07/14 08:12:53.353, 0, 61\n" * 3],
}


def damaged(samples, chance):
    sample = chance.choice(samples)
    lines = (sample if isinstance(sample, bytes) else sample.encode()).splitlines(keepends=True)
    for _ in range(chance.randint(1, 6)):
        at, other = chance.randrange(len(lines)), chance.choice(lines)
        line, cut = lines[at], chance.randrange(len(lines[at]) + 1)
        lines[at] = chance.choice(
            [
                b"",
                other + line,
                line[:cut] + other,
                line[:cut] + chance.randbytes(2) + line[cut + 2 :],
                *[re.sub(rb"\d+", lambda n: chance.choice([n[0]] * 20 + NUMBERS), line)] * 3,
            ]
        )
    return b"".join(lines)


@pytest.mark.parametrize("name", SAMPLES)
def test_a_damaged_file_gives_findings_or_an_error_that_names_it(tmp_path, name):
    chance = random.Random(name)
    for _ in range(ROUNDS):
        (tmp_path / name).write_bytes(damaged(SAMPLES[name], chance))
        try:
            report = diagnose([tmp_path / name])
        except LaggardError as error:
            assert name in str(error)
            continue
        for job in (job for job in report.jobs if job.verdict in ("failed", "hung")):
            assert any(finding.attempt == job.attempt for finding in report.findings)


def test_a_damaged_nccl_tests_log_gives_measurements_or_an_error(tmp_path):
    chance, measured = random.Random(0), 0
    samples = [nccl_log("ab", 48) + nccl_log("ac", 48, end="a: Test NCCL failure common.cu:3 'remote error'")]
    for _ in range(5 * ROUNDS):
        (tmp_path / "pair.log").write_bytes(damaged(samples, chance))
        with suppress(LaggardError):
            measured += len(read_files([tmp_path]).measurements)
    assert measured > ROUNDS
