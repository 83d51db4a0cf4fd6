"""Local search that lowers the busiest link's load. Effort is counted in moves, so runs are repeatable."""

import numpy as np

from laggard.fabric.arrays import NO_LINK, Flags, Floats, Ints, link_loads, widen
from laggard.planner.choices import Choices

_CLOSE_ENOUGH = 1.003
_TARGETS = 8
_PATIENCE = 60, 1000
"""A target is given up after this many sweeps, and this many moves, with no less overload."""
_LINKS_PER_MOVE = 4000
"""Scanning this many links costs about as much as weighing one move."""


class Assignment:
    """A path per connection, and the load that they put on the links. The last slot is for padding."""

    def __init__(self, links: Ints, sizes: Floats, seconds_per_byte: Floats, choices: Choices):
        """`seconds_per_byte` is 0 for links whose load no choice can change."""
        self.sizes, self.choices = sizes, choices
        self._cost = np.append(seconds_per_byte, 0)
        self._random = np.random.default_rng(0)
        self.reset(links)

    def reset(self, links: Ints) -> None:
        self.links = widen(links, max(links.shape[1], self.choices.width))
        self._load = link_loads(self.links, self.sizes, len(self._cost))

    @property
    def seconds(self) -> float:
        return float((self._load * self._cost).max())

    def _lift(self, row: int) -> None:
        self._load[self.links[row]] -= self.sizes[row]

    def _put(self, row: int, path: Ints) -> None:
        self.links[row] = NO_LINK
        self.links[row, : len(path)] = path
        self._load[path] += self.sizes[row]

    def place(self, chosen: Flags) -> None:
        """Greedy placement, largest first (LPT): each chosen connection takes its least congested path."""
        self.reset(np.where(chosen[:, None], NO_LINK, self.links))
        rows = np.flatnonzero(chosen)
        for row in rows[np.argsort(-self.sizes[rows], kind="stable")].tolist():
            paths = self.choices.of(row)
            busy = (self._load[paths] + self.sizes[row]) * self._cost[paths]
            busy *= busy
            busy *= busy
            self._put(row, paths[(busy * busy).sum(axis=1).argmin()])

    def improve(self, floor_s: float, moves: int) -> None:
        """Bisects between a lower bound and the best time so far."""
        for _ in range(_TARGETS):
            if self.seconds <= floor_s * _CLOSE_ENOUGH or moves <= 0:
                break
            target_s = (floor_s + self.seconds) / 2
            moves -= self._negotiate(target_s, max(moves // 2, 1))
            if self.seconds > target_s:
                floor_s = target_s

    def _negotiate(self, target_s: float, moves: int) -> int:
        """Negotiated congestion routing, as in PathFinder (McMurchie and Ebeling, 1995).

        Connections on a link that is over the target are ripped up and rerouted, and the link's price rises
        while it stays over. That pushes them onto full links elsewhere, whose own connections then move on.
        Keeps the best paths seen, and returns the moves spent.
        """
        best_links, best_s = self.links.copy(), self.seconds
        price = np.ones(len(self._cost))
        least_excess, sweeps, spent = np.inf, 0, 0
        while True:
            excess = self._load * self._cost - target_s
            if (worst_s := excess.max() + target_s) < best_s / (1 + 1e-9):
                best_links, best_s = self.links.copy(), worst_s
            over = excess > 0
            if excess[over].sum() < least_excess / (1 + 1e-9):
                least_excess, give_up = excess[over].sum(), (sweeps + _PATIENCE[0], spent + _PATIENCE[1])
            if not over.any() or spent >= moves or (sweeps > give_up[0] and spent > give_up[1]):
                self.reset(best_links)
                return spent
            price[over] += 0.5
            sweeps += 1
            spent += 1 + (len(price) + self.links.size) // _LINKS_PER_MOVE
            for row in self._random.permutation(np.flatnonzero(over[self.links].any(axis=1))).tolist():
                path = self.links[row]
                if spent < moves and (self._load[path] * self._cost[path]).max() > target_s:
                    self._move(row, target_s, price)
                    spent += 1

    def _move(self, row: int, target_s: float, price: Floats) -> None:
        self._lift(row)
        paths = self.choices.of(row)
        cost = self._cost[paths]
        own = self.sizes[row] * cost
        busy = self._load[paths] * cost + own
        overload = np.minimum(np.maximum(busy - target_s, 0), own)
        # Among paths with equal overload, the emptier one wins; the noise breaks cycles.
        score = (overload * price[paths] + 1e-4 * busy).sum(axis=1)
        self._put(row, paths[(score * self._random.uniform(1, 1.05, len(paths))).argmin()])

    def move_back(self, rows: Ints, earlier: Ints) -> None:
        """Returns connections to their earlier paths wherever that makes the plan no slower."""
        limit_s = self.seconds * (1 + 1e-9)
        for row in rows.tolist():
            self._lift(row)
            busy = (self._load[earlier[row]] + self.sizes[row]) * self._cost[earlier[row]]
            self._put(row, earlier[row] if busy.max() <= limit_s else self.links[row].copy())
