"""What every fabric has: named nodes, NICs, directed links with capacities, and routes over them."""

import copy
import difflib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from laggard.fabric.arrays import NO_LINK, Flags, Floats, Ints
from laggard.schema.errors import LaggardError

FIRST_SOURCE_PORT = 49152

View = TypeVar("View")


@dataclass(frozen=True)
class Routes:
    """One row per connection: the links that it crosses, in order, padded with -1."""

    links: Ints
    reachable: Flags
    """False where no live path is left. The row then has a dead link, or is empty if no cable leads there."""


class Fabric(ABC):
    """An endpoint is a NIC (on RailX, a chip), numbered `node * nics_per_node + nic`.

    Links 2c and 2c + 1 are the two directions of cable c. Capacities are in bytes per second.
    """

    kind: str
    nic_names: Sequence[Sequence[str]] | None = None
    """By node and rail, where the fabric's file gives them."""

    def __init__(self, nodes: Sequence[str], nics_per_node: int, cable_capacity: Floats, hash_seed: int):
        self.nodes = list(nodes)
        self.nics_per_node = nics_per_node
        self.nominal: Floats = np.repeat(cable_capacity, 2)
        self.capacity: Floats = self.nominal.copy()
        self.hash_seed = hash_seed

    @abstractmethod
    def route(self, src: ArrayLike, dst: ArrayLike, source_ports: ArrayLike = FIRST_SOURCE_PORT) -> Routes:
        """The paths that the fabric itself gives to connections between endpoints, avoiding dead links."""

    @abstractmethod
    def pin(self, src: int, dst: int, switches: Sequence[str]) -> list[int]:
        """The links of the path through these switches, as `switch_path` names them."""

    @abstractmethod
    def switch_path(self, links: Sequence[int]) -> list[str]:
        """The switches (on RailX, the rail ports) that one row of `Routes.links` crosses."""

    @abstractmethod
    def _start_name(self, link: int) -> str: ...

    def link_name(self, link: int) -> str:
        return f"{self._start_name(link)}>{self._start_name(link ^ 1)}"

    @abstractmethod
    def links_between(self, start: str, end: str) -> list[int]:
        """Every link from one named place to another."""

    @abstractmethod
    def nic_links(self, endpoint: int) -> Ints:
        """The links that leave an endpoint. XOR with 1 gives those that enter it."""

    def switch_links(self, name: str) -> list[int]:
        """The links that leave a packet switch; none if there is no such switch."""
        return []

    @cached_property
    def node_numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.nodes)}

    def node_number(self, name: str) -> int:
        if name not in self.node_numbers:
            close = difflib.get_close_matches(name, self.nodes[:5000], n=1)
            hint = f"did you mean '{close[0]}'?" if close else f"it has {self.nodes[0]} to {self.nodes[-1]}"
            raise LaggardError(f"host '{name}' is not in the fabric ({hint})")
        return self.node_numbers[name]

    def find_links(self, name: str) -> Ints:
        """The links called `a>b`, in that direction. A switch's name stands for all that leave it."""
        start, _, end = name.partition(">")
        links = self.links_between(start.strip(), end.strip()) if end else self.switch_links(start.strip())
        if not links:
            raise LaggardError(
                f"the fabric has no link{'' if end else ' or switch'} '{name}' "
                f"(links are named like '{self.link_name(0)}')"
            )
        return np.array(links)

    def set_speed(self, links: str | ArrayLike, share: float, both_ways: bool = True) -> None:
        """Gives links this share of their nominal capacity: 0 fails them and 1 repairs them."""
        chosen = self.find_links(links) if isinstance(links, str) else np.asarray(links, np.int64).ravel()
        if both_ways:
            chosen = np.concatenate([chosen, chosen ^ 1])
        self.capacity[chosen] = self.nominal[chosen] * share

    def copy(self) -> Self:
        """The same cabling, with capacities of its own."""
        other = copy.copy(self)
        other.capacity = self.capacity.copy()
        vars(other).pop("_views", None)
        return other

    def alive(self, links: Ints) -> Flags:
        """For each row, whether all its links are up."""
        return np.asarray(((links == NO_LINK) | (self.capacity[links] > 0)).all(axis=-1))


class Network(Fabric, Generic[View]):
    """A fabric whose routing tables are worked out once for each set of dead cables."""

    @abstractmethod
    def _survey(self, cables_up: Flags) -> View: ...

    @cached_property
    def _views(self) -> dict[bytes, View]:
        return {}

    def view(self, capacity: Floats) -> View:
        """A cable that is dead in one direction is out of use in both, as when a port goes down."""
        up = (capacity[::2] > 0) & (capacity[1::2] > 0)
        dead = np.flatnonzero(~up).tobytes()
        if dead not in self._views:
            for stale in [key for key in self._views if key and dead]:
                del self._views[stale]
            self._views[dead] = self._survey(up)
        return self._views[dead]


def as_connections(src: ArrayLike, dst: ArrayLike, source_ports: ArrayLike) -> tuple[Ints, Ints, Ints]:
    """Three flat arrays of one length."""
    first, second, third = np.broadcast_arrays(*(np.asarray(a, np.int64) for a in (src, dst, source_ports)))
    return first.ravel(), second.ravel(), third.ravel()
