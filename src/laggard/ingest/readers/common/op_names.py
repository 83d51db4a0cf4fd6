"""One spelling for the names that libraries give to collective operations."""

import re

OPERATIONS = (
    "reduce_scatter",
    "all_reduce",
    "all_gather",
    "all_to_all",
    "broadcast",
    "barrier",
    "reduce",
    "gather",
    "scatter",
    "send",
    "recv",
)


def operation_name(written: str) -> str:
    """`nccl:_all_gather_base`, `ALLGATHER` and `AllGather` are all `all_gather`. Others pass through."""
    name = written.rpartition(":")[2].strip().partition(" ")[0].lower()
    letters = re.sub(r"[^a-z]", "", name)
    if "barrier" in letters:
        return "barrier"
    return next((known for known in OPERATIONS if known.replace("_", "") in letters), name or "unknown")
