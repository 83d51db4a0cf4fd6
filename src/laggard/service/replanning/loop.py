"""Joins the store, the pure decision, the planner and those who take its plans.

As with drains, the order is the guarantee: a plan is committed with the decision, then handed over, and then
the outcome is committed. After a crash in between, the same plan is handed over again under the same id.
"""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from laggard.fabric.clos import Clos
from laggard.fabric.railx import RailX
from laggard.health.draft import POLICY, stable_id
from laggard.health.schedulers.base import Scheduler
from laggard.planner.detours import plan_around, suspect_cables
from laggard.planner.observed import named_parts, share_left
from laggard.planner.replanning import Lead, Request, came_into_force, decide, withdrawn
from laggard.schema.config.policy import PolicyConfig
from laggard.schema.errors import LaggardError
from laggard.schema.findings import Finding, JobSummary, timestamp
from laggard.schema.node_health import Decision, Entry, Fleet
from laggard.schema.plans import Plan, Seconds
from laggard.schema.replans import Effect, Replan, ReplanState
from laggard.service.replanning import effects
from laggard.service.replanning.handover import Handover
from laggard.store import Store, health, replans
from laggard.store.plans import read_plan, write_plan

log = logging.getLogger(__name__)

_ALERT = "replanned"
_EVENTS = {"observed": "would_replan", "applied": "replanned", "failed": "replan_failed"}


class Replanner:
    def __init__(
        self,
        store: Store,
        policy: PolicyConfig,
        fabric: Clos | RailX,
        scheduler: Scheduler | None = None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._store, self._scheduler, self._clock = store, scheduler, clock
        self.fabric = fabric
        """It is only read. Set another when the circuits change."""
        self._lock = threading.Lock()
        self._plans: dict[str, Plan] = {}
        self._problem = ""
        self._state = replans.read_state(store)
        self._last = next(iter(replans.replans(store, 1)), None)
        self.use_policy(policy)

    def use_policy(self, policy: PolicyConfig) -> None:
        folder = self._store.path.with_name(f"{self._store.path.name}.plans")
        with self._lock:
            self._policy, self._config = policy, policy.replan
            self._handover = Handover(self._config, self._scheduler, folder)
            self._acts = policy.acts and bool(self._handover.receivers)
            if self._acts and self._last and self._last.status == "observed" and self._state.concerns:
                # What was only proposed is now wanted, and its trials were never made.
                concerns = {name: replace(one, trials=0) for name, one in self._state.concerns.items()}
                self._state = replace(self._state, concerns=concerns, avoided={}, planned_s=None)

    def tick(self, is_fresh: Callable[[str], bool] = lambda _: True) -> None:
        """Nothing is decided while a job that matters is behind: its findings may be long over."""
        with self._lock:
            if self._hand_over():
                return
            self._measure()
            if self._withdraw():
                return
            since_s = self._clock() - self._policy.max_evidence_age_s
            findings, state = replans.network_findings(self._store, since_s), self._state
            if not (findings or state.concerns or state.avoided or state.retry_s):
                return
            concerned = {one.job for one in findings} | {one.job for one in state.concerns.values()}
            if not all(map(is_fresh, concerned)):
                return
            jobs = replans.running_jobs(self._store, since_s)
            running = {(job.job, job.attempt) for job in jobs}
            findings = [one for one in findings if (one.job, one.attempt) in running]
            leads = {one.id: lead for one in findings if (lead := self._lead(one, findings))}
            attempts = replans.with_traffic(self._store, jobs)
            if leads and not attempts:
                self._warn("no running job has reported `transfers`, or `collectives` with their `bytes`")
            state, request = decide(state, leads, attempts, self._config, self._clock())
            if request is None:
                self._commit(state)
            else:
                self._replan(state, request, jobs, [one for one in findings if one.id in request.findings])
                self._hand_over()

    def _lead(self, finding: Finding, findings: Sequence[Finding]) -> Lead | None:
        named = named_parts(self.fabric, finding, [])
        is_vague = finding.kind == "network_slow" and finding.factor and not (named or finding.nodes)
        if not (named or is_vague):
            return None
        job, attempt, began = finding.job, finding.attempt, finding.first_step or 0
        last = self._effects().get((job, attempt))
        applied = last if self._last and self._last.status == "applied" else None
        trial = applied if applied and applied.step >= began else None
        expected_s = effects.healthy_pace_s(self._store, job, attempt, began, last)
        is_planned_for = applied is not None and effects.began_with(applied, began)
        if applied and is_planned_for:
            expected_s = applied.predicted_s or expected_s
        now_s = (
            effects.pace_under_plan_s(self._store, trial)
            if trial
            else effects.pace_s(self._store, job, attempt, began - 1)
        )
        slowed = bool(expected_s and now_s and now_s >= expected_s * self._config.min_slowdown)
        lead = Lead(job, share_left(finding), named, slowed)
        # A plan makes some connections share links. That is no fault, if it costs what was predicted.
        if is_planned_for and not (trial or slowed) and began and lead.share:
            return None
        # A trial may move other connections onto the bad cable. Their finding is then the better evidence.
        is_outdated = trial and any(one.job == job and (one.first_step or 0) > trial.step for one in findings)
        if named or not slowed or is_outdated or not isinstance(self.fabric, Clos):
            return lead
        exchanges, in_force = replans.exchanges_of(self._store, finding), self._plan(self._state.in_force)
        try:
            return replace(lead, tried=suspect_cables(self.fabric, exchanges, in_force, trial is None))
        except LaggardError as error:
            self._warn(error)
            return lead

    def _effects(self) -> dict[tuple[str, int], Effect]:
        return {(one.job, one.attempt): one for one in self._last.jobs} if self._last else {}

    def _replan(
        self, state: ReplanState, request: Request, jobs: Sequence[JobSummary], findings: Sequence[Finding]
    ) -> None:
        now_s, traffic = self._clock(), replans.traffic_of(self._store, jobs)
        try:
            plan, wire = plan_around(self.fabric, request.avoided, traffic, jobs, self._plan(state.in_force))
        except LaggardError as error:
            self._warn(error)
            self._commit(replace(state, retry_s=now_s + self._config.retry_s))
            return
        plan.created_at, self._problem = timestamp(round(now_s * 1e9)) or plan.created_at, ""
        plan.notes.insert(0, request.reason)
        replan = Replan(
            plan=plan.id,
            time_s=now_s,
            reason=request.reason,
            findings=request.findings,
            avoided=request.avoided,
            moved=plan.moved,
            status="pending" if self._acts else "observed",
            detail="no command or webhook is set to take it" if self._policy.acts and not self._acts else "",
            jobs=effects.predict(self._store, jobs, findings, wire, self._effects()),
        )
        self._commit(state, replan, plan)

    def _withdraw(self) -> bool:
        """Ends trials that did harm, with a plan that lists no connection."""
        last, now_s, hashed_s = self._last, self._clock(), self._state.hashed_s
        state = withdrawn(self._state, last, self._config, now_s) if last and self._acts else None
        if last is None or state is None or (tried := self._plan(last.plan)) is None:
            return False
        reason = "The trials left the jobs slower, so the switches route all connections again."
        plan = Plan(
            id=stable_id(tried.id, "withdrawn"),
            created_at=timestamp(round(now_s * 1e9)) or tried.created_at,
            demand=tried.demand,
            fabric=tried.fabric,
            seconds=Seconds(0, 0, 0),
            notes=[reason],
            flows=tried.flows.clear(),
            links=tried.links.clear(),
        )
        jobs = [
            replace(one, before_s=one.measured_s, predicted_s=hashed_s.get(one.key), measured_s=None)
            for one in last.jobs
        ]
        replan = Replan(
            plan=plan.id, time_s=now_s, reason=reason, findings=[], avoided={}, moved=None, status="pending"
        )
        self._commit(state, replace(replan, jobs=jobs), plan)
        self._hand_over()
        return True

    def _hand_over(self) -> bool:
        """Whether a plan is still on its way."""
        replan, now_s = self._last, self._clock()
        if replan is None or replan.status != "pending" or (plan := self._plan(replan.plan)) is None:
            self._handover.tidy()
            return False
        failure, waiting = "" if self._acts else "the server no longer acts", ""
        for name, receiver in self._handover.receivers.items():
            if name in replan.handed_to or failure:
                continue
            outcome = receiver(plan, replan.reason)
            if outcome is None or outcome.status == "retry":
                waiting = f"{name}: {outcome.detail if outcome else 'no answer yet'}"
            elif outcome.status == "done":
                self._commit(self._state, replan := replace(replan, handed_to=[*replan.handed_to, name]))
            else:
                failure = f"{name}: {outcome.detail}"
        if waiting and not failure and now_s - replan.time_s < self._config.retry_s:
            self._commit(self._state, replace(replan, detail=waiting))
            return True
        if failure or waiting:
            state = replace(self._state, retry_s=now_s + self._config.retry_s)
            replan = replace(replan, status="failed", detail=failure or f"gave up on the {waiting}")
        else:
            state = came_into_force(
                self._state, plan.id if plan.flows.height else None, replan.findings, plan.moved, replan.jobs
            )
            jobs = [
                replace(one, step=effects.last_step(self._store, one.job, one.attempt)) for one in replan.jobs
            ]
            replan = replace(replan, status="applied", detail="", jobs=jobs)
        self._commit(state, replan)
        return False

    def _measure(self) -> None:
        last, policy = self._last, self._policy
        if last is None or last.status != "applied" or all(one.measured_s for one in last.jobs):
            return
        # A job that has not got far enough by then has ended, or hangs.
        longest_s = 4 * effects.MEASURED_STEPS * max(one.before_s or 0 for one in last.jobs)
        if self._clock() - last.time_s < longest_s + policy.replan.retry_s + policy.max_evidence_age_s:
            jobs = [
                replace(one, measured_s=one.measured_s or effects.pace_under_plan_s(self._store, one))
                for one in last.jobs
            ]
            self._commit(self._state, replace(last, jobs=jobs))

    def _plan(self, plan_id: str | None) -> Plan | None:
        if plan_id and plan_id not in self._plans:
            self._plans = {name: plan for name, plan in self._plans.items() if name == self._state.in_force}
            self._plans[plan_id] = read_plan(self._store, plan_id)
        return self._plans[plan_id] if plan_id else None

    def _commit(self, state: ReplanState, replan: Replan | None = None, plan: Plan | None = None) -> None:
        last, entries = self._last, []
        if replan and replan.status != "pending" and (plan or last is None or last.status != replan.status):
            entries = self._entries(replan)
        with self._store.transaction():
            if plan:
                write_plan(self._store, plan)
            if state != self._state:
                replans.write_state(self._store, state)
            if replan and replan != last:
                replans.write_replan(self._store, replan)
            if entries:
                health.commit(self._store, Fleet(), Decision(Fleet(), entries))
        self._state, self._last = state, replan or last
        for entry in entries[:1]:
            log.info("%s: %s", entry.event, entry.reason)

    def _entries(self, replan: Replan) -> list[Entry]:
        """One for each job. The first is an alert, which lasts until no part is avoided any more."""
        reason = replan.reason + (f" ({replan.detail})" if replan.detail else "")
        entry = Entry(self._clock(), POLICY, _EVENTS[replan.status], reason)
        entries = [replace(entry, job=effect.job) for effect in replan.jobs] or [entry]
        resolved = not replan.findings and replan.status != "failed"
        # A first trial avoids nothing, so no later plan would resolve its alert.
        alert = _ALERT if replan.avoided or not replan.findings else replan.plan
        return [replace(entries[0], alert=alert, resolved=resolved), *entries[1:]]

    def _warn(self, error: LaggardError | str) -> None:
        if str(error) != self._problem:
            log.warning("traffic cannot be planned: %s", error)
        self._problem = str(error)
