from collections import Counter
from contextlib import closing
from multiprocessing.pool import ThreadPool

import pytest

from laggard.kafka.orders import OrdersTopic
from laggard.kafka.publisher import Publisher
from laggard.service.managed.emulator_side import obey_server
from laggard.sim import load_scenario
from laggard.store import Store, health
from tests.service.managed.scenarios import DEAD_NODE, HOT_GPU, SLOW_LINK, one_job, over_healthy, railx

POLICY = """
policy.mode = "act"
policy.scheduler = "emulator"
policy.restart.allowed = true
policy.settle_s = 0
"""


class Crash(Exception):
    pass


class CrashesAfterAnOrder(Publisher):
    """Part-way through the round in which the first orders were carried out."""

    def __init__(self, broker):
        super().__init__(broker)
        self.orders = OrdersTopic(broker)

    def send(self, batch):
        super().send(batch)
        self.orders.catch_up()
        if self.orders.book.answers:
            self.orders.close()
            raise Crash


def emulate(site, scenario, publisher=Publisher):
    with publisher(site.broker) as sending:
        obey_server(site.broker, sending, load_scenario(scenario), None, False)


def emulate_with_a_crash(site, scenario):
    with pytest.raises(Crash):
        emulate(site, scenario, CrashesAfterAnOrder)
    emulate(site, scenario)


def run_with_crashes(site, scenario, storing, policy=""):
    """The server is killed when it has read an answer, just before `storing` it. Gives its orders."""
    site.configure(more=POLICY + policy)
    server = site.start("serve", dies_at=(*storing, 1))
    # Its thread is not waited for: if the test fails, the emulator waits for a server for ever.
    with ThreadPool(1) as thread:
        emulator = thread.apply_async(emulate_with_a_crash, (site, scenario))
        assert server.wait() == -9, server.log
        with site.serving():
            emulator.get(280)

    results = site.end_of_input()
    assert over_healthy(results.step_times)[1] == pytest.approx(1, abs=0.05)
    assert results.jobs["end_reason"][-1] == "finished"
    with closing(OrdersTopic(site.broker)) as topic, Store.open(site.db) as store:
        book, fleet, log = topic.book, health.load_fleet(store), health.entries_after(store, 0).values()
    assert Counter(key for past in book.rounds for key in past.taken) == Counter(list(book.orders))
    assert book.answers.keys() == book.orders.keys() and not fleet.pending
    actions = [order.action for order in book.orders.values() if order.action]
    assert results.jobs.height == 1 + sum(action.kind == "restart" for action in actions)
    plans = [order.plan["id"] for order in book.orders.values() if order.plan]
    assert len(plans) == len(set(plans)) == sum(entry.event == "replanned" for entry in log)
    return Counter((action.kind, action.node or action.others[0]) for action in actions), plans


def test_a_slow_link_a_hot_gpu_and_a_dead_node_are_mended_though_both_sides_die(site):
    faults = SLOW_LINK, HOT_GPU | {"start": 55}, DEAD_NODE | {"start": 100}
    scenario = one_job(*faults, steps=125, oversubscription=0.25)
    actions, plans = run_with_crashes(site, scenario, ("laggard.service.replanning.loop", "came_into_force"))
    for node in ("node1", "node2"):
        assert [actions[kind, node] for kind in ("drain", "restart", "repair", "resume")] == [1] * 4
    assert plans


def test_a_failed_railx_node_is_bypassed_though_both_sides_die(site):
    policy = 'policy.sweep.required = ["matmul"]\npolicy.repairs = []'
    actions, _ = run_with_crashes(site, railx(), ("laggard.health.outcomes", "settle"), policy)
    assert actions == {(kind, "node6"): 1 for kind in ("drain", "restart", "sweep")}
