"""Laggard's processes on a topic of their own."""

import json
import re
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import laggard
from laggard.kafka.broker import Broker, read_to_end
from laggard.kafka.publisher import Publisher
from laggard.kafka.sender import Sender, home_partition
from laggard.schema.config import load_config
from laggard.schema.errors import LaggardError
from laggard.service.client import Client
from laggard.service.context import Service
from laggard.service.server import run as server
from laggard.service.server.feeds import folder_feed, kafka_feed
from laggard.service.tasks import run_together
from laggard.service.worker.consumer import worker_task
from laggard.store import Store

PATIENCE_S = 60

# Runs `laggard ARGS...`, and kills itself with SIGKILL just before the Nth call of a function.
_DIES = """
import itertools, os, pkgutil, sys
from laggard.cli import main
owner, name, nth = pkgutil.resolve_name(sys.argv[1]), sys.argv[2], int(sys.argv[3])
real, calls = getattr(owner, name), itertools.count(1)
setattr(owner, name, lambda *args: os.kill(os.getpid(), 9) if next(calls) == nth else real(*args))
main(sys.argv[4:])
"""


def until(condition):
    """The first true value of `condition`."""
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return value


def comparable(findings):
    """A stream looks more often than a replay, so it notices a hang sooner, and sees stalls that then end."""
    return {
        one["id"]: one | ({"detected_at": None} if one["kind"].endswith("hang") else {})
        for one in findings
        if (one["kind"], one["status"]) != ("stall", "withdrawn")
    }


def replayed(folder):
    return comparable(laggard.replay(folder).findings.to_dicts())


@contextmanager
def in_threads(tasks):
    stop = threading.Event()
    with ThreadPoolExecutor() as thread:
        running = thread.submit(run_together, tasks, stop)
        try:
            yield stop
        finally:
            stop.set()
            running.result()


class Process:
    def __init__(self, command, log, env=None):
        self._log = log
        with log.open("w") as output:
            self.popen = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, env=env)

    @property
    def log(self):
        return self._log.read_text()

    def says(self, pattern):
        def found():
            alive = self.popen.poll() is None
            match = re.search(pattern, self.log)
            assert match or alive, self.log
            return match

        return until(found)

    @property
    def url(self):
        return self.says(r"serving .* at (http://\S+)")[1]

    def wait(self):
        return self.popen.wait(PATIENCE_S)

    def stop(self):
        self.popen.terminate()
        assert self.wait() == 0, self.log

    def kill(self):
        self.popen.kill()
        self.wait()


class Site(ExitStack):
    def __init__(self, address, folder):
        super().__init__()
        self.address, self.folder, self.topic = address, folder, f"t{uuid.uuid4().hex[:8]}"
        self.db, self.config_file = folder / "results.duckdb", folder / "config.toml"
        self.flags = ["--kafka", address, "--topic", self.topic, "--config", self.config_file]
        self.configure()

    def configure(self, kafka=None, service=None, more=""):
        quick = {"partitions": 2, "session_timeout_s": 3, "snapshot_every_s": 0.5, "retry_s": PATIENCE_S}
        sections = {"kafka": quick | (kafka or {}), "service": {"job_silence_s": 3600} | (service or {})}
        lines = [f"{name}.{k} = {json.dumps(v)}" for name, keys in sections.items() for k, v in keys.items()]
        self.config_file.write_text("\n".join([*lines, more]))
        self.config = load_config(self.config_file)

    @property
    def broker(self):
        return Broker(self.address, self.topic, self.config.kafka)

    def run(self, command, env=None):
        process = Process(command, self.folder / f"{uuid.uuid4().hex[:8]}.log", env)
        self.callback(process.kill)
        return process

    def start(self, command, *args, dies_at=None, env=None):
        """`laggard COMMAND` on this topic. `dies_at` is a module or class, a function of it, and N."""
        python = ["-c", _DIES, *dies_at] if dies_at else ["-m", "laggard"]
        own = ["--db", self.db, "--port", 0] if command == "serve" else []
        return self.run([sys.executable, *python, command, *self.flags, *own, *args], env)

    @contextmanager
    def serving(self, follow=None, until_idle_s=None):
        """A server in this process, which starts sooner than one of its own. Gives its client."""
        with Store.open(self.db) as store, server.listen("127.0.0.1", 0) as listener:
            self.service = Service(store, self.config)
            if follow:
                tasks = folder_feed(self.service, follow, None, until_idle_s)
            else:
                tasks = kafka_feed(self.service, self.address, self.topic, None, until_idle_s)
            with server.answering(self.service, listener) as url, in_threads(tasks) as stop:
                yield Client(url)
                assert until_idle_s is None or stop.wait(PATIENCE_S)

    def working(self):
        return in_threads([worker_task(self.broker, self.broker.topics(), self.config, None)])

    def end_of_input(self, follow=None):
        """Serves until idle, and gives what is then stored."""
        with self.serving(follow, until_idle_s=0):
            pass
        return laggard.open_results(self.db)

    def publish(self, batches):
        with Publisher(self.broker) as publisher:
            for batch in batches:
                publisher.send(batch)

    def send_raw(self, messages):
        """Each is a key, a value and headers."""
        topic = self.broker.telemetry_topic()
        with closing(Sender(self.broker)) as sender:
            for key, value, headers in messages:
                sender.send(topic, home_partition(key or b"", topic.partitions), key, value, headers)
            sender.flush()

    def read(self, topic):
        with closing(self.broker.consumer(fetch_max_wait_ms=50)) as consumer:
            consumer.assign(getattr(self.broker.topics(), topic).all_partitions())
            return list(read_to_end(self.broker, consumer))


def report(client):
    try:
        return client.get("/v1/findings")
    except LaggardError:  # It has not started to answer.
        return {"jobs": [], "findings": [], "input": {"rows": 0}}


def until_read(client, batches):
    """Waits until the server has the results of exactly these rows."""
    until(lambda: report(client)["input"]["rows"] == sum(batch.rows.height for batch in batches))
