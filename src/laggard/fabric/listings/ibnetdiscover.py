"""The output of `ibnetdiscover`: every switch and adapter of an InfiniBand subnet, and their live cables."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from laggard.fabric.clos import Cables, Wiring
from laggard.fabric.rails import natural_order
from laggard.fabric.settings import ListedSettings
from laggard.schema.errors import LaggardError

_DEVICE = re.compile(r'(Switch|Ca|Rt)\s+\d+\s+"([^"]+)"(?:\s*#\s*"(.*)")?')
_PORT = re.compile(r'\[(\d{1,4})\][^"]*"([^"]+)"\[(\d{1,4})\]')
_RATE = re.compile(r'\b(\d{1,2})x([A-Z]DR(?:10)?)\b[^"]*$')
# What a lane carries, in Gb/s, after its line code.
_LANE_GBPS = {
    "SDR": 2, "DDR": 4, "QDR": 8, "FDR10": 10, "FDR": 13.64, "EDR": 25, "HDR": 50, "NDR": 100, "XDR": 200,
}  # fmt: skip
# An adapter whose host never named it, or a switch's own SHARP adapter, describes itself by its maker.
_NO_HOST = re.compile(r"Mellanox|NVIDIA|Aggregation Node|^\s*$")


@dataclass(frozen=True)
class _Port:
    place: str
    number: int
    far: str
    far_port: int
    gbps: float


@dataclass
class _Device:
    kind: str
    description: str
    ports: list[_Port] = field(default_factory=list)


Devices = dict[str, _Device]
"""By the id that the file gives each, such as S-0002c90200400e30."""
Hosts = dict[str, dict[str, _Port]]
"""By host and NIC, the NIC's cable to its switch."""


def recognises(text: str) -> bool:
    return bool(re.search(r'^\s*(Switch|Ca)\s+\d+\s+"', text, re.MULTILINE))


def read_wiring(path: Path, text: str, settings: ListedSettings) -> Wiring:
    devices = _parse(path, text, settings.link_gbps)
    hosts = _hosts(devices, settings.nics)
    if not hosts:
        wanted = f"one of the NICs {', '.join(settings.nics)}" if settings.nics else "a host's name"
        raise LaggardError(
            f'{path}: no adapter on a switch is described by {wanted}, as in "gpu-001 mlx5_0"; '
            "the hosts' rdma-ndd service sets that"
        )
    rails = settings.nics or _usual_nics(hosts)
    leaves, spines, cores = _tiers(devices, hosts, len(rails))
    leaf_numbers = {leaf: number for number, leaf in enumerate(leaves)}
    cabled = {host: _by_rail(nics, rails, leaf_numbers) for host, nics in hosts.items()}
    # Hosts with all their NICs come first, because the emulator uses the first nodes.
    nodes = natural_order(host for host, nics in cabled.items() if nics)
    nodes.sort(key=lambda host: len(cabled[host]) < len(rails))

    port_leaf, port_gbps = np.full((len(nodes), len(rails), 1), -1), np.zeros((len(nodes), len(rails), 1))
    nic_names = [list(rails) for _ in nodes]
    for node, host in enumerate(nodes):
        for rail, name in cabled[host].items():
            port = hosts[host][name]
            port_leaf[node, rail], port_gbps[node, rail] = leaf_numbers[port.far], port.gbps
            nic_names[node][rail] = name
    names = _switch_names(devices, taken=set(nodes))
    return Wiring(
        nodes,
        [names[switch] for switch in leaves],
        [names[switch] for switch in spines],
        [names[switch] for switch in cores],
        port_leaf,
        port_gbps,
        _cables(devices, leaves, spines),
        _cables(devices, spines, cores),
        nic_names,
        measured=True,
    )


def _parse(path: Path, text: str, default_gbps: float) -> Devices:
    devices: Devices = {}
    current = None
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        place = f"{path}, line {number}"
        if match := _DEVICE.match(line):
            if match[2] in devices:
                raise LaggardError(f"{place}: {match[2]} is listed twice")
            current = devices[match[2]] = _Device(match[1], match[3] or "")
        elif (match := _PORT.match(line)) and current:
            gbps = _gbps(line, place) or default_gbps
            current.ports.append(_Port(place, int(match[1]), match[2], int(match[3]), gbps))
        elif re.match(r"\[|(Switch|Ca|Rt)\s", line):
            raise LaggardError(f"{place}: not a whole line of a switch, an adapter or one of their ports")
    _check_cables(devices)
    return devices


def _gbps(line: str, place: str) -> float | None:
    if not (rate := _RATE.search(line)):
        return None
    if rate[2] not in _LANE_GBPS:
        raise LaggardError(f"{place}: the speed {rate[2]} is not one of {', '.join(_LANE_GBPS)}")
    return int(rate[1]) * _LANE_GBPS[rate[2]]


def _check_cables(devices: Devices) -> None:
    """Both ends list each cable, so a file that was cut short shows."""
    ends = {(name, port.number): port for name, device in devices.items() for port in device.ports}
    for (name, number), port in ends.items():
        other = ends.get((port.far, port.far_port))
        if other is None or (other.far, other.far_port) != (name, number):
            raise LaggardError(
                f"{port.place}: port {number} leads to port {port.far_port} of {port.far}, which the file "
                "does not list as leading back; is the file cut short?"
            )


def _hosts(devices: Devices, wanted: Sequence[str]) -> Hosts:
    hosts: Hosts = defaultdict(dict)
    for name, device in devices.items():
        if device.kind != "Ca" or _NO_HOST.search(device.description):
            continue
        host, *rest = device.description.split()
        for port in device.ports:
            nic = (rest[0] if rest else name) + (f":{port.number}" if port.number > 1 else "")
            if devices[port.far].kind != "Switch" or (wanted and nic not in wanted):
                continue
            if hosts[host].setdefault(nic, port) is not port:
                raise LaggardError(f"{port.place}: two adapters are described as '{device.description}'")
    return hosts


def _usual_nics(hosts: Hosts) -> list[str]:
    """The set of NIC names that accounts for most NICs: that of the GPU nodes."""
    counts: Counter[frozenset[str]] = Counter()
    for nics in hosts.values():
        counts[frozenset(nics)] += len(nics)
    return natural_order(max(counts, key=lambda names: (counts[names], len(names))))


def _by_rail(nics: dict[str, _Port], rails: Sequence[str], leaves: dict[str, int]) -> dict[int, str]:
    """A host with a full set under other names has them in order. Otherwise the names say which it has."""
    names = natural_order(name for name, port in nics.items() if port.far in leaves)
    if len(names) == len(rails) and set(names) != set(rails):
        return dict(enumerate(names))
    return {rails.index(name): name for name in names if name in rails}


def _neighbours(devices: Devices, switch: str) -> Iterator[_Port]:
    return (port for port in devices[switch].ports if devices[port.far].kind == "Switch")


def _tiers(devices: Devices, hosts: Hosts, rail_count: int) -> tuple[list[str], list[str], list[str]]:
    """Leaves, spines and cores. A spine may have a management host, so leaves are the fullest switches."""
    load: Counter[str] = Counter()
    for nics in hosts.values():
        for port in nics.values():
            load[port.far] += min(len(nics), rail_count)
    leaves: set[str] = set()
    for switch, count in load.most_common():
        beside = [port for port in _neighbours(devices, switch) if port.far in leaves]
        if not beside:
            leaves.add(switch)
        elif len({port.far for port in beside}) == 1 and 2 * count > load[beside[0].far]:
            raise LaggardError(f"{beside[0].place}: this cable joins two leaves, which a Clos does not have")
    spines = {port.far for leaf in leaves for port in _neighbours(devices, leaf)} - leaves
    cores = {port.far for spine in spines for port in _neighbours(devices, spine)} - leaves - spines

    def in_order(switches: set[str]) -> list[str]:
        labelled = {f"{devices[switch].description} {switch}": switch for switch in switches}
        return [labelled[label] for label in natural_order(labelled)]

    return in_order(leaves), in_order(spines), in_order(cores)


def _switch_names(devices: Devices, taken: set[str]) -> dict[str, str]:
    """The name in a description such as `MF0;leaf-01:MQM9700/U1`, or the id where that is not unique."""
    names = {}
    for switch, device in devices.items():
        if device.kind == "Switch":
            managed = re.match(r"MF0;([^:]+):", device.description)
            names[switch] = re.sub(r"[\s>#,]+", "_", managed[1] if managed else device.description.strip())
    uses = Counter([*names.values(), *taken, ""])
    return {switch: name if uses[name] == 1 else switch for switch, name in names.items()}


def _cables(devices: Devices, lower: list[str], upper: list[str]) -> Cables:
    numbers = {switch: number for number, switch in enumerate(upper)}
    rows = sorted(
        (below, numbers[port.far], port.number, port.gbps)
        for below, switch in enumerate(lower)
        for port in devices[switch].ports
        if port.far in numbers
    )
    table = np.array(rows).reshape(-1, 4)
    below, above, ports = table[:, :3].astype(np.int64).T
    return Cables(below, above, ports, table[:, 3])
