"""Slurm, through `scontrol`. A drain is ours if its reason starts with `laggard:`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from laggard.health.schedulers.base import OWNER, CommandLineScheduler
from laggard.schema.node_health import Action, Drain, Machine, Outcome

_OURS = f"{OWNER}: "
_JOB_ID = re.compile(r"[0-9]+([_+][0-9]+)?")
_NO_NEW_JOBS = {"DRAIN", "DOWN", "FAIL"}
_NOT_FREE = {
    "COMPLETING",
    "NOT_RESPONDING",
    "REBOOT_REQUESTED",
    "REBOOT_ISSUED",
    "POWERING_UP",
    "POWERING_DOWN",
}
_RESTARTABLE = ("RUNNING", "FAILED", "NODE_FAIL")
_ON_ITS_WAY = ("PENDING", "COMPLETING", "REQUEUED")


@dataclass(frozen=True)
class _JobRecord:
    """A plain job, one task of an array, or one component of a heterogeneous job."""

    ids: str
    """The fields before the job's name, which is its owner's text."""
    details: str

    @property
    def name(self) -> str:
        """An array's own id stands for all of its tasks, and a heterogeneous job's for all components."""
        for whole, part, sign in (("ArrayJobId", "ArrayTaskId", "_"), ("HetJobId", "HetJobOffset", "+")):
            if _field(self.ids, part):
                return f"{_field(self.ids, whole)}{sign}{_field(self.ids, part)}"
        return _field(self.ids, "JobId")

    def __getitem__(self, name: str) -> str:
        return _field(self.details, name)


class Slurm(CommandLineScheduler):
    def machines(self) -> dict[str, Machine]:
        # A sweep may lift or restore its node's drain between these calls, so its hold is read on both sides.
        held = self._held()
        blocks = re.split(r"^(?=NodeName=)", self._run("--all", "show", "nodes"), flags=re.MULTILINE)
        held |= self._held()
        named = {_field(block, "NodeName"): block for block in blocks if block.startswith("NodeName=")}
        return {name: _machine(block, name in held) for name, block in named.items()}

    def _held(self) -> set[str]:
        """While a sweep starts, a reservation named `laggard-NODE` stands in for the node's drain."""
        return set(
            re.findall(rf"^ReservationName={OWNER}-(\S+)", self._run("show", "reservation"), re.MULTILINE)
        )

    def _drain(self, name: str, reason: str) -> None:
        # scontrol strips a double quote from the end of a reason.
        self._run("update", f"NodeName={name}", "State=DRAIN", f"Reason={_OURS}{reason}".replace('"', "'"))

    def _resume(self, name: str, machine: Machine) -> None:
        if name in self._held():
            self._run("delete", f"ReservationName={OWNER}-{name}")
        if machine.reason.startswith(_OURS):
            self._run("update", f"NodeName={name}", "State=RESUME")

    def carry_out(self, action: Action) -> Outcome | None:
        if action.kind == "restart":
            return self.requeue(action.job, action.others, action.evidence_s)
        return super().carry_out(action)

    def requeue(self, job: str, exclude: Sequence[str], evidence_s: float) -> Outcome:
        """Safe to repeat: a job that has started since the evidence is left running."""
        if not _JOB_ID.fullmatch(job):
            return Outcome("failed", f"{job!r} is no Slurm job id; unset LAGGARD_JOB, or set restart.command")
        parts = self._parts_of(job)
        if not parts:
            return Outcome("failed", f"job {job} is a whole array, and only single tasks are requeued")
        lead = parts[0]
        state, started = lead["JobState"], lead["StartTime"]
        if state in _RESTARTABLE:
            if started.isdigit() and int(started) > evidence_s:
                return Outcome("done", f"job {job} has restarted already")
            if not set(exclude) <= {name for part in parts for name in self._hosts(part["NodeList"])}:
                return Outcome("failed", f"Slurm's job {job} does not run on {', '.join(exclude)}")
            self._run("requeue", _field(lead.ids, "HetJobId") or lead.name)
        elif state not in _ON_ITS_WAY:
            return Outcome("done", f"job {job} is {state}, so it was not restarted")
        elif lead["Restarts"] == "0" and state == "COMPLETING":
            return Outcome("retry", f"job {job} is still ending")
        machines = self.machines()
        needed = sorted({name for part in parts for name in self._exclude(part, exclude, machines)})
        remark = f"; it cannot run without {', '.join(needed)}" if needed else ""
        return Outcome("done", f"job {job} is requeued{remark}")

    def _exclude(self, part: _JobRecord, names: Sequence[str], machines: dict[str, Machine]) -> list[str]:
        """Returns the nodes that it did not exclude, because the job would then wait for ever."""
        partitions, before = set(part["Partition"].split(",")), self._hosts(part["ExcNodeList"])
        allowed = {name for name, machine in machines.items() if machine.pools & partitions} - set(before)
        names = [name for name in names if name in allowed]
        if not names:
            return []
        others = [
            name for name in allowed.difference(names) if machines[name].can_replace(machines[names[0]])
        ]
        least = int(part["NumNodes"].partition("-")[0] or 1)
        if len(others) < least or set(names) & set(self._hosts(part["ReqNodeList"])):
            return names
        # Slurm takes exclusions only while the job waits, which a requeued job does for two minutes.
        self._run("update", f"JobId={part.name}", f"ExcNodeList={','.join([*before, *names])}")
        return []

    def _parts_of(self, job: str) -> list[_JobRecord]:
        """The job or the array task; or all components of a heterogeneous job, its leader first."""
        own = [one for one in self._show_job(job) if job in (one.name, _field(one.ids, "JobId"))]
        if not own or not _JOB_ID.fullmatch(own[0].name):
            return []
        if leader := _field(own[0].ids, "HetJobId"):
            return sorted(self._show_job(leader), key=lambda one: int(_field(one.ids, "HetJobOffset") or 0))
        return own[:1]

    def _show_job(self, job: str) -> list[_JobRecord]:
        text = self._run("show", "job", job, environment={"SLURM_TIME_FORMAT": "%s"})
        blocks = (block.partition("\n") for block in re.split(r"\n\n(?=JobId=)", text))
        return [_JobRecord(first.partition(" JobName=")[0], rest) for first, _, rest in blocks]

    def _hosts(self, hostlist: str) -> list[str]:
        return [] if hostlist in ("", "(null)") else self._run("show", "hostnames", hostlist).split()


def _field(block: str, name: str) -> str:
    found = re.search(rf"(?:^|\s){name}=(\S*)", block)
    return found[1] if found else ""


def _machine(block: str, held: bool) -> Machine:
    # Before Slurm 21.08, marks such as * for "not responding" stood after the first word.
    state = _field(block, "State")
    flags = set(re.findall(r"[A-Z_]+", state))
    found = re.search(r"^\s+Reason=(.*?)(?: \[[^\[\]]*@[^\[\]]*\])?$", block, re.MULTILINE)
    reason = found[1] if found else ""
    drain: Drain = "ours" if held else "none"
    if flags & _NO_NEW_JOBS:
        drain = "ours" if reason.startswith(_OURS) else "theirs"
    free = "IDLE" in flags and not flags & _NOT_FREE and "*" not in state
    # A node in someone's reservation does not count as a spare.
    reserved = drain == "none" and bool(flags & {"RESERVED", "MAINTENANCE", "MAINT"})
    has_gpus = bool(re.search(r"(^|,)gpu:", _field(block, "Gres")))
    partitions = frozenset(filter(None, _field(block, "Partitions").split(",")))
    return Machine(free and not reserved, drain, reason, has_gpus, partitions)
