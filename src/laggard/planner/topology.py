"""Fabrics from files: Laggard's TOML, Slurm's topology.conf, or a table of hosts and their switches."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from laggard.fabric.arrays import Floats
from laggard.fabric.build import build_clos, build_railx, damage, expand_hosts
from laggard.fabric.clos import Clos, Wiring
from laggard.fabric.railx import RailX
from laggard.fabric.settings import MAX_LINKS, ClosSettings, CommonSettings, RailXSettings
from laggard.planner.tables import located, read_rows
from laggard.schema.errors import LaggardError
from laggard.schema.settings import Settings, parse_settings, read_toml
from laggard.schema.text import read_text
from laggard.schema.validation import column_name

_TIERS_BY_COLUMN = {
    **dict.fromkeys(("leaf", "asw", "tor", "rack", "switch"), 0),
    **dict.fromkeys(("spine", "psw", "aggregation", "pod"), 1),
    **dict.fromkeys(("core", "dsw"), 2),
}

Below = dict[str, list[str]]
"""For each switch of one tier, what is cabled to it from the tier below."""


class ListedSettings(CommonSettings):
    """A Clos whose cabling another file lists. Such files give no speeds."""

    kind: Literal["file"] = "file"
    path: str
    nics_per_node: int = Field(default=1, ge=1, le=64)
    """On each leaf that lists the node."""
    oversubscription: float = Field(default=1, ge=1e-3, le=1e3)
    spines_per_entry: int = Field(default=1, ge=1, le=256)
    cores_per_entry: int = Field(default=1, ge=1, le=256)
    """Such files often give one name to a whole tier of equal switches."""


class FabricFile(Settings):
    fabric: Annotated[ClosSettings | RailXSettings | ListedSettings, Field(discriminator="kind")]


def load_fabric(source: Path | Mapping[str, Any]) -> Clos | RailX:
    """A file is recognised by its content. A mapping has the keys of `[fabric]`."""
    if not isinstance(source, Path):
        return _from_settings({"fabric": dict(source)}, "fabric", Path())
    text = read_text(source)
    if source.suffix == ".toml" or re.search(r"^\s*(\[fabric|fabric\s*[.=])", text, re.MULTILINE):
        return _from_settings(read_toml(source), source, source.parent)
    return _listed_clos(ListedSettings(path=str(source)), source)


def _from_settings(data: dict[str, Any], source: object, folder: Path) -> Clos | RailX:
    section = data.get("fabric")
    if isinstance(section, dict):  # Other sections are ignored, so that a scenario file serves too.
        data = {"fabric": {"kind": "clos", **section}}
    settings = parse_settings(FabricFile, data, source).fabric
    with located(source):
        if isinstance(settings, ListedSettings):
            return _listed_clos(settings, folder / settings.path)
        return build_clos(settings) if isinstance(settings, ClosSettings) else build_railx(settings)


def _listed_clos(settings: ListedSettings, path: Path) -> Clos:
    text = read_text(path)
    is_slurm = re.search(r"^\s*(Switch|Block)Name\s*=", text, re.MULTILINE | re.IGNORECASE)
    tiers = _slurm_tiers(path, text) if is_slurm else _table_tiers(path, text)
    with located(path):
        fabric = Clos(_wiring(settings, *tiers), settings.hash_seed)
    damage(fabric, settings)
    return fabric


def _slurm_tiers(path: Path, text: str) -> list[Below]:
    hosts: Below = {}
    children: Below = {}
    for number, line in enumerate(re.sub(r"\\[ \t]*\n", "", re.sub(r"#.*", "", text)).splitlines(), 1):
        if not line.strip():
            continue
        with located(f"{path}, line {number}"):
            keys = {key.lower(): value.strip('"') for key, value in re.findall(r"(\w+)\s*=\s*(\S+)", line)}
            if "switchname" not in keys or ("nodes" in keys) == ("switches" in keys):
                raise LaggardError(
                    "expected SwitchName= with either Nodes= or Switches= (Slurm's tree topology)"
                )
            if (name := keys["switchname"]) in hosts or name in children:
                raise LaggardError(f"switch '{name}' is defined twice")
            (hosts if "nodes" in keys else children)[name] = expand_hosts(
                keys.get("nodes") or keys["switches"]
            )
    for name, below in children.items():
        if unknown := [child for child in below if child not in hosts and child not in children]:
            raise LaggardError(f"{path}: switch '{name}' lists '{unknown[0]}', which is not defined")
    spines = {name: below for name, below in children.items() if all(child in hosts for child in below)}
    cores = {name: below for name, below in children.items() if name not in spines}
    for name, below in cores.items():
        if deep := [child for child in below if child in cores]:
            raise LaggardError(f"{path}: '{name}' is above '{deep[0]}', a fourth tier; three are supported")
        if leaves := [child for child in below if child in hosts]:  # The part of it that acts as their spine.
            spines[f"{name}/down"] = leaves
            cores[name] = [*(child for child in below if child not in hosts), f"{name}/down"]
    return [hosts, spines, cores]


def _listing_header(cells: list[str]) -> list[str] | None:
    names = [column_name(cell) for cell in cells]
    return names if len(set(names) - {""}) == len(names) - names.count("") > 1 else None


def _table_tiers(path: Path, text: str) -> list[Below]:
    rows = (
        read_rows(path, ("a host", "its switches"), header=_listing_header)
        if re.search("[,;\t|]", text)
        else []
    )
    columns = list(rows[0][1]) if rows else [""]
    others = [column for column in columns if column not in _TIERS_BY_COLUMN]
    columns.remove(host_column := others[0] if len(others) == 1 else columns[0])
    if not 1 <= len(columns) <= 3 or "bytes" in columns:  # The second is a flows file, given by mistake.
        raise LaggardError(
            f"{path}: not a fabric. Give a TOML file with [fabric], a topology.conf, or a CSV file with "
            "a host and then one to three switches in each row"
        )
    for place, row in rows:
        if empty := [column for column, value in row.items() if not value]:
            raise LaggardError(f"{place}: '{empty[0]}' is empty")
    if all(column in _TIERS_BY_COLUMN for column in columns):
        columns.sort(key=_TIERS_BY_COLUMN.__getitem__)
    else:  # A lower tier has more switches.
        columns.sort(key=lambda column: -len({row[column] for _, row in rows}))
    chains = [[row[column] for column in (host_column, *columns)] for _, row in rows]
    for tier in range(len(columns) - 1, 0, -1):
        _qualify(chains, tier)
    tiers: list[dict[str, dict[str, None]]] = [defaultdict(dict) for _ in range(3)]
    for chain in chains:
        for switches, below, above in zip(tiers, chain, chain[1:], strict=False):
            switches[above][below] = None
    return [{switch: list(below) for switch, below in switches.items()} for switches in tiers]


def _qualify(chains: list[list[str]], tier: int) -> None:
    """A name that has different hosts under different parents is unique only there, so it is prefixed."""
    hosts: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for chain in chains:
        hosts[chain[tier]][chain[tier + 1]].add(chain[0])
    if any(len({frozenset(under) for under in by_parent.values()}) > 1 for by_parent in hosts.values()):
        for chain in chains:
            chain[tier] = f"{chain[tier + 1]}/{chain[tier]}"


def _wiring(settings: ListedSettings, leaves: Below, spines: Below, cores: Below) -> Wiring:
    """Each switch's uplinks share the bandwidth that it has below, over the leaves' oversubscription."""
    leaves_of: Below = defaultdict(list)
    for leaf, hosts in leaves.items():
        for host in dict.fromkeys(hosts):
            leaves_of[host] += [leaf] * settings.nics_per_node
    if not leaves_of:
        raise LaggardError("no switch has any nodes")
    spine_names = _copies(spines, settings.spines_per_entry)
    core_names = _copies(cores, settings.cores_per_entry)
    names = [*leaves_of, *leaves, *spine_names, *core_names]
    if len(set(names)) < len(names):
        raise LaggardError(
            f"'{next(name for name in names if names.count(name) > 1)}' names two different things"
        )
    if len(spine_names) * (len(leaves) + len(core_names)) > MAX_LINKS:
        raise LaggardError(f"{len(spine_names):,} spines are too many")

    leaf_numbers = {leaf: number for number, leaf in enumerate(leaves)}
    nics = max(map(len, leaves_of.values()))
    # A node on fewer leaves than others has its NICs spread over those that it has.
    port_leaf = np.array(
        [[leaf_numbers[on[nic % len(on)]] for nic in range(nics)] for on in leaves_of.values()]
    )
    down_gbps = np.bincount(port_leaf.ravel(), minlength=len(leaves)) * settings.link_gbps
    leaf_spine = _cabled(leaves, spines).repeat(settings.spines_per_entry, axis=1)
    spine_core = (
        _cabled(spines, cores).repeat(settings.spines_per_entry, 0).repeat(settings.cores_per_entry, 1)
    )
    leaf_spine = _shared(down_gbps / settings.oversubscription, leaf_spine)
    spine_core = _shared(leaf_spine.sum(axis=0), spine_core)
    switches = list(leaves), spine_names, core_names
    return Wiring(
        list(leaves_of), *switches, port_leaf[:, :, None], settings.link_gbps, leaf_spine, spine_core
    )


def _copies(names: Iterable[str], count: int) -> list[str]:
    return [name if count == 1 else f"{name}.{copy}" for name in names for copy in range(count)]


def _cabled(lower: Below, upper: Below) -> Floats:
    numbers = {name: number for number, name in enumerate(lower)}
    table = np.zeros((len(lower), len(upper)))
    for column, below in enumerate(upper.values()):
        table[[numbers[name] for name in below], column] = 1
    return table


def _shared(total_gbps: Floats, cabled: Floats) -> Floats:
    return np.asarray(cabled * (total_gbps / np.maximum(cabled.sum(axis=1), 1))[:, None])
