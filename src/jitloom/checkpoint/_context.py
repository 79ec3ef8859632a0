"""What the readers of one file share, and the limits on what a file can make them do."""

from __future__ import annotations

import argparse
import math
import pickle
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain
from types import SimpleNamespace
from typing import Any

import numpy as np

from jitloom.checkpoint._errors import TRUST, CheckpointError
from jitloom.checkpoint._tensor import FileTensor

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


@dataclass(frozen=True)
class Dialect:
    """A front end's own objects for the globals that a pickle names, by their full names."""

    constants: Mapping[str, Any] = field(default_factory=dict)
    functions: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """They must be safe to call with whatever an untrusted file passes."""
    package: str = "torch"
    """Where a trusted file's other names in `torch` are found."""
    allowed: Mapping[str, Any] = field(default_factory=dict)
    """What the user trusts, in a file that is otherwise not trusted."""
    refuses_unknown: bool = False
    """Whether another name is an error, rather than a placeholder."""
    has_storages: bool = False
    """Whether its tensors share storages. If not, equal views become one object."""
    restore: Callable[[Any, Any, Any], Any] | None = None
    """Gives a tensor its class, unless that is None, and its attributes."""
    unpickler: Any = pickle.Unpickler
    """For a trusted file."""
    unpickler_options: Mapping[str, Any] = field(default_factory=dict)


PLAIN = Dialect()


@dataclass(eq=False)
class Context:
    construct: Callable[[FileTensor], Any]
    size: int
    trusted: bool
    dialect: Dialect = PLAIN

    def __post_init__(self) -> None:
        self.budget = Budget(self.size, trusted=self.trusted)
        self.notes: list[str] = []
        """For the one warning that a load may give."""
        self._made: dict[int, Any] = {}
        """Kept alive, so that no other object gets one of their ids."""

    def make(self, tensor: FileTensor) -> Any:
        """The front end's object for a tensor."""
        self.budget.spend(tensor.nbytes, f"a tensor of shape {list(tensor.shape)}")
        made = self.construct(tensor)
        self._made[id(made)] = made
        return made

    def has_made(self, made: Any) -> bool:
        return id(made) in self._made
