import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from laggard.api.replay import diagnose
from tests.ingest.readers.job_output.kinds import CASES
from tests.ingest.readers.job_output.messages import prefixed

ASIDES = ("hardware_warning", "data_gap")


def replay(folder, log, kernel=""):
    (folder / "job.out").write_text(log)
    if kernel:
        (folder / "elm1.log").write_text(kernel)
    diagnosis = diagnose([folder])
    return diagnosis.jobs[-1], [f for f in diagnosis.findings if f.status == "open" and f.kind not in ASIDES]


def check(case, job, findings):
    assert (job.verdict, job.end_reason) == (case.verdict, case.end_reason)
    assert sorted(rank for finding in findings for rank in finding.ranks) == case.ranks
    assert [node for finding in findings for node in finding.nodes] == case.nodes
    assert bool(findings) == (case.verdict != "unknown")
    for finding in findings:
        assert finding.kind == (case.kind or finding.kind)
        assert case.says in finding.summary
        assert case.suspect is None or finding.suspects == [case.suspect]
        assert case.restart_helps is ... or finding.restart_helps is case.restart_helps
        assert not (finding.restart_helps and "fix the error" in finding.evidence.advice)


@pytest.mark.parametrize("name", CASES)
def test_each_kind_of_ending_gets_its_verdict_and_quotes_real_lines(tmp_path, name):
    case = CASES[name]
    job, findings = replay(tmp_path, case.log, case.kernel)
    check(case, job, findings)
    for finding in findings:
        assert finding.quotes
        for quote in finding.quotes:
            path, number, text = quote.split(":", 2)
            line = (tmp_path / path).read_text().split("\n")[int(number) - 1]
            assert text.strip().removesuffix("...") in " ".join(line.split())


PREFIXES = [
    "",
    "2025-06-26T06:24:17.100200300Z ",
    "[2025-06-26 06:24:17] ",
    "Jun 26 06:24:17 ",
    "\x1b[36m(RayTrainWorker)\x1b[0m ",
    "llama3-8b/0 ",
    "[trainer] ",
    "\x1b[A\x1b[2K",
    " 45%|####5     | 9/20 [00:00<?, ?it/s]",
    "stderr | ",
    "INFO  [runner] some words of a wrapper: ",
]
NOISE = [
    "",
    "elm0:700:99 [0] NCCL INFO Channel 03/0 : 1[1] -> 0[0] via P2P/CUMEM",
    "elm0:700:99 [0] NCCL INFO NET/Plugin: Plugin load returned 2 : Error: no such file",
    "wandb: Network error (ConnectionError), entering retry loop.",
    "/opt/lib/x.py:12: UserWarning: TypedStorage is deprecated",
    "  warnings.warn(",
    "Loading checkpoint shards:  50%|#####     | 1/2 [00:04<00:04,  4.10s/it]",
    "timeout: 600, ecc: enabled, preemption: off",
    "TokenizerName: llama",
]


@settings(max_examples=80)
@given(st.sampled_from(sorted(CASES)), st.sampled_from(PREFIXES), st.integers(0, 2**32), st.booleans())
def test_a_prefix_interleaving_and_noise_change_no_verdict(tmp_path_factory, name, prefix, seed, is_noisy):
    case, chance = CASES[name], random.Random(seed)
    lines = []
    for line in interleaved(case.log.splitlines(keepends=True), chance):
        lines += [
            line,
            *(f"{noise}\n" for noise in chance.choices(NOISE, k=chance.choice((0, 1, 9)) * is_noisy)),
        ]
    check(case, *replay(tmp_path_factory.mktemp("log"), prefixed(prefix, "".join(lines)), case.kernel))


def interleaved(lines, chance):
    """Shuffles each run of lines that carry a rank, and keeps each rank's own order."""
    by_rank = {}
    for line in [*lines, ""]:
        if line.startswith("[rank"):
            by_rank.setdefault(line.partition("]")[0], []).append(line)
            continue
        turns = [rank for rank, some in by_rank.items() for _ in some]
        chance.shuffle(turns)
        yield from (by_rank[rank].pop(0) for rank in turns)
        by_rank = {}
        yield line


def test_the_public_logs_get_their_known_answers(real_data):
    folder = real_data / "job-logs"
    for name, known in json.loads((folder / "expected.json").read_text()).items():
        diagnosis = diagnose([folder / name])
        findings = [f for f in diagnosis.findings if f.kind not in ASIDES or f.kind in known.get("kinds", ())]
        found = {
            "kinds": sorted({finding.kind for finding in findings}),
            "ranks": [rank for finding in findings for rank in finding.ranks],
            "nodes": [n for finding in findings for n in finding.nodes if n not in known.get("named", ())],
        }
        assert {key: found[key] for key in found if key in known} == {
            k: known[k] for k in found if k in known
        }, name
        assert "verdict" not in known or diagnosis.jobs[-1].verdict in known["verdict"], name
        assert all(known.get("says", "") in finding.summary and finding.quotes for finding in findings), name
