"""Gradient-boosted decision trees as text, and their evaluation in NumPy.

A tree is its nodes in preorder, joined by spaces. `z<=0.4` is a split, followed by the branch where it holds
and then by the other. A number is a leaf.
"""

import math
from collections.abc import Iterator, Mapping
from functools import lru_cache

import numpy as np

from laggard.detectors.stats.arrays import Floats

_MAX_DEPTH = 64


class Forest:
    """The nodes of all trees in flat arrays. A leaf leads to itself, so all can descend in step."""

    def __init__(self, trees: tuple[str, ...]) -> None:
        self.features: dict[str, int] = {}
        self._depth = 0
        self._nodes: list[tuple[int, float, int, int]] = []
        self._roots = np.array([self._add_tree(number, tree) for number, tree in enumerate(trees)], np.int64)
        table = np.array(self._nodes).reshape(-1, 4)
        self._value = table[:, 1]
        self._feature, self._left, self._right = table[:, [0, 2, 3]].T.astype(np.int64)

    def _add_tree(self, number: int, tree: str) -> int:
        words = iter(tree.split())
        try:
            root = self._add(words, 0)
            if next(words, None):
                raise ValueError("it goes on after its last leaf")
        except ValueError as error:
            raise ValueError(f"tree {number}: {error}") from None
        return root

    def _add(self, words: Iterator[str], depth: int) -> int:
        word, index = next(words, None), len(self._nodes)
        if word is None or depth > _MAX_DEPTH:
            raise ValueError("a branch has no leaf")
        name, _, number = word.rpartition("<=")
        if not math.isfinite(value := float(number)):
            raise ValueError(f"{number} is not finite")
        self._nodes.append((0, value, index, index))
        self._depth = max(self._depth, depth)
        if name:
            feature = self.features.setdefault(name, len(self.features))
            self._nodes[index] = feature, value, self._add(words, depth + 1), self._add(words, depth + 1)
        return index

    def sums(self, features: Mapping[str, Floats], count: int) -> Floats:
        """For each of `count` candidates, the sum of the leaves that it reaches. An absent feature is 0."""
        absent = np.zeros(count)
        table = np.array([features.get(name, absent) for name in self.features] or [absent]).T
        rows, at = np.arange(count)[:, None], np.tile(self._roots, (count, 1))
        for _ in range(self._depth):
            at = np.where(table[rows, self._feature[at]] <= self._value[at], self._left[at], self._right[at])
        sums: Floats = self._value[at].sum(axis=1)
        return sums


@lru_cache(maxsize=8)
def forest_of(trees: tuple[str, ...]) -> Forest:
    """Every job holds its model, and most hold the same trees."""
    return Forest(trees)
