"""Which job, attempt and rank this process is."""

import itertools
import json
import os
import re
import socket
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from laggard.recorder.errors import guarded

_meetings = itertools.count()


@dataclass(frozen=True)
class Identity:
    job: str
    attempt: int
    rank: int
    world_size: int

    def folder(self, directory: Path) -> Path:
        return _attempt_folder(directory, self.job, self.attempt)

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
        job = _job()
        unused = (n for n in itertools.count(_restarts()) if not _is_used(_attempt_folder(directory, job, n)))
        proposal = job, next(unused)
        return cls(*(_first_proposal(world, proposal) or proposal), world.rank(), world.size())


@guarded("agree on the job's name with the other ranks")
def _first_proposal(world: Any, proposal: tuple[str, int]) -> tuple[str, int]:
    # One request to the rendezvous store, which waits for no other rank. A store can outlive a restart.
    key = f"laggard/{_restarts()}/{next(_meetings)}"
    job, attempt = json.loads(world.get_group_store().compare_set(key, "", json.dumps(proposal)))
    return job, attempt


def _attempt_folder(directory: Path, job: str, attempt: int) -> Path:
    name = re.sub(r"[^\w-]", "_", job, flags=re.ASCII)[:100]
    return directory / f"{name}.{attempt}"


def _is_used(folder: Path) -> bool:
    return os.access(folder, os.F_OK)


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
