"""An emulated cluster: jobs, faults and noise on a fabric, with telemetry and its ground truth."""

from laggard.sim.emulation import Emulation
from laggard.sim.scenario import FaultSpec, Scenario, built_in_scenarios, load_scenario

__all__ = ["Emulation", "FaultSpec", "Scenario", "built_in_scenarios", "load_scenario"]
