"""Puts a split on the installed grid, around failed nodes, and writes the files that run a job there."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tomlkit

from laggard.fabric.build import build_railx, expand_hosts, node_names
from laggard.fabric.circuits import MAX_NODES, grid_circuits
from laggard.fabric.railx import RailX
from laggard.fabric.settings import RailXSettings
from laggard.planner.railx.allocation import Timing
from laggard.planner.railx.availability import Failures, healthy_grids
from laggard.planner.railx.rewiring import Rewiring, bypass, changes, lasting_damage, port_maps
from laggard.planner.workload import Workload
from laggard.schema.errors import LaggardError

FABRIC_FILE = "fabric.toml"
_POSITION = re.compile(r"\s*([0-9]{1,6})\s*,\s*([0-9]{1,6})\s*")
_STEPS = 100
_TABLES = ["ranks", "groups", "events", "steps", "collectives", "progress", "gpus", "nics"]
"""Without `transfers`, which would have about a hundred rows for each chip and step."""


@dataclass(frozen=True)
class Site:
    """What is installed. Nodes are given as node sets, or as ROW,COLUMN."""

    grid: tuple[int, int] | None = None
    hosts: str | list[str] | None = None
    failed: Sequence[str] = ()
    repaired: Sequence[str] = ()
    previous: RailX | None = None

    def after(self, previous: RailX, hardware: RailXSettings) -> "Site":
        """The same machine as an earlier wiring's, whose failed nodes are still out."""
        was, grid = previous.settings, (previous.height, previous.width)
        if (was.mesh, was.ports, was.radix) != (hardware.mesh, hardware.ports, hardware.radix):
            raise LaggardError(f"it has --mesh {was.mesh} --ports {was.ports} --radix {was.radix}")
        if self.grid not in (None, grid):
            raise LaggardError(f"its grid is {grid[0]}x{grid[1]}")
        site = replace(self, grid=grid, hosts=self.hosts or was.hosts, previous=previous)
        if node_names(site.hosts, len(previous.nodes)) != previous.nodes:
            raise LaggardError("it has other hosts")
        return site

    def failures(self, grid: tuple[int, int]) -> Failures:
        earlier = self.previous.settings.failed_nodes if self.previous else []
        back = self._positions("--repaired", self.repaired, grid)
        return self._positions("failed_nodes", earlier, grid) - back | self._positions(
            "--failed", self.failed, grid
        )

    def _positions(self, option: str, nodes: Sequence[str], grid: tuple[int, int]) -> Failures:
        if grid[0] * grid[1] > MAX_NODES:
            raise LaggardError(
                f"a grid of {grid[0]} x {grid[1]} is too large; the limit is {MAX_NODES:,} nodes"
            )
        names = node_names(self.hosts, grid[0] * grid[1])
        numbers, found = {name: number for number, name in enumerate(names)}, set()
        for node in (
            name for one in nodes for name in ([one] if _POSITION.fullmatch(one) else expand_hosts(one))
        ):
            if node in numbers:
                found.add(divmod(numbers[node], grid[1]))
            elif (at := _POSITION.fullmatch(node)) and int(at[1]) < grid[0] and int(at[2]) < grid[1]:
                found.add((int(at[1]), int(at[2])))
            else:
                raise LaggardError(
                    f"{option} {node}: give a node from {names[0]} to {names[-1]}, or ROW,COLUMN from 0,0 to "
                    f"{grid[0] - 1},{grid[1] - 1}; --grid gives the installed size"
                )
        return frozenset(found)

    def room(self, grid: tuple[int, int]) -> list[tuple[int, int]]:
        """The largest healthy grids, as rows and columns."""
        return [(len(one.rows), len(one.columns)) for one in healthy_grids(*grid, self.failures(grid))]

    def wire(self, split: RailXSettings) -> Rewiring:
        """Changes count from the previous wiring, or else from this split with no node failed."""
        circuits = grid_circuits(split)
        shape = len(circuits.rows), len(circuits.columns)
        grid = self.grid or self._default_grid(shape, split.radix // 2)
        keys: dict[str, Any] = {"grid": grid, "hosts": self.hosts}
        if self.previous and self.previous.wired.shape == shape:
            before = self.previous.circuits
            keys |= {"rows": before.rows.tolist(), "columns": before.columns.tolist()}
        fabric = build_railx(split.model_copy(update=keys))
        found = bypass(fabric, [fabric.nodes[row * grid[1] + column] for row, column in self.failures(grid)])
        if self.previous is None:
            return found
        rewired = build_railx(found.settings)
        settings = found.settings.model_copy(update=lasting_damage(self.previous.settings, rewired))
        moves = found.moves if self.previous.wired.shape == shape else {}
        return Rewiring(settings, moves, changes(self.previous.settings, settings))

    def _default_grid(self, shape: tuple[int, int], most: int) -> tuple[int, int]:
        """A spare row and a spare column. It grows only for failures given by position: names shift."""
        rows, columns = shape[0] + 1, shape[1] + 1
        given = [_POSITION.fullmatch(node) for node in self.failed]
        if not all(given):
            return min(rows, most), min(columns, most)
        for at in filter(None, given):
            rows, columns = max(rows, int(at[1]) + 1), max(columns, int(at[2]) + 1)
        grid = min(rows, most), min(columns, most)
        while grid != (most, most) and not fits(self.room(grid), *shape):
            grid = min(grid[0] + 1, most), min(grid[1] + 1, most)
        return grid


def fits(room: Sequence[tuple[int, int]], rows: int, columns: int) -> bool:
    return any(rows <= height and columns <= width for height, width in room)


def wiring_document(wiring: Rewiring) -> dict[str, Any]:
    fabric = build_railx(wiring.settings)
    return {
        **wiring.settings.model_dump(mode="json", include={"grid", "rows", "columns", "failed_nodes"}),
        "hosts": [fabric.nodes[node] for node in fabric.rank_order()],
        "moves": wiring.moves,
        "switches": port_maps(wiring.settings),
        "changes": wiring.changes,
    }


def write_files(folder: Path, wiring: Rewiring, job: Workload, timing: Timing) -> list[str]:
    """Returns their names. The fabric comes last, since the next run's changes count from it."""
    chips, document = wiring.settings.mesh**2, wiring_document(wiring)
    _check_rank_order(job, chips)
    fabric = {"kind": "railx"} | wiring.settings.model_dump(mode="json", exclude_defaults=True)
    named = {"name": "train", "hosts": document["hosts"]}
    per_projection_b = job.layers * job.hidden**2 / 1e9
    emulated = job.model_dump(exclude={"dp", "experts", "top_k", "kv_share"}) | {
        "parameters_b": round(job.weights * per_projection_b, 9),
        "active_parameters_b": round(job.products * per_projection_b, 9),
    }
    cluster = {"nodes": len(document["hosts"]), "gpus_per_node": chips, "gpu_tflops": timing.chip_tflops}
    texts = {
        "hosts": "".join(f"{host}\n" for host in document["hosts"]),
        "switches.json": json.dumps({key: document[key] for key in ("switches", "changes")}) + "\n",
        "jobs.toml": tomlkit.dumps(
            {"jobs": [job.model_dump(exclude_none=True) | {"gpus_per_node": chips} | named]}
        ),
        "scenario.toml": tomlkit.dumps(
            {
                "steps": _STEPS,
                "cluster": cluster,
                "fabric": fabric,
                "telemetry": {"tables": _TABLES},
                "jobs": [emulated | named],
            }
        ),
        FABRIC_FILE: tomlkit.dumps({"fabric": fabric}),
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in texts.items():
            (folder / f".{name}").write_text(text, "utf-8")
            (folder / f".{name}").replace(folder / name)
    except OSError as error:
        raise LaggardError(f"{folder}: cannot be written: {error.strerror}") from None
    return list(texts)[::-1]


def _check_rank_order(job: Workload, chips: int) -> None:
    """A list of hosts gives each node consecutive ranks, and the split must agree with that."""
    together = 1
    for kind, degree in job.degrees.items():
        together *= degree
        if chips % together and together % chips:
            raise LaggardError(
                f"{job.layout} has no rank order by hosts: its ranks up to {kind} come in blocks of "
                f"{together}, which straddle nodes of {chips} chips"
            )
