"""What the counters, the stacks and the job's last words say about the ranks behind a hang or a crash."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from laggard.detectors.context import Context
from laggard.detectors.failures.heartbeats import Standstill
from laggard.detectors.hardware.events import DeviceEvent, worst_by_device
from laggard.detectors.hardware.monitor import HardwareMonitor
from laggard.detectors.signals.layout import Layout, gpu_name
from laggard.detectors.stacks.difference import StackDifference
from laggard.detectors.stacks.monitor import StackMonitor
from laggard.schema import xids
from laggard.schema.attribution import Observations, Symptom
from laggard.schema.findings import Cause, timestamp

_MINUTE_NS = 60 * 10**9
# An Xid can precede the stop that it causes by a few steps.
_XID_BEFORE_NS = 10 * _MINUTE_NS
# A program's Xid ends its process at once, so an earlier one is another program's.
_OWN_XID_BEFORE_NS = _MINUTE_NS // 2
# A log or a dump is dated by its timeout, which is 10 or 30 minutes after the stop.
_XID_BEFORE_TIMEOUT_NS = _XID_AFTER_NS = 60 * _MINUTE_NS
# A node's last samples and last heartbeats are this far apart at most, if they stopped together.
_LAST_WORDS_NS = 3 * 10**9
# A dead node is not left waiting for a sample that comes less often than this.
_SLOWEST_AGENT_NS = 2 * _MINUTE_NS


@dataclass(frozen=True)
class HardwareFault:
    cause: Cause
    device: str
    text: str


@dataclass
class Signs:
    context: Context
    hardware: HardwareMonitor
    """With the samples of the step that is still open."""
    stop: Standstill | None
    last_seen: pl.DataFrame
    """`rank`, and on its own clock when it last `moved_ns` and was last `heard_ns`."""
    ended: set[int]
    """The ranks that said that they ended."""
    transfers: pl.DataFrame
    """Of the step that does not end."""
    connections: pl.DataFrame
    """`src_rank`, `dst_rank` and the usual `bytes` of a step."""
    undated: bool = True
    """Whether an Xid or a dead link of unknown age counts, if no step has finished since it was seen."""

    @property
    def layout(self) -> Layout:
        return self.context.layout

    def observations(self, symptom: Symptom, ranks: list[int]) -> Observations:
        """For ranks of one node."""
        fault, xid = self.fault_of(ranks), self._worst_xid(ranks)
        severity = xids.severity(xid.xid) if xid else "none"
        xid_text = f"{xids.name(xid.xid)} on {xid.device}" if xid else ""
        gone = list(filter(self.is_gone, self.layout.nodes_of(ranks)))
        return Observations(
            symptom=symptom,
            hardware_error=f"{fault.text} on {fault.device}" if fault and fault.cause == "gpu" else "",
            bad_link=f"{fault.device}, {fault.text}" if fault and fault.cause == "nic" else "",
            node_silent=bool(gone),
            agent_silent=any(map(self._agent_interval_ns, gone)),
            ambiguous_error=xid_text if severity == "unlisted" else "",
            own_error=f"{xid_text}, which programs cause" if severity == "application" else "",
        )

    def stacks(self, ranks: list[int]) -> StackDifference:
        return self.context.detector(StackMonitor).stuck(self.context, ranks) or StackDifference()

    def fault_of(self, ranks: list[int]) -> HardwareFault | None:
        """What the ranks' own GPUs and NICs reported when the job stopped."""
        xid = self._worst_xid(ranks)
        if xid and xids.severity(xid.xid) == "fatal":
            return HardwareFault("gpu", xid.device, xids.name(xid.xid))
        if erring := self._gpus_among(ranks, self._ecc_rising):
            return HardwareFault("gpu", erring[0], "ECC errors rising")
        for nic in map(self.layout.nic_name, ranks if self.bad_links else []):
            if nic in self.bad_links:
                return HardwareFault("nic", nic, self.bad_links[nic])
        return None

    @property
    def shows_a_fault(self) -> bool:
        """Some node of the job is gone, or has a fatal Xid or a bad link."""
        fatal = any(xids.severity(event.xid) == "fatal" for event in self._xids.values())
        lost = self.layout.nodes_of(self.stop.lost) if self.stop else []
        return fatal or bool(self.bad_links) or any(map(self.is_gone, lost))

    def ranks_of_faulty_node(self) -> list[int]:
        """The ranks whose own hardware reported a fault, if they are all on one node."""
        nodes = {event.node for event in self._xids.values() if xids.severity(event.xid) == "fatal"}
        ranks = self.layout.ranks_on.get(nodes.pop(), []) if len(nodes) == 1 else []
        return [rank for rank in ranks if self.fault_of([rank])]

    def has_application_xid(self, rank: int) -> bool:
        xid = self._worst_xid([rank])
        return xid is not None and xids.severity(xid.xid) == "application"

    @cached_property
    def bad_links(self) -> dict[str, str]:
        return self.hardware.failed_links(self.context.step, self.undated)

    def all_ranks_lost(self, node: str) -> bool:
        """They fell silent when the job stopped, and none of them said that it ended."""
        ranks = self.layout.ranks_on[node]
        return self.stop is not None and self.stop.lost.issuperset(ranks) and self.ended.isdisjoint(ranks)

    def agent_reports(self, node: str) -> bool:
        """Counters have come from the node since its ranks were last heard, and are still coming."""
        sampled = self.hardware.last_sample(node)
        if sampled is None or self.stop is None:
            return False
        (sampled_ns, interval_ns), (moved_ns, heard_ns) = sampled, self._times_on(node)
        # Heartbeats may be several seconds apart, so a dead node's last sample can follow its last beat.
        later_ns = max(heard_ns + _LAST_WORDS_NS, moved_ns + self.stop.length_ns / 2 - interval_ns)
        return sampled_ns > later_ns

    def is_gone(self, node: str) -> bool:
        """One silent process may only be paused, so it takes two: two ranks, or a rank and the agent."""
        if not (self.stop and self.all_ranks_lost(node)) or self.agent_reports(node):
            return False
        if interval_ns := self._agent_interval_ns(node):
            return self.stop.length_ns > interval_ns + 2 * _LAST_WORDS_NS
        return len(self.layout.ranks_on[node]) > 1

    def _agent_interval_ns(self, node: str) -> int:
        """The time between the node's samples, or 0 if they were not coming when its ranks fell silent."""
        sampled_ns, interval_ns = self.hardware.last_sample(node) or (0, 0)
        _, heard_ns = self._times_on(node)
        was_running = sampled_ns + 2 * interval_ns + _LAST_WORDS_NS >= heard_ns
        return interval_ns if was_running and interval_ns <= _SLOWEST_AGENT_NS else 0

    def _worst_xid(self, ranks: list[int]) -> DeviceEvent | None:
        events = {self._xids[name].xid: self._xids[name] for name in self._gpus_among(ranks, set(self._xids))}
        return events.get(xids.worst(events) or 0)

    def _gpus_among(self, ranks: list[int], devices: set[str]) -> list[str]:
        """Where a rank's GPU or an event's GPU is unknown, the node has to do."""
        if not devices:
            return []
        layout = self.layout
        own = {*layout.gpu_names(ranks), *(gpu_name(node, None) for node in layout.nodes_of(ranks))}
        vague = {layout.nodes[rank] for rank in ranks if layout.gpus[rank] is None}
        return sorted(name for name in devices if name in own or name.rsplit("/", 1)[0] in vague)

    @cached_property
    def _ecc_rising(self) -> set[str]:
        # Counters are sampled every half minute, so an error just before the stop may be in a closed step.
        return set(self.hardware.ecc_rising(self.context.step))

    @cached_property
    def _xids(self) -> dict[str, DeviceEvent]:
        return worst_by_device(filter(self._is_from_the_stop, self.hardware.gpus.events))

    def _is_from_the_stop(self, event: DeviceEvent) -> bool:
        moved_ns, heard_ns = self._times_on(event.node)
        if event.time_ns is None and not self.undated:
            return False
        if event.time_ns is None or timestamp(moved_ns) is None:
            return event.step >= self.context.step
        dated_by_timeout = self.stop is not None and self.stop.length_ns == 0
        before_ns = _XID_BEFORE_TIMEOUT_NS if dated_by_timeout else _XID_BEFORE_NS
        if self.stop and self.stop.length_ns and xids.severity(event.xid) == "application":
            before_ns = _OWN_XID_BEFORE_NS
        return moved_ns - before_ns <= event.time_ns <= heard_ns + _XID_AFTER_NS

    def _times_on(self, node: str) -> tuple[int, int]:
        """When its ranks last moved and were last heard. A node that never spoke gets the job's times."""
        own = self.last_seen.filter(pl.col("rank").is_in(self.layout.ranks_on.get(node, [])))
        if own.height:
            return int(own["moved_ns"].to_numpy().min()), int(own["heard_ns"].to_numpy().max())
        if self.last_seen.is_empty():
            return 0, 0
        moved_ns, heard_ns = (int(np.median(self.last_seen[name])) for name in ("moved_ns", "heard_ns"))
        return moved_ns, heard_ns
