"""Finds out, once, whether some rank has been slow from the start.

A rank that turns slow later lengthens everyone's steps, which each rank sees for itself. One that was always
slow cannot tell from its own timings, so the ranks compare their first through the rendezvous store.
"""

from laggard.recorder.errors import guarded
from laggard.recorder.identity import Identity, rendezvous_store
from laggard.recorder.sampling import NOTABLE_CHANGE

_TASK = "compare the first timed step with the other ranks'"


@guarded(_TASK)
def offer(who: Identity, own_ns: int, step_ns: int) -> None:
    """Compares this rank's own time with that of the first rank to get here. It waits for no other."""
    store = rendezvous_store()
    first_ns = int(store.compare_set(_key(who, "first"), "", str(own_ns)))
    if abs(own_ns - first_ns) > NOTABLE_CHANGE * step_ns:
        store.add(_key(who, "differing"), 1)


@guarded(_TASK)
def some_differ(who: Identity) -> bool:
    return bool(rendezvous_store().add(_key(who, "differing"), 0))


def _key(who: Identity, name: str) -> str:
    return f"laggard/{who.job}/{who.attempt}/{name}"
