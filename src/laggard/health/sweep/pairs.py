"""Who is at fault for slow runs that several nodes shared, on one rail."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from laggard.health.sweep.probe import BLOCK
from laggard.schema.wording import counted

Run = tuple[tuple[str, ...], bool]
"""The nodes of a run, and whether it was fast."""

# This many nodes that are slow on one rail with every partner are likelier to share a switch than a defect.
_MANY = 3


@dataclass
class Blame:
    fast: set[str]
    """The nodes that were fast with some partner."""
    blamed: set[str] = field(default_factory=set)
    shared: dict[str, str] = field(default_factory=dict)
    """For nodes that were slow with every partner and are not blamed, what else may be at fault."""


def by_partners(runs: Sequence[Run]) -> Blame:
    """A node is blamed only if it is slow with two sets of partners, one of them fast elsewhere."""
    fast = {node for nodes, is_fast in runs if is_fast for node in nodes}
    slow = [frozenset(nodes) for nodes, is_fast in runs if not is_fast]
    sole = {node for nodes in slow for node in nodes if nodes - fast == {node}}
    return Blame(fast, {node for node in sole if len({nodes for nodes in slow if node in nodes}) > 1})


def on_one_rail(runs: Sequence[Run], leaf_of: Mapping[str, str], exact: bool) -> Blame:
    """A slow leaf makes each node below it slow with every partner, as a bad NIC would.

    Unless the leaves are `exact`, one may stand for several switches, so a fast node does not clear it.
    """
    blame = by_partners(runs)
    never_fast = {node for nodes, _ in runs for node in nodes} - blame.fast
    sound_leaves = {leaf_of[node] for node in blame.fast if node in leaf_of}
    # In a sweep of several blocks, two nodes that were paired are neighbours, and may share a leaf.
    paired = any(len(nodes) > 1 and never_fast.issuperset(nodes) for nodes, _ in runs)
    neighbours = paired and len(never_fast | blame.fast) > BLOCK
    for node in never_fast:
        leaf = leaf_of.get(node)
        if leaf is not None and leaf not in sound_leaves:
            below = sum(leaf_of.get(other) == leaf for other in never_fast)
            blame.shared[node] = (
                f"all {counted(below, 'swept node')} under {leaf} are slow, so that switch is at fault"
                if below >= _MANY
                else f"it may be {leaf}: sweep more nodes under that switch"
            )
        elif (leaf is None or not exact) and blame.fast and (len(never_fast) >= _MANY or neighbours):
            blame.shared[node] = (
                f"{len(never_fast)} nodes are slow on this rail, so look for a switch that they share"
            )
    blame.blamed -= blame.shared.keys()
    return blame
