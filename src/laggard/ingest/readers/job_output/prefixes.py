"""Stage 2: what the text before a message says about the process that printed it."""

import re
from dataclasses import dataclass
from functools import lru_cache

from laggard.schema.tables import MAX_RANKS

_PREFIX_CHARS = 400
_PROGRESS_BAR = re.compile(r"\d+%\|[^|]*\|[^\[]*\[[^\]]*\]")
_TIME = re.compile(
    r"\[?(?:\d{4}[-/]\d\d[-/]\d\d[T_ ]|[A-Z][a-z]{2} +\d{1,2} )?"
    r"(?<![\d:])\d\d:\d\d:\d\d(?![\d:]\d)(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?\]?:?"
)
_HOST_NAME = r"(?=[\w.\-]*\d)[a-z0-9][\w.\-]*"

# In each table the first pattern that matches decides, and its last match counts.
_RANKS = (
    r"\[rank[:=]? ?(\d{1,7})\]",  # PyTorch, Lightning and NeMo RL
    r"\[RANK (\d{1,7})\]",  # Accelerate
    r"\[\d+,(\d{1,7})\]<std\w+>",  # mpirun --tag-output
    r"\(\w+ [^()]*\b(?:world_)?rank=(\d{1,7})[^()]*\)",  # Ray
)
_HOSTS = (
    r"(?<![\w.\-])([\w.\-]+):\d+:\d+ \[\d+\]",  # NCCL
    r"\bip=([\da-f.:]+)\)",  # Ray
    r"\[pod/([\w.\-]+)/",  # kubectl logs --prefix
    rf"\[({_HOST_NAME}):\d+\]:",  # torchrun --role "$(hostname):"
    rf"(?:^|[\])|]|: |/\d+ )\s*(?!\d+: |rank)({_HOST_NAME})(?=: | +\| )",  # pdsh, clush and docker compose
)
_TASKS = (r"(?:^|[\])|]|: |/\d+ ) *(\d{1,7})(?=: )",)  # srun --label
_LOCAL_RANKS = (r"\[(?!rank)[A-Za-z_\-]+(\d{1,3})\]:", r"\[[\w.\-]+:(\d{1,3})\]:")  # torchrun --tee
_PIDS = (r"[\w.\-]:(\d{1,9}):\d+ \[\d+\]", r"\(\S+ pid=(\d{1,9})")
_REPLICAS = (r"(?:^|\s)[\w.\-]+/(\d{1,7}) ",)  # NeMo-Run and TorchX

_BRACKETED = re.compile(r"\[[^\]]*\]|\([^)]*\)|<\w+>|^\s*\S+(?:: |/\d+ | +\| )")


@dataclass(frozen=True)
class Speaker:
    """All that is known of the process that printed a line."""

    rank: int | None = None
    host: str | None = None
    task: int | None = None
    local_rank: int | None = None
    pid: int | None = None
    replica: int | None = None

    def may_be(self, other: "Speaker") -> bool:
        if self.rank is not None and other.rank is not None:
            return self.rank == other.rank
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return all(mine is None or theirs is None or mine == theirs for mine, theirs in pairs)


def speaker_of(prefix: str) -> Speaker:
    return _mine(_without_changing_parts(prefix))


def is_only_tags(prefix: str) -> bool:
    """Whether a launcher or a log collector wrote all of it, so that the message begins after it."""
    return not re.search(r"[A-Za-z]", _BRACKETED.sub("", _without_changing_parts(prefix)))


def _without_changing_parts(prefix: str) -> str:
    return _TIME.sub("", _PROGRESS_BAR.sub("", prefix[-_PREFIX_CHARS:]))


@lru_cache(maxsize=1 << 14)
def _mine(prefix: str) -> Speaker:
    rank, task, local_rank, pid, replica = (
        None if (found := _find(patterns, prefix)) is None else int(found)
        for patterns in (_RANKS, _TASKS, _LOCAL_RANKS, _PIDS, _REPLICAS)
    )
    rank, task = (number if number is None or number < MAX_RANKS else None for number in (rank, task))
    return Speaker(rank, _find(_HOSTS, prefix), task, local_rank, pid, replica)


def _find(patterns: tuple[str, ...], prefix: str) -> str | None:
    return next((found[-1] for pattern in patterns if (found := re.findall(pattern, prefix))), None)
