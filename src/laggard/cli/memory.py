"""Tunes the process for batches of large arrays. The Python API leaves its caller's process alone."""

import ctypes
import gc
import platform

# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_KEPT_BYTES = 512 << 20
# A batch of Kafka messages is this many objects. By default Python looks for cycles after every 700.
_OBJECTS_PER_COLLECTION = 100_000


def reuse_freed_memory() -> None:
    """By default each large array is mapped afresh, and its page faults took a fifth of a worker's time."""
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    if platform.libc_ver()[0] == "glibc":
        for setting, value in {_M_TRIM_THRESHOLD: _KEPT_BYTES, _M_MMAP_MAX: 0, _M_ARENA_MAX: 1}.items():
            ctypes.CDLL(None).mallopt(setting, value)
