"""From settings to a fabric."""

from collections import Counter
from collections.abc import Sequence

from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException

from laggard.fabric.clos import Clos, regular_wiring
from laggard.fabric.network import Fabric
from laggard.fabric.settings import ClosSettings, CommonSettings, RailXSettings
from laggard.schema.errors import LaggardError


def build_fabric(settings: ClosSettings | RailXSettings) -> Fabric:
    assert isinstance(settings, ClosSettings)
    fabric = Clos(regular_wiring(settings, _node_names(settings, settings.node_count)), settings.hash_seed)
    for name, share in settings.slow.items():
        fabric.set_speed(name, share)
    for name in settings.failed:
        fabric.set_speed(name, 0)
    return fabric


def _node_names(settings: CommonSettings, count: int) -> Sequence[str]:
    if settings.hosts is None:
        return [f"node{number}" for number in range(count)]
    try:
        names = (
            list(NodeSet(settings.hosts, resolver=RESOLVER_NOGROUP))
            if isinstance(settings.hosts, str)
            else settings.hosts
        )
    except NodeSetException as error:
        raise LaggardError(f"hosts: {error}") from None
    if len(names) != count:
        raise LaggardError(f"hosts names {len(names)} nodes, and the fabric has {count}")
    if twice := [name for name, times in Counter(names).items() if times > 1]:
        raise LaggardError(f"hosts names '{twice[0]}' twice")
    return names
