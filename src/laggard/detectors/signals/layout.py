"""Where ranks run, and which of them do the same work."""

from collections.abc import Collection, Iterable
from functools import cached_property

import numpy as np
import polars as pl

from laggard.detectors.stats.arrays import (
    Floats,
    Ints,
    Mask,
    linked_labels,
    lower_quartiles_by,
    medians_by,
    medians_of_others,
    pair_labels,
)
from laggard.schema.tables import GROUP_KINDS

_MIN_TWIN_HOSTS = 3
_MIN_ROLE_GPUS = 24
_KINDS = (None, *GROUP_KINDS)


class Peers:
    """Compares each rank with the others of its pool.

    Hosts vote as one, and a rank's own host does not vote, so that a slow node cannot be its own reference.
    A pool on a single host falls back on the other ranks of that host.
    """

    def __init__(self, pool: Ints, host: Ints) -> None:
        self.pool = pool
        self._cell = pair_labels(pool, host)
        self._cell_pool = np.zeros(int(self._cell.max(initial=-1)) + 1, np.int64)
        self._cell_pool[self._cell] = pool
        self.hosts: Ints = np.bincount(self._cell_pool)[pool]
        """How many hosts each rank's pool spans."""

    def typical(self, values: Floats) -> Floats:
        votes = medians_by(values, self._cell)
        return self._or_own_host(medians_of_others(votes, self._cell_pool)[self._cell], values)

    def healthy(self, values: Floats, culprits: Mask, reach: float) -> Floats:
        """Like `typical` even if most hosts are slow: those over the lower quartile by `reach` do not vote.

        Nor do known `culprits`. The last host that votes is its own reference.
        """
        votes = medians_by(np.where(culprits, np.nan, values), self._cell)
        votes[votes > lower_quartiles_by(votes, self._cell_pool)[self._cell_pool] + reach] = np.nan
        others = medians_of_others(votes, self._cell_pool)
        everyone = medians_by(votes, self._cell_pool)[self._cell_pool]
        reporting = np.bincount(self._cell, np.isfinite(values)) > 0
        has_others = np.bincount(self._cell_pool, reporting)[self._cell_pool] > reporting
        others = np.where(np.isnan(others) & has_others, everyone, others)
        return self._or_own_host(others[self._cell], values)

    def _or_own_host(self, references: Floats, values: Floats) -> Floats:
        alone = np.isnan(references) & np.isfinite(values)
        if alone.any():
            references[alone] = medians_of_others(values, self.pool)[alone]
        return references

    def of(self, rank: int) -> Mask:
        others: Mask = self.pool == self.pool[rank]
        others[rank] = False
        return others

    def beside(self, rank: int) -> Mask:
        """The others of the pool on the same host."""
        same: Mask = self.of(rank) & (self._cell == self._cell[rank])
        return same


class Layout:
    """Arrays indexed by rank. Everything is derived from the `ranks` and `groups` tables."""

    def __init__(self, ranks: pl.DataFrame, groups: pl.DataFrame, size: int) -> None:
        self.size = size
        self.groups = groups
        every = pl.DataFrame({"rank": np.arange(size)})
        self.ranks = every.join(ranks, on="rank", how="left", maintain_order="left").with_columns(
            pl.col("nic").fill_null(pl.col("gpu").cast(pl.String))
        )
        self.nodes: list[str | None] = self.ranks["node"].to_list()
        self.gpus: list[int | None] = self.ranks["gpu"].to_list()
        self.nics: list[str | None] = self.ranks["nic"].to_list()
        self.node_count = self.ranks["node"].drop_nulls().n_unique()
        self.host = self._labels(self.ranks["node"], np.arange(size))
        """A label for each node; a rank whose node is unknown has one to itself."""

    @staticmethod
    def _labels(names: pl.Series, otherwise: Ints) -> Ints:
        named = names.rank("dense").fill_null(0).to_numpy().astype(np.int64)
        return pair_labels(named, np.where(named > 0, 0, otherwise))

    def _linked(self, *kinds: str) -> Ints:
        rows = self.groups.filter(pl.col("kind").is_in(kinds))
        return linked_labels(self.size, rows["rank"].to_numpy(), rows["group"].rank("dense").to_numpy())

    def _places(self, kind: str) -> Ints:
        """Each rank's place, from 1, in its group of this kind."""
        rows = self.groups.filter(kind=kind).select("rank", place=pl.col("rank").rank("dense").over("group"))
        places = np.zeros(self.size, np.int64)
        places[rows["rank"].to_numpy()] = rows["place"].to_numpy()
        return places

    @cached_property
    def kinds(self) -> set[str]:
        return set(self.groups["kind"].drop_nulls().unique())

    @cached_property
    def knows_roles(self) -> bool:
        return bool(self.kinds & {"dp", "pp"}) or self.ranks["role"].null_count() < self.size

    @cached_property
    def role(self) -> Ints:
        if "dp" in self.kinds:
            joined = self._linked("dp", "tp", "cp", "ep")
        elif "pp" in self.kinds:
            # Pipelines list their stages in rank order, so one place in the list is one stage.
            joined = self._places("pp")
        else:
            joined = np.zeros(self.size, np.int64)
        return self._labels(self.ranks["role"], joined)

    @cached_property
    def peers(self) -> Peers:
        """Ranks that do the same work on other data. With experts, that is those that hold the same ones."""
        if "ep" in self.kinds:
            # A popular expert loads every copy of it.
            twins = Peers(pair_labels(self.role, self._places("ep")), self.host)
            if twins.hosts.min() >= _MIN_TWIN_HOSTS:
                return twins
        return Peers(self.role, self.host)

    @cached_property
    def replica(self) -> Peers:
        """Ranks that work on the same data: one replica of the model."""
        one_replica = not self.kinds and self.role.any() and (self.peers.hosts == 1).all()
        replica = np.zeros(self.size, np.int64) if one_replica else self._linked("tp", "cp", "pp")
        return Peers(replica, self.host)

    @cached_property
    def has_replicas(self) -> bool:
        """Whether the ranks of a replica can be told from the rest, and from each other's peers."""
        several_ranks = np.unique(self.replica.pool).size < self.size
        return bool(several_ranks and (self.replica.pool.any() or self.role.any()))

    @cached_property
    def nic(self) -> Ints:
        return pair_labels(self.host, self._labels(self.ranks["nic"], np.arange(self.size)))

    @cached_property
    def gpu_roles(self) -> dict[str, int]:
        """By GPU name. Small roles are left out: one slow node may hold all of their GPUs."""
        ranks = np.flatnonzero(np.bincount(self.role)[self.role] >= _MIN_ROLE_GPUS)
        roles = zip(ranks.tolist(), self.role[ranks].tolist(), strict=True)
        return {
            gpu_name(self.nodes[rank], self.gpus[rank]): role
            for rank, role in roles
            if self.gpus[rank] is not None
        }

    @cached_property
    def members(self) -> dict[str, list[int]]:
        return dict(self.groups.group_by("group").agg(pl.col("rank").sort()).iter_rows())

    def groups_of(self, rank: int) -> list[str]:
        return self.groups["group"].filter(self.groups["rank"] == rank).to_list()

    @cached_property
    def group_facts(self) -> pl.DataFrame:
        """For each group: its kind, its size, and its host where it has just one."""
        host = pl.col("host")
        return (
            self.groups.with_columns(host=self.host[self.groups["rank"].to_numpy()])
            .group_by("group")
            .agg(pl.col("kind").max(), size=pl.len(), host=pl.when(host.min() == host.max()).then(host.min()))
        )

    @cached_property
    def _facts(self) -> tuple[dict[str, int], Ints]:
        facts = self.group_facts
        columns = [
            [_KINDS.index(kind) for kind in facts["kind"].to_list()],
            facts["size"].to_list(),
            facts["host"].fill_null(-1).to_list(),
        ]
        places = {name: place for place, name in enumerate(facts["group"].to_list())}
        return places, np.column_stack([np.array(columns, np.int64), [0, 0, -1]])

    def facts_of(self, groups: Iterable[str]) -> Ints:
        """`group_facts` as three rows: a code for `are_kinds`, the size or 0, and the host or -1."""
        places, facts = self._facts
        return facts.take([places.get(name, -1) for name in groups], axis=1)

    @staticmethod
    def are_kinds(codes: Ints, kinds: Collection[str | None]) -> Mask:
        return np.array([kind in kinds for kind in _KINDS])[codes]

    @cached_property
    def blocks(self) -> Ints:
        """A label for the ranks that meet in every layer, and so advance together."""
        return self._linked("tp", "cp", "ep")

    @cached_property
    def ranks_on(self) -> dict[str, list[int]]:
        return dict(self.ranks.drop_nulls("node").group_by("node").agg(pl.col("rank").sort()).iter_rows())

    def role_name(self, rank: int) -> str:
        name: str | None = self.ranks["role"][rank]
        return name or f"the stage of rank {np.flatnonzero(self.role == self.role[rank])[0]}"

    def place(self, rank: int) -> str:
        """How a suspect is named."""
        return self.nodes[rank] or f"rank {rank}"

    def places(self, ranks: Iterable[int]) -> list[str]:
        return list(dict.fromkeys(self.place(rank) for rank in sorted(ranks)))

    def nodes_of(self, ranks: Iterable[int]) -> list[str]:
        return sorted({node for rank in ranks if (node := self.nodes[rank])})

    def gpu_names(self, ranks: Iterable[int]) -> list[str]:
        known = [rank for rank in sorted(ranks) if self.nodes[rank] and self.gpus[rank] is not None]
        return list(dict.fromkeys(gpu_name(self.nodes[rank], self.gpus[rank]) for rank in known))

    def nic_name(self, rank: int) -> str:
        node, nic = self.nodes[rank], self.nics[rank]
        return nic_name(node, nic) if node and nic is not None else f"rank {rank}"

    def by_place(self, ranks: Iterable[int]) -> list[list[int]]:
        """The ranks, one list for each node."""
        lists: dict[str, list[int]] = {}
        for rank in sorted(ranks):
            lists.setdefault(self.place(rank), []).append(rank)
        return list(lists.values())


def gpu_name(node: str | None, gpu: int | str | None) -> str:
    return f"{node}/gpu{'?' if gpu is None else gpu}"


def nic_name(node: str, nic: str) -> str:
    return f"{node}/nic{nic}" if nic.isdigit() else f"{node}/{nic}"
