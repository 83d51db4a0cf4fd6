"""What the ranks say, and who falls silent, when a job stops for good or for a while."""

from dataclasses import dataclass

from laggard.sim.scenario import FaultSpec

SIGTERM = "killed by SIGTERM"
CLOCK_JUMP_S = 3600
_PAUSES_S = {"pause": 25, "suspend": 900, "clock_jump": 2}


@dataclass(frozen=True)
class LastWords:
    message: str | None
    """None for a process that dies with no chance to say why."""
    xid: int = 0
    ends_siblings: bool = False
    """The launcher sends SIGTERM to the node's other ranks at once."""


_ECC_ERROR = LastWords("RuntimeError: CUDA error: uncorrectable ECC error encountered")
_OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
_ERRORS = {
    "out_of_memory": LastWords(_OUT_OF_MEMORY),
    "out_of_memory_beside_xid": LastWords(_OUT_OF_MEMORY, xid=63),
    "storage_timeout": LastWords('ReadTimeoutError: Read timeout on endpoint URL: "s3://data/shard-0412"'),
    "key_error": LastWords("KeyError: 'labels' (at /home/ada/ecc/train.py:88)"),
    "device_assert": LastWords(None, xid=43),
    "host_memory": LastWords(None, ends_siblings=True),
}


def last_words(spec: FaultSpec) -> LastWords:
    """Of a crash."""
    return _ECC_ERROR if spec.hardware else _ERRORS[spec.error]


def pause_s(spec: FaultSpec) -> float | None:
    """How long the job stands still before it goes on, or None if it never does."""
    return spec.seconds or _PAUSES_S.get(spec.kind)
