"""A decision being built: a working copy of the fleet, with the log lines that explain each change."""

import hashlib
from dataclasses import replace
from typing import Any

from laggard.schema.config.policy import PolicyConfig
from laggard.schema.node_health import Action, ActionKind, Decision, Entry, Fleet, Node, State

HOUR_S = 3600.0
DAY_S = 24 * HOUR_S
POLICY = "policy"


def stable_id(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


class Draft:
    def __init__(self, fleet: Fleet, policy: PolicyConfig, now_s: float, who: str = POLICY) -> None:
        self.policy, self.now_s, self.who = policy, now_s, who
        self.nodes, self.pending = dict(fleet.nodes), dict(fleet.pending)
        old = fleet.memory
        strikes_last_s = max(policy.strike_days, policy.relapse_days) * DAY_S
        self.memory = replace(
            old,
            strikes=[strike for strike in old.strikes if now_s - strike.time_s < strikes_last_s],
            left_out=[one for one in old.left_out if now_s - one.time_s < policy.strike_days * DAY_S],
            incidents=list(old.incidents),
            network_suspects=dict(old.network_suspects),
            drains_s=[time_s for time_s in old.drains_s if now_s - time_s < HOUR_S],
            wanted_s={node: time_s for node, time_s in old.wanted_s.items() if now_s - time_s < HOUR_S},
            restarts=[restart for restart in old.restarts if now_s - restart[0] < DAY_S],
            blind_restarts_s={
                job: time_s
                for job, time_s in old.blind_restarts_s.items()
                if now_s - time_s < policy.strike_days * DAY_S
            },
            said_s={key: time_s for key, time_s in old.said_s.items() if now_s - time_s < DAY_S},
        )
        self.decision = Decision(Fleet(self.nodes, self.pending, self.memory))

    def node(self, name: str) -> Node:
        return self.nodes.get(name) or Node(name)

    def change(self, name: str, **fields: Any) -> Node:
        self.nodes[name] = replace(self.node(name), **fields)
        return self.nodes[name]

    def log(self, event: str, reason: str, node: str = "", **fields: Any) -> None:
        state = self.node(node).state if node else None
        self.decision.entries.append(Entry(self.now_s, self.who, event, reason, node, state, **fields))

    def is_new(self, *key: object) -> bool:
        """True the first time that `key` comes up, and again a day later."""
        name = stable_id(*key)
        new = name not in self.memory.said_s
        self.memory.said_s.setdefault(name, self.now_s)
        return new

    def move(
        self, name: str, state: State, reason: str, job: str = "", finding: str = "", **fields: Any
    ) -> None:
        """Leaving service opens an alert, and returning resolves it."""
        before = self.node(name)
        node = self.change(name, state=state, since_s=self.now_s, reason=reason, **fields)
        if node.out and not before.out:
            node = self.change(name, left_s=self.now_s)
        notable = node.out != before.out or node.held or state == "retired"
        self.log(
            "held" if node.held and state != "retired" else state,
            reason,
            name,
            job=job,
            finding=finding,
            alert=stable_id(name, node.left_s) if notable else "",
            resolved=before.out and not node.out,
        )

    def hold(self, name: str, reason: str) -> None:
        self.move(name, "triage", reason, held=True)

    def add_action(self, kind: ActionKind, reason: str, **fields: Any) -> None:
        self.memory.actions_made += 1
        action = Action(stable_id(self.memory.actions_made, self.now_s), kind, reason, **fields)
        self.pending[action.id] = action

    def has_left_out(self, name: str, finding: str) -> bool:
        return any((one.node, one.finding) == (name, finding) for one in self.memory.left_out)

    def work_on(self, name: str) -> list[Action]:
        return [action for action in self.pending.values() if action.node == name]

    def cancel(self, name: str, why: str, kinds: tuple[ActionKind, ...] | None = None) -> None:
        for action in self.work_on(name):
            if kinds is None or action.kind in kinds:
                del self.pending[action.id]
                self.log("cancelled", f"the {action.kind} is cancelled: {why}", name)
