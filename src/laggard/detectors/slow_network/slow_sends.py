"""Pipeline sends that slow while no group does, as when collisions already hold a ring back more."""

from dataclasses import dataclass, field, replace

import numpy as np

from laggard.detectors.context import Context
from laggard.detectors.contract import JobDetector
from laggard.detectors.slow_network.collectives import SlowCollectiveDetector
from laggard.detectors.slow_network.episode import advice_for, with_note
from laggard.detectors.slow_network.exchanges import NORMAL, SLOW, exchange_rows
from laggard.detectors.slow_network.location import locate
from laggard.detectors.slow_network.sends import SendTimes
from laggard.detectors.slow_network.tomography import Tomography
from laggard.detectors.stats.arrays import (
    MAD_TO_SIGMA,
    Floats,
    Ints,
    column_medians,
    median,
    no_floats,
    no_ints,
)
from laggard.schema.findings import Evidence, Finding
from laggard.schema.wording import counted

# More steps than a group needs, so that a fault which slows one too is reported as the group's.
_LATEST, _EARLIER = 12, 8
_SIGMAS = 6.0


@dataclass
class SlowSendDetector(JobDetector):
    keys: Ints = field(default_factory=no_ints)
    """The pairs of the open finding, as `SendTimes` names them."""
    usual_ns: Floats = field(default_factory=no_floats)
    """How much longer than their neighbours those took before."""
    key: str = ""

    def refresh(self, context: Context) -> None:
        sends, groups = context.detector(SendTimes), context.detector(SlowCollectiveDetector)
        if sends.length < _LATEST + _EARLIER:
            return
        if any(episode.place.cause != "interconnect" for episode in groups.episodes):
            context.findings.withdraw(self.key, context.now_ns)
            self.key = ""
            return
        steps, over_ns, shortest_ns = sends.in_order(context.layout)
        wire_ns = float(np.fmin(shortest_ns, groups.nic_ns_per_byte(context) * median(sends.message_bytes)))
        if self.key:
            self._resolve_if_over(context, steps, over_ns[:, np.searchsorted(sends.keys, self.keys)], wire_ns)
        elif wire_ns > 0:
            self._look(context, sends, steps, over_ns, wire_ns)

    def finish(self, context: Context) -> None:
        self.refresh(context)

    def _look(self, context: Context, sends: SendTimes, steps: Ints, over_ns: Floats, wire_ns: float) -> None:
        usual_ns = column_medians(over_ns[:_EARLIER])
        sigma_ns = MAD_TO_SIGMA * column_medians(np.abs(over_ns[:_EARLIER] - usual_ns))
        extra_ns = over_ns - usual_ns
        late = extra_ns >= np.fmax(wire_ns / 2, _SIGMAS * sigma_ns)
        slow = late[-_LATEST:].all(axis=0)
        if not slow.any():
            return
        first_step = int(steps[np.flatnonzero(~late[:, slow].any(axis=1)).max(initial=-1) + 1])
        self.keys, self.usual_ns, self.key = sends.keys[slow], usual_ns[slow], f"sends/{first_step}"
        latest_ns = column_medians(extra_ns[-_LATEST:])
        connections = sends.connections(np.where(slow, SLOW, NORMAL * (latest_ns < wire_ns / 4)))
        rows = exchange_rows(context, connections, context.findings.id_of(self.key))
        context.store("exchanges", rows)
        seen = Tomography(rows)
        found = locate(seen, seen.explain(), np.ones(rows.height, bool))
        factor = 1 + median(latest_ns[slow] / (wire_ns + usual_ns[slow]))
        subject = f"The sends of {counted(int(slow.sum()), 'pair')} of ranks"
        finding = Finding(
            kind="network_slow",
            cause=found.cause,
            devices=found.devices,
            suspects=found.suspects,
            factor=factor,
            action="watch",
            summary=with_note(f"{subject} take {factor:.2f}x longer than before.", found.note),
            evidence=Evidence(
                facts=[
                    "No group's collectives have slowed, so this costs the job little so far.",
                    *found.facts,
                ],
                advice=advice_for(found.cause, blames=False, suspects=found.suspects),
            ),
        )
        context.post(self.key, finding, first_step, context.recent.start_of(first_step))

    def _resolve_if_over(self, context: Context, steps: Ints, over_ns: Floats, wire_ns: float) -> None:
        late = np.asarray((over_ns - self.usual_ns >= wire_ns / 4).any(axis=1))
        if late[-_LATEST:].any():
            context.findings.post(self.key, replace(context.findings.open[self.key]), context.now_ns)
        else:
            context.findings.resolve(self.key, int(steps[late].max(initial=steps[0])), context.now_ns)
            self.key = ""
