"""Lists the public interface, one fact a line. Each line starts with the name of its section."""

import ast
import dataclasses
import inspect
import json
import re
from pathlib import Path
from urllib.request import Request, urlopen

import polars as pl
import typer
from prometheus_client.parser import text_string_to_metric_families
from pydantic import TypeAdapter

import laggard
import laggard.recorder
from laggard.cli import build_app
from laggard.health import webhooks
from laggard.planner.jobs import JobsFile
from laggard.planner.railx.cost import Prices
from laggard.planner.topology import FabricFile
from laggard.schema import tables
from laggard.schema.config import Config
from laggard.schema.findings import Finding, InputReport, JobSummary
from laggard.schema.node_health import Overview
from laggard.schema.truth import Truth
from laggard.service.context import Service
from laggard.service.http.app import create_app
from laggard.service.server.feeds import folder_feed
from laggard.service.server.run import answering, listen
from laggard.sim import Scenario
from laggard.store import Store, health
from tests.stored.released import RELEASE_1, stored_rows, unpacked_database

RECORDING = RELEASE_1 / "recording"
FABRIC = {"kind": "clos", "leaves": 2, "spines": 2, "nodes_per_leaf": 2}
FLOWS = pl.DataFrame({"src": ["node0"], "dst": ["node2"], "bytes": [10**9], "job": ["llm"]})
SCENARIO = {"steps": 8, "cluster": {"nodes": 1}, "faults": [{"kind": "heat"}]}
MEASUREMENTS = [
    {"test": "matmul", "setup": "cpu", "nodes": [f"node{n}"], "device": "0", "value": 1} for n in range(3)
]


def keys(value, path=""):
    """The path of every key in some JSON."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from keys(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from keys(item, f"{path}[]")


def schema_keys(schema, root=None, path=""):
    """The same for a JSON Schema, with the values that a key may take."""
    root = root or schema
    if "$ref" in schema:
        target = root
        for name in schema["$ref"].split("/")[1:]:
            target = target[name]
        yield from schema_keys(target, root, path)
    for option in schema.get("anyOf", []) + schema.get("oneOf", []):
        yield from schema_keys(option, root, path)
    for key, item in schema.get("properties", {}).items():
        yield f"{path}.{key}"
        yield from schema_keys(item, root, f"{path}.{key}")
    if "items" in schema:
        yield from schema_keys(schema["items"], root, f"{path}[]")
    yield from (f"{path} = {value}" for value in schema.get("enum", []))


def commands(*_):
    def walk(name, command):
        arguments = [one for one in command.params if one.param_type_name == "argument"]
        options = [one for one in command.params if one not in arguments]
        needed = [f"argument-{n}" for n, one in enumerate(arguments, 1) if one.required]
        yield " ".join([name, "needs:", *needed, *(one.opts[0] for one in options if one.required)])
        for number, one in enumerate(arguments, 1):
            yield f"{name} argument-{number}{'...' * (one.nargs < 0)}"
        for one in options:
            value = "" if one.is_flag else " VALUE"
            yield from (f"{name} {flag}{value}" for flag in one.opts + one.secondary_opts)
        for word, inner in getattr(command, "commands", {}).items():
            yield from walk(f"{name} {word}", inner)

    return walk("laggard", typer.main.get_command(build_app()))


def config(*_):
    return schema_keys(Config.model_json_schema())


def files(*_):
    """The other files that users write."""
    kinds = {"scenario": Scenario, "fabric": FabricFile, "jobs": JobsFile, "prices": Prices, "truth": Truth}
    for name, kind in kinds.items():
        yield from schema_keys(kind.model_json_schema(), path=name)


def telemetry(*_):
    for name, table in tables.TABLES.items():
        yield " ".join([name, "needs:", *table.required])
        yield from (f"{name}.{column} {dtype}" for column, dtype in table.columns.items())
    values = {"events.event": tables.EVENTS, "steps.phase": tables.PHASES, "groups.kind": tables.GROUP_KINDS}
    yield from (f"{column} = {value}" for column, known in values.items() for value in known)


def environment(*_):
    """Ours, and the launchers' that the recorder and the sweep read."""
    name = re.compile(r"(LAGGARD|SLURMD?|TORCHELASTIC|CUDA|LOCAL|MASTER|OMPI)_[A-Z_]*[A-Z]|RANK|WORLD_SIZE")
    for path in Path(laggard.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Constant) and name.fullmatch(str(node.value)):
                yield node.value
    yield from (f"LAGGARD_KAFKA_{key.upper()}" for key in dict(Config().kafka))


def records(*_):
    """Fields and values that the samples of the other sections may not show."""
    kinds = {"finding": Finding, "job": JobSummary, "input": InputReport, "nodes": Overview}
    for name, kind in kinds.items():
        yield from schema_keys(TypeAdapter(kind).json_schema(), path=name)


def signature(name, function):
    parameters = [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
    named = [one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    yield " ".join([f"{name}()", "needs:", *(one.name for one in named if one.default is one.empty)])
    for position, one in enumerate(named, 1):
        default = f"={one.default!r}" if isinstance(one.default, str | int | tuple | None) else ""
        yield f"{name}({one.name}{default})"
        if one.kind != one.KEYWORD_ONLY:
            yield f"{name}({one.name}) is argument {position}"


def _members(name, value):
    for member in (member for member in dir(value) if not member.startswith("_") or member == "__fspath__"):
        found = getattr(value, member)
        yield f"{name}.{member}"
        if inspect.ismethod(found):
            yield from signature(f"{name}.{member}", found)
        elif isinstance(found, pl.DataFrame):
            yield from (f"{name}.{member}[{column}]" for column in found.columns)
        elif dataclasses.is_dataclass(one := found[0] if isinstance(found, list) and found else found):
            yield from _members(f"{name}.{member}", one)


def python(_, folder):
    yield f"laggard.__version__ {type(laggard.__version__).__name__}"
    for module in (laggard, laggard.recorder):
        for name in module.__all__:
            found, path = getattr(module, name), f"{module.__name__}.{name}"
            yield path
            if inspect.isfunction(found) or dataclasses.is_dataclass(found):
                yield from signature(path, found)
    yield from signature("laggard.Detector.update", laggard.Detector.update)
    returned = {
        "replay": laggard.replay(RECORDING),
        "open_results": laggard.open_results(unpacked_database(folder)),
        "simulate": laggard.simulate(SCENARIO, folder / "run"),
        "evaluate": laggard.evaluate(RECORDING, detectors="default"),
        "plan": laggard.plan(FABRIC, FLOWS),
    }
    for name, value in returned.items():
        yield from _members(f"laggard.{name}()", value)


def _printed(cli, runs):
    for name, arguments in runs.items():
        ran = cli(*name.split(), *arguments, "--json")
        assert ran.out, f"{name}: {ran.err}"
        yield from (f"{name} {key}" for key in keys(ran.json))


def printed(cli, folder):
    db = ["--db", unpacked_database(folder)]
    fabric, flows, sweep = (folder / name for name in ("fabric.toml", "flows.csv", "sweep.json"))
    fabric.write_text("\n".join(f"fabric.{key} = {json.dumps(value)}" for key, value in FABRIC.items()))
    FLOWS.write_csv(flows)
    sweep.write_text(json.dumps({"format": 1, "measurements": MEASUREMENTS}))
    order = ["node3", "--reason", "test", "--dry-run", *db]
    runs = {
        "replay": [RECORDING],
        "findings": db,
        "explain": [stored_rows("findings")[0]["id"], *db],
        "export": [folder / "export", *db],
        "report": ["--out", folder / "report.html", *db],
        "doctor": [RELEASE_1 / "recorder"],
        "nodes": db,
        "nodes --exclude-list": db,
        "node quarantine": ["node0", *order[1:]],
        "node release": order,
        "node adopt": order,
        "node label": [*order, "--healthy"],
        "breaker status": db,
        "breaker reset": db,
        "sweep": [sweep],
        "plan": [fabric, "--flows", flows, "--emulate-probes", *db],
        "place": [fabric, "--nodes", 1, *db],
        "simulate": ["heat", "--nodes", 2, "--steps", 8, "--out", folder / "run"],
        "simulate --list": [],
        "evaluate": [RECORDING, "--detector", "default"],
        "train": [RECORDING, "--out", folder / "model.json"],
        "demo": ["--out", folder / "demo"],
        "study railx": ["--quick"],
        "railx rings": [5],
        "railx cost": [],
        "railx allocate": ["--tp", 16, "--dp", 4, "--pp", 2],
        "railx availability": ["--size", 8, "--failure-rate", 0.05, "--samples", 5],
    }
    return _printed(cli, runs)


def http(_, folder):
    plan = laggard.plan(FABRIC, FLOWS).document()
    asked = {
        "/healthz": None,
        "/v1/findings": None,
        "/v1/findings/{id_prefix}": None,
        "/v1/nodes": None,
        "/v1/doctor": None,
        "/v1/plans/latest": None,
        "/v1/plans": plan,
        "/v1/orders": {"verb": "quarantine", "who": "operator", "reason": "test", "node": "node0"},
        "/v1/sweeps": {"measurements": MEASUREMENTS},
        "/web/report": None,
    }
    with Store.open(unpacked_database(folder)) as store, listen("127.0.0.1", 0) as listener:
        # Some metrics have samples, and so labels, only for jobs that were heard from lately.
        store.execute("UPDATE heard SET heard_s = epoch(now())")
        service = Service(store, Config(), "token")
        folder_feed(service, RELEASE_1 / "recorder", None, None)
        spec = create_app(service).openapi()
        for path, methods in spec["paths"].items():
            for method, route in methods.items():
                name = f"{method.upper()} {path}"
                query = [one for one in route.get("parameters", []) if one["in"] == "query"]
                yield " ".join([name, "needs:", *(one["name"] for one in query if one["required"])])
                yield from (f"{name} ?{one['name']}" for one in query)
                for body in route.get("requestBody", {}).get("content", {}).values():
                    yield from (f"{name} takes {key}" for key in schema_keys(body["schema"], spec))
        with answering(service, listener) as url:

            def ask(path, body=None):
                headers = {"Authorization": "Bearer token", "Content-Type": "application/json"}
                with urlopen(Request(url + path, body and json.dumps(body).encode(), headers)) as answer:
                    return answer.read().decode()

            for path, body in asked.items():
                answer = json.loads(ask(path.format(id_prefix=stored_rows("findings")[0]["id"]), body))
                yield from (f"{'POST' if body else 'GET'} {path} gives {key}" for key in keys(answer))
            for family in text_string_to_metric_families(ask("/metrics")):
                for sample in family.samples:
                    yield f"metric {sample.name} {family.type}"
                    yield from (f"metric {sample.name}{{{label}}}" for label in sample.labels)
        yield from (
            f"webhook {key}" for key in keys(webhooks.message(1, health.log_entries(store)[0], "act"))
        )


def published(cli, flags):
    return _printed(cli, {"publish": [RECORDING, *flags]})


SECTIONS = {
    "command": commands,
    "config": config,
    "environment": environment,
    "file": files,
    "http": http,
    "json": printed,
    "python": python,
    "record": records,
    "telemetry": telemetry,
}
