"""Eight ranks on four nodes that train for 30 steps, and then meet whatever a test tells."""

import numpy as np
import polars as pl

from laggard.pipeline import Pipeline
from tests.detectors.toy import SECOND, Outcome, batches

RANKS = range(8)
NODES = [f"n{rank // 2 + 1}" for rank in RANKS]
STOPS_AT = 30
TIMEOUT = "RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:81] Timed out waiting 30000ms for recv"


class Story:
    """Time is in seconds since the first step. Each rank beats every second, and a step takes one."""

    def __init__(self, job="job", zero_ns=1_780_000_000 * SECOND, labels=False):
        self.job, self.zero_ns, self.labels = job, zero_ns, labels
        self.now, self.step = 0, 0
        self.clock_s = dict.fromkeys(NODES, 0)
        self.chapters = []
        self._rng = np.random.default_rng(0)

    def begin(self):
        layout = {
            "events": [self._event(rank, "started", None) | {"world_size": 8} for rank in RANKS],
            "ranks": [{"rank": rank, "node": NODES[rank], "gpu": rank % 2} for rank in RANKS],
            "groups": [{"group": "dp", "rank": rank, "kind": "dp"} for rank in RANKS],
        }
        return self._tell(**layout).train(STOPS_AT)

    def time_ns(self, node, seconds=0.0):
        return self.zero_ns + round((self.now + seconds + self.clock_s[node]) * SECOND)

    def train(self, steps):
        rows, beats = [], []
        for _ in range(steps):
            phase = ("train" if self.step else "warmup") if self.labels else None
            for rank in RANKS:
                start_ns, compute_ns = self.time_ns(NODES[rank]), round(self._rng.normal(0.8, 0.005) * SECOND)
                times = {"start_ns": start_ns, "end_ns": start_ns + SECOND, "compute_ns": compute_ns}
                rows.append({"rank": rank, "step": self.step, "phase": phase} | times)
                beats.append(self._beat(rank, waits=False, phase=phase))
            self.now, self.step = self.now + 1, self.step + 1
        return self._tell(progress=beats, steps=rows)

    def stand(self, seconds, held_by, silent=(), phase=None, agents=()):
        """The others wait for `held_by`, which is in `phase`. `agents` are the nodes that send counters."""
        beats, samples, usual = [], [], "train" if self.labels else None
        for second in range(seconds):
            for rank in set(RANKS) - set(silent):
                beats.append(self._beat(rank, rank not in held_by, (rank in held_by and phase) or usual))
            for node in agents if second % 5 == 0 else ():
                samples.append({"node": node, "gpu": 0, "time_ns": self.time_ns(node), "temperature_c": 50.0})
            self.now += 1
        return self._tell(progress=beats, gpus=samples)

    def wait(self, seconds):
        self.now += seconds
        return self

    def end(self, messages, event="crashed"):
        return self._tell(events=[self._event(rank, event, text) for rank, text in messages.items()])

    def finish(self):
        return self.end(dict.fromkeys(RANKS), "finished")

    def xids(self, rank, *codes, seconds=0):
        at = {"node": NODES[rank], "gpu": rank % 2}
        times = (self.time_ns(NODES[rank], seconds + index / 10) for index in range(len(codes)))
        return self._tell(
            gpus=[at | {"time_ns": ns, "xid": code} for ns, code in zip(times, codes, strict=True)]
        )

    def link(self, rank, states, every_s):
        """Samples that end now."""
        at = {"node": NODES[rank], "nic": str(rank % 2)}
        times = (self.time_ns(NODES[rank], (index - len(states)) * every_s) for index in range(len(states)))
        return self._tell(
            nics=[at | {"time_ns": ns, "link_up": up} for ns, up in zip(times, states, strict=True)]
        )

    def write(self, folder):
        for number, batch in enumerate(batch for chapter in self.chapters for batch in chapter):
            batch.rows.write_parquet(folder / f"{batch.table}-{number}.parquet")
        return folder

    def told(self):
        """The findings at the end of the input, and every revision before it, of a stream of the chapters."""
        pipeline, outcome, revisions = Pipeline(), Outcome(), []
        for chapter in self.chapters:
            for batch in chapter:
                pipeline.feed(batch)
            outcome.take(results := pipeline.flush())
            revisions += results.findings
        return outcome.take(pipeline.finish()), revisions

    def _beat(self, rank, waits, phase):
        counters = {"entered_seq": self.step + waits, "finished_seq": self.step, "op": "all_reduce"}
        at = {"group": "dp", "rank": rank, "time_ns": self.time_ns(NODES[rank], 0.5)}
        return at | counters | {"step": self.step, "phase": phase}

    def _event(self, rank, event, message):
        return {"rank": rank, "time_ns": self.time_ns(NODES[rank or 0]), "event": event, "message": message}

    def _tell(self, **tables):
        frames = {name: pl.DataFrame(rows, infer_schema_length=None) for name, rows in tables.items() if rows}
        self.chapters.append(batches(frames, self.job))
        return self
