"""From settings to a fabric."""

import re
from collections import Counter
from collections.abc import Sequence

from laggard.fabric.circuits import MAX_NODES, grid_circuits
from laggard.fabric.clos import Clos, regular_wiring
from laggard.fabric.network import Fabric
from laggard.fabric.railx import RailX
from laggard.fabric.settings import MAX_LINKS, ClosSettings, CommonSettings, RailXSettings
from laggard.schema.errors import LaggardError

MAX_HOSTS = 1 << 20


def build_clos(settings: ClosSettings) -> Clos:
    fabric = Clos(
        regular_wiring(settings, node_names(settings.hosts, settings.node_count)), settings.hash_seed
    )
    damage(fabric, settings)
    return fabric


def build_railx(settings: RailXSettings) -> RailX:
    circuits = grid_circuits(settings)
    count = len(circuits.x) * len(circuits.y)
    if count < 2:
        raise LaggardError('topology = "split" needs dimensions in x or y that join at least two nodes')
    if count > MAX_NODES or 4 * count * (settings.rails + settings.mesh**2) > MAX_LINKS:
        raise LaggardError(
            f"{count:,} nodes of {settings.mesh**2} chips and {settings.rails} rails is too large"
        )
    fabric = RailX(settings, node_names(settings.hosts, count), circuits)
    for name in settings.failed_nodes:
        if fabric.node_number(name) in fabric.wired:
            raise LaggardError(
                f"{name} is in failed_nodes, but its row and its column are wired; "
                "`laggard railx allocate --failed` gives circuits that bypass it"
            )
    damage(fabric, settings)
    return fabric


def damage(fabric: Fabric, settings: CommonSettings) -> None:
    for name, share in settings.slow.items():
        fabric.set_speed(name, share)
    for name in settings.failed:
        fabric.set_speed(name, 0)


def expand_hosts(hosts: str | Sequence[str]) -> list[str]:
    """Names from a node set such as `gpu-[001-064],spare1`, in the order given. A list is taken as it is."""
    if not isinstance(hosts, str):
        return list(hosts)
    from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException

    names: list[str] = []
    for part in re.findall(r"(?:\[[^\]]*\]|[^,\s])+", hosts):
        # A range is expanded as it is parsed, so its length is checked first.
        spans = [
            abs(int(last) - int(first))
            for first, last in re.findall(r"(\d{1,30})-(\d{1,30})(?=[^\[]*\])", part)
        ]
        try:
            if sum(spans) > MAX_HOSTS or len(nodes := NodeSet(part, resolver=RESOLVER_NOGROUP)) > MAX_HOSTS:
                raise LaggardError(f"'{part}' names more than {MAX_HOSTS:,} nodes")
        except NodeSetException as error:
            raise LaggardError(f"'{part}' is not a node set: {error}") from None
        names += nodes
    return names


def node_names(hosts: str | list[str] | None, count: int) -> list[str]:
    if hosts is None:
        return [f"node{number}" for number in range(count)]
    names = expand_hosts(hosts)
    if len(names) != count:
        raise LaggardError(f"hosts names {len(names)} nodes, and the fabric has {count}")
    if twice := [name for name, times in Counter(names).items() if times > 1]:
        raise LaggardError(f"hosts names '{twice[0]}' twice")
    return names
