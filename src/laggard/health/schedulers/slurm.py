"""Slurm, through `scontrol`. A drain is ours if its reason starts with `laggard:`."""

import re
from collections.abc import Sequence

from laggard.health.schedulers.base import OWNER, Scheduler
from laggard.schema.node_health import Drain, Machine, Outcome

_OURS = f"{OWNER}: "
_JOB_ID = re.compile(r"[0-9]+(_[0-9]+)?")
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


class Slurm(Scheduler):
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

    def requeue(self, job: str, exclude: Sequence[str], evidence_s: float) -> Outcome:
        """Safe to repeat: a job that has started since the evidence is left running."""
        if not _JOB_ID.fullmatch(job):
            return Outcome("failed", f"{job!r} is no Slurm job id; unset LAGGARD_JOB, or set restart.command")
        block = self._show_job(job)
        state, started = _field(block, "JobState"), _field(block, "StartTime")
        if state in _RESTARTABLE:
            if started.isdigit() and int(started) > evidence_s:
                return Outcome("done", f"job {job} has restarted already")
            if not set(exclude) <= set(self._hosts(_field(block, "NodeList"))):
                return Outcome("failed", f"Slurm's job {job} does not run on {', '.join(exclude)}")
            self._run("requeue", job)
        elif state not in _ON_ITS_WAY:
            return Outcome("done", f"job {job} is {state}, so it was not restarted")
        elif _field(block, "Restarts") == "0" and state == "COMPLETING":
            return Outcome("retry", f"job {job} is still ending")
        known = self.machines()
        # Slurm takes exclusions only while the job waits. Meanwhile the drain keeps it off these nodes.
        if names := [
            *self._hosts(_field(block, "ExcNodeList")),
            *(name for name in exclude if name in known),
        ]:
            self._run("update", f"JobId={job}", f"ExcNodeList={','.join(dict.fromkeys(names))}")
        return Outcome("done", f"job {job} is requeued")

    def _show_job(self, job: str) -> str:
        text = self._run("show", "job", job, environment={"SLURM_TIME_FORMAT": "%s"})
        # The first line ends with the job's name, which is its owner's text.
        return text.partition("\n")[2]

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
    return Machine(free and not reserved, drain, reason)
