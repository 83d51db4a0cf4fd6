"""Reads C4's delay matrix: is it the sender, the receiver, a link, or something shared?"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from laggard.detectors import wording
from laggard.detectors.signals.layout import Layout
from laggard.detectors.slow_network.episode import Place
from laggard.detectors.stats.arrays import Floats, Ints, Mask
from laggard.schema.findings import Cell
from laggard.schema.wording import counted

# A connection that is held back elsewhere does not feel a slow NIC, so not all of them need be slow.
_PURITY = 0.7
# Accept a NIC only if chance would put this many slow connections on some NIC less often than this.
_CHANCE = 0.02
_MIN_CELLS = 4
_MANY_HOSTS = 4


@dataclass
class Part:
    """Something that can be slow, and the connections that pass through it."""

    kind: str
    members: Mask
    rank: int = -1
    name: str = ""


@dataclass
class DelayMatrix:
    layout: Layout
    src: Ints
    dst: Ints
    path: Ints
    paths: list[str]
    excess: Floats
    """Each connection's log time over its normal; NaN if it is idle."""
    slow: Mask

    @cached_property
    def remote(self) -> Mask:
        between_hosts: Mask = self.layout.host[self.src] != self.layout.host[self.dst]
        return between_hosts

    def locate(self, seed: int, nic_faults: dict[str, str]) -> tuple[Place, Mask]:
        """The smallest thing that explains the most slow connections, and which those are."""
        active = np.isfinite(self.excess)
        parts = [part for part in self._parts(seed) if self.slow[part.members & active].mean() >= _PURITY]
        most = max((int((part.members & self.slow).sum()) for part in parts), default=1)
        best = [part for part in parts if (part.members & self.slow).sum() == most]
        covered = best[0].members & self.slow if best else np.arange(self.slow.size) == seed

        on_path = best and best[0].kind in ("link", "switch") and most > 2
        if not on_path and (crowd := self._crowd()):
            covered, subject = self.slow, f"Transfers of {counted(len(crowd), 'node')} together"
            place = Place(subject, "link", suspects=crowd, note="look for a switch that they share")
        elif not on_path and self.remote[seed] and (crowd := self._rail_crowd(seed)):
            nic = self.layout.nic
            covered = self.slow & (np.isin(nic[self.src], nic[crowd]) | np.isin(nic[self.dst], nic[crowd]))
            subject = f"Transfers on rail {self.layout.nics[crowd[0]]} of {counted(len(crowd), 'node')}"
            place = Place(subject, "link", suspects=crowd, note="look for a switch that they share")
        else:
            place = self._by_counters(covered, nic_faults) or self._by_pattern(seed, best, covered)
        place.matrix = self._cells(covered)
        return place, covered

    def _parts(self, seed: int) -> Iterator[Part]:
        host, nic, remote = self.layout.host, self.layout.nic, self.remote
        ends = (int(self.src[seed]), int(self.dst[seed]))
        if not remote[seed]:
            for rank in ends:
                yield Part("gpu", ~remote & ((self.src == rank) | (self.dst == rank)), rank)
            yield Part("board", ~remote & (host[self.src] == host[ends[0]]), ends[0])
            return
        yield Part("sent by", remote & (nic[self.src] == nic[ends[0]]), ends[0])
        yield Part("received by", remote & (nic[self.dst] == nic[ends[1]]), ends[1])
        for rank in ends:
            yield Part(
                "through", remote & ((nic[self.src] == nic[rank]) | (nic[self.dst] == nic[rank])), rank
            )
        for rank in ends:
            yield Part(
                "host", remote & ((host[self.src] == host[rank]) | (host[self.dst] == host[rank])), rank
            )
        switches, links = self._hops[self.path[seed]]
        for link in links:
            yield Part("link", self._crossing(link), name=link)
            yield Part("link", self._crossing(link, _reversed(link)), name=link)
        for switch in switches:
            yield Part("switch", self._crossing(switch), name=switch)

    @cached_property
    def _hops(self) -> list[tuple[list[str], list[str]]]:
        """Each path's switches and links. `spine1#2` is spine1, entered by one of its parallel cables."""
        hops = []
        for path in self.paths:
            entered = path.split(">") if path else []
            switches = [name.partition("#")[0] for name in entered]
            hops.append((switches, [f"{a}>{b}" for a, b in zip(switches, entered[1:], strict=False)]))
        return hops

    def _crossing(self, *names: str) -> Mask:
        by_path = [any(name in switches or name in links for name in names) for switches, links in self._hops]
        crossing: Mask = np.array(by_path)[self.path]
        return crossing

    def _rail_crowd(self, seed: int) -> list[int]:
        """A rank for each NIC of the seed's rail that is slow with all its peers, if there are several."""
        nic, measured = self.layout.nic, self.remote & np.isfinite(self.excess)
        ends = np.concatenate([self.src[measured], self.dst[measured]])
        peers = np.concatenate([self.dst[measured], self.src[measured]])
        slow, size = np.tile(self.slow[measured], 2), int(nic.max()) + 1
        slow_peers = np.bincount(np.unique(nic[ends[slow]] * size + nic[peers[slow]]) // size, minlength=size)
        pure = np.bincount(nic[ends], slow, size) >= _PURITY * np.bincount(nic[ends], minlength=size)
        ranks = np.unique(nic, return_index=True)[1][pure & (slow_peers >= 2)].tolist()
        ends_of_seed = nic[[self.src[seed], self.dst[seed]]]
        rails = {self.layout.nics[rank] for rank in ranks if nic[rank] in ends_of_seed} - {None}
        crowd = [rank for rank in ranks if self.layout.nics[rank] in rails]
        return crowd if len(crowd) > len(rails) else []

    def _crowd(self) -> list[int]:
        """A rank of each host, if many hosts' connections are slow at once."""
        host, measured = self.layout.host, self.remote & np.isfinite(self.excess)
        ends = np.concatenate([self.src[measured], self.dst[measured]])
        total, slow = np.bincount(host[ends]), np.bincount(host[ends], np.tile(self.slow[measured], 2))
        hosts = np.flatnonzero((total > 0) & (slow >= _PURITY * total))
        return np.unique(host, return_index=True)[1][hosts].tolist() if hosts.size >= _MANY_HOSTS else []

    def _by_counters(self, covered: Mask, nic_faults: dict[str, str]) -> Place | None:
        layout, remote = self.layout, covered & self.remote
        ends = np.unique(np.concatenate([self.src[remote], self.dst[remote]])).tolist()
        # After a failover the dead NIC's traffic slows its neighbour, so any NIC of an end's node counts.
        nodes = {layout.nodes[rank] for rank in ends}
        faults = {nic: text for nic, text in nic_faults.items() if nic.rsplit("/", 1)[0] in nodes}
        faults = {
            n: text for n, text in faults.items() if text == "link down" or n in map(layout.nic_name, ends)
        }
        if len({nic.rsplit("/", 1)[0] for nic in faults}) != 1:
            return None
        nic, text = next(iter(faults.items()))
        on_node = layout.ranks_on[nic.rsplit("/", 1)[0]]
        ranks = [rank for rank in on_node if layout.nic_name(rank) in faults] or [
            r for r in on_node if r in ends
        ]
        return Place(f"Transfers through {nic}", "nic", ranks, list(faults), note=text)

    def _by_pattern(self, seed: int, best: list[Part], covered: Mask) -> Place:
        layout = self.layout
        ends = [int(self.src[seed]), int(self.dst[seed])]
        if not self.remote[seed]:
            gpus = {part.rank for part in best if part.kind == "gpu"}
            ranks = (
                sorted(gpus) if len(gpus) == 1 else np.unique([self.src[covered], self.dst[covered]]).tolist()
            )
            return Place(
                f"Transfers inside {layout.place(ends[0])}", "interconnect", ranks, layout.gpu_names(ranks)
            )
        links = list(dict.fromkeys(part.name for part in best if part.kind == "link"))
        on_hosts = [part for part in best if part.rank >= 0]
        hosts = {layout.host[part.rank] for part in on_hosts}
        if len(hosts) == 1 and not links and self._beyond_chance(on_hosts[0], covered):
            part = on_hosts[0]
            same = layout.host if part.kind == "host" else layout.nic
            ranks = np.flatnonzero(same == same[part.rank]).tolist()
            devices = list(dict.fromkeys(map(layout.nic_name, ranks))) if layout.nodes[part.rank] else []
            whole = f"Transfers to and from {layout.place(part.rank)}"
            subject = whole if part.kind == "host" else f"Transfers {part.kind} {layout.nic_name(part.rank)}"
            return Place(subject, "nic", ranks, [device for device in devices if "/" in device])
        suspects = sorted({part.rank for part in on_hosts})
        if links:
            return Place(f"Transfers over {' or '.join(links)}", "link", links=links, suspects=suspects)
        if best and not on_hosts:
            switch = best[0].name
            ports = self._ports_of(switch, covered)
            return Place(f"Transfers through {switch}", "link", devices=[switch], links=ports)
        names = [layout.nic_name(rank) for rank in ends]
        return Place(
            f"Transfers from {names[0]} to {names[1]}",
            links=[] if self.paths[self.path[seed]] else [">".join(names)],
            suspects=suspects if len(hosts) == 1 else ends,
            note="it may be either end or the path between them",
        )

    def _ports_of(self, switch: str, covered: Mask) -> list[str]:
        """The switch's links that the slow connections cross: to other switches, or else from NICs."""
        used = {link for path in np.unique(self.path[covered]) for link in self._hops[path][1]}
        hops = {link for link in used if switch in link.partition("#")[0].split(">")}
        return sorted(hops or {f"{self.layout.nic_name(rank)}>{switch}" for rank in self.src[covered]})

    def _beyond_chance(self, part: Part, covered: Mask) -> bool:
        nic = self.layout.nic
        cells = len(set(zip(nic[self.src[covered]], nic[self.dst[covered]], strict=True)))
        elsewhere = self.remote & np.isfinite(self.excess) & ~part.members
        rate = self.slow[elsewhere].mean() if elsewhere.any() else 0.0
        return bool(cells >= 2 and rate**cells * np.unique(nic[self.src]).size <= _CHANCE)

    def _cells(self, covered: Mask) -> list[Cell]:
        """The slow cells, and for contrast the others in their rows and columns."""
        nic, name = self.layout.nic, self.layout.nic_name
        near = np.isin(nic[self.src], nic[self.src[covered]]) | np.isin(nic[self.dst], nic[self.dst[covered]])
        if (near & np.isfinite(self.excess)).sum() < _MIN_CELLS:
            # In a ring a NIC has one peer each way, so its neighbours give the contrast.
            near = (
                np.isin(self.layout.host[self.src], self.layout.host[self.src[covered]]) & self.remote | near
            )
        units = np.flatnonzero(near & np.isfinite(self.excess))
        units = units[np.lexsort((self.dst[units], self.src[units], ~covered[units]))][: wording.LISTED]
        cells = (
            Cell(name(self.src[u]), name(self.dst[u]), round(float(np.exp(self.excess[u])), 2)) for u in units
        )
        return sorted(cells, key=lambda cell: (-cell.factor, cell.src, cell.dst))


def _reversed(link: str) -> str:
    switches, mark, cable = link.partition("#")
    start, _, end = switches.partition(">")
    return f"{end}>{start}{mark}{cable}"
