"""Kubernetes, through `kubectl`: a cordon, a taint, and annotations for the owner and the reason."""

import json
import re
from collections.abc import Sequence
from typing import Any

from laggard.health.schedulers.base import OWNER, CommandLineScheduler, SchedulerError
from laggard.schema.node_health import Machine

TAINT = f"{OWNER}/quarantined"
_OWNER_KEY, _REASON_KEY = f"{OWNER}/owner", f"{OWNER}/reason"
_LIVE_PODS = "--field-selector=status.phase!=Succeeded,status.phase!=Failed"
# The first of these labels that a node has names its pool. With no pools, the GPU's model does.
_POOL_LABELS = (
    "cloud.google.com/gke-nodepool",
    "eks.amazonaws.com/nodegroup",
    "kubernetes.azure.com/agentpool",
    "karpenter.sh/nodepool",
    "nvidia.com/gpu.product",
)


class Kubernetes(CommandLineScheduler):
    def __init__(self, command: Sequence[str]) -> None:
        super().__init__(command)
        self._nodes: dict[str, Any] = {}

    def machines(self) -> dict[str, Machine]:
        self._nodes = {node["metadata"]["name"]: node for node in self._list("nodes")}
        pods = self._list("pods", "--all-namespaces", _LIVE_PODS)
        busy = {pod["spec"].get("nodeName") for pod in pods if _uses_gpus(pod["spec"])}
        by_plugin = {
            name for name, node in self._nodes.items() if _names_a_gpu(node["status"].get("capacity"))
        }
        has_gpus = by_plugin | self._with_dra_gpus()
        return {
            name: _machine(node, name not in busy, name in has_gpus) for name, node in self._nodes.items()
        }

    def _with_dra_gpus(self) -> set[str]:
        """With Dynamic Resource Allocation, a node's GPUs are in resource slices and not in its capacity."""
        try:
            slices = [one["spec"] for one in self._list("resourceslices")]
        except SchedulerError as error:
            # A cluster may have no such API, and an account may have no right to it.
            if re.search(r"doesn't have a resource type|could not find the requested|forbidden", str(error)):
                return set()
            raise
        return {one.get("nodeName") for one in slices if "gpu" in one["driver"] and one.get("devices")}

    def _drain(self, name: str, reason: str) -> None:
        taint = {"key": TAINT, "value": "true", "effect": "NoSchedule"}
        self._patch(name, {_OWNER_KEY: OWNER, _REASON_KEY: reason}, [taint])

    def _resume(self, name: str, machine: Machine) -> None:
        # `kubectl uncordon` leaves the taint, which would keep the node idle for ever.
        if _OWNER_KEY in self._nodes[name]["metadata"].get("annotations", {}):
            self._patch(name, {_OWNER_KEY: None, _REASON_KEY: None}, [])

    def _patch(self, name: str, annotations: dict[str, str | None], our_taints: list[dict[str, str]]) -> None:
        node = self._nodes[name]
        taints = [taint for taint in node["spec"].get("taints", []) if taint["key"] != TAINT]
        patch = {
            # With the version, the server refuses the patch if the node has changed since it was read.
            "metadata": {"resourceVersion": node["metadata"]["resourceVersion"], "annotations": annotations},
            "spec": {"unschedulable": bool(our_taints), "taints": taints + our_taints},
        }
        self._run("patch", "--type=merge", f"--patch={json.dumps(patch)}", "--", "node", name)

    def _list(self, kind: str, *options: str) -> list[Any]:
        try:
            return list(json.loads(self._run("get", kind, *options, "--output=json"))["items"])
        except (ValueError, KeyError, TypeError):
            raise SchedulerError(f"kubectl get {kind}: the answer is not a list in JSON") from None


def _machine(node: dict[str, Any], free: bool, has_gpus: bool) -> Machine:
    annotations, labels = (node["metadata"].get(part, {}) for part in ("annotations", "labels"))
    conditions = node["status"].get("conditions", [])
    idle = free and all(one["status"] == "True" for one in conditions if one["type"] == "Ready")
    pools = frozenset([labels[key] for key in _POOL_LABELS if key in labels][:1])
    if not node["spec"].get("unschedulable"):
        return Machine(idle, "none", "", has_gpus, pools)
    if annotations.get(_OWNER_KEY) == OWNER:
        return Machine(idle, "ours", annotations.get(_REASON_KEY, ""), has_gpus, pools)
    return Machine(idle, "theirs", "cordoned", has_gpus, pools)


def _uses_gpus(pod: dict[str, Any]) -> bool:
    limits = (container.get("resources", {}).get("limits") for container in pod["containers"])
    return bool(pod.get("resourceClaims")) or any(map(_names_a_gpu, limits))


def _names_a_gpu(resources: dict[str, str] | None) -> bool:
    return any(
        ("gpu" in name or "/mig-" in name) and amount != "0" for name, amount in (resources or {}).items()
    )
