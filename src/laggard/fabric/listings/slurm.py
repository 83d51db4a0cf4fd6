"""Slurm's tree and block topologies, from topology.conf or topology.yaml."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import yaml

from laggard.fabric.build import expand_hosts
from laggard.fabric.listings.tiers import Below
from laggard.files.rows import located
from laggard.schema.errors import LaggardError
from laggard.schema.wording import listed

_PAIR = re.compile(r"(\w+)\s*=\s*(\S+)")
_KEYS = {"switchname", "switches", "nodes", "linkspeed", "blockname", "blocksizes"}
_TOP = "top"
"""Slurm names no switch above its blocks."""


@dataclass(frozen=True)
class _Entry:
    """A switch or a block, and where it is defined."""

    place: str
    name: str
    nodes: list[str] | None
    switches: list[str] | None = None


def is_conf(text: str) -> bool:
    return bool(re.search(r"^\s*(Switch|Block|Ring)Name\s*=", text, re.MULTILINE | re.IGNORECASE))


def is_yaml(path: Path, text: str) -> bool:
    return path.suffix in (".yaml", ".yml") or bool(re.search(r"^[\s-]*topology\s*:", text, re.MULTILINE))


def read_conf(path: Path, text: str) -> list[Below]:
    switches, blocks, sizes = [], [], []
    for number, line in _conf_lines(text):
        place = f"{path}, line {number}"
        keys = {key.lower(): value.strip('"') for key, value in _PAIR.findall(line)}
        with located(place):
            nodes, below = (expand_hosts(keys[key]) if key in keys else None for key in ("nodes", "switches"))
            if "switchname" in keys:
                switches.append(_Entry(place, keys["switchname"], nodes, below))
            elif "blockname" in keys:
                blocks.append(_Entry(place, keys["blockname"], nodes))
            elif "blocksizes" in keys:
                sizes = _block_sizes(keys["blocksizes"].split(","))
            else:
                raise LaggardError(
                    "expected SwitchName=, BlockName= or BlockSizes= (a tree or a block topology)"
                )
            if stray := _PAIR.sub("", line).split() or sorted(keys.keys() - _KEYS):
                raise LaggardError(f"'{stray[0]}' is not one of Slurm's keys with its value")
            if switches and blocks:
                raise LaggardError("a topology.conf has switches or blocks, not both")
    return _block_tiers(blocks, sizes) if blocks else _tree_tiers(switches)


def _conf_lines(text: str) -> Iterator[tuple[int, str]]:
    """Without comments, and joined where they end in a backslash. Each has the number of its first line."""
    number = 1
    for line in re.split(r"(?<!\\)\n", re.sub(r"[ \t]*(#.*)?$", "", text, flags=re.MULTILINE)):
        if line.strip():
            yield number, line.replace("\\\n", "")
        number += 1 + line.count("\n")


def read_yaml(path: Path, text: str, wanted: str | None) -> list[Below]:
    """Reads the topology called `wanted`, or else the cluster's default, or else the first."""
    document = _Yaml.parse(path, text)
    topologies = {item.need("topology").text(): item for item in document.items()}
    if not topologies or (wanted and wanted not in topologies):
        raise LaggardError(f"{path}: no topology '{wanted or ''}' (it has {listed([*topologies]) or 'none'})")
    defaults = [name for name, item in topologies.items() if item.flag("cluster_default")]
    name = wanted or (defaults or list(topologies))[0]
    chosen = topologies[name]
    if tree := chosen.get("tree"):
        return _tree_tiers([_yaml_entry(item, "switch") for item in tree.need("switches").items()])
    if block := chosen.get("block"):
        sizes: list[int] = []
        if given := block.get("block_sizes"):
            texts = [item.text() for item in given.items()]
            with located(given.place):
                sizes = _block_sizes(texts)
        return _block_tiers([_yaml_entry(item, "block") for item in block.need("blocks").items()], sizes)
    raise LaggardError(
        f"{chosen.place}: topology '{name}' is neither a tree nor blocks; "
        f"the fabric's key `topology` chooses among {listed([*topologies])}"
    )


@dataclass(frozen=True)
class _Yaml:
    """A value that knows its line. Scalars stay text, so a switch may be called `no` or `010`."""

    path: Path
    node: yaml.Node

    @classmethod
    def parse(cls, path: Path, text: str) -> "_Yaml":
        try:
            node = yaml.compose(text, yaml.SafeLoader)
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise LaggardError(f"{path}, line {line}: not valid YAML: {error.problem}") from None
        except (yaml.YAMLError, RecursionError) as error:
            raise LaggardError(f"{path}: not valid YAML: {error}") from None
        if node is None:
            raise LaggardError(f"{path}: it is empty")
        return cls(path, node)

    @property
    def place(self) -> str:
        return f"{self.path}, line {self.node.start_mark.line + 1}"

    def items(self) -> list["_Yaml"]:
        if not isinstance(self.node, yaml.SequenceNode):
            raise LaggardError(f"{self.place}: expected a list")
        return [_Yaml(self.path, item) for item in self.node.value]

    def get(self, key: str) -> "_Yaml | None":
        if not isinstance(self.node, yaml.MappingNode):
            raise LaggardError(f"{self.place}: expected keys, such as '{key}:'")
        values = [value for name, value in self.node.value if name.value == key and value.value != ""]
        return _Yaml(self.path, values[0]) if values else None

    def need(self, key: str) -> "_Yaml":
        if (value := self.get(key)) is None:
            raise LaggardError(f"{self.place}: '{key}' is missing")
        return value

    def text(self) -> str:
        if not isinstance(self.node, yaml.ScalarNode):
            raise LaggardError(f"{self.place}: expected a name, a number or a node set such as node[01-04]")
        return str(self.node.value)

    def flag(self, key: str) -> bool:
        value = self.get(key)
        return value is not None and value.text().lower() in ("true", "yes")

    def names(self, key: str) -> list[str] | None:
        if (value := self.get(key)) is None:
            return None
        text = value.text()
        with located(value.place):
            return expand_hosts(text)


def _yaml_entry(item: _Yaml, kind: str) -> _Entry:
    return _Entry(item.place, item.need(kind).text(), item.names("nodes"), item.names("children"))


def _block_sizes(texts: list[str]) -> list[int]:
    if not all(re.fullmatch("[1-9][0-9]{0,8}", text) for text in texts):
        raise LaggardError(f"block sizes are '{','.join(texts)}', not whole numbers from 1")
    sizes = [int(text) for text in texts]
    if sizes != sorted(set(sizes)):
        raise LaggardError(f"block sizes are '{','.join(texts)}', and each must be larger than the last")
    return sizes


def _by_name(entries: list[_Entry], kind: str) -> dict[str, _Entry]:
    named: dict[str, _Entry] = {}
    for entry in entries:
        if named.setdefault(entry.name, entry) is not entry:
            raise LaggardError(f"{entry.place}: {kind} '{entry.name}' is defined twice")
    return named


def _block_tiers(entries: list[_Entry], sizes: list[int]) -> list[Below]:
    """A block is a leaf, and the run of blocks that makes up the second size is a pod."""
    blocks = {name: entry.nodes or [] for name, entry in _by_name(entries, "block").items()}
    owners: dict[str, str] = {}
    for entry in entries:
        for node in entry.nodes or ():
            if owners.setdefault(node, entry.name) != entry.name:
                raise LaggardError(f"{entry.place}: {node} is already in block '{owners[node]}'")
    names = list(blocks)
    per_pod = sizes[1] // sizes[0] if len(sizes) > 1 else len(names)
    if per_pod >= len(names):
        return [blocks, {_TOP: names}, {}]
    runs = [names[first : first + per_pod] for first in range(0, len(names), per_pod)]
    pods = {f"{run[0]}..{run[-1]}": run for run in runs}
    return [blocks, pods, {_TOP: list(pods)}]


def _tree_tiers(entries: list[_Entry]) -> list[Below]:
    named = _by_name(entries, "switch")
    for entry in entries:
        if (entry.nodes is None) == (entry.switches is None):
            raise LaggardError(
                f"{entry.place}: switch '{entry.name}' needs either nodes or switches below it"
            )
        if unknown := [child for child in entry.switches or () if child not in named]:
            raise LaggardError(
                f"{entry.place}: switch '{entry.name}' lists '{unknown[0]}', which is not defined"
            )
    hosts = {entry.name: entry.nodes for entry in entries if entry.nodes is not None}
    children = {entry.name: entry.switches for entry in entries if entry.switches is not None}
    spines = {name: below for name, below in children.items() if all(child in hosts for child in below)}
    cores = {name: below for name, below in children.items() if name not in spines}
    for name, below in cores.items():
        if deep := [child for child in below if child in cores]:
            raise LaggardError(
                f"{named[name].place}: '{name}' is above '{deep[0]}', a fourth tier; three are supported"
            )
        if leaves := [child for child in below if child in hosts]:  # The part of it that acts as their spine.
            spines[f"{name}/down"] = leaves
            cores[name] = [*(child for child in below if child not in hosts), f"{name}/down"]
    return [hosts, spines, cores]
