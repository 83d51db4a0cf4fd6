"""Cables and speeds for a listing that only says what is below each switch."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from laggard.fabric.arrays import Floats
from laggard.fabric.clos import Cables, Wiring, rail_names
from laggard.fabric.settings import MAX_LINKS, ListedSettings
from laggard.schema.errors import LaggardError

Below = dict[str, list[str]]
"""For each switch of one tier, what is cabled to it from the tier below."""


def assumed_wiring(settings: ListedSettings, leaves: Below, spines: Below, cores: Below) -> Wiring:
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
    if len(spine_names) * (len(leaves) * settings.uplink_cables + len(core_names)) > MAX_LINKS:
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
    return Wiring(
        list(leaves_of),
        list(leaves),
        spine_names,
        core_names,
        port_leaf[:, :, None],
        settings.link_gbps,
        Cables.of(leaf_spine / settings.uplink_cables, settings.uplink_cables),
        Cables.of(spine_core),
        rail_names(settings, len(leaves_of), nics),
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
