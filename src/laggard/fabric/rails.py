"""Which rail a NIC is on, from its name. A rail is the NICs that have one place in their nodes."""

import re
from collections import defaultdict
from collections.abc import Iterable

from laggard.fabric.network import Fabric
from laggard.schema.errors import LaggardError

# The compute NICs of a DGX H100, in GPU order. The numbers between them belong to its storage NICs.
_DGX_NICS = tuple(f"mlx5_{number}" for number in (0, 3, 4, 5, 6, 9, 10, 11))


def natural_order(names: Iterable[str]) -> list[str]:
    """Sorted with numbers by value, so that mlx5_9 comes before mlx5_10."""
    return sorted(names, key=lambda name: (re.sub(r"\d+", lambda run: run[0].zfill(20), name), name))


class RailMap:
    """Maps the NICs of one input to rails. A name says little alone, so it is read beside all the others."""

    def __init__(self, fabric: Fabric, nics: Iterable[tuple[object, object]], fold: bool = False) -> None:
        """`nics` are nodes and their NICs. With `fold`, NICs or GPUs beyond the fabric's share its NICs."""
        self._fabric, self._fold = fabric, fold
        self._names_on: dict[str, set[str]] = defaultdict(set)
        numbers = {0}
        for node, nic in set(nics):
            if _is_number(name := _text(nic)):
                numbers.add(int(name))
            else:
                self._names_on[str(node)].add(name)
        names = natural_order(set().union(*self._names_on.values()))
        self._known = any(name in on_node for on_node in fabric.nic_names or () for name in names)
        self._order = [] if self._known else self._guess_order(names)
        self._numbers_seen = max(max(numbers) + 1, fabric.nics_per_node)
        self.notes: list[str] = []
        if self._order:
            self.notes.append(
                f"NICs are taken to be on the rails in the order {', '.join(self._order)}; "
                "the fabric's key `nics` gives another."
            )
        if fold and (seen := max(self._numbers_seen, len(self._order))) > fabric.nics_per_node:
            self.notes.append(
                f"The traffic's {seen} NICs per node were folded onto the fabric's {fabric.nics_per_node}."
            )

    def _guess_order(self, names: list[str]) -> list[str]:
        """Nothing, where each name ends in the number of its rail or the names do not show the order."""
        rails, endings = self._fabric.nics_per_node, [_ending(name) for name in names]
        fit = all(ending is not None and ending < rails for ending in endings)
        if fit and (len(set(endings)) == len(names) or len(names) != rails):
            return []
        if len(names) == rails and (rails > 1 or self._fold):
            return names
        if set(names) <= set(_DGX_NICS) and (rails == len(_DGX_NICS) or self._fold):
            return list(_DGX_NICS)
        return names if self._fold and len(names) > rails else []

    def endpoint(self, node_name: object, nic: object) -> int:
        fabric, name = self._fabric, _text(nic)
        node = fabric.node_number(str(node_name))
        rail = self._rail(node, name)
        if rail is None or rail >= fabric.nics_per_node:
            has = f"{fabric.nics_per_node}, counted from 0 (see nics_per_node, and `nics` for their names)"
            if fabric.nic_names and self._known:
                has = ", ".join(fabric.nic_names[node])
            raise LaggardError(f"{node_name} has no NIC '{name}': the fabric gives it {has}")
        return node * fabric.nics_per_node + rail

    def _rail(self, node: int, name: str) -> int | None:
        fabric, rails = self._fabric, self._fabric.nics_per_node
        if _is_number(name):
            return int(name) * rails // self._numbers_seen if self._fold else int(name)
        if fabric.nic_names and self._known:
            return fabric.nic_names[node].index(name) if name in fabric.nic_names[node] else None
        if len(own := self._names_on[fabric.nodes[node]]) == rails and (rails > 1 or self._order):
            return natural_order(own).index(name)
        return self._order.index(name) * rails // len(self._order) if self._order else _ending(name)


def _text(nic: object) -> str:
    return "0" if nic is None or nic == "" else str(nic)


def _is_number(name: str) -> bool:
    return bool(re.fullmatch("[0-9]{1,9}", name))


def _ending(name: str) -> int | None:
    match = re.search(r"(?<![-.0-9])[0-9]{1,9}$", name)
    return int(match[0]) if match else None
