"""Intercepts the c10d operators in torch's dispatcher, which also sees calls from C++."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from laggard.recorder.patches import Function, untraced

# Each operator's name in our tables, and which argument holds the data. The barriers move none.
_COLLECTIVES = {
    "allreduce_": ("all_reduce", 0),
    "allreduce_coalesced_": ("all_reduce", 0),
    "allgather_": ("all_gather", 0),
    "_allgather_base_": ("all_gather", 0),
    "allgather_coalesced_": ("all_gather", 0),
    "allgather_into_tensor_coalesced_": ("all_gather", 0),
    "reduce_scatter_": ("reduce_scatter", 1),
    "_reduce_scatter_base_": ("reduce_scatter", 1),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", 1),
    "alltoall_": ("all_to_all", 1),
    "alltoall_base_": ("all_to_all", 1),
    "broadcast_": ("broadcast", 0),
    "reduce_": ("reduce", 0),
    "gather_": ("gather", 1),
    "scatter_": ("scatter", 0),
    "barrier": ("barrier", None),
    "monitored_barrier_": ("barrier", None),
    "send": ("send", 0),
    "recv_": ("recv", 0),
    "recv_any_source_": ("recv", 0),
}
# Every call passes this key, after autograd and tensor subclasses, and c10d has no kernel of its own there.
_KEY = "BackendSelect"


@dataclass(frozen=True, slots=True)
class Operator:
    op: str
    group_at: int
    data_at: int | None
    peer_at: int | None

    def bytes_in(self, args: tuple[Any, ...]) -> int:
        return 0 if self.data_at is None else _bytes(args[self.data_at])


def _bytes(data: Any) -> int:
    return sum(map(_bytes, data)) if isinstance(data, list) else int(data.numel() * data.element_size())


class Operators:
    """Calls `collective(operator, run, args)` for each collective, and `wait(run)` for each functional wait.

    `run()` does the real work. A Python kernel is costly, so these are registered only during timed steps.
    """

    def __init__(self, collective: Callable[[Operator, Function, Any], Any], wait: Function) -> None:
        self._kernels: dict[Any, Function] = {}
        self._registered: list[Any] = []
        for name, (op, data_at) in _COLLECTIVES.items():
            if packet := getattr(torch.ops.c10d, name, None):
                operator = _describe(packet.default, op, data_at)
                self._add(packet.default, partial(collective, operator))
        self._add(torch.ops._c10d_functional.wait_tensor.default, lambda run, _: wait(run))

    def _add(self, overload: Any, around: Function) -> None:
        keys = torch._C.DispatchKey
        below, meta = torch._C._dispatch_keyset_full_after(getattr(keys, _KEY)), keys.Meta

        def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
            run = partial(overload.redispatch, keyset & below, *args, **kwargs)
            # While torch.compile traces, nothing is sent.
            return run() if keyset.has(meta) else around(run, args)

        self._kernels[overload] = untraced(kernel)

    def register(self, undo: ExitStack) -> None:
        libraries = {name: torch.library.Library(name, "IMPL") for name in ("c10d", "_c10d_functional")}
        for library in libraries.values():
            undo.callback(library._destroy)
        for overload, kernel in self._kernels.items():
            libraries[overload.namespace].impl(overload, kernel, _KEY, with_keyset=True)
        # Another thread may have picked a kernel just as it is removed. These copies keep it in memory.
        if get_kernel := getattr(torch.library, "get_kernel", None):
            self._registered = [get_kernel(overload, _KEY) for overload in self._kernels]


def _describe(overload: Any, op: str, data_at: int | None) -> Operator:
    names = [argument.name for argument in overload._schema.arguments]
    peer_at = next((names.index(name) for name in ("dst", "src") if name in names), None)
    return Operator(op, names.index("process_group"), data_at, peer_at)
