"""No container runs here. The compose file is checked by Compose, and its commands run as local processes."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from functools import partial

import typer
import yaml

from laggard.cli import build_app
from laggard.service.client import Client
from scripts import stack as local_stack
from scripts.kafka.broker import free_port
from tests.service.live import until
from tests.support import ROOT

COMPOSE = ROOT / "compose"


def services(program, **variables):
    command = [program, "--profile", "monitoring", "config", "--format", "json"]
    return json.loads(subprocess.check_output(command, cwd=COMPOSE, env=variables))["services"]


def test_the_stack_is_on_loopback_is_checked_and_holds_no_secret(docker_compose):
    stack = services(docker_compose)
    for name, service in stack.items():
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        assert "healthcheck" in service or "ports" not in service
        assert not [key for key in service.get("environment", {}) if "TOKEN" in key or "PASSWORD" in key], (
            name
        )
        assert all(os.access(v["source"], os.R_OK) for v in service.get("volumes", []) if v["type"] == "bind")
    assert "ports" not in stack["worker"], "a port would stop it from scaling"


def test_the_agent_examples_use_options_that_exist():
    service = (ROOT / "examples/laggard-agent.service").read_text()
    options = re.search(r"AGENT_OPTIONS=(\S+ \S+)", service)[1]
    unit = service.split("ExecStart=")[1].splitlines()[0].replace("$AGENT_OPTIONS", options)
    daemon = yaml.safe_load((ROOT / "examples/laggard-agent.yaml").read_text().replace("# - --", "- --"))
    agent = typer.main.get_command(build_app()).commands["agent"]
    for name, *args in (shlex.split(unit)[1:], daemon["spec"]["template"]["spec"]["containers"][0]["args"]):
        given = agent.make_context(name, args).params
        assert given["folder"] and given["ras"] == "localhost:28028"


def test_the_stacks_commands_feed_prometheus_its_alerts_and_the_dashboard(docker_compose, prometheus, site):
    port, web = free_port(), f"127.0.0.1:{free_port()}"
    variables = {"SCENARIO": str(site.folder / "small.toml"), "SPEED": "100", "LAGGARD_PORT": str(port)}
    stack, read_by_make = services(docker_compose, **variables), local_stack.read_services(variables)
    # With no spare the job stays slow, and its alert fires.
    small = (
        'steps = 50\ncluster = { nodes = 2, spares = 0 }\n[[jobs]]\n[[faults]]\nkind = "gpu"\nfactor = 1.6\n'
    )
    (site.folder / "small.toml").write_text(
        small + '[telemetry]\ntables = ["ranks", "groups", "steps", "collectives"]'
    )
    here = {
        "/secrets/": f"{site.folder}/secrets/",
        "server:": "127.0.0.1:",
        "8400": str(port),
        ": 10s": ": 1s",
    }

    def local(text):
        return re.sub("|".join(map(re.escape, here)), lambda found: here[found[0]], text)

    started = {}
    for name, (command, env) in local_stack.local_commands(read_by_make, site.folder, site.address).items():
        assert read_by_make[name]["command"] == stack[name]["command"]
        started[name] = site.run(command, os.environ | env)
    assert started["server"].url == f"http://127.0.0.1:{port}"
    subprocess.run([sys.executable, *map(local, stack["server"]["healthcheck"]["test"][2:])], check=True)

    settings = shutil.copytree(COMPOSE / "prometheus", site.folder / "prometheus") / "prometheus.yml"
    settings.write_text(local(settings.read_text()))
    flags = [
        f"--config.file={settings}",
        f"--web.listen-address={web}",
        f"--storage.tsdb.path={site.folder}/tsdb",
    ]
    site.run([prometheus, *flags]).says("ready to receive web requests")
    assert started["emulator"].wait() == 0
    api = Client(web)

    def result(query):
        return api.get("/api/v1/query", query=query)["data"]["result"]

    [alert] = until(lambda: result('ALERTS{alertstate="firing", alertname="NodeNeedsRestartNow"}'))
    assert alert["metric"]["kind"] == "rank_slow"
    rules = [rule for group in api.get("/api/v1/rules")["data"]["groups"] for rule in group["rules"]]
    for rule in rules:
        result(rule["query"])
        assert all(map(result, re.findall(r"laggard_\w+", rule["query"]))), rule["name"]
    for panel in json.loads((COMPOSE / "grafana/dashboards/laggard.json").read_text())["panels"]:
        for target in panel["targets"]:
            print(target["expr"])
            until(partial(result, target["expr"]))
    started["worker"].says("reading partitions")
    for name in ("worker", "server"):
        started[name].stop()
