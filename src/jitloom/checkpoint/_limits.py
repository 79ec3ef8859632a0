"""Bounds on what a file can make its reader do."""

from __future__ import annotations

import argparse
import math
from collections import OrderedDict, deque
from collections.abc import Iterable, Mapping
from itertools import chain
from types import SimpleNamespace
from typing import Any

import numpy as np

from jitloom.checkpoint._errors import TRUST, CheckpointError

MAX_DEPTH = 100
FREE_BYTES = 256 << 20
MAX_INFLATION = 64
ITEM_BYTES = 32
"""What an item of a container counts for."""

NAMESPACES = argparse.Namespace, SimpleNamespace
SCALARS = frozenset((type(None), bool, int, float, str, bytes))


def too_deep() -> CheckpointError:
    return CheckpointError(f"The containers nest deeper than the limit of {MAX_DEPTH} levels.")


class Budget:
    """The bytes that a file may turn into, by compression, expanded views and repetition."""

    def __init__(self, file_size: int, *, trusted: bool) -> None:
        self.limit = math.inf if trusted else FREE_BYTES + MAX_INFLATION * file_size
        self._spent = 0

    def spend(self, nbytes: int, what: str) -> None:
        self._spent += nbytes
        if self._spent > self.limit:
            raise CheckpointError(
                f"With {what}, the content inflates to over {self.limit:,} bytes. The limit is "
                f"{FREE_BYTES >> 20} MiB plus {MAX_INFLATION} times the size of the file.",
                hint=TRUST,
            )


def children(node: Any) -> Iterable[Any] | None:
    """All that a container holds, keys too, or None for a leaf."""
    if isinstance(node, NAMESPACES):
        node = vars(node)
    if type(node) is OrderedDict:
        return chain(node, node.values(), vars(node).values())
    if isinstance(node, Mapping):
        return chain(node, node.values())
    if isinstance(node, list | tuple | set | frozenset | deque):
        return node
    return node.flat if isinstance(node, np.ndarray) and node.dtype == object else None


class Survey:
    """Visits each container once, however often it is referred to, and bounds their nesting."""

    def __init__(self, root: Any) -> None:
        self.leaves: list[Any] = []
        """Apart from scalars."""
        self._known: dict[int, tuple[int, int]] = {}
        self.items = self._measure(root, 0)[1]
        """How many there would be if nothing were shared."""

    def _measure(self, node: Any, depth: int) -> tuple[int, int]:
        if id(node) in self._known:
            return self._known[id(node)]
        self._known[id(node)] = 0, 1  # which is what a cycle finds
        below = children(node)
        if below is None:
            self.leaves.append(node)
            return 0, 1
        if depth >= MAX_DEPTH:
            raise too_deep()
        height, items = 1, 1
        for child in below:
            its_height, its_items = (
                (0, 1) if type(child) in SCALARS else self._measure(child, depth + 1)
            )
            height, items = max(height, its_height + 1), items + its_items
        if height > MAX_DEPTH:
            raise too_deep()
        self._known[id(node)] = height, items
        return height, items
