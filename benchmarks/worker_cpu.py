"""Where one worker's CPU time goes under many small jobs, with turns and without. It needs no idle machine.

python -m benchmarks.worker_cpu [JOBS]

The worker's own code runs on a simulated clock, with no broker and no server. Without turns, each job runs at
every poll; that is measured on a tenth of the jobs, and scaled.
"""

import sys
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

from benchmarks.small_jobs import NAME, Template
from laggard.kafka.checkpoints import parse_checkpoints
from laggard.kafka.sender import home_partition
from laggard.kafka.telemetry import headers_for
from laggard.schema.config import Config
from laggard.service.worker.decoding import decode_together
from laggard.service.worker.jobs import JobPipelines
from laggard.service.worker.partition import Partition
from laggard.service.worker.turns import Turns
from tests.stored.test_kafka_messages import TOPICS, Outbox

CONFIG, WARM_UP_S, RUN_S = Config(), 55, 105
PARTITIONS = range(CONFIG.kafka.partitions)


def messages(templates, jobs, second, partitions):
    gathered = defaultdict(list)
    for number in range(jobs):
        key = f"job{number:05}".encode()
        home = home_partition(key, len(PARTITIONS))
        for table, value, _ in templates[number % len(templates)].messages[second]:
            record = SimpleNamespace(key=key, value=value.replace(NAME.encode(), key), partition=home)
            record.offset = partitions[home].next_offset + len(gathered[home])
            record.headers = list(headers_for(table).items())
            gathered[home].append(record)
    return gathered


def cores(templates, jobs, by_turns, warm_up_s, run_s):
    now, spent, outbox = SimpleNamespace(s=time.monotonic()), Counter(), Outbox()

    @contextmanager
    def timed(part):
        start = time.process_time()
        yield
        spent[part] += time.process_time() - start

    with ExitStack() as stack:
        for module in ("inbox", "turns", "partition"):
            clock = SimpleNamespace(monotonic=lambda: now.s)
            stack.enter_context(patch(f"laggard.service.worker.{module}.time", clock))
        topics = replace(TOPICS, telemetry=replace(TOPICS.telemetry, partitions=len(PARTITIONS)))
        turns = Turns(CONFIG.detection)
        partitions = [
            Partition(number, topics, outbox, JobPipelines(CONFIG, None, {}), saved, writer)
            for number, (saved, writer) in parse_checkpoints([], topics, PARTITIONS).items()
        ]
        for second in range(run_s):
            if second == warm_up_s:
                spent.clear()
            now.s, gathered = now.s + 1, messages(templates, jobs, second, partitions)
            with timed("decoding"):
                decoded = decode_together(gathered)
                for number, records in gathered.items():
                    partitions[number].process(records, decoded.get(number))
            with timed("detectors"):
                owners = {job: owned for owned in partitions for job in owned.inboxes}
                inboxes = {job: owned.inboxes[job] for job, owned in owners.items()}
                for job in turns.due(inboxes) if by_turns else owners:
                    owners[job].run(job)
            with timed("results and checkpoints"):
                for owned in partitions:
                    owned.publish()
                    owned.save(CONFIG.kafka.snapshot_every_s)
            outbox.sent.clear()
    return {part: seconds / (run_s - warm_up_s) for part, seconds in spent.items()}


def main(jobs=200):
    templates, few = [Template(seed, RUN_S + 5) for seed in (2, 3)], max(jobs // 10, 1)
    parts = cores(templates, jobs, True, WARM_UP_S, RUN_S)
    total = sum(parts.values())
    print(f"{jobs} jobs by turns: {total:.2f} cores:", ", ".join(f"{k} {v:.2f}" for k, v in parts.items()))
    every_poll = cores(templates, few, False, 15, 30)["detectors"] * jobs / few
    print(
        f"The detectors at every poll: {every_poll:.1f} cores, {every_poll / parts['detectors']:.1f}x as much"
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
