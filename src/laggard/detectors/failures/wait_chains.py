"""The wait-for graph: follows who waits for whom, across groups, to the ranks that wait for nobody.

Only the counters are used. A collective finishes nowhere until every member has entered it, so:

- A member that has not *entered* what the others wait in holds them up. If it waits elsewhere, the chain
  goes on.
- A member that has not *finished* what another has finished cannot be waiting for anybody: all had arrived.
  What it has enqueued since is merely queued behind that.
"""

from collections import defaultdict
from dataclasses import dataclass, field

import polars as pl

from laggard.detectors.signals.layout import Layout
from laggard.detectors.wording import LISTED
from laggard.schema.findings import Wait

# In these, one member can be done before another has begun.
_ONE_SIDED = ("broadcast", "reduce", "gather", "scatter", "send", "recv")
_VAGUE_OPS = (None, "", "mixed")


@dataclass(frozen=True)
class Member:
    rank: int
    entered: int
    finished: int
    op: str | None


@dataclass
class Chains:
    roots: dict[int, str] = field(default_factory=dict)
    """The ranks at the ends of the chains, and why."""
    unheard: dict[int, str] = field(default_factory=dict)
    """Ranks that others wait for, and whose state is unknown."""
    stale: set[int] = field(default_factory=set)
    """Ranks whose peers have finished operations that they are not known to have entered."""
    stuck: dict[str, list[int]] = field(default_factory=dict)
    """Groups in which all have entered and that do not finish."""
    mismatches: list[str] = field(default_factory=list)
    mismatched: set[int] = field(default_factory=set)
    waiting: set[int] = field(default_factory=set)
    links: list[Wait] = field(default_factory=list)
    inside: set[int] = field(default_factory=set)
    """The roots that are stuck inside an operation, and so are not busy with anything else."""
    odd_calls: dict[int, str] = field(default_factory=dict)
    """The operation of each rank that called another one than most of its peers."""

    def leading_to(self, ranks: list[int]) -> list[Wait]:
        """The links that end at `ranks`, then those that end at the ranks waiting in them, and so on."""
        chain: list[Wait] = []
        reached, left = set(ranks), self.links
        while len(chain) < 12 and (near := [link for link in left if reached.intersection(link.waits_for)]):
            left = [link for link in left if link not in near]
            for link in sorted(near, key=lambda link: (len(link.waiting), link.group)):
                if not reached.issuperset(link.waiting):
                    # The ranks through which the chain goes on must not be cut off.
                    awaited = sorted(link.waits_for, key=lambda r: (r not in ranks, r not in reached))
                    chain.append(Wait(link.group, link.waiting[:LISTED], sorted(awaited[:LISTED])))
                    reached.update(link.waiting)
        return chain[:12]


def with_blocked_calls(state: pl.DataFrame, unsure: set[int]) -> pl.DataFrame:
    """Some backends count a call as finished while the host still blocks in it, so nobody seems to wait.

    A member that has entered more than another cannot have finished that call. `unsure` ranks may only have
    stopped reporting, and show nothing by being behind.
    """
    entered, finished = pl.col("entered_seq"), pl.col("finished_seq")
    if state.select((entered > finished).any()).item():
        return state
    least = entered.filter(~pl.col("rank").is_in(sorted(unsure))).min().over("group", "p2p")
    blocked = ~pl.col("p2p") & (entered == least + 1) & ~pl.col("op").is_in(_ONE_SIDED).fill_null(False)
    return state.with_columns(finished_seq=pl.when(blocked).then(entered - 1).otherwise(finished))


def follow(state: pl.DataFrame, layout: Layout, silent: set[int]) -> Chains:
    """`silent` ranks stopped beating about when the job stopped, so their counters may be out of date."""
    pending = state.filter(pl.col("entered_seq") > pl.col("finished_seq"))
    chains = Chains(waiting=set(pending["rank"]))
    heard = set(state["rank"])
    groups: dict[str, list[Member]] = defaultdict(list)
    rows = state.filter(~pl.col("p2p")).sort("group", "rank")
    for group, *member in rows.select("group", "rank", "entered_seq", "finished_seq", "op").iter_rows():
        groups[group].append(Member(*member))
    for members in groups.values():
        done = max(member.finished for member in members)
        # One-sided operations let a member run a little ahead, but one that stands still is not out of date.
        chains.stale.update(
            m.rank for m in members if m.entered < done and (m.rank in silent or m.entered < done - 16)
        )

    unknown = chains.stale | (silent & chains.waiting)
    for group, members in groups.items():
        absent = [rank for rank in layout.members.get(group, ()) if rank not in heard or rank in unknown]
        _follow_group(chains, group, [m for m in members if m.rank not in unknown], absent, layout, heard)
    chains.waiting -= unknown
    for (group,), waiters in (
        pending.filter("p2p").sort("group", "rank").group_by("group", maintain_order=True)
    ):
        _follow_sends(chains, str(group), waiters["rank"].to_list(), layout, heard - unknown)
    chains.waiting -= chains.roots.keys()
    if not (chains.roots or chains.unheard or chains.stuck or chains.mismatches) and chains.links:
        chains.mismatches.append(
            "every rank that is waited for waits in another group: the calls are out of order"
        )
        chains.mismatched = {rank for link in chains.links for rank in link.waits_for}
    return chains


def _follow_group(
    chains: Chains, group: str, members: list[Member], absent: list[int], layout: Layout, heard: set[int]
) -> None:
    if not members:
        return
    done = max(member.finished for member in members)
    inside = [member for member in members if member.entered > done and member.finished == done]
    behind = [member for member in members if member.finished < min(done, member.entered)]
    behind = [member for member in behind if member.op not in _ONE_SIDED]
    late = [m for m in members if m.entered <= done and m not in behind] if inside else []
    if inside and not chains.stale:
        # A rank that reports only other groups has made no call in this one.
        listed = {member.rank for member in members}.union(absent)
        never = [rank for rank in layout.members.get(group, ()) if rank not in listed] if done < 1 else []
        late += [Member(rank, 0, 0, None) for rank in never if rank in heard]

    if len(behind) > max(2, len(members) / 2):
        # A ring that breaks near its end lets a few members through.
        chains.stuck[group] = [member.rank for member in behind]
        return
    for member in behind:
        why = f"never finished operation {member.finished + 1} of group {group}, which its peers finished"
        chains.roots.setdefault(member.rank, why)
        chains.inside.add(member.rank)
    for member in late:
        if member.rank not in chains.waiting:
            why = f"never entered {_operation(inside, done)} of group {group}, in which its peers wait"
            chains.roots.setdefault(member.rank, why)
    if not inside:
        return
    for rank in absent:
        chains.unheard.setdefault(rank, f"its peers wait in {_operation(inside, done)} of group {group}")
    if holding := sorted([*(member.rank for member in behind + late), *absent]):
        chains.links.append(Wait(group, [member.rank for member in inside], holding))
    elif len(inside) > 1:
        chains.stuck[group] = [member.rank for member in inside]
    _compare_calls(chains, group, inside, done)


def _compare_calls(chains: Chains, group: str, inside: list[Member], done: int) -> None:
    calls: dict[str, list[int]] = defaultdict(list)
    for member in inside:
        # With more enqueued, a source may name the newest call and not the one that is stuck.
        if member.op not in _VAGUE_OPS and member.entered == inside[0].entered:
            calls[str(member.op)].append(member.rank)
    if len(calls) > 1:
        ordered = sorted(calls.items(), key=lambda call: (len(call[1]), call[0]))
        told = ", ".join(
            f"{op} on rank {ranks[0]}{f' and {len(ranks) - 1} more' * (len(ranks) > 1)}"
            for op, ranks in ordered
        )
        chains.mismatches.append(f"operation {done + 1} of group {group} is {told}")
        chains.mismatched.update(rank for _, ranks in ordered[:-1] for rank in ranks)
        chains.odd_calls |= {rank: op for op, ranks in ordered[:-1] for rank in ranks}


def _follow_sends(chains: Chains, group: str, waiters: list[int], layout: Layout, known: set[int]) -> None:
    """Counts of sends and receives differ between healthy ranks. They only show who waits."""
    waiters = [rank for rank in waiters if rank in known]
    others = [rank for rank in layout.members.get(group, ()) if rank not in chains.waiting]
    if not waiters or not others:
        return
    for rank in others:
        if rank in known:
            chains.roots.setdefault(
                rank, f"is in no operation, while its peers in group {group} wait to exchange"
            )
        else:
            chains.unheard.setdefault(rank, f"its peers in group {group} wait to send or receive")
    chains.links.append(Wait(group, waiters, others))


def _operation(inside: list[Member], done: int) -> str:
    return f"operation {done + 1}" if inside[0].op in _VAGUE_OPS else f"{inside[0].op} {done + 1}"
