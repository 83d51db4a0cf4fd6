"""Works out the job's size, where its ranks run, and which rank printed a line."""

from collections import defaultdict
from collections.abc import Iterator

from laggard.ingest.readers.common.node_names import known_spelling
from laggard.ingest.readers.job_output.prefixes import Speaker
from laggard.ingest.readers.job_output.records import AttemptLog, Said

_MOST_RANKS_ON_A_NODE = 8


class RankPlaces:
    def __init__(self, log: AttemptLog) -> None:
        self._log = log
        self._speakers = list(dict.fromkeys(said.speaker for said in _everything_said(log)))
        self.named = {speaker.rank for speaker in self._speakers if speaker.rank is not None}
        self.size = max(
            (size for size in log.stated_sizes if size > max(self.named, default=0)), default=None
        )
        self.places: dict[int, tuple[str | None, int | None]] = {}
        """Each rank's node and GPU."""
        self._rank_of_process: dict[tuple[str | None, int | None], int] = {}
        self._place_nccl_members()
        self._nccl_hosts = {member.host for member in log.members}
        for speaker in (each.speaker for each in log.exits):
            if speaker.rank is not None and speaker.host:
                self.places.setdefault(speaker.rank, (self.name_of(speaker.host), speaker.local_rank))
                self._rank_of_process[self.name_of(speaker.host), speaker.pid] = speaker.rank
        self._first_rank_on = {
            self.name_of(speaker.host): speaker.rank - speaker.local_rank
            for speaker in self._speakers
            if speaker.host and speaker.rank is not None and speaker.local_rank is not None
        }
        self._ranks_with_pid: dict[int | None, set[int]] = defaultdict(set)
        for (_, pid), rank in self._rank_of_process.items():
            self._ranks_with_pid[pid].add(rank)
        self._tasks_are_ranks = self._has_a_task_for_each_rank()
        for speaker in self._speakers:
            if speaker.host and (own := self.rank_of(speaker)) is not None:
                self.places.setdefault(own, (self.name_of(speaker.host), speaker.local_rank))

    def rank_of(self, speaker: Speaker) -> int | None:
        if speaker.rank is not None:
            return speaker.rank
        host = speaker.host and self.name_of(speaker.host)
        if speaker.pid is not None and (host, speaker.pid) in self._rank_of_process:
            return self._rank_of_process[host, speaker.pid]
        if speaker.pid is not None and not host and len(ranks := self._ranks_with_pid[speaker.pid]) == 1:
            return next(iter(ranks))
        if speaker.local_rank is not None and host in self._first_rank_on:
            return self._first_rank_on[host or ""] + speaker.local_rank
        return speaker.task if self._tasks_are_ranks else None

    def host_of(self, speaker: Speaker) -> str | None:
        rank = self.rank_of(speaker)
        placed = self.places[rank][0] if rank in self.places and rank is not None else None
        return placed or (speaker.host and self.name_of(speaker.host))

    @property
    def may_be_one_node(self) -> bool:
        hosts = {host for host, _ in self.places.values()}
        return len(hosts) <= 1 and max(self.size or 0, *self.named, 0) <= _MOST_RANKS_ON_A_NODE

    def launched_ranks(self) -> int | None:
        """How many ranks there are if the one torchrun that reports a failure was the only one."""
        entries = [each for each in self._log.exits if each.launcher == "torchrun"]
        if sum(each.is_first for each in entries) != 1:
            return None
        if any(each.speaker.rank != each.speaker.local_rank for each in entries):
            return None
        count = len(self._log.killed_pids.union(each.speaker.pid for each in entries))
        return count if count > max(self.named, default=0) else None

    def stopped_hosts(self) -> set[str | None]:
        """The nodes on which a launcher told the ranks to stop."""
        log = self._log
        told = {self.host_of(each.speaker) for each in log.exits if each.was_told_to_stop}
        return told | {host for host, pid in self._rank_of_process if pid in log.killed_pids}

    def name_of(self, host: str) -> str:
        """NCCL's name for a host or an address, where a line gives it."""
        host = self._log.host_at_address.get(host, host)
        return host if host in self._nccl_hosts else known_spelling(host, self._nccl_hosts)

    def _place_nccl_members(self) -> None:
        """NCCL's widest communicator gives the job's own ranks if it holds every process."""
        members = self._log.members
        size = max((member.size for member in members), default=0)
        widest = [member for member in members if member.size == size]
        processes = {(member.host, member.pid) for member in members}
        is_world = size >= max(len(processes), max(self.named, default=0) + 1, self.size or 0)
        if is_world and len({member.rank for member in widest}) == len(widest):
            self.size = size
            self.places = {member.rank: (member.host, member.gpu) for member in widest}
            self._rank_of_process = {(member.host, member.pid): member.rank for member in widest}

    def _has_a_task_for_each_rank(self) -> bool:
        """srun starts either the ranks themselves, or one launcher on each node."""
        tasks = [speaker for speaker in self._speakers if speaker.task is not None]
        has_launcher = self._log.killed_pids or any(each.local_rank is not None for each in self._speakers)
        if has_launcher or any(each.rank not in (None, each.task) for each in tasks):
            return False
        tasks_on: dict[str, set[int | None]] = defaultdict(set)
        for speaker in tasks:
            if speaker.host:
                tasks_on[speaker.host].add(speaker.task)
        highest = max((each.task or 0 for each in tasks), default=0)
        hosts = {host for host, _ in self.places.values()}
        is_placed = len(self.places) == self.size
        return (
            any(len(some) > 1 for some in tasks_on.values())
            or any(each.rank for each in tasks)
            or (is_placed and (highest >= len(hosts) or len(hosts) == self.size))
        )


def _everything_said(log: AttemptLog) -> Iterator[Said]:
    for some in (log.errors, log.exits, log.watchdog, log.awaits, log.link_errors):
        yield from some
