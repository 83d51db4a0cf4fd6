"""Clos and RailX fabrics, routes over them, collectives as flows, and the rate solver."""

from laggard.fabric.build import build_clos, build_railx
from laggard.fabric.clos import Clos
from laggard.fabric.listings import build_listed
from laggard.fabric.network import FIRST_SOURCE_PORT, Fabric, Routes
from laggard.fabric.railx import RailX
from laggard.fabric.settings import ClosSettings, FabricSettings, ListedSettings, RailXSettings
from laggard.fabric.solver import finish_times, max_min_rates

__all__ = [
    "FIRST_SOURCE_PORT",
    "ClosSettings",
    "Fabric",
    "FabricSettings",
    "RailXSettings",
    "Routes",
    "build_fabric",
    "finish_times",
    "max_min_rates",
]


def build_fabric(settings: FabricSettings) -> Clos | RailX:
    if isinstance(settings, ListedSettings):
        return build_listed(settings)
    return build_clos(settings) if isinstance(settings, ClosSettings) else build_railx(settings)
