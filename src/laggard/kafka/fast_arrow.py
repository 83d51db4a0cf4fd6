"""Reads many small Arrow messages as one table.

Arrow takes some 5 microseconds per column to read a message, however few its rows, and a large job sends
thousands a second. But the nodes of a job send messages of a few shapes. Where the framing is the same byte
for byte, so is the place of every buffer, and the bodies can be stacked as the rows of a matrix and cut by
column.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

_CONTINUATION = b"\xff\xff\xff\xff"
_END_OF_STREAM = _CONTINUATION + bytes(4)


def shape(value: bytes) -> tuple[int, bytes] | None:
    """What messages must share to be stacked: their length, their schema and their first batch's framing."""
    if not (value.startswith(_CONTINUATION) and value.endswith(_END_OF_STREAM)):
        return None
    batch_at = 8 + int.from_bytes(value[4:8], "little")
    body_at = batch_at + 8 + int.from_bytes(value[batch_at + 4 : batch_at + 8], "little")
    return len(value), value[:body_at]


def stack(values: Sequence[bytes]) -> pa.Table | None:
    """The rows of messages of one shape, not yet validated. None where they must be read one by one."""
    matrix = np.frombuffer(b"".join(values), np.uint8).reshape(len(values), -1)
    sample = pa.py_buffer(values[0])
    batches = list(pa.ipc.open_stream(sample))
    if len(batches) != 1 or not batches[0].num_rows:
        return None
    batches[0].validate()
    columns = []
    for column in batches[0].columns:
        parts: list[Bytes | None] = []
        for buffer in column.buffers():
            at = buffer.address - sample.address if buffer is not None and buffer.size else 0
            if at and not 0 < at <= sample.size - buffer.size:  # It was decompressed, or copied to align it.
                return None
            parts.append(matrix[:, at : at + buffer.size] if at else None)
        columns.append(_stack_column(column, parts, len(values)))
        if columns[-1] is None:
            return None
    return pa.Table.from_arrays(columns, names=batches[0].schema.names)


def _stack_column(sample: pa.Array, parts: list[Bytes | None], messages: int) -> pa.Array | None:
    kind, rows = sample.type, len(sample)
    if pa.types.is_null(kind):
        return pa.nulls(rows * messages)
    if len(parts) < 2 or parts[1] is None:
        return None
    if pa.types.is_boolean(kind):
        buffers = [_stack_bits(parts[1], rows)]
    elif pa.types.is_integer(kind) or pa.types.is_floating(kind):
        buffers = [parts[1][:, : rows * kind.byte_width]]
    elif pa.types.is_string(kind) or pa.types.is_large_string(kind):
        width = 4 if pa.types.is_string(kind) else 8
        offsets = np.ascontiguousarray(parts[1][:, : (rows + 1) * width]).view(f"<i{width}")
        text = np.empty((messages, 0), np.uint8) if parts[2] is None else parts[2]
        kind, buffers = pa.large_string(), _stack_text(offsets, text)
    else:
        return None
    validity = None if parts[0] is None or not sample.null_count else _stack_bits(parts[0], rows)
    flat = [
        None if one is None else pa.py_buffer(np.ascontiguousarray(one).ravel())
        for one in (validity, *buffers)
    ]
    return pa.Array.from_buffers(kind, rows * messages, flat)


def _stack_bits(bits: Bytes, rows: int) -> Bytes:
    return np.packbits(np.unpackbits(bits, axis=1, count=rows, bitorder="little"), bitorder="little")


def _stack_text(offsets: NDArray[np.int64], text: Bytes) -> list[Bytes]:
    lengths = offsets[:, -1]
    if offsets[:, 0].any() or lengths.min() < 0 or lengths.max() > text.shape[1]:
        raise ValueError("the offsets of a text column point outside it")
    if (lengths == lengths[0]).all():
        used = text[:, : lengths[0]]
    else:  # Writers may count the padding as part of the buffer.
        used = text[np.arange(text.shape[1]) < lengths[:, None]]
    ends = offsets[:, 1:] + (np.cumsum(lengths) - lengths)[:, None]
    return [np.concatenate([[0], ends.ravel()]).view(np.uint8), used]
