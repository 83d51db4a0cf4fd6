"""Logs of nccl-tests. Columns vary with version and test, so they come from each run's own header."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from laggard.schema.node_health import Measurement

UNNAMED = "the hosts of "
"""With the file's name, it stands for the nodes of a log that names none."""
# mpirun --tag-output, srun --label
_PREFIX = re.compile(r"^(?:\[\d+,\d+\]<std(?:out|err)>:|\s*\d+: )")
_RANK = re.compile(r"#\s+Rank\s+\d+\s.*?\bon\s+(\S+)\s+device\s+\d+\s*(?:\[[^\]]*\])?\s*(.*)")
_OUT_OF_BOUNDS = re.compile(r"#\s*Out of bounds values\s*:\s*(\d+)")
_FAILURE = re.compile(r"Test (?P<library>NCCL|CUDA) failure \S+ '(?P<text>[^']*)")
_DEATH = re.compile(
    r"NCCL WARN (NET/IB.{0,4}Got completion[^<,]{0,60})|(exited on signal \d+)|(Test timeout)"
)


@dataclass
class NcclTestRun:
    hosts: list[str] = field(default_factory=list)
    """One for each rank."""
    models: set[str] = field(default_factory=set)
    columns: list[str] = field(default_factory=list)
    size: float = 0
    kind: str = ""
    program: str = ""
    bus_gbps: float = 0
    wrong: int = 0
    finished: bool = False
    error: str = ""
    """What the run died of."""

    def add_row(self, cells: list[str]) -> None:
        # A test with no reduction leaves `redop` blank, so the timing columns are counted from the right.
        timing = self.columns[self.columns.index("time") :]
        row = list(zip(timing, map(_number, cells[-len(timing) :]), strict=False))
        bus = [value for name, value in row if name == "busbw" and value is not None]
        algorithm = [value for name, value in row if name == "algbw" and value]
        size = _number(cells[0])
        if len(cells) < len(timing) + 2 or size is None or not bus:
            return
        self.wrong += sum(int(value or 0) for name, value in row if name == "#wrong")
        if size >= self.size and algorithm:
            # Small messages measure latency, and the average over all sizes is not the peak.
            self.size, self.bus_gbps = size, round(8 * sum(bus) / len(bus), 2)
            # Old logs do not name their collective, but these two bandwidths tell all-reduce from others.
            reduces = round(sum(bus) / sum(algorithm) / (1 - 1 / len(self.hosts) if self.hosts[1:] else 1))
            self.kind = " ".join(
                [*cells[2 : -len(timing)][:2], f"x{reduces}", f"{len(self.columns)} columns"]
            )

    @property
    def scale(self) -> str:
        """The start of the `setup` of every run on as many like GPUs and nodes."""
        return (
            f"nccl-tests, {len(self.hosts)} {'/'.join(sorted(self.models))} on {len(set(self.hosts)) or 1}, "
        )

    def measurement(self, source: str) -> Measurement:
        nodes = tuple(dict.fromkeys(self.hosts)) or (f"{UNNAMED}{source}",)
        setup = f"{self.scale}{self.size:.0f} B {self.kind}"
        setup += self.program and f", {self.program}"
        error = f"{self.wrong} wrong values" if self.wrong else ""
        return Measurement("collective" if len(nodes) > 1 else "copy", setup, nodes, "", self.bus_gbps, error)


def runs(text: str) -> Iterator[NcclTestRun]:
    run = NcclTestRun()
    for raw in text.splitlines():
        line = _PREFIX.sub("", raw).strip()
        cells = line.lstrip("#").split()
        rank = _RANK.match(line) if "Rank" in line[:12] else None
        header = line.startswith("#") and cells[:1] == ["size"] and {"time", "busbw"} <= set(cells)
        named = line.startswith("# Collective test starting:")
        if (run.columns and (rank or header or named)) or (run.hosts and cells[:1] == ["nThread"]):
            yield run
            run = NcclTestRun()
        if rank:
            run.hosts.append(rank[1])
            run.models.add(rank[2])
        elif named:
            run.program = cells[-1]
        elif header:
            run.columns = cells
        elif bounds := _OUT_OF_BOUNDS.match(line):
            run.wrong, run.finished = max(run.wrong, int(bounds[1])), True
        elif failure := _FAILURE.search(line):
            run.error = run.error or f"{failure['library']}: {failure['text'].strip(' /')[:120]}"
        elif death := _DEATH.search(line):
            run.error = run.error or next(filter(None, death.groups()))
        elif run.columns and line[:1].isdigit():
            run.add_row(cells)
    if run.columns or run.hosts:
        yield run


def _number(cell: str) -> float | None:
    try:
        value = float(cell)
    except ValueError:
        return None
    return value if math.isfinite(value) else None
