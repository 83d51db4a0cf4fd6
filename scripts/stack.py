"""Runs the compose file's services as local processes, until Ctrl-C: `python -m scripts.stack [FOLDER]`.

Volumes become folders, and every port is on loopback. The variables are those of the compose file.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import yaml

from scripts.kafka.broker import TOOLS, BrokerError, LocalBroker

COMPOSE = Path(__file__).resolve().parents[1] / "compose"


def read_services(variables):
    text = (COMPOSE / "compose.yaml").read_text()

    def filled(value):
        if isinstance(value, dict):
            return {key: filled(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(filled, value))
        return re.sub(r"\$\{(\w+):-(.*?)\}", lambda found: variables.get(found[1]) or found[2], str(value))

    return filled(yaml.safe_load(text)["services"])


def published_port(service):
    return int(service["ports"][0].split(":")[1])


def local_commands(services, folder, kafka_address):
    """The command and environment of each of Laggard's own services."""
    commands = {}
    for name, service in services.items():
        if "build" not in service:
            continue
        here = {"kafka:29092": kafka_address}
        for volume in service.get("volumes", []):
            source, target = volume.split(":")[:2]
            here[target] = str(COMPOSE / source if source.startswith(".") else folder / source)
            if not source.startswith("."):
                (folder / source).mkdir(parents=True, exist_ok=True)
        inside = re.compile(f"^({'|'.join(map(re.escape, here))})(?=/|$)")
        arguments = [inside.sub(lambda found, here=here: here[found[0]], word) for word in service["command"]]
        environment = service.get("environment", {})
        if "ports" in service:
            environment |= {"LAGGARD_HOST": "127.0.0.1", "LAGGARD_PORT": str(published_port(service))}
        commands[name] = [sys.executable, "-m", "laggard", *arguments], environment
    return commands


def run(folder):
    services = read_services(os.environ)
    broker = LocalBroker(folder / "kafka", published_port(services["kafka"]))
    with contextlib.ExitStack() as stack:
        print(f"Starting Kafka on {broker.address}. All data is in {folder}.", flush=True)
        # In sessions of their own, so that Ctrl-C reaches only us, and the broker is the last to stop.
        broker.start(detached=True)
        stack.callback(stop, broker.process)
        running = {"kafka": broker.process}
        for name, (command, environment) in local_commands(services, folder, broker.address).items():
            running[name] = subprocess.Popen(command, env=os.environ | environment, start_new_session=True)
            stack.callback(stop, running[name])
        port = published_port(services["server"])
        print(f"Dashboard: http://127.0.0.1:{port}, as any user, with the password in {folder}/secrets/token")
        print("Ctrl-C stops everything.", flush=True)
        while True:
            time.sleep(0.5)
            for name, process in running.items():
                # The emulator ends with its jobs, and the dashboard stays.
                if process.poll() or (process.returncode == 0 and name != "emulator"):
                    sys.exit(f"error: {name} has stopped, with status {process.returncode}")


def stop(process):
    process.terminate()
    try:
        process.wait(30)
    except subprocess.TimeoutExpired:
        process.kill()


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(0))
    try:
        run(Path(sys.argv[1]).resolve() if sys.argv[1:] else TOOLS / "stack")
    except BrokerError as error:
        sys.exit(f"error: {error}")
