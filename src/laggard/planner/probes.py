"""Probes: which path each source port is hashed to, and which links lose packets."""

from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from laggard.fabric import FIRST_SOURCE_PORT, Fabric
from laggard.fabric.arrays import NO_LINK, Ints, mix, padded, stack
from laggard.files.rows import located, read_rows
from laggard.planner.demand import Demand, endpoints, rail_map
from laggard.schema.errors import LaggardError

_PORTS = 1 << 16
_ROUTES_AT_ONCE = 1 << 16
_OK = {"": True, "true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}

Links = tuple[int, ...]


class LinkProbes:
    """Results read from a CSV file."""

    def __init__(self, fabric: Fabric, path: Path):
        self._fabric = fabric
        self._ports: dict[tuple[int, int], dict[Links, list[int]]] = defaultdict(dict)
        self._lost: list[Links] = []
        rows = read_rows(path, ("src", "dst", "source_port", "path"), ("ok", "src_nic", "dst_nic"))
        self._rails = rail_map(fabric, [row for _, row in rows])
        for place, row in rows:
            with located(place):
                self._add(row)

    def _add(self, row: dict[str, str]) -> None:
        src, dst = endpoints(self._rails, row)
        port, ok = row["source_port"], _OK.get(row.get("ok", "").lower())
        if not (port.isdecimal() and len(port) < 6 and 0 < int(port) < _PORTS):
            raise LaggardError(f"source_port is '{port}', not a number from 1 to {_PORTS - 1}")
        if ok is None:
            raise LaggardError(f"ok is '{row['ok']}', not true or false")
        hops = [hop.strip() for hop in row["path"].split(">")]
        links = tuple(
            self._fabric.pin(src, dst, [hop for hop in hops if hop not in (row["src"], row["dst"])])
        )
        if ok:
            self._ports[src, dst].setdefault(links, []).append(int(port))
        else:
            self._lost.append(links)

    def faulty_links(self) -> list[int]:
        """Links that no good probe crossed, and that explain the lost ones. Equally likely ones all count."""
        cleared = {link // 2 for paths in self._ports.values() for links in paths for link in links}
        unexplained = [{link // 2 for link in links} - cleared for links in self._lost]
        faulty: set[int] = set()
        while counts := Counter(cable for cables in unexplained for cable in cables):
            most = max(counts.values())
            faulty |= {cable for cable, count in counts.items() if count == most}
            unexplained = [cables for cables in unexplained if not cables & faulty]
        return [2 * cable for cable in sorted(faulty)]

    def live_paths(self, demand: Demand) -> dict[int, Ints]:
        """By connection, where any probed path is left."""
        live = {}
        for pair, ports in self._ports.items():
            paths = padded(list(ports))
            live[pair] = paths[self._fabric.alive(paths)]
        pairs = zip(demand.src.tolist(), demand.dst.tolist(), strict=True)
        return {row: live[pair] for row, pair in enumerate(pairs) if len(live.get(pair, ()))}

    def source_ports(self, demand: Demand, links: Ints) -> list[int | None]:
        """Connections of one pair on one path get different ports, as far as the probes found any."""
        taken: Counter[tuple[int, int, Links]] = Counter()
        chosen = []
        for src, dst, row in zip(demand.src.tolist(), demand.dst.tolist(), links.tolist(), strict=True):
            path = tuple(link for link in row if link != NO_LINK)
            ports = self._ports.get((src, dst), {}).get(path)
            chosen.append(ports[taken[src, dst, path] % len(ports)] if ports else None)
            taken[src, dst, path] += 1
        return chosen


def emulated_source_ports(fabric: Fabric, demand: Demand, links: Ints) -> list[int | None]:
    """Probes the emulated fabric, port after port, until its hash gives each connection the planned path."""
    span = _PORTS - FIRST_SOURCE_PORT
    ports = np.zeros(len(links), np.int64)
    tried = 0
    while tried < span and len(rows := np.flatnonzero(ports == 0)):
        count = min(max(_ROUTES_AT_ONCE // len(rows), 1), 256)
        rows, offset = np.repeat(rows, count), np.tile(np.arange(count), len(rows))
        trial = FIRST_SOURCE_PORT + (mix(rows) % span + tried + offset) % span
        found, wanted = np.split(
            stack([fabric.route(demand.src[rows], demand.dst[rows], trial).links, links[rows]]), 2
        )
        hit = (found == wanted).all(axis=1)
        ports[rows[hit]] = trial[hit]
        tried += count
    return [port or None for port in ports.tolist()]
