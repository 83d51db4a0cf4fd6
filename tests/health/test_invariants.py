"""Any order of findings, outcomes, failures and people keeps the caps, and returns no node unasked."""

from contextlib import suppress

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from laggard.health import orders, outcomes
from laggard.health.actuator import Actuator
from laggard.health.policy import decide
from laggard.schema.config.policy import PolicyConfig
from laggard.schema.errors import LaggardError
from laggard.schema.node_health import Fleet, Observation, Order, Outcome, SweepVerdict
from tests.health.bench import NODES, Cluster, finding, summary

RUN = {"command": ["unused"]}
CAPS = {"drains_per_hour": 2, "nodes_out": 3, "min_spares": 2, "breaker_nodes_per_hour": 5}
POLICY = PolicyConfig(
    mode="act", scheduler="slurm", caps=CAPS, sweep=RUN, repairs=[{"name": "reboot", **RUN}], backoff_s=60
)
names = st.sampled_from(NODES[:6])
SWEEP_TESTS = ("matmul", "collective")


class Lifecycle(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.cluster, self.fleet, self.now_s, self.findings = Cluster(), Fleet(), 1_800_000_000.0, []
        self.cluster.nodes = {name: self.cluster.nodes[name] for name in NODES[:7]}
        self.actuator = Actuator(POLICY, self.cluster, None, None)
        self.automatic_s, self.may_return, self.admins, self.adopted = [], set(), set(), set()

    def seen(self):
        machines = None if self.cluster.down else self.cluster.machines()
        spares = machines and sum(one.idle and one.drain == "none" for one in machines.values())
        jobs = {one.job: summary(one.job) for one in self.findings}
        return Observation(self.findings, jobs, machines=machines, spares=spares)

    def apply(self, decision, automatic=True):
        before, after = self.fleet, decision.fleet
        for name, node in after.nodes.items():
            was_out = name in before.nodes and before.nodes[name].out
            if was_out and not node.out:
                assert name in self.may_return
            if node.out and not was_out and node.drain != "theirs":
                self.may_return.discard(name)
        drains = [a for a in after.pending.values() if a.kind == "drain" and a.id not in before.pending]
        if drains and automatic:
            self.automatic_s += [self.now_s] * len(drains)
            taken = {node.name for node in after.nodes.values() if node.taken}
            spares = [n for n, one in self.cluster.nodes.items() if one.idle and one.drain == "none"]
            assert not before.memory.breaker.tripped
            assert len(taken) <= CAPS["nodes_out"]
            assert len(set(spares) - taken) >= CAPS["min_spares"]
            assert sum(self.now_s - time_s < 3600 for time_s in self.automatic_s) <= CAPS["drains_per_hour"]
        assert after.memory.breaker.tripped or not (automatic and before.memory.breaker.tripped)
        self.fleet = after

    def settle(self, done):
        self.apply(outcomes.settle(self.fleet, done, self.seen(), POLICY, self.now_s))

    @rule(seconds=st.sampled_from([0, 0, 30, 400, 4000, 100_000]), acts=st.sampled_from([True, True, False]))
    def tick(self, seconds, acts):
        self.now_s += seconds
        for _ in range(2 if acts else 1):
            self.apply(decide(self.fleet, self.seen(), POLICY, self.now_s))
            due = [a for a in self.fleet.pending.values() if acts and a.kind in ("drain", "resume")]
            self.settle({action.id: self.actuator.carry_out(action) for action in due})

    @rule(blamed=st.lists(names, min_size=1, max_size=3), kind=st.sampled_from(["rank_slow", "rank_hang"]))
    def blame(self, blamed, kind):
        self.now_s += 400
        self.findings += [finding(self.now_s, [name], job=name, kind=kind) for name in blamed]
        self.tick(0, acts=True)

    @precondition(lambda self: any(a.kind in ("sweep", "repair") for a in self.fleet.pending.values()))
    @rule(result=st.sampled_from(["pass", "fail", "inconclusive", "partial", "crash"]))
    def finish_commands(self, result):
        for action in [a for a in self.fleet.pending.values() if a.kind in ("sweep", "repair")]:
            tests = SWEEP_TESTS[:1] if result == "partial" else SWEEP_TESTS
            verdict = SweepVerdict(action.node, "pass" if result == "partial" else result, "", tests)
            if action.kind == "sweep" and result == "pass":
                self.may_return.add(action.node)
            self.settle({action.id: Outcome("failed" if result == "crash" else "done", verdicts=(verdict,))})
        self.tick(0, acts=True)

    @rule(verb=st.sampled_from(["quarantine", "release", "adopt", "reset"]), name=names, force=st.booleans())
    def operate(self, verb, name, force):
        with suppress(LaggardError):
            decision = orders.apply_order(
                self.fleet, Order(verb, "ada", "why", name, force), POLICY, self.now_s
            )
            if verb == "release":
                self.may_return.add(name)
            if verb == "adopt":
                self.adopted.add(name)
            self.apply(decision, automatic=False)

    @rule(name=names, drain=st.sampled_from(["theirs", "none"]))
    def administer(self, name, drain):
        self.cluster.set(name, drain=drain)
        (self.admins.add if drain == "theirs" else self.admins.discard)(name)
        if drain == "none":
            self.may_return.add(name)

    @rule(name=names, idle=st.booleans(), down=st.sampled_from([False, False, True]))
    def drift(self, name, idle, down):
        self.cluster.set(name, idle=idle)
        self.cluster.down = down

    @invariant()
    def only_our_own_drains_are_lifted(self):
        assert all(self.cluster.nodes[name].drain == "theirs" for name in self.admins - self.adopted)


TestLifecycle = Lifecycle.TestCase
TestLifecycle.settings = settings(max_examples=100, stateful_step_count=50)
