"""What each kind of finding means."""

from collections.abc import Callable
from dataclasses import dataclass

from laggard.schema.findings import Finding, Kind


@dataclass(frozen=True)
class Meaning:
    title: str
    blames: bool = False
    """It can name a culprit: ranks, nodes or links."""
    stops_job: bool = False
    degrades: Callable[[Finding], bool] = lambda _: False
    """Whether an open finding makes its job `degraded`."""

    @property
    def fatal(self) -> bool:
        """The job has stopped because of a culprit."""
        return self.blames and self.stops_job


def _always(_: Finding) -> bool:
    return True


def _needs_action(finding: Finding) -> bool:
    """A bigger batch and a fabric's usual collisions are how the job runs."""
    return finding.action != "none"


KINDS: dict[Kind, Meaning] = {
    "rank_slow": Meaning("slow rank", blames=True, degrades=lambda finding: bool(finding.ranks)),
    "network_slow": Meaning("slow network", blames=True, degrades=_needs_action),
    "rank_hang": Meaning("hung rank", blames=True, stops_job=True),
    "network_hang": Meaning("hung collective", blames=True, stops_job=True),
    "rank_crash": Meaning("crashed rank", blames=True, stops_job=True),
    "stall": Meaning("stall"),
    "collective_mismatch": Meaning("mismatched collectives", stops_job=True, degrades=_always),
    "stage_imbalance": Meaning("heavy pipeline stage", degrades=_always),
    "work_imbalance": Meaning("uneven work", degrades=lambda finding: finding.cause == "workload"),
    "pauses": Meaning("pauses that move between ranks", degrades=_always),
    "job_slow": Meaning("whole job slower", degrades=_needs_action),
    "input_bound": Meaning("waiting for data", degrades=_always),
    "hardware_warning": Meaning("hardware warning"),
    "user_alarm": Meaning("alarm from your own detector"),
    "data_gap": Meaning("gap in the telemetry"),
}
