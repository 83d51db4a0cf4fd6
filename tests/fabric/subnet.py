"""Writes what ibnetdiscover prints for a made-up rail-optimised subnet."""

from collections import defaultdict

DGX = [f"mlx5_{number}" for number in (0, 3, 4, 5, 6, 9, 10, 11)]


def cables(hosts=8, per_leaf=4, nics=("mlx5_0", "mlx5_3"), spines=2, parallel=2):
    """Each is a lower end, an upper end and a rate. An adapter's description has a space."""
    leaves = range(hosts // per_leaf * len(nics))
    return [
        (f"gpu{host + 1} {nic}", f"leaf{host // per_leaf * len(nics) + rail}", "4xNDR")
        for host in range(hosts)
        for rail, nic in enumerate(nics)
    ] + [
        (f"leaf{leaf}", f"spine{spine}", "4xNDR")
        for leaf in leaves
        for spine in range(spines)
        for _ in range(parallel)
    ]


def ibnetdiscover(wiring):
    ports = defaultdict(list)
    for lower, upper, rate in wiring:
        here, there = len(ports[lower]) + 1, len(ports[upper]) + 1
        ports[lower].append((upper, there, rate))
        ports[upper].append((lower, here, rate))
    guids = {name: f"{0xA088C20300000000 + number:016x}" for number, name in enumerate(ports)}
    ids = {name: f'"{"H" if " " in name else "S"}-{guid}"' for name, guid in guids.items()}
    described = {name: f'"{name}"' if " " in name else f'"MF0;{name}:MQM9700/U1"' for name in ports}
    lines = ["#", "# Topology file: generated on Mon Jan  5 08:00:00 2026", "#"]
    for name in sorted(ports, key=lambda name: (" " in name, name[::-1])):
        lines += ["", "vendid=0x2c9", f"sysimgguid=0x{guids[name]}"]
        if " " in name:
            lines.append(f"Ca\t1 {ids[name]}\t\t# {described[name]}")
        else:
            lines.append(f"Switch\t65 {ids[name]}\t\t# {described[name]} enhanced port 0 lid 3 lmc 0")
        for number, (far, port, rate) in enumerate(ports[name], 1):
            own, other = (f"({guids[end]}) " if " " in end else "" for end in (name, far))
            lid = "lid 9 lmc 0 " if own else ""
            lines.append(
                f"[{number}]{own}\t{ids[far]}[{port}]{other}\t\t# {lid}{described[far]} lid 7 {rate}"
            )
    return "\n".join(lines)
