"""The cost of networks, from counted components."""

from dataclasses import dataclass
from typing import Any

from pydantic import Field

from laggard.fabric.settings import RailXSettings
from laggard.schema.settings import Settings

CHIP_PORTS = 36
PACKET_RADIX = 64
CIRCUIT_RADIX = 128


class Prices(Settings):
    """In US dollars. The defaults are the RailX paper's."""

    copper_cable: float = Field(default=250, ge=0, le=1e12)
    transceiver: float = Field(default=1000, gt=0, le=1e12)
    packet_switch: float = Field(default=35_000, ge=0, le=1e12)
    circuit_switch: float = Field(default=35_000, ge=0, le=1e12)


@dataclass(frozen=True)
class Design:
    name: str
    chips: int
    transceivers: int
    global_ports: float
    """All-to-all throughput per chip."""
    packet_switches: int = 0
    circuit_switches: int = 0
    copper_cables: int = 0
    injection_ports: int = CHIP_PORTS

    def cost_usd(self, prices: Prices) -> float:
        return (
            self.packet_switches * prices.packet_switch
            + self.circuit_switches * prices.circuit_switch
            + self.transceivers * prices.transceiver
            + self.copper_cables * prices.copper_cable
        )


def fat_tree(name: str, chips: int, tiers: int, taper: int = 1) -> Design:
    """Counts the cables below each tier; each needs two transceivers, and a switch port at either end."""
    from_chips = chips * CHIP_PORTS
    between_switches = (tiers - 1) * from_chips // taper
    switches = (from_chips + 2 * between_switches) // PACKET_RADIX
    return Design(
        name, chips, 2 * (from_chips + between_switches), CHIP_PORTS / taper, packet_switches=switches
    )


def railx(name: str, settings: RailXSettings) -> Design:
    """A full grid. Circuit switches are passive, so only the nodes' ends have transceivers."""
    side = settings.radix // 2
    return Design(
        name,
        chips=side**2 * settings.mesh**2,
        transceivers=side**2 * 4 * settings.rails,
        global_ports=2 * settings.ports / settings.mesh,
        circuit_switches=2 * side * settings.rails,
        injection_ports=4 * settings.ports,
    )


def tpu_v4() -> Design:
    """64 cubes of 4 x 4 x 4 chips in a 3D torus. Their faces are optical, and 2 x 2 boards need no cables."""
    cubes, edge, lanes = 64, 4, CHIP_PORTS // 6
    optical = cubes * 6 * edge**2 * lanes
    inside, on_boards = 3 * edge**2 * (edge - 1), edge**3
    return Design(
        "TPUv4",
        chips=cubes * edge**3,
        transceivers=optical,
        global_ports=8 * lanes / round((cubes * edge**3) ** (1 / 3)),
        circuit_switches=optical // CIRCUIT_RADIX,
        copper_cables=cubes * (inside - on_boards) * lanes,
    )


def paper_designs() -> list[tuple[Design, float]]:
    """Each with the cost that the paper gives."""
    return [
        (fat_tree("2-tier fat-tree", 2048, tiers=2), 415.9e6),
        (fat_tree("1:3 tapered fat-tree", 3072, tiers=2, taper=3), 395.7e6),
        (fat_tree("4-tier fat-tree", 196_608, tiers=4), 83_718e6),
        (railx("RailX, m = 4", RailXSettings(mesh=4, ports=9)), 751.1e6),
        (railx("RailX, m = 7", RailXSettings(mesh=7, ports=9)), 1314.4e6),
        (tpu_v4(), 185.7e6),
    ]


def cost_rows(prices: Prices, own: RailXSettings | None = None) -> list[dict[str, Any]]:
    """Costs per bandwidth are relative to the 2-tier fat-tree's."""
    designs: list[tuple[Design, float | None]] = [*paper_designs()]
    if own:
        designs.append((railx(f"RailX, m = {own.mesh}, n = {own.ports}, R = {own.radix}", own), None))
    reference = designs[0][0]
    per_port = reference.cost_usd(prices) / reference.chips / CHIP_PORTS
    return [
        {
            "name": design.name,
            "chips": design.chips,
            "switches": design.packet_switches + design.circuit_switches,
            "transceivers": design.transceivers,
            "copper_cables": design.copper_cables,
            "cost_usd": design.cost_usd(prices),
            "paper_cost_usd": paper_usd,
            "cost_per_injection": design.cost_usd(prices) / design.chips / design.injection_ports / per_port,
            "cost_per_global": design.cost_usd(prices) / design.chips / design.global_ports / per_port,
        }
        for design, paper_usd in designs
    ]
