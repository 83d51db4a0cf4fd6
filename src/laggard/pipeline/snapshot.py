"""A job's state as plain data, without code: JSON for the structure, with arrays and Arrow frames."""

import dataclasses
import io
import json
import zipfile
from typing import Any

import numpy as np
import polars as pl

from laggard.pipeline.saved_classes import CLASSES
from laggard.pipeline.upgrades import FORMAT, Saved, upgrade
from laggard.schema.errors import LaggardError

_TAGS = {cls: tag for tag, cls in CLASSES.items()}


def dump(state: object) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("state.json", json.dumps({"format": FORMAT, "state": _encode(state, archive)}))
    return buffer.getvalue()


def load(data: bytes) -> Any:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            stored = json.loads(archive.read("state.json"))
            if stored["format"] > FORMAT:
                raise LaggardError(
                    f"a job's saved state has format {stored['format']}; upgrade Laggard to read it"
                )
            state = _decode(stored["state"], archive)
        upgrade(state, stored["format"])
        return _build(state)
    except (zipfile.BadZipFile, KeyError, TypeError, ValueError, pl.exceptions.PolarsError) as error:
        raise LaggardError(f"a job's saved state is damaged: {error!r}") from None


def _encode(value: Any, archive: zipfile.ZipFile) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray | pl.DataFrame):
        name, buffer = str(len(archive.filelist)), io.BytesIO()
        if isinstance(value, pl.DataFrame):
            value.write_ipc(buffer, compression="zstd")
            archive.writestr(name, buffer.getvalue(), zipfile.ZIP_STORED)
            return {"frame": name}
        # Deflate takes a second over the rings of a large job; Arrow's zstd takes a tenth of that.
        pl.DataFrame({"bytes": np.frombuffer(value.tobytes(), np.uint8)}).write_ipc(
            buffer, compression="zstd"
        )
        archive.writestr(name, buffer.getvalue(), zipfile.ZIP_STORED)
        return {"array": name, "dtype": value.dtype.str, "shape": value.shape}
    if dataclasses.is_dataclass(value):
        # Fields left out of the constructor are caches.
        kept = (field.name for field in dataclasses.fields(value) if field.init)
        return {
            "class": _TAGS[type(value)],
            "fields": {name: _encode(getattr(value, name), archive) for name in kept},
        }
    if isinstance(value, dict):
        return {"items": [[_encode(key, archive), _encode(item, archive)] for key, item in value.items()]}
    return [_encode(item, archive) for item in value] if isinstance(value, list) else value


def _decode(value: Any, archive: zipfile.ZipFile) -> Any:
    if isinstance(value, list):
        return [_decode(item, archive) for item in value]
    if not isinstance(value, dict):
        return value
    if "frame" in value:
        return pl.read_ipc(archive.read(value["frame"]))
    if "array" in value:
        raw = pl.read_ipc(archive.read(value["array"]))["bytes"].to_numpy().tobytes()
        return np.frombuffer(raw, value["dtype"]).reshape(value["shape"]).copy()
    if "items" in value:
        return {key: _decode(item, archive) for key, item in value["items"]}
    return Saved(value["class"], {name: _decode(item, archive) for name, item in value["fields"].items()})


def _build(value: Any) -> Any:
    if isinstance(value, Saved):
        return CLASSES[value.tag](**_build(value.fields))
    if isinstance(value, dict):
        return {key: _build(item) for key, item in value.items()}
    return [_build(item) for item in value] if isinstance(value, list) else value
