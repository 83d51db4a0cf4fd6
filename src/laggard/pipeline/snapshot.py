"""A job's state as plain data, without code: JSON for the structure, with arrays and Arrow frames.

It is a zip file. All arrays and frames share one member, because a small job has a hundred tiny ones.
"""

import dataclasses
import io
import json
import zipfile
from functools import cache, lru_cache
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from laggard.pipeline.saved_classes import CLASSES
from laggard.pipeline.upgrades import FORMAT, Saved, upgrade
from laggard.schema.errors import LaggardError

_TAGS = {cls: tag for tag, cls in CLASSES.items()}
_SCALARS = {str, int, float, bool, type(None)}
# Lists of text this long are a model's trees, which are the same in every snapshot.
_LONG_TEXT = 10_000
_DAMAGE = (zipfile.BadZipFile, OSError, KeyError, TypeError, ValueError, pl.exceptions.PolarsError)


def dump(state: object) -> bytes:
    data, buffer = io.BytesIO(), io.BytesIO()
    encoded = _encode(state, data)
    document = json.dumps({"format": FORMAT, "state": encoded, "data_bytes": data.tell()})
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("state.json", document)
        # Deflate takes a second over the rings of a large job; Arrow's zstd takes a tenth of that.
        archive.writestr("data", pa.compress(data.getbuffer(), "zstd", asbytes=True), zipfile.ZIP_STORED)
    return buffer.getvalue()


def load(data: bytes) -> Any:
    try:
        return _build(read(data))
    except _DAMAGE as error:
        raise LaggardError(f"a job's saved state is damaged: {error!r}") from None


def read(saved: bytes) -> Any:
    """The stored objects in the current format, before any class is built from them."""
    with zipfile.ZipFile(io.BytesIO(saved)) as archive:
        stored = json.loads(archive.read("state.json"))
        if stored["format"] > FORMAT:
            raise LaggardError(
                f"a job's saved state has format {stored['format']}; upgrade Laggard to read it"
            )
        size = stored.get("data_bytes")
        data = pa.decompress(archive.read("data"), size, "zstd", asbytes=True) if size else b""
        state = _decode(stored["state"], archive, data)
    upgrade(state, stored["format"])
    return state


def _encode(value: Any, data: io.BytesIO) -> Any:
    kind: Any = type(value)
    if kind in _SCALARS:
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        return {"array": _append(data, value.tobytes()), "dtype": value.dtype.str, "shape": value.shape}
    if isinstance(value, pl.DataFrame):
        return {"frame": _append(data, value.write_ipc_stream(None).getvalue())}
    if dataclasses.is_dataclass(value):
        fields = {name: _encode(getattr(value, name), data) for name in _saved_fields(kind)}
        return {"class": _TAGS[kind], "fields": fields}
    if isinstance(value, dict):
        keys, items = _encode_each(list(value), data), _encode_each(list(value.values()), data)
        return {"items": list(zip(keys, items, strict=True))}
    if not isinstance(value, list):
        return value
    if set(map(type, value)) == {str} and sum(map(len, value)) >= _LONG_TEXT:
        size, packed = _compressed_json(tuple(value))
        return {"json": _append(data, packed), "bytes": size}
    return _encode_each(value, data)


def _encode_each(values: list[Any], data: io.BytesIO) -> list[Any]:
    return values if _SCALARS.issuperset(map(type, values)) else [_encode(item, data) for item in values]


@cache
def _saved_fields(kind: Any) -> list[str]:
    """Fields left out of the constructor are caches."""
    return [field.name for field in dataclasses.fields(kind) if field.init]


@lru_cache(maxsize=8)
def _compressed_json(texts: tuple[str, ...]) -> tuple[int, bytes]:
    text = json.dumps(texts).encode()
    return len(text), pa.compress(text, "zstd", asbytes=True)


def _append(data: io.BytesIO, part: bytes) -> tuple[int, int]:
    start = data.tell()
    return start, start + data.write(part)


def _decode(value: Any, archive: zipfile.ZipFile, data: bytes) -> Any:
    """In format 1, an array or a frame names an Arrow file in the archive, and not a range of `data`."""
    if isinstance(value, list):
        return [_decode(item, archive, data) for item in value]
    if not isinstance(value, dict):
        return value
    if "frame" in value:
        if isinstance(place := value["frame"], str):
            return pl.read_ipc(archive.read(place))
        return pl.read_ipc_stream(data[slice(*place)])
    if "array" in value:
        if isinstance(place := value["array"], str):
            raw = pl.read_ipc(archive.read(place))["bytes"].to_numpy().tobytes()
        else:
            raw = data[slice(*place)]
        return np.frombuffer(raw, value["dtype"]).reshape(value["shape"]).copy()
    if "json" in value:
        return json.loads(pa.decompress(data[slice(*value["json"])], value["bytes"], "zstd", asbytes=True))
    if "items" in value:
        return {key: _decode(item, archive, data) for key, item in value["items"]}
    fields = {name: _decode(item, archive, data) for name, item in value["fields"].items()}
    return Saved(value["class"], fields)


def _build(value: Any) -> Any:
    if isinstance(value, Saved):
        return CLASSES[value.tag](**_build(value.fields))
    if isinstance(value, dict):
        return {key: _build(item) for key, item in value.items()}
    return [_build(item) for item in value] if isinstance(value, list) else value
