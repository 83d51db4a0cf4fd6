"""Clos and RailX fabrics, routes over them, collectives as flows, and the rate solver."""

from laggard.fabric.build import build_fabric
from laggard.fabric.network import FIRST_SOURCE_PORT, Fabric, Routes
from laggard.fabric.settings import ClosSettings, FabricSettings, RailXSettings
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
