import pytest

from laggard.schema import xids
from laggard.schema.exit_reasons import classify

MESSAGES = {
    "software": [
        'ReadTimeoutError: Read timeout on endpoint URL: "https://bucket.s3.amazonaws.com/a"',
        "botocore.exceptions.ReadTimeoutError: timed out waiting 60000ms",
        "RuntimeError: DataLoader timed out after 120 seconds",
        "ConnectionResetError: [Errno 104] Connection reset by peer",
        "KeyError: 'x' (at /home/u/ecc/train.py:12)",
        "KeyError: 'uncorrectable ECC error'",
        "RuntimeError: no file /scratch/preempted/oom-kill/uncorrectable (at watchdog.py:3)",
        "FileNotFoundError: C:\\cancelled\\out of range",
        "RuntimeError: shard 7 has an uncorrectable checksum",
        "RuntimeError: cannot open '/data/my ecc error runs/x.pt'",
        "RuntimeError: S3 download failed: Connection reset by peer",
        "concurrent.futures.CancelledError",
        "RuntimeError: CUDA error: device-side assert triggered",
        "Xid 31: page fault",
        "killed by SIGSEGV",
        "SystemExit: 3",
        "",
    ],
    "collective_timeout": [
        "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=8, OpType=ALLREDUCE)",
        "RuntimeError: [../gloo/transport/tcp/unbound_buffer.cc:81] Timed out waiting 3000ms for recv",
        "torch.distributed.DistStoreError: Timed out after 901 seconds waiting for clients.",
    ],
    "peer_lost": [
        "RuntimeError: [../gloo/transport/tcp/pair.cc:534] Connection closed by peer [127.0.0.1]:1",
        "ncclRemoteError: A call failed possibly due to a network error or a remote process exiting",
    ],
    "terminated": ["KeyboardInterrupt", "killed by SIGTERM", "SystemExit: 143"],
    "killed": ["Signal 9 (SIGKILL) received", "exitcode: -6"],
    "gpu_hardware": [
        "RuntimeError: CUDA error: uncorrectable ECC error encountered (at /a/b.py:1)",
        "torch.AcceleratorError: CUDA error: uncorrectable NVLink error detected",
        "NVRM: Xid (PCI:0000:9b:00): 79, pid=1",
    ],
    "cuda": ["RuntimeError: CUDA error: unspecified launch failure"],
    "network": ["NET/IB: Got completion from peer 10.0.0.1<4> with status=12"],
    "out_of_memory": ["torch.OutOfMemoryError: Tried to allocate 2 GiB", "Detected 1 oom_kill event"],
    "time_limit": ["*** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***"],
    "preempted": ["JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO PREEMPTION"],
    "cancelled": ["STEP 7.0 ON n1 CANCELLED AT 2026-01-01T00:00:00"],
    "node_failure": ["srun: error: Node failure on n3"],
}


@pytest.mark.parametrize(("reason", "message"), [(r, m) for r, some in MESSAGES.items() for m in some])
def test_an_error_is_classified_by_its_type_and_text(reason, message):
    assert classify(message) == reason


@pytest.mark.parametrize(
    ("codes", "worst", "severity"),
    [
        ([79, 45], 79, "fatal"),
        ([13, 48, 154], 48, "fatal"),
        ([63, 43], 43, "application"),
        ([63], 63, "none"),
    ],
)
def test_the_worst_xid_counts(codes, worst, severity):
    assert (xids.worst(codes), xids.severity(worst)) == (worst, severity)
