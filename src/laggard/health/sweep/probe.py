"""The measuring half of `laggard sweep`: one process for each device, under torchrun or srun.

It needs PyTorch and the standard library only, and runs as a plain file, so any Python that has PyTorch can
run it. Rank 0 prints the measurements as one line of JSON. Usage: probe.py SECONDS [-]
With `-`, standard input has a JSON object that gives each node's leaf.
"""

import json
import os
import re
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

FORMAT = 1
ALL_RAILS = ", all rails at once"
"""Ends the setup of such measurements."""
T = TypeVar("T")

# Shares of the run. Most of it keeps the devices hot.
_MATMUL_SHARE, _HOST_SHARE, _COPY_SHARE, _COLLECTIVE_SHARE = 0.55, 0.1, 0.05, 0.3
_END_SHARE = 0.25
# With three nodes one rests in each round, so it takes three rounds to give each two partners.
_PAIRING_ROUNDS = 3
_SMALLEST_BLOCK, BLOCK = 3, 4
_MATRIX_SIZE = {"cuda": 8192, "cpu": 256}
_MESSAGE_FLOATS = {"cuda": 1 << 26, "cpu": 1 << 19}
_START_S = 300


def rounds(members: Sequence[T]) -> list[list[tuple[T, T]]]:
    """Every pair once, in rounds of disjoint pairs: the circle method for a round-robin tournament."""
    seats: list[T | None] = [*members, *[None] * (len(members) % 2)]
    schedule = []
    for _ in range(len(seats) - 1):
        facing = zip(seats[: len(seats) // 2], reversed(seats), strict=False)
        schedule.append([(one, other) for one, other in facing if one is not None and other is not None])
        seats.insert(1, seats.pop())
    return [pairs for pairs in schedule if pairs]


def pair_rounds(nodes: Sequence[str], leaf_of: Mapping[str, str]) -> list[list[tuple[str, str]]]:
    """Three rounds that settle any number of nodes: in blocks of four, each node meets the other three.

    A block stays under one leaf where it can, so that no cable between switches is tested with it, and its
    flows cannot collide. Where leaves are not known, nodes with neighbouring names stand in.
    """
    by_leaf: dict[str, list[str]] = {}
    for node in sorted(nodes, key=lambda name: re.sub(r"\d+", lambda run: run[0].zfill(20), name)):
        by_leaf.setdefault(leaf_of.get(node, ""), []).append(node)
    pools = [pool for pool in by_leaf.values() if len(pool) >= _SMALLEST_BLOCK]
    strays = [node for pool in by_leaf.values() if len(pool) < _SMALLEST_BLOCK for node in pool]
    if pools and len(strays) < _SMALLEST_BLOCK:
        pools[-1] += strays
    else:
        pools.append(strays)
    schedule: list[list[tuple[str, str]]] = [[] for _ in range(_PAIRING_ROUNDS)]
    for pool in pools:
        starts = range(0, max(len(pool) - _SMALLEST_BLOCK + 1, 1), BLOCK)
        for start in starts:
            block = pool[start:] if start == starts[-1] else pool[start : start + BLOCK]
            for pairs, more in zip(schedule, rounds(block), strict=False):
                pairs += more
    return [pairs for pairs in schedule if pairs]


class Probe:
    def __init__(self, seconds: float, leaf_of: Mapping[str, str]) -> None:
        import torch
        import torch.distributed as dist

        self.torch: Any = torch
        self.dist: Any = dist
        self.seconds, self.rows = seconds, list[dict[str, Any]]()
        self.leaf_of = leaf_of
        self.timeout = timedelta(seconds=seconds + _START_S)
        self._join()
        self.node = _setting("LAGGARD_NODE", "SLURMD_NODENAME") or socket.gethostname()
        self.ranks_of: dict[str, list[int]] = {}
        for rank, node in enumerate(self._gather(self.node)):
            self.ranks_of.setdefault(node, []).append(rank)
        self.index = self.ranks_of[self.node].index(self.rank)
        self.kind = "cuda" if any(self._gather(torch.cuda.is_available())) else "cpu"
        self.name = f"{'gpu' if self.kind == 'cuda' else 'cpu'}{self.index}"
        self.setup = self.kind

    def _join(self) -> None:
        """Control runs on gloo, so that a rank whose GPU is broken can still say so."""
        self.rank = int(_setting("RANK", "SLURM_PROCID") or 0)
        self.size = int(_setting("WORLD_SIZE", "SLURM_STEP_NUM_TASKS") or 1)
        if self.size == 1:
            return
        method = _setting("INIT_METHOD") or None
        if not method and "MASTER_ADDR" not in os.environ:
            hosts = ["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]
            os.environ["MASTER_ADDR"] = subprocess.check_output(hosts, text=True).split()[0]
        os.environ.setdefault("MASTER_PORT", str(20000 + int(_setting("SLURM_JOB_ID") or 0) % 10000))
        self.dist.init_process_group(
            "gloo", method, rank=self.rank, world_size=self.size, timeout=self.timeout
        )

    def run(self) -> list[dict[str, Any]]:
        try:
            self._multiply()
        except (RuntimeError, AssertionError) as error:
            self._note(
                "matmul", self.name, 0, error=str(error).strip().partition("\n")[0][:200] or "an error"
            )
        broken = self._gather(any(row["error"] for row in self.rows))
        self._load_host()
        working = {node: ranks for node, ranks in self.ranks_of.items() if not any(broken[r] for r in ranks)}
        self._exchange("copy", self._inside(working), _COPY_SHARE)
        by_round = self._between(working)
        rail_by_rail = [pairs for rails in by_round for pairs in rails]
        several_rails = len(rail_by_rail) > len(by_round)
        self._exchange("collective", rail_by_rail, _COLLECTIVE_SHARE / (1 + several_rails))
        if several_rails:
            self.setup += ALL_RAILS
            at_once = [[pair for pairs in rails for pair in pairs] for rails in by_round]
            self._exchange("collective", at_once, _COLLECTIVE_SHARE / 2)
        rows = [row for part in self._gather(self.rows) for row in part]
        if self.size > 1:
            self.dist.destroy_process_group()
        return rows

    def _open_device(self) -> Any:
        torch = self.torch
        if self.kind == "cpu":
            torch.set_num_threads(1)
            return torch.device("cpu")
        # srun may show each task only its own GPU.
        index = self.index if torch.cuda.device_count() > 1 else 0
        torch.cuda.set_device(index)
        self.setup = torch.cuda.get_device_name(index)
        return torch.device("cuda", index)

    def _multiply(self) -> None:
        torch, size = self.torch, _MATRIX_SIZE[self.kind]
        try:
            self.device = self._open_device()
            dtype = torch.float16 if self.kind == "cuda" else torch.float32
            matrix = torch.randn(size, size, device=self.device, dtype=dtype)
            first = matrix @ matrix
            product = torch.empty_like(first)
            self._wait()
        finally:
            self._gather(None)

        def multiply() -> None:
            torch.matmul(matrix, matrix, out=product)
            self._wait()

        seconds, teraflop = self.seconds * _MATMUL_SHARE, 2 * size**3 / 1e12
        early = _rate(multiply, seconds * (1 - _END_SHARE))
        late = _rate(multiply, seconds * _END_SHARE)
        error = "" if torch.allclose(first, product, rtol=1e-2, atol=1e-2) else "the same product differed"
        self._note("matmul", self.name, teraflop * (early + _END_SHARE * (late - early)), error=error)
        self._note("matmul_end", self.name, teraflop * late)

    def _load_host(self) -> None:
        rates = self._gather(_rate(lambda: sum(range(20_000)), self.seconds * _HOST_SHARE))
        if self.index == 0:
            self._note("host", "", statistics.median(rates[rank] for rank in self.ranks_of[self.node]))

    def _inside(self, working: dict[str, list[int]]) -> list[list[tuple[int, int]]]:
        schedules = [rounds(ranks) for ranks in working.values()]
        longest = max(map(len, schedules), default=0)
        return [
            [pair for one in schedules if turn < len(one) for pair in one[turn]] for turn in range(longest)
        ]

    def _between(self, working: dict[str, list[int]]) -> list[list[list[tuple[int, int]]]]:
        """Pairs of ranks by round and rail. Each device meets the one with its index on the other node."""
        schedule = []
        for pairs in pair_rounds(list(working), self.leaf_of):
            by_rail: dict[int, list[tuple[int, int]]] = {}
            for one, other in pairs:
                for rail, ranks in enumerate(zip(working[one], working[other], strict=False)):
                    by_rail.setdefault(rail, []).append(ranks)
            schedule.append(list(by_rail.values()))
        return schedule

    def _exchange(self, test: str, schedule: list[list[tuple[int, int]]], share: float) -> None:
        backend = "nccl" if self.kind == "cuda" else "gloo"
        node_of = {rank: node for node, ranks in self.ranks_of.items() for rank in ranks}
        for pairs in schedule:
            mine = None
            for pair in map(sorted, pairs):
                # Every rank must make every group, in one order.
                groups = [self.dist.new_group(pair, self.timeout, name) for name in (backend, "gloo")]
                mine = (pair, *groups) if self.rank in pair else mine
            self._gather(None)
            if mine is None:
                continue
            (low, high), data, control = mine
            gbps, error = self._move(test, (low, high), data, control, self.seconds * share / len(schedule))
            if self.rank == low and test == "copy":
                self._note(test, f"{self.name}-{self.ranks_of[self.node].index(high)}", gbps, error)
            elif self.rank == low:
                self._note(test, self.name, gbps, error, sorted([self.node, node_of[high]]))

    def _move(
        self, test: str, pair: tuple[int, int], data: Any, control: Any, seconds: float
    ) -> tuple[float, str]:
        torch, dist = self.torch, self.dist
        message = torch.ones(_MESSAGE_FLOATS[self.kind], device=self.device)
        dist.all_reduce(message, group=data)
        wrong = torch.tensor([float(not bool((message == 2).all()))])
        dist.all_reduce(wrong, group=control)
        operations: list[Callable[[], object]] = (
            [partial(dist.broadcast, message, source, group=data) for source in pair]
            if test == "copy"
            else [partial(dist.all_reduce, message, dist.ReduceOp.MAX, group=data)]
        )
        count, busy_s = 0, 0.0
        for _ in self._turns(control, seconds):
            began_s = time.perf_counter()
            for operation in operations:
                operation()
            self._wait()
            count, busy_s = count + len(operations), busy_s + time.perf_counter() - began_s
        return count * message.numel() * 32 / 1e9 / busy_s, "wrong sums" if wrong.item() else ""

    def _turns(self, control: Any, seconds: float) -> Iterator[None]:
        """Yields until the time is up, the same number of times on both ranks whatever their clocks say."""
        end_s, over = time.perf_counter() + seconds, self.torch.zeros(1)
        while not over.item():
            yield
            over.fill_(float(time.perf_counter() >= end_s))
            self.dist.all_reduce(over, group=control)

    def _wait(self) -> None:
        if self.kind == "cuda":
            self.torch.cuda.synchronize()

    def _gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            self.dist.all_gather_object(values, value)
        return values

    def _note(self, test: str, device: str, value: float, error: str = "", nodes: Sequence[str] = ()) -> None:
        row = {"test": test, "setup": self.setup, "nodes": list(nodes or [self.node]), "device": device}
        self.rows.append(row | {"value": float(f"{value:.5g}"), "error": error})


def _rate(work: Callable[[], object], seconds: float) -> float:
    count, began_s = 0, time.perf_counter()
    while not count or time.perf_counter() - began_s < seconds:
        work()
        count += 1
    return count / (time.perf_counter() - began_s)


def _setting(*variables: str) -> str:
    return next((value for name in variables if (value := os.environ.get(name, "").strip())), "")


if __name__ == "__main__":
    probe = Probe(float(sys.argv[1]), json.load(sys.stdin) if sys.argv[2:] == ["-"] else {})
    measurements = probe.run()
    if probe.rank == 0:
        print(json.dumps({"format": FORMAT, "measurements": measurements}), flush=True)
