"""dcgm-exporter's Prometheus text: one scrape, or several one after another."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, lru_cache

import polars as pl
from prometheus_client.parser import text_string_to_metric_families

from laggard.files.input_file import InputFile
from laggard.ingest.merge.sink import RUN_ROWS, RowSink
from laggard.ingest.readers import Claim, Reader
from laggard.ingest.readers.common.node_names import known_spelling, node_in_path, pci_slot
from laggard.schema.errors import LaggardError
from laggard.schema.tables import TABLES

_COLUMN_OF = {
    "SM_CLOCK": "sm_clock_mhz",
    "GPU_TEMP": "temperature_c",
    "GPU_TEMP_CELSIUS": "temperature_c",
    "POWER_USAGE": "power_w",
    "BOARD_POWER_WATTS": "power_w",
    "GPU_UTIL": "utilization",
    "XID_ERRORS": "xid",
    "XID_ERROR": "xid",
    "CLOCKS_EVENT_REASONS": "throttle_reasons",
    "CLOCK_THROTTLE_REASONS": "throttle_reasons",
    "ECC_DBE_VOL_TOTAL": "ecc_errors",
}
_NO_VALUE_FROM = 0x7FFFFFF0


@dataclass
class _Sample:
    labels: dict[str, str]
    time_ns: int | None
    values: dict[str, float | None] = field(default_factory=dict)


def parse_scrape(lines: Iterable[str], node: str | None = None, time_ns: int = 0) -> pl.DataFrame:
    """`gpus` rows, and `pci_slot`. `node` and `time_ns` stand in where the text has none."""
    return _frame(list(_samples(lines)), node, time_ns)


def _samples(lines: Iterable[str]) -> Iterator[_Sample]:
    """A GPU's sample ends when one of its fields comes again, or the time changes."""
    current: dict[tuple[str, str, int | None], _Sample] = {}
    for line in lines:
        series, _, rest = line.rpartition("}")
        if "DCGM_FI_DEV_" not in series or not (found := _series(series)) or not (numbers := rest.split()):
            continue
        column, labels = found
        timed = len(numbers) == 2 and numbers[1].isdecimal() and float(numbers[1]) < 1 << 43
        time_ns = int(numbers[-1]) * 10**6 if timed else None
        key = labels.get("hostname", ""), labels["gpu"], time_ns
        if key in current and column in current[key].values and time_ns is None:
            yield current.pop(key)
        current.setdefault(key, _Sample(labels, time_ns)).values[column] = _number(numbers[0], column)
    yield from current.values()


@lru_cache(maxsize=1 << 17)
def _series(text: str) -> tuple[str, dict[str, str]] | None:
    """The column and labels of `NAME{LABELS`. Every scrape repeats these, and the parser is slow."""
    if not (column := _COLUMN_OF.get(text.partition("{")[0].strip().removeprefix("DCGM_FI_DEV_"))):
        return None
    try:
        (family,) = text_string_to_metric_families(text + "} 0")
    except (ValueError, IndexError):
        return None
    labels = {name.lower(): value for name, value in family.samples[0].labels.items()}
    return (column, labels) if re.fullmatch(r"\d{1,4}", labels.get("gpu", ""), re.ASCII) else None


def _number(text: str, column: str) -> float | None:
    try:
        value = float(text)
    except ValueError:
        return None
    if not 0 <= value < _NO_VALUE_FROM:
        return None
    return value / 100 if column == "utilization" else value


def _frame(samples: list[_Sample], node: str | None, time_ns: int) -> pl.DataFrame:
    readings = {
        column: pl.Series([sample.values.get(column) for sample in samples], dtype=pl.Float64)
        for column in _COLUMN_OF.values()
    }
    rows = {
        "node": [sample.labels.get("hostname") or node for sample in samples],
        "gpu": [int(sample.labels["gpu"]) for sample in samples],
        "time_ns": [time_ns if sample.time_ns is None else sample.time_ns for sample in samples],
    }
    slots = [pci_slot(sample.labels.get("pci_bus_id", "")) for sample in samples]
    return TABLES["gpus"].frame(rows | readings).with_columns(pci_slot=pl.Series(slots, dtype=pl.String))


def _read(sources: list[InputFile], out: RowSink) -> None:
    nodes = out.nodes()
    spelling = cache(lambda host: known_spelling(host, nodes))

    def parse(source: InputFile) -> pl.DataFrame:
        rows = parse_scrape(source.lines(), node_in_path(source, nodes) or source.path.stem)
        if rows.is_empty():
            raise LaggardError(
                "it has none of the DCGM fields that Laggard reads, such as DCGM_FI_DEV_GPU_TEMP"
            )
        return rows.with_columns(pl.col("node").replace({n: spelling(n) for n in rows["node"].unique()}))

    if not (scrapes := [rows for _, rows in out.each(sources, parse)]):
        return
    gpu = "node", "gpu"
    rows = pl.concat(scrapes).sort("time_ns", maintain_order=True)
    if (rows["time_ns"] == 0).any():
        out.note(
            "A dcgm-exporter scrape has no time, so it cannot be tied to a step; `laggard agent` adds one."
        )
    # Scrapes without a time are set a nanosecond apart, so that they are not dropped as duplicates.
    distinct_ns = pl.when(pl.col("time_ns") == 0).then(pl.int_range(pl.len()).over(gpu)).otherwise("time_ns")
    # The Xid gauge keeps its code long after the error. Only a change is an event.
    unchanged = (pl.col("xid") > 0) & (pl.col("xid") == pl.col("xid").forward_fill().shift().over(gpu))
    rows = rows.with_columns(time_ns=distinct_ns, xid=pl.when(unchanged).then(None).otherwise("xid"))
    out.learn_gpus(rows)
    for part in rows.iter_slices(RUN_ROWS):
        out.emit(sources[0], "gpus", part)
    if rows["throttle_reasons"].is_null().all():
        out.note(
            "dcgm-exporter gave no throttle reasons; add DCGM_FI_DEV_CLOCKS_EVENT_REASONS to its counters."
        )


READER = Reader(
    lambda source: (
        source.holds("# TYPE DCGM_FI_", "\nDCGM_FI_DEV_") or source.head_text.startswith("DCGM_FI_")
    ),
    _read,
    Claim.LINES,
    turn=3,
)
