"""Tells from the training thread's stack which group it waits in, where the Flight Recorder does not say.

Gloo has no Flight Recorder before torch 2.8. NCCL's counts nothing under TORCH_NCCL_BLOCKING_WAIT, and counts
a call only once it has returned. In all these cases the host itself is blocked.
"""

import re

from laggard.recorder.errors import guarded
from laggard.recorder.groups import Group
from laggard.recorder.stacks.folding import short_name
from laggard.recorder.stacks.sampler import frame_of

_C10D = "torch/distributed/distributed_c10d.py"
# These wait in C++, for gradients or for an operation that was issued earlier.
_OTHER_WAITS = re.compile(
    r"torch/(autograd/graph|nn/parallel/distributed|distributed/(utils|_functional_collectives))\.py"
)


@guarded("tell where a rank waits")
def awaited_groups(thread_id: int, groups: list[Group]) -> list[Group]:
    frame = frame_of(thread_id)
    while frame is not None and short_name(frame.f_code.co_filename, "") is None:
        frame = frame.f_back
    file = short_name(frame.f_code.co_filename, "") if frame else None
    if frame and file == _C10D and "group" in frame.f_code.co_varnames:
        named = frame.f_locals.get("group")
        return [g for g in groups if (g.process_group() is named if named else g.name == "default_pg")]
    if file and _OTHER_WAITS.fullmatch(file):
        return [group for group in groups if group.kind == "dp"] or groups
    return []
