"""Which job, attempt and rank this process is."""

import itertools
import json
import os
import re
import socket
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch.distributed as dist

from laggard.recorder.errors import guarded

_meetings = itertools.count()


@dataclass(frozen=True)
class Identity:
    job: str
    attempt: int
    rank: int
    world_size: int

    def folder(self, directory: Path) -> Path:
        name = re.sub(r"[^\w-]", "_", self.job, flags=re.ASCII)[:100]
        return directory / f"{name}.{self.attempt}"

    @classmethod
    def from_environment(cls) -> "Identity":
        """For a process that has no process group."""
        rank = _count("RANK", "SLURM_PROCID")
        return cls(_job(), _restarts(), rank, max(_count("WORLD_SIZE", "SLURM_NTASKS"), rank + 1))

    @classmethod
    def agreed(cls, world: Any, directory: Path) -> "Identity":
        """The first rank's proposal holds for all.

        Hosts can disagree on restart counts and made-up names, and a job can run twice under one name.
        """
        own = cls(_job(), _restarts(), world.rank(), world.size()).unused(directory)
        job, attempt = _first_proposal((own.job, own.attempt)) or (own.job, own.attempt)
        return replace(own, job=job, attempt=attempt)

    def unused(self, directory: Path) -> "Identity":
        """With the first attempt, from this one on, that `directory` does not hold."""
        attempts = (replace(self, attempt=attempt) for attempt in itertools.count(self.attempt))
        return next(who for who in attempts if not os.access(who.folder(directory), os.F_OK))


def rendezvous_store() -> Any:
    return dist.distributed_c10d._get_default_store()


@guarded("agree on the job's name with the other ranks")
def _first_proposal(proposal: tuple[str, int]) -> tuple[str, int]:
    # One request to the rendezvous store, which waits for no other rank. A store can outlive a restart.
    key = f"laggard/{_restarts()}/{next(_meetings)}"
    job, attempt = json.loads(rendezvous_store().compare_set(key, "", json.dumps(proposal)))
    return job, attempt


def _job() -> str:
    for variable in ("LAGGARD_JOB", "SLURM_JOB_ID", "TORCHELASTIC_RUN_ID"):
        # "none" is torchrun's run id when it was given none.
        if (name := os.environ.get(variable, "")) not in ("", "none"):
            return name
    script = Path(sys.argv[0]).stem.lstrip("-") if sys.argv else ""
    return f"{script or 'python'}-{socket.gethostname()}-{time.strftime('%Y%m%d-%H%M%S')}"


def _restarts() -> int:
    tries_per_requeue = _count("TORCHELASTIC_MAX_RESTARTS") + 1
    return _count("SLURM_RESTART_COUNT") * tries_per_requeue + _count("TORCHELASTIC_RESTART_COUNT")


def _count(*variables: str) -> int:
    values = (os.environ.get(variable, "") for variable in variables)
    return next((int(value) for value in values if value.isdecimal()), 0)
