import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

import laggard
from laggard.sim import Emulation, load_scenario
from scripts.kafka.broker import LocalBroker, free_port
from tests.service.live import Site, replayed

# With two partitions, each of these jobs has its own.
SCENARIO = {
    "steps": 60,
    "cluster": {"nodes": 5},
    "jobs": [{"name": "hot", "nodes": 3, "tp": 2}, {"name": "stuck", "nodes": 2, "tp": 2, "timeout_s": 120}],
    "faults": [
        {"kind": "heat", "job": "hot", "factor": 1.4, "start": 0.3},
        {"kind": "rank_hang", "job": "stuck", "start": 0.8},
    ],
}


@pytest.fixture(scope="session")
def kafka(kafka_java, openssl, tmp_path_factory):
    """A real broker. On `secure_port` it wants TLS, and the user `agent` with the password `open-sesame`."""
    folder, secure_port = tmp_path_factory.mktemp("kafka"), free_port()
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    (folder / "both.pem").write_text(key.read_text() + certificate.read_text())
    login = 'org.apache.kafka.common.security.plain.PlainLoginModule required user_agent="open-sesame";'
    settings = {
        "group.min.session.timeout.ms": 1000,
        "broker.session.timeout.ms": 3000,
        "broker.heartbeat.interval.ms": 300,
        "message.max.bytes": 20 << 20,
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": folder / "both.pem",
        "sasl.enabled.mechanisms": "PLAIN",
        "listener.name.sasl_ssl.plain.sasl.jaas.config": login,
    }
    broker = LocalBroker(folder, settings=settings, listeners={"SASL_SSL": secure_port})
    broker.secure_port, broker.certificate = secure_port, certificate
    broker.start()
    yield broker
    broker.kill()


@pytest.fixture
def site(kafka, tmp_path):
    with Site(kafka.address, tmp_path) as made:
        yield made
    if kafka.process.poll() is not None:  # A test that kills it has failed halfway.
        kafka.start()


@pytest.fixture
def offline(tmp_path):
    """A site whose broker is not there."""
    with Site(f"127.0.0.1:{free_port()}", tmp_path) as made:
        yield made


@dataclass
class Run:
    folder: Path
    batches: list
    """The same rows, as a live cluster would send them."""
    findings: dict

    def part(self, start, stop):
        return self.batches[round(start * len(self.batches)) : round(stop * len(self.batches))]


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """An emulated run, and what a replay finds in it."""
    folder = laggard.simulate(SCENARIO, tmp_path_factory.mktemp("run")).path
    findings = replayed(folder)
    assert {"rank_slow", "rank_hang"} <= {one["kind"] for one in findings.values()}
    return Run(folder, list(Emulation(load_scenario(SCENARIO)).batches(every_s=15)), findings)
