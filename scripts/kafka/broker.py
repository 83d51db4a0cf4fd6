"""A real, single-node Apache Kafka on loopback: `broker.py up [PORT]`, `broker.py down`.

Maven fetches the jars once. Needs Java 17 or later, and nothing from Python but the standard library.
"""

import base64
import contextlib
import hashlib
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

POM = Path(__file__).with_name("pom.xml")
TOOLS = Path(__file__).resolve().parents[2] / ".tools"
JARS = TOOLS / f"kafka-jars-{hashlib.sha256(POM.read_bytes()).hexdigest()[:8]}"
START_TIMEOUT_S = 180
# The quick compiler and the simple collector halve the time to start on a small machine.
JAVA = ["java", "-Xmx768m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-Djava.net.preferIPv4Stack=true"]


class BrokerError(Exception):
    pass


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def classpath():
    if absent := [name for name in ("java", "mvn") if not shutil.which(name)]:
        raise BrokerError(f"Kafka needs {' and '.join(absent)} (Debian: default-jre-headless maven)")
    if not JARS.is_dir():
        TOOLS.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=TOOLS) as scratch:
            fetched = Path(scratch, "jars")
            _run(
                ["mvn", "-B", "-q", "-f", POM, "dependency:copy-dependencies", f"-DoutputDirectory={fetched}"]
            )
            with contextlib.suppress(OSError):  # Another process has fetched them meanwhile.
                fetched.rename(JARS)
    return f"{JARS}/*"


class LocalBroker:
    def __init__(self, folder, port=None, settings=None, listeners=None):
        """`listeners` maps further security protocols to their ports."""
        self.folder = Path(folder)
        self.port = port or free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.process = None
        ports = {"PLAINTEXT": self.port, **(listeners or {})}
        public = ",".join(f"{protocol}://127.0.0.1:{port}" for protocol, port in ports.items())
        controller = f"127.0.0.1:{free_port()}"
        self.settings = {
            "node.id": 1,
            "process.roles": "broker,controller",
            "listeners": f"{public},CONTROLLER://{controller}",
            "advertised.listeners": public,
            "listener.security.protocol.map": ",".join(
                ["CONTROLLER:PLAINTEXT", *(f"{p}:{p}" for p in ports)]
            ),
            "controller.listener.names": "CONTROLLER",
            "controller.quorum.voters": f"1@{controller}",
            "log.dirs": self.folder / "data",
            "auto.create.topics.enable": "false",
            "offsets.topic.replication.factor": 1,
            "offsets.topic.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            "group.initial.rebalance.delay.ms": 0,
            **(settings or {}),
        }

    def start(self, detached=False):
        """Returns when the broker answers. It keeps the data of an earlier run in the same folder."""
        if _listens(self.port):
            raise BrokerError(f"port {self.port} is in use")
        self.folder.mkdir(parents=True, exist_ok=True)
        properties, log = self.folder / "server.properties", self.folder / "broker.log"
        properties.write_text("".join(f"{key}={value}\n" for key, value in self.settings.items()))
        java = [*JAVA, "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "-cp", classpath()]
        if not (self.folder / "data/meta.properties").exists():
            cluster = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
            _run([*java, "kafka.tools.StorageTool", "format", f"--cluster-id={cluster}", "-c", properties])
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                [*java, "kafka.Kafka", properties],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=detached,
            )
        deadline = time.monotonic() + START_TIMEOUT_S
        while not _answers(self.port):
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise BrokerError(f"the broker did not start; see {log}")
            time.sleep(0.1)

    def kill(self):
        self.process.kill()
        self.process.wait()


def _run(command):
    ran = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if ran.returncode:
        raise BrokerError(f"{command[0]} failed:\n{ran.stdout[-2000:]}")


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _answers(port):
    api_versions_request = struct.pack(">ihhih", 10, 18, 0, 1, -1)
    try:
        with socket.create_connection(("127.0.0.1", port), timeout=2) as connection:
            connection.sendall(api_versions_request)
            return bool(connection.recv(4))
    except OSError:
        return False


def _running(folder):
    """The id of the broker that `up` started, unless it has gone or the id is now another program's."""
    if not (folder / "pid").exists():
        return None
    pid = int((folder / "pid").read_text())
    command = subprocess.run(
        ["ps", "-ww", "-o", "args=", "-p", str(pid)], capture_output=True, text=True
    ).stdout
    return pid if str(folder / "server.properties") in command else None


def up(folder, port):
    if not _running(folder):
        broker = LocalBroker(folder, port)
        broker.start(detached=True)
        (folder / "pid").write_text(str(broker.process.pid))
    elif not _answers(port):
        raise BrokerError("a broker is already up on another port; run `make kafka-down` first")
    print(f"Kafka answers on 127.0.0.1:{port}; its data is in {folder}")


def down(folder):
    pid = _running(folder)
    if pid:
        os.kill(pid, signal.SIGTERM)
        deadline = time.monotonic() + 30
        while _running(folder):
            if time.monotonic() > deadline:
                os.kill(pid, signal.SIGKILL)
            time.sleep(0.1)
    print("Kafka has stopped" if pid else "Kafka was not running")


if __name__ == "__main__":
    try:
        match sys.argv[1:]:
            case ["up"]:
                up(TOOLS / "kafka", 9092)
            case ["up", port] if port.isdigit():
                up(TOOLS / "kafka", int(port))
            case ["down"]:
                down(TOOLS / "kafka")
            case _:
                sys.exit(__doc__)
    except BrokerError as error:
        sys.exit(f"error: {error}")
