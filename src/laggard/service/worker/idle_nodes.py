"""Fatal Xids on nodes that run no job, whose samples reach no job's detectors."""

import polars as pl

from laggard.pipeline import Model, Pipeline
from laggard.schema import xids
from laggard.schema.config import Config
from laggard.schema.findings import Finding
from laggard.schema.tables import Batch
from laggard.store.health import IDLE_NODE_MODEL

# A gauge that goes on showing its code within this time reports one failure.
_SAME_XID_NS = 600 * 10**9


class IdleNodes:
    def __init__(self, config: Config, model: Model | None) -> None:
        self._config, self._model = config, model
        self._last_ns: dict[tuple[str, int | None, int], int] = {}

    def note(self, gpus: pl.DataFrame) -> pl.DataFrame:
        """Returns the new fatal Xids. It needs jobs' samples too, as a gauge keeps its code when they end."""
        new = []
        coded = gpus.filter(pl.col("xid") > 0).sort("time_ns").select("node", "gpu", "xid", "time_ns")
        for node, gpu, xid, time_ns in coded.iter_rows():
            if xids.severity(xid) == "fatal":
                if time_ns - self._last_ns.get((node, gpu, xid), 0) > _SAME_XID_NS:
                    new.append((node, gpu, xid, time_ns))
                self._last_ns[node, gpu, xid] = time_ns
        return pl.DataFrame(new, coded.schema, orient="row")

    def findings(self, gpus: pl.DataFrame) -> list[Finding]:
        new = self.note(gpus)
        if new.is_empty():
            return []
        pipeline = Pipeline(self._config, self._model)
        pipeline.feed(Batch.of("gpus", new))
        findings = pipeline.finish().findings
        for finding in findings:
            finding.model = IDLE_NODE_MODEL
        return findings
