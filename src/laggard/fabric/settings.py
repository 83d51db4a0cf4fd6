"""The `[fabric]` section of fabric and scenario files."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from laggard.schema.settings import Settings

BYTES_PER_GBIT = 1e9 / 8
MAX_LINKS = 8_000_000
"""Four times the links of the largest RailX in the paper. More would exhaust memory."""

Count = Annotated[int, Field(ge=1, le=1 << 20)]
Gbps = Annotated[float, Field(ge=1e-3, le=1e9)]
Parallelism = Literal["tp", "cp", "ep", "dp", "pp"]
"""In rank order: TP's ranks are next to each other, and PP's are furthest apart."""
Hosts = str | list[str]
"""Node names in order: a list, or a node set such as `gpu-[001-064]`."""


class CommonSettings(Settings):
    link_gbps: Gbps = 400.0
    """Of one NIC port or one rail port."""
    failed: list[str] = Field(default_factory=list)
    slow: dict[str, Annotated[float, Field(gt=0, le=1)]] = Field(default_factory=dict)
    """The share of its speed that a cable still has."""
    hash_seed: int = Field(default=0, ge=0, lt=1 << 62)


class SwitchedSettings(CommonSettings):
    nics: list[str] = Field(default_factory=list, max_length=64)
    """The names of a node's NICs, in the order of their rails."""
    uplink_cables: int = Field(default=1, ge=1, le=64)
    """Parallel cables between a leaf and each of its spines."""

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        if len(set(self.nics)) < len(self.nics):
            raise ValueError("nics names one NIC twice")
        return self


class ClosSettings(SwitchedSettings):
    kind: Literal["clos"] = "clos"
    hosts: Hosts | None = None
    leaves: Count
    """Per pod."""
    spines: Count
    """Per pod."""
    nodes_per_leaf: Count
    nics_per_node: int = Field(default=1, ge=1, le=64)
    ports_per_nic: int = Field(default=1, ge=1, le=2)
    """The two ports of a NIC go to neighbouring leaves."""
    rail_optimised: bool = False
    """Each NIC of a node goes to a leaf of its own."""
    uplink_gbps: Gbps | None = None
    oversubscription: float | None = Field(default=None, ge=1e-3, le=1e3)
    """A leaf's bandwidth down over its bandwidth up: another way to give `uplink_gbps`."""
    pods: Count = 1
    cores: int = Field(default=0, ge=0, le=1 << 20)
    """Core c has a link to spine c mod `spines` of every pod."""
    core_gbps: Gbps | None = None

    @property
    def leaves_per_node(self) -> int:
        return self.ports_per_nic * (self.nics_per_node if self.rail_optimised else 1)

    @property
    def node_count(self) -> int:
        return self.pods * self.leaves // self.leaves_per_node * self.nodes_per_leaf

    @property
    def leaf_uplink_gbps(self) -> float:
        if self.oversubscription is None:
            return self.uplink_gbps or self.link_gbps
        ports_down = self.nodes_per_leaf * (1 if self.rail_optimised else self.nics_per_node)
        return ports_down * self.link_gbps / (self.spines * self.uplink_cables) / self.oversubscription

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if self.leaves % self.leaves_per_node:
            raise ValueError(
                f"each node is cabled to {self.leaves_per_node} leaves, so leaves = {self.leaves} "
                f"must be a multiple of {self.leaves_per_node}"
            )
        if self.uplink_gbps and self.oversubscription:
            raise ValueError("give uplink_gbps or oversubscription, not both")
        if self.pods > 1 and not self.cores:
            raise ValueError(f"pods = {self.pods} needs cores to join them")
        if self.cores % self.spines:
            raise ValueError(f"cores = {self.cores} must be a multiple of spines = {self.spines}")
        ports = self.node_count * self.nics_per_node * self.ports_per_nic
        pairs = self.pods * self.spines * (self.pods * self.leaves * self.uplink_cables + self.cores)
        if 2 * (ports + pairs) > MAX_LINKS:
            raise ValueError(f"{self.node_count:,} nodes on {self.pods * self.spines:,} spines is too large")
        return self


class ListedSettings(SwitchedSettings):
    """A Clos whose cabling another file lists. Only ibnetdiscover's gives speeds."""

    kind: Literal["file"] = "file"
    path: str
    topology: str | None = None
    """Which of the topologies in Slurm's topology.yaml."""
    nics_per_node: int = Field(default=1, ge=1, le=64)
    """On each leaf that lists the node."""
    oversubscription: float = Field(default=1, ge=1e-3, le=1e3)
    spines_per_entry: int = Field(default=1, ge=1, le=256)
    cores_per_entry: int = Field(default=1, ge=1, le=256)
    """Such files often give one name to a whole tier of equal switches."""


class Dimension(Settings):
    """Some of the rails of one axis, wired as rings or as all-to-all groups of `size` nodes."""

    size: int = Field(ge=2, le=1024)
    rails: Count
    shape: Literal["ring", "all_to_all"] = "ring"
    name: Parallelism | None = None
    """The groups that it joins, which gives the nodes' rank order."""
    in_turn: bool = False
    """It takes turns with the dimension before it, on the same rails."""


class RailXSettings(CommonSettings):
    kind: Literal["railx"] = "railx"
    hosts: Hosts | None = None
    mesh: int = Field(ge=1, le=16)
    """m: a node is m x m chips."""
    ports: int = Field(ge=1, le=64)
    """n: optical ports on each edge of a chip."""
    radix: int = Field(default=128, ge=4, le=2048)
    """R: ports of a circuit switch. A row or column has at most R/2 nodes."""
    mesh_speedup: float = Field(default=2.0, ge=1e-3, le=1e3)
    """k: a mesh link over the n optical ports of a chip edge."""
    topology: Literal["torus", "hyperx", "dragonfly", "split"] = "hyperx"
    size: int | None = Field(default=None, ge=2, le=1024)
    """Nodes in a row and a column (groups, in a Dragonfly). The default is the most that fit."""
    x: list[Dimension] = Field(default_factory=list)
    y: list[Dimension] = Field(default_factory=list)
    routing: Literal["minimal", "adaptive"] = "minimal"
    grid: tuple[Count, Count] | None = None
    """The rows and columns that are installed. Those that the topology does not need are spare."""
    rows: list[int] | None = None
    columns: list[int] | None = None
    """Those of `grid` that are wired, in the topology's order. By default, the first."""
    failed_nodes: list[str] = Field(default_factory=list)
    reconfigure_ms: float = Field(default=1, ge=0, le=1e6)
    """How long a circuit switch takes to change, where dimensions take turns."""
    gap_ms: float | None = Field(default=None, ge=0, le=1e6)
    """The measured time between those dimensions' traffic. By default, the compute that separates them."""

    @property
    def rails(self) -> int:
        return self.mesh * self.ports


FabricSettings = Annotated[ClosSettings | RailXSettings | ListedSettings, Field(discriminator="kind")]


def fabric_section(keys: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The keys with their default kind, and with a listing's path taken from the file's own folder."""
    keys = {"kind": "clos", **keys}
    return keys | {"path": str(folder / keys["path"])} if isinstance(keys.get("path"), str) else keys
