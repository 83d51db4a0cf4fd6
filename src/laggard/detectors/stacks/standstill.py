"""Groups the ranks of a job that stands still by where they are."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from laggard.detectors import wording
from laggard.detectors.stacks.difference import StackDifference
from laggard.detectors.stacks.frames import Frame, Stack, call_into_torch, frames_of, most_telling
from laggard.detectors.stacks.profiles import Profile
from laggard.schema.findings import StackGroup

_GROUPS_KEPT = 8
_GROUPS_IN_SUMMARY = 2
# A line on which hosts wait for their GPUs has at least this share of their samples.
_GPU_WAIT_SHARE = 0.05


def group(
    ranks_by_stack: Mapping[str, list[int]], holding_up: Collection[int], usual: Profile
) -> StackDifference:
    """`holding_up` are the ranks that the others wait for. `usual` is of their peers' earlier steps."""
    theirs = _only(ranks_by_stack, holding_up, among=True)
    others = _only(ranks_by_stack, holding_up, among=False)
    shared = {frame for folded in others for frame in frames_of(folded)}
    culprits = _by_place(theirs, {folded: _own_place(frames_of(folded), shared) for folded in theirs})
    waiting = _by_place(others, {folded: _waiting_place(frames_of(folded)) for folded in others})

    strays = [folded not in others and _strays(frames_of(folded), shared, usual) for folded in theirs]
    clauses = [_clause(each, "is", "are") for each in culprits[:_GROUPS_IN_SUMMARY]]
    clauses += [_clause(each, "waits", "wait") for each in waiting[:_GROUPS_IN_SUMMARY]]
    # With no stack from any other rank, nothing can be compared.
    compared = bool(theirs and (others or usual.total))
    return StackDifference(
        differs=compared and any(strays),
        same=compared and not any(strays),
        place=culprits[0].place if culprits else "",
        sentence=f"By the stacks, {'; '.join(clauses)}.",
        groups=(culprits[: _GROUPS_KEPT // 2] + waiting)[:_GROUPS_KEPT],
    )


def _only(
    ranks_by_stack: Mapping[str, list[int]], ranks: Collection[int], *, among: bool
) -> dict[str, list[int]]:
    kept = {
        folded: [rank for rank in found if (rank in ranks) == among]
        for folded, found in ranks_by_stack.items()
    }
    return {folded: found for folded, found in kept.items() if found}


def _strays(frames: Stack, shared: set[Frame], usual: Profile) -> bool:
    """Whether the host itself is stuck. One that waits for its GPU is in torch, or where peers wait too."""
    innermost = frames[-1]
    if any(frame.communicates for frame in frames):
        return False
    if innermost.in_python or any(frame.loads_data or frame.uses_storage for frame in frames):
        return True
    visited = usual.samples.keys() | {frame.whole_function for frame in shared}
    if any(not frame.every_rank_runs and frame.whole_function not in visited for frame in frames):
        return True
    return not (innermost.in_torch or innermost in shared or usual.share(innermost) >= _GPU_WAIT_SHARE)


def _own_place(frames: Stack, shared: set[Frame]) -> str:
    apart = tuple(frame for frame in frames if frame not in shared)
    return most_telling(apart).place() if apart else _waiting_place(frames)


def _waiting_place(frames: Stack) -> str:
    outside_python = [frame for frame in frames if not frame.in_python]
    return call_into_torch(frames) or (outside_python or frames)[-1].place()


def _by_place(ranks_by_stack: Mapping[str, list[int]], places: Mapping[str, str]) -> list[StackGroup]:
    """The largest group first. Each shows the stack that most of its ranks have."""
    stacks_at = defaultdict(list)
    for folded in sorted(ranks_by_stack, key=lambda folded: (-len(ranks_by_stack[folded]), folded)):
        stacks_at[places[folded]].append(folded)
    groups = []
    for place, stacks in stacks_at.items():
        ranks = sorted(rank for folded in stacks for rank in ranks_by_stack[folded])
        groups.append(StackGroup(place, ranks[: wording.LISTED], len(ranks), stacks[0]))
    return sorted(groups, key=lambda each: (-each.count, each.ranks))


def _clause(ranks: StackGroup, singular: str, plural: str) -> str:
    if ranks.count == 1:
        return f"rank {ranks.ranks[0]} {singular} in {ranks.place}"
    return f"{ranks.count:,} ranks {plural} in {ranks.place}"
