"""The output of `nvidia-smi --query-gpu=... --format=csv`, once or in a loop."""

import re
from collections.abc import Iterable

import polars as pl

from laggard.files.input_file import InputFile
from laggard.files.tables import read_csv
from laggard.ingest.merge.sink import RowSink
from laggard.ingest.readers import Reader
from laggard.ingest.readers.common.node_names import node_in_path, pci_slot
from laggard.ingest.readers.common.timestamps import dated_ns, note_zone
from laggard.schema.coercion import coerce
from laggard.schema.errors import LaggardError
from laggard.schema.tables import TABLES
from laggard.schema.validation import Problem, column_name

_READINGS = {
    "temperature.gpu": "temperature_c",
    "clocks.current.sm": "sm_clock_mhz",
    "clocks.sm": "sm_clock_mhz",
    "power.draw.instant": "power_w",
    "power.draw.average": "power_w",
    "power.draw": "power_w",
    "utilization.gpu": "utilization",
    "clocks_throttle_reasons.active": "throttle_reasons",
    "clocks_event_reasons.active": "throttle_reasons",
    "ecc.errors.uncorrected.volatile.total": "ecc_errors",
}
_FIELDS = {"timestamp": "time", "index": "gpu", "pci.bus_id": "bus", "uuid": "uuid", **_READINGS}
_TITLE_LINES = 20


def parse_query(
    chunks: Iterable[str], node: str, time_ns: int = 0
) -> tuple[pl.DataFrame, list[tuple[Problem, int]]]:
    """`gpus` rows with `pci_slot`, and the unreadable lines. `time_ns` stands in for `timestamp`."""
    pieces = list(read_csv(chunks, _header, "such as temperature.gpu", pad=False))
    text = pl.concat(piece.rows for piece in pieces).select(pl.all().fill_null("").str.strip_chars())
    rows = pl.DataFrame(
        [_gpu_index(text), *(_reading(text[c]) for c in text.columns if c in _READINGS.values())]
    )
    if "time" in text:
        times = pl.Series([dated_ns(cell) for cell in text["time"]], dtype=pl.Int64)
    else:
        # Samples without a time are set a nanosecond apart, so that they are not dropped as duplicates.
        times = rows.select(pl.int_range(pl.len()).over("gpu") + time_ns).to_series()
    slots = pl.Series(
        [pci_slot(bus) for bus in text["bus"]] if "bus" in text else [""] * text.height, dtype=pl.String
    )
    rows = TABLES["gpus"].frame(rows.with_columns(node=pl.lit(node), time_ns=times))
    return rows.with_columns(pci_slot=slots), [line for piece in pieces for line in piece.unreadable]


def _header(cells: list[str]) -> list[str] | None:
    """The command line, which may stand above the header, lists the fields too."""
    fields = [column_name(cell.partition("[")[0]) for cell in cells]
    if not _READINGS.keys() & fields or re.search(r"--query|[{}]", "".join(cells)):
        return None
    place = {column: fields.index(field) for field, column in _FIELDS.items() if field in fields}
    names = {index: column for column, index in place.items()}
    return [names.get(index, "") for index in range(len(cells))]


def _gpu_index(text: pl.DataFrame) -> pl.Series:
    """nvidia-smi lists GPUs in the order of their index."""
    if "gpu" in text.columns:
        return coerce(text["gpu"], pl.Int64())[0]
    identity = next((text[name] for name in ("bus", "uuid") if name in text.columns), None)
    if identity is None:
        raise LaggardError("its rows do not say which GPU they are of; add `index` to --query-gpu")
    order = {name: index for index, name in enumerate(identity.unique(maintain_order=True))}
    return pl.Series("gpu", [order[name] for name in identity], pl.Int64)


def _reading(cells: pl.Series) -> pl.Series:
    """Units are dropped. `N/A` and anything in brackets is no value."""
    values = coerce(cells.str.replace(r"\s*(%|W|MHz|C)$", ""), TABLES["gpus"].columns[cells.name])[0]
    return values / 100 if cells.name == "utilization" else values


def _recognises(source: InputFile) -> bool:
    top = source.head_text[: 16 * 1024].lower()
    return any(name in top for name in _READINGS) and any(
        _header(re.split("[,;\t|]", line)) for line in top.split("\n")[:_TITLE_LINES]
    )


def _read(sources: list[InputFile], out: RowSink) -> None:
    nodes = out.nodes()

    def parse(source: InputFile) -> tuple[pl.DataFrame, list[tuple[Problem, int]]]:
        if (node := node_in_path(source, nodes)) is None:
            out.note("nvidia-smi does not say which node it ran on; name each file after its node.")
        return parse_query(source.chunks(), node or source.path.name.partition(".")[0])

    for source, (rows, unreadable) in out.each(sources, parse):
        for problem, number in unreadable:
            out.complain(problem, f"{source.path}, line {number}")
        out.learn_gpus(rows)
        out.emit(source, "gpus", rows)
        if (rows["time_ns"] < rows.height).any():
            out.note("Add `timestamp` to nvidia-smi's --query-gpu, so that its samples can be tied to steps.")
        else:
            note_zone(out)
        if rows["throttle_reasons"].is_null().all():
            out.note("Add `clocks_event_reasons.active` to nvidia-smi's --query-gpu to see throttling.")


READER = Reader(_recognises, _read, turn=3)
