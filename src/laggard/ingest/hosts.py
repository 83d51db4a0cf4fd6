"""Which node each rank runs on, from `--hosts` or `--nodelist`."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from laggard.files.input_file import read_chunks
from laggard.schema.errors import LaggardError
from laggard.schema.tables import MAX_RANKS

_HOST_LINE = re.compile(
    r"(?P<host>[\w.\-\[\],]{1,4096})(?:(?::|\s+slots\s*=\s*)(?P<slots>\d{1,4}))?(\s+\w+=\S+)*"
)


@dataclass(frozen=True)
class Hosts:
    names: list[str]
    """In rank order: one for each rank, or one for each node."""
    origin: str

    def can_place(self, ranks: list[int]) -> bool:
        """Whether these ranks can be placed without a stated size, which the highest must then stand for."""
        size, count = ranks[-1] + 1, len(self.names)
        if len(set(self.names)) < count or count == 1:
            return True
        per_name = -(-size // count)
        on_most_nodes = 2 * len({rank // per_name for rank in ranks}) > count
        # A trace may hold only the first rank of each tensor-parallel group.
        evenly_sampled = len(ranks) > 2 and ranks == list(range(0, size, ranks[1] or 1))
        return on_most_nodes and (2 * len(ranks) > size or evenly_sampled)

    def place(self, ranks: list[int], world_size: int | None) -> pl.DataFrame:
        """The `rank`, `node` and `gpu` of these ranks. Nodes are filled in turn, as launchers do."""
        size, count = max(world_size or 0, ranks[-1] + 1), len(self.names)
        per_name = -(-size // count)
        repeats = len(set(self.names)) < count
        # Without a stated size, the last ranks may just be missing from the logs.
        fits = per_name * count == size if world_size else per_name * (count - 1) < size or per_name == 1
        if not fits or (repeats and per_name > 1):
            raise LaggardError(
                f"{self.origin} has {count} names for {size} ranks; give one name for each rank, "
                "or one for each node if all nodes run the same number of ranks"
            )
        taken: Counter[str] = Counter()
        first_gpus = []
        for name in self.names:
            first_gpus.append(taken[name])
            taken[name] += per_name
        return pl.DataFrame(
            {
                "rank": ranks,
                "node": [self.names[rank // per_name] for rank in ranks],
                "gpu": [first_gpus[rank // per_name] + rank % per_name for rank in ranks],
            }
        )


def load_hosts(file: Path | None, nodelist: str | None) -> Hosts | None:
    if file is not None and nodelist is not None:
        raise LaggardError("give --hosts or --nodelist, not both")
    if file is not None:
        hosts = Hosts(_read_file(file), str(file))
    elif nodelist is not None:
        hosts = Hosts(expand_nodelist(nodelist, "--nodelist"), "--nodelist")
    else:
        return None
    if not hosts.names:
        raise LaggardError(f"{hosts.origin} names no host")
    return hosts


def _read_file(file: Path) -> list[str]:
    if not file.is_file():
        raise LaggardError(f"{file}: there is no such file")
    try:
        lines = "".join(read_chunks(file)).split("\n")
    except (OSError, LaggardError) as error:
        raise LaggardError(f"{file}: {getattr(error, 'strerror', error)}") from error
    names: list[str] = []
    for number, line in enumerate(lines, 1):
        if not (text := line.partition("#")[0].strip()):
            continue
        if not (match := _HOST_LINE.fullmatch(text)):
            raise LaggardError(f"{file}, line {number}: {text[:60]!r} is not a host, or a host with slots=N")
        for name in expand_nodelist(match["host"], f"{file}, line {number}"):
            names += [name] * int(match["slots"] or 1)
            _check_count(len(names), str(file))
    return names


def expand_nodelist(nodelist: str, origin: str) -> list[str]:
    """Slurm's notation. The parts keep their written order, which is the order of the ranks."""
    from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException

    names: list[str] = []
    for part in re.findall(r"(?:\[[^\]]*\]|[^,\s])+", nodelist):
        # ClusterShell lists a range while it parses, so its size is checked first.
        count = 1
        for ranges in re.findall(r"\[([^\]]*)\]", part):
            spans = re.findall(r"(\d+)(?:-(\d+))?", ranges[:4096])
            count *= sum(abs(int(last or first) - int(first)) + 1 for first, last in spans)
        _check_count(len(names) + count, origin)
        try:
            names += NodeSet(part, resolver=RESOLVER_NOGROUP) if {"[", "]"} & set(part) else [part]
        except NodeSetException as error:
            raise LaggardError(f"{origin}: {part[:60]!r} is not a node list like gpu-[001-064]") from error
    return names


def _check_count(count: int, origin: str) -> None:
    if count > MAX_RANKS:
        raise LaggardError(f"{origin} names more than {MAX_RANKS:,} hosts or ranks")
