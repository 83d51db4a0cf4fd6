"""Turns the lines of PyTorch's NCCL watchdog into each rank's place in each group."""

from collections import defaultdict
from dataclasses import dataclass, replace

from laggard.ingest.merge.quotes import Quote
from laggard.ingest.readers.flight_recorder_dump import DEFAULT_GROUP
from laggard.ingest.readers.job_output.placement import RankPlaces
from laggard.ingest.readers.job_output.records import AttemptLog, WatchdogLine
from laggard.schema.tables import MAX_RANKS

POINT_TO_POINT = ("send", "recv", "coalesced")
"""Their numbers differ between healthy ranks. A batch of sends and receives is `coalesced`."""
# In the others, such as an all-to-all, healthy ranks pass tensors of different sizes.
_EQUAL_SIZES = {"all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter"}


@dataclass
class GroupPosition:
    """One rank in one group."""

    rank: int
    group_rank: int
    group: str | None
    entered: int
    finished: int
    op: str | None
    elements: int | None
    timed_out: bool
    quote: Quote


def positions(log: AttemptLog, placement: RankPlaces) -> list[GroupPosition]:
    lines = _joined(log.watchdog, placement)
    timeouts = [line for _, line in lines if line.timed_out]
    # Old releases name no group. One operation, and ranks that are the job's own, point to the default group.
    is_untagged = not any(line.group for line in timeouts)
    ranks_are_own = all(rank in (None, line.group_rank) for rank, line in lines)
    seqs = [line.entered for line in timeouts] or [0]
    if is_untagged and ranks_are_own and max(seqs) - min(seqs) <= 1:
        lines = [(rank, replace(line, group=line.group or DEFAULT_GROUP)) for rank, line in lines]
    # A dump signal gives the default group's counters, whichever group timed out.
    stuck_groups = {line.group for _, line in lines if line.timed_out}
    found = [
        GroupPosition(
            rank=line.group_rank if rank is None else rank,
            group_rank=line.group_rank,
            group=line.group,
            entered=line.entered,
            finished=line.finished,
            op=line.op,
            elements=line.elements,
            timed_out=line.timed_out,
            quote=line.quote,
        )
        for rank, line in lines
        if line.group in stuck_groups and (rank is not None or line.group in (None, DEFAULT_GROUP))
    ]
    return _with_shared_ids_split(sorted(found, key=lambda each: each.rank))


def _joined(lines: list[WatchdogLine], placement: RankPlaces) -> list[tuple[int | None, WatchdogLine]]:
    """One line for each rank and group, with the operation of its timeout and the counters that follow."""
    counters: dict[tuple[int | None, int], dict[str, WatchdogLine]] = defaultdict(dict)
    timeouts: dict[tuple[int | None, int, int], WatchdogLine] = {}
    for line in sorted(lines, key=lambda line: not line.timed_out):
        rank = placement.rank_of(line.speaker)
        if line.group:
            counters[rank, line.group_rank].setdefault(line.group, line)
        else:
            timeouts.setdefault((rank, line.group_rank, line.entered), line)
    alone: dict[tuple[int | None, int], WatchdogLine] = {}
    ranked = {(group_rank, seq) for rank, group_rank, seq in timeouts if rank is not None}
    for (rank, group_rank, seq), timeout in sorted(timeouts.items(), key=lambda item: item[0][2]):
        groups = counters[rank, group_rank]
        same = [line for line in groups.values() if line.finished < seq <= line.entered]
        if same and same[0].op is None and same[0].group:
            groups[same[0].group] = replace(timeout, group=same[0].group, entered=same[0].entered)
        # The C++ runtime repeats a timeout without its prefix, and later operations time out behind it.
        elif not same and not (rank is None and (group_rank, seq) in ranked):
            alone.setdefault((rank, group_rank), timeout)
    tagged = [(rank, line) for (rank, _), groups in counters.items() for line in groups.values()]
    return tagged + [(rank, line) for (rank, _), line in alone.items()]


def _with_shared_ids_split(found: list[GroupPosition]) -> list[GroupPosition]:
    """Before PyTorch 2.5 a group's id is local to the rank, so several groups may show the same one."""
    for group, some in by_group(found).items():
        if len({each.group_rank for each in some}) < len(some):
            offsets = {each.rank - each.group_rank for each in some}
            is_contiguous = 2 * len(offsets) <= len(some)
            for each in some:
                each.group = f"{group} from rank {each.rank - each.group_rank}" if is_contiguous else None
    return found


def by_group(found: list[GroupPosition]) -> dict[str, list[GroupPosition]]:
    groups: dict[str, list[GroupPosition]] = defaultdict(list)
    for each in found:
        if each.group is not None:
            groups[each.group].append(each)
    return groups


def job_ranks(known: dict[int, int], group_ranks: list[int]) -> list[int]:
    """The job's ranks for these ranks of a group, given some members' ranks by their rank in the group.

    Parallel groups are evenly spaced, so two members give the rest.
    """
    if all(rank == group_rank for group_rank, rank in known.items()) and (len(known) > 1 or any(known)):
        return [rank for rank in group_ranks if rank < MAX_RANKS]
    if len(known) < 2:
        return []
    low, high = min(known), max(known)
    stride = (known[high] - known[low]) // (high - low)
    start = known[low] - stride * low
    if stride < 1 or any(rank != start + stride * group_rank for group_rank, rank in known.items()):
        return []
    return [rank for group_rank in group_ranks if 0 <= (rank := start + stride * group_rank) < MAX_RANKS]


def group_size(group: str, some: list[GroupPosition], log: AttemptLog, placement: RankPlaces) -> int | None:
    """From the job's size, or from the one size of communicator in which these processes have these ranks."""
    if group == DEFAULT_GROUP:
        return placement.size or placement.launched_ranks()
    ranks_in_group = {placement.places.get(each.rank): each.group_rank for each in some}
    sizes: dict[int, set[tuple[str, int]]] = defaultdict(set)
    for member in log.members:
        if ranks_in_group.get((member.host, member.gpu)) == member.rank:
            sizes[member.size].add((member.host, member.gpu))
    fitting = [size for size, places in sizes.items() if len(places) == len(some)]
    if not fitting and all(each.rank == each.group_rank for each in some):
        # Some releases run the whole job's collectives in a copy of the default group.
        whole = placement.size or placement.launched_ranks() or 0
        return whole if 2 * len(some) > whole else None
    return fitting[0] if len(fitting) == 1 else None


def mark_different_calls(some: list[GroupPosition]) -> bool:
    """Whether members timed out in different calls of one number. Makes their `op` show it."""
    waiting = [each for each in some if each.op and each.op not in POINT_TO_POINT]
    if len({each.finished for each in waiting}) != 1:
        return False
    ops = {each.op for each in waiting}
    sizes = {each.elements for each in waiting} - {None}
    if len(ops) == 1 and not (len(sizes) > 1 and ops <= _EQUAL_SIZES):
        return False
    for each in waiting:
        each.entered = each.finished + 1
        if len(ops) == 1:
            each.op = f"{each.op} of {each.elements or 0:,} elements"
    return True
