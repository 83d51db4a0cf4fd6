"""Slurm and Kubernetes, through their own command-line clients, and the emulator."""

from laggard.health.schedulers.base import Scheduler
from laggard.health.schedulers.kubernetes import Kubernetes
from laggard.health.schedulers.slurm import Slurm
from laggard.schema.config.policy import PolicyConfig
from laggard.schema.errors import LaggardError


def connect(policy: PolicyConfig) -> Scheduler | None:
    if policy.scheduler == "slurm":
        return Slurm(policy.scheduler_command or ("scontrol",))
    if policy.scheduler == "kubernetes":
        return Kubernetes(policy.scheduler_command or ("kubectl",))
    if policy.scheduler == "emulator":
        raise LaggardError("scheduler = 'emulator' needs `serve --kafka` or `simulate --managed`")
    return None
