"""The `ranks` and `groups` rows."""

import os

import torch

from laggard.recorder.errors import guarded
from laggard.recorder.files import Row
from laggard.recorder.groups import Group


def member_rows(group: Group, rank: int) -> list[Row]:
    """Every rank lists itself. The first member lists all, in case some never report."""
    ranks = group.members if rank == group.members[0] else [rank]
    return [{"group": group.name, "rank": member, "kind": group.kind} for member in ranks]


def role_of(groups: list[Group], rank: int) -> str | None:
    for group in groups:
        if group.kind == "pp":
            return f"stage{group.members.index(rank)}"
    # Sends and receives may be a hand-made pipeline, whose stages must not be compared.
    pipelined = any(op == "send" or op == "recv" for group in groups for op, _ in list(group.p2p_seqs))
    return None if pipelined else "replica"


@guarded("identify the GPU")
def gpu_columns() -> Row:
    """Only the training thread knows its device."""
    if not torch.cuda.is_initialized():
        return {}
    device = torch.cuda.current_device()
    uuid = getattr(torch.cuda.get_device_properties(device), "uuid", None)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    index = visible.split(",")[device].strip() if visible else str(device)
    return {"gpu": int(index) if index.isdecimal() else None, "gpu_uuid": uuid and f"GPU-{uuid}"}
