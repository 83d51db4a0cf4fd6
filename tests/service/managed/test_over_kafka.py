from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from laggard.kafka.orders import OrdersTopic
from laggard.kafka.publisher import Publisher
from laggard.service.managed.emulator_side import obey_server
from laggard.sim import load_scenario
from laggard.store import Store, health
from tests.service.managed.scenarios import DEAD_NODE, HOT_GPU, one_job, over_healthy, railx

POLICY = """
policy.mode = "act"
policy.scheduler = "emulator"
policy.restart.allowed = true
policy.settle_s = 0
"""
RETURNED = {"drain": 1, "restart": 1, "sweep": 2, "repair": 1, "resume": 1}
RETIRED = {"drain": 1, "restart": 1, "sweep": 1}


class Crash(Exception):
    pass


class CrashesInANewAttempt(Publisher):
    """Part-way through a round, when the order to restart has been carried out."""

    def send(self, batch):
        if batch.table == "steps" and batch.rows["attempt"].max():
            raise Crash
        super().send(batch)


def emulate(site, scenario, publisher=Publisher):
    with publisher(site.broker) as sending:
        obey_server(site.broker, sending, load_scenario(scenario), None, False)


def emulate_with_a_crash(site, scenario):
    with pytest.raises(Crash):
        emulate(site, scenario, CrashesInANewAttempt)
    emulate(site, scenario)


@pytest.mark.parametrize(
    ("scenario", "policy", "faulty", "each"),
    [
        (one_job(HOT_GPU, DEAD_NODE | {"start": 55}, steps=60), "", ["node1", "node2"], RETURNED),
        (railx(), 'policy.sweep.required = ["matmul"]\npolicy.repairs = []', ["node6"], RETIRED),
    ],
    ids=["hot GPU and dead node", "RailX"],
)
def test_no_order_is_lost_or_repeated_when_either_side_dies(site, scenario, policy, faulty, each):
    site.configure(more=POLICY + policy)
    # It has sent its first orders and read an answer, and has not stored that.
    server = site.start("serve", dies_at=("laggard.health.outcomes", "settle", 1))
    with ThreadPoolExecutor() as thread:
        emulator = thread.submit(emulate_with_a_crash, site, scenario)
        assert server.wait() == -9, server.log
        with site.serving():
            emulator.result(240)

    results = site.end_of_input()
    assert over_healthy(results.step_times)[1] == pytest.approx(1, abs=0.05)
    assert results.jobs["end_reason"].to_list()[len(faulty) :] == ["finished"]
    with closing(OrdersTopic(site.broker)) as topic, Store.open(site.db) as store:
        book, fleet, log = topic.book, health.load_fleet(store), health.entries_after(store, 0).values()
    assert Counter(key for past in book.rounds for key in past.taken) == Counter(list(book.orders))
    assert book.answers.keys() == book.orders.keys() and not fleet.pending
    ordered = Counter(order.action.kind for order in book.orders.values() if order.action)
    assert ordered == {kind: count * len(faulty) for kind, count in each.items()}
    for event in ("drained", "restarted"):
        assert sorted(entry.node for entry in log if entry.event == event) == faulty
