"""A server's detectors, policy and planner, driven by an emulation's clock in the same process."""

from collections.abc import Iterator
from pathlib import Path

from laggard.fabric import build_fabric
from laggard.pipeline import Pipeline
from laggard.schema.config import Config
from laggard.schema.findings import InputReport
from laggard.schema.tables import Batch
from laggard.service.context import Service
from laggard.service.freshness import FeedStatus
from laggard.service.managed.cluster import ManagedCluster
from laggard.store import Store

# A turn of the loop costs about the same however much time it covers, so turns are rarer than a server's.
_TICK_S = 30.0


def for_emulation(config: Config, bypasses: bool) -> Config:
    """It acts and restarts unless the file says otherwise. A real cluster's commands and URLs are dropped."""
    policy = config.policy
    no_command = {"command": ()}
    # A node that is bypassed has no circuit for a collective.
    tests = {"required": ("matmul",)} if bypasses and "required" not in policy.sweep.model_fields_set else {}
    allowed = policy.restart.allowed or "allowed" not in policy.restart.model_fields_set
    changes = {
        "mode": policy.mode if "mode" in policy.model_fields_set else "act",
        "scheduler": "emulator",
        "tick_s": policy.tick_s if "tick_s" in policy.model_fields_set else _TICK_S,
        "webhooks": (),
        "restart": policy.restart.model_copy(
            update={"allowed": allowed, "checkpoint_file": None, **no_command}
        ),
        "replan": policy.replan.model_copy(update={"webhook": None, **no_command}),
        "sweep": policy.sweep.model_copy(update={**no_command, **tests}),
        "repairs": tuple(repair.model_copy(update=no_command) for repair in policy.repairs),
    }
    return config.model_copy(update={"policy": policy.model_copy(update=changes)})


def managed_batches(cluster: ManagedCluster, config: Config, db: Path) -> Iterator[Batch]:
    """The telemetry, to the end of the jobs and of the sweeps and repairs."""
    config = for_emulation(config, cluster.circuits is not None)
    pipeline, rows = Pipeline(config), 0
    with Store.open(db) as store:
        service = Service(store, config, status=FeedStatus(caught_up=True), scheduler=cluster.scheduler)
        fabric = None
        seconds: float | None = config.policy.tick_s
        while seconds is not None:
            if fabric is not cluster.fabric_settings:
                service.use_fabric(build_fabric(fabric := cluster.fabric_settings))
            events = cluster.scheduler.events
            for batch in cluster.advance(seconds):
                pipeline.feed(batch)
                rows += batch.rows.height
                yield batch
            service.write(pipeline.flush())
            service.tick()
            seconds = cluster.next_round_s(config.policy.tick_s, cluster.scheduler.events != events)
        service.write(pipeline.finish())
        store.write_stream_inputs({"emulator": InputReport(rows, late_rows=pipeline.late_rows)})
