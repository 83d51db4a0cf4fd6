"""Why a process ended, from the type and text of its last error. Readers and detectors share the table."""

import re
from dataclasses import dataclass
from typing import Literal, get_args

from laggard.schema import xids
from laggard.schema.findings import EndReason

Reason = Literal[
    # The scheduler or a person ended the whole job.
    "time_limit",
    "preempted",
    "cancelled",
    "node_failure",
    # Echoes of another rank's failure: a collective timed out, a peer went away, the launcher sent SIGTERM.
    "collective_timeout",
    "peer_lost",
    "terminated",
    # SIGKILL or SIGABRT with no message, which may be the cause or the launcher's cleanup.
    "killed",
    "gpu_hardware",
    # Bad hardware and bad programs both cause these two.
    "cuda",
    "network",
    "out_of_memory",
    # A rank noticed that the ranks' calls differ.
    "mismatch",
    "software",
]
REASONS: tuple[Reason, ...] = get_args(Reason)
ECHOES: tuple[Reason, ...] = ("collective_timeout", "peer_lost", "terminated")
ORDERED_STOPS: tuple[Reason, ...] = ("time_limit", "preempted", "cancelled")
"""The job was told to stop, so its end is no failure."""

CHAIN_LINK = " (which led to "
"""In a message, between the root of a chain of exceptions and its last."""

_END_REASONS: dict[Reason, EndReason] = {
    "time_limit": "time_limit",
    "preempted": "preempted",
    "cancelled": "cancelled",
    "terminated": "cancelled",
    "node_failure": "node_failure",
    "out_of_memory": "out_of_memory",
}

# Exception types, without their modules. The empty one is a message with no type, such as a launcher's.
_ANY = r".*"
_UNTYPED = r""
_TORCH = r"|RuntimeError|Error|\w*(Dist|Nccl|nccl|NCCL|Cuda|CUDA|Accelerator|Gloo)\w*|IoException"
_SIGNALS = r"|SignalException|SystemExit"


@dataclass(frozen=True)
class Rule:
    reason: Reason
    types: str
    text: str
    """Searched in the message, in any case, once its paths are gone."""


def _signal(name: str, number: int) -> str:
    exit_code = rf"(exit ?code|status|SystemExit)\W+(-{number}|{128 + number})\b"
    return rf"\b{name}\b|signal\W+{number}\b|{exit_code}"


RULES = (
    Rule("node_failure", _UNTYPED, r"due to node failure|node failure on|\bNODE_FAIL\b"),
    Rule("time_limit", _UNTYPED, r"due to time limit|\bDeadlineExceeded\b"),
    Rule("preempted", _UNTYPED, r"due to preemption|\bpreempted\b"),
    Rule("cancelled", _UNTYPED, r"\bcancelled\b|due to job requeue"),
    Rule("gpu_hardware", _TORCH, r"uncorrectable (ECC|NVLink)|(ECC|NVLink)_?Uncorrectable|cudaErrorECC"),
    Rule("gpu_hardware", _TORCH, r"\bECC error|double.bit ECC|NVLink error"),
    Rule("gpu_hardware", _TORCH, r"fallen off the bus|GPU is lost|GPU has been lost"),
    Rule("out_of_memory", r"\w*MemoryError", r""),
    Rule("out_of_memory", _ANY, r"out.of.memory|\boom.kill|cannot allocate memory|can't allocate memory"),
    Rule("out_of_memory", _TORCH, r"\bOOM\b|_ALLOC_FAILED|std::bad_alloc"),
    Rule("mismatch", _TORCH, r"Detected mismatch between collectives|op\.preamble\.length <= op\.nbytes"),
    # A storage client's errors read like a collective's: a timeout, a connection that is reset.
    Rule("software", r"RuntimeError", r"(?<![\w.-])(S3|GCS|HTTPS?|boto\w*|(down|up)load\w*)[\s:]"),
    Rule("collective_timeout", _TORCH, r"watchdog (caught|got stuck|timeout)|collective operation timeout"),
    Rule("collective_timeout", _TORCH, r"timed out waiting( \d+ ?ms| for clients)|wait timeout after"),
    Rule("collective_timeout", _TORCH, r"socket timeout|monitoredBarrier|timeout caused pair closure"),
    Rule("collective_timeout", _TORCH, r"timed out initializing process group|client socket has timed out"),
    Rule("collective_timeout", _TORCH, r"\b(nccl|collective|barrier)\b.{0,60}\btime(d )?out"),
    Rule("collective_timeout", _TORCH, r"timeout waiting for key"),
    Rule("collective_timeout", r"DistStoreError", r""),
    Rule("network", _TORCH, r"NET.IB ?: got (completion|async)|\bibv_\w+ failed|IBV_WC_RETRY_EXC"),
    Rule("peer_lost", _TORCH, r"(closed|reset) by (remote )?peer|remote process exit|ncclRemoteError"),
    Rule("peer_lost", _TORCH, r"communicator was aborted|broken pipe|connection refused"),
    Rule("peer_lost", r"DistNetworkError|ChildFailedError", r""),
    Rule("peer_lost", r"Rendezvous(Connection|Closed|State)Error", r""),
    Rule("collective_timeout", r"RendezvousTimeoutError", r""),
    Rule("software", _TORCH, r"shared memory|Duplicate GPU detected|ncclInvalid"),
    Rule(
        "network",
        _TORCH,
        r"nccl(System|Internal)Error|unhandled system error|NCCL error.{0,20}internal error",
    ),
    Rule("terminated", r"KeyboardInterrupt|SignalException", r""),
    Rule("terminated", _SIGNALS, f"{_signal('SIGTERM', 15)}|{_signal('SIGINT', 2)}"),
    Rule("terminated", _TORCH, r"DataLoader worker .* killed by signal: Terminated"),
    Rule("killed", _SIGNALS, f"{_signal('SIGKILL', 9)}|{_signal('SIGABRT', 6)}"),
    Rule("software", _TORCH, r"device-side assert|illegal (memory access|instruction)|misaligned address"),
    Rule("cuda", _TORCH, r"unspecified launch failure|launch timed out|unhandled cuda error"),
    Rule("cuda", _TORCH, r"peer GPU memory over nvlink|No CUDA GPUs are available|no CUDA-capable device"),
    Rule("cuda", _TORCH, r"CUDA driver (initialization failed|error: unknown)|system not yet initialized"),
    Rule("cuda", _TORCH, r"CUDA (error: )?unknown error|busy or unavailable|CUBLAS_STATUS_EXECUTION_FAILED"),
)
"""The first that matches decides. An error that matches none is the program's own."""

_TYPE = re.compile(r"\s*(?:\w+(?:\.|::))*(\w*(?:Error|Exception|Interrupt|Exit|Timeout))(?::|\s*$)")
# A word with a slash in it, or a source file's name. NCCL's `NET/IB` is no path.
_PATH = re.compile(r"(?<!\S)(?!\S{0,8}NET/)(?=\S*?(?:[/\\]|\.(?:py|cc|cpp|cu|h)\b))\S+")
_QUOTED_PATH = re.compile(r"""(['"])[~.]{0,2}/[^'"]*\1""")
_XID = re.compile(r"\bXid\b(?: \([^)]*\))?\W{0,3}(\d{1,5})\b")
_BUILD_FOLDER = re.compile(r"(?<![\w./+\-])[\w./+\-]*/(?=\w+\.(?:cc|cpp|cu|h|hpp):\d)")
_CLASSIFIED_CHARS = 4096
_BRIEF_CHARS = 300


def classify(message: str) -> Reason:
    """`message` is `Type: text`, as the last line of a traceback, or text alone."""
    text = _PATH.sub(" ", _QUOTED_PATH.sub(" ", message[:_CLASSIFIED_CHARS]))
    error_type = found[1] if (found := _TYPE.match(text)) else ""
    from_the_driver = re.fullmatch(_TORCH, error_type)
    if from_the_driver and any(xids.severity(int(code)) == "fatal" for code in _XID.findall(text)):
        return "gpu_hardware"
    for rule in RULES:
        if re.fullmatch(rule.types, error_type) and re.search(rule.text, text, re.IGNORECASE):
            return rule.reason
    return "software"


def brief(message: str) -> str:
    """On one line, cut short, and without the build folders before the names of C++ sources."""
    return _BUILD_FOLDER.sub("", " ".join(message[:_CLASSIFIED_CHARS].split()))[:_BRIEF_CHARS].rstrip(".")


def end_reason(reason: Reason) -> EndReason:
    """A job's `end_reason`, where this is why its first process ended."""
    return _END_REASONS.get(reason, "error")
