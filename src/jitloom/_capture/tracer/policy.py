"""Which numbers and extents a capture specializes on, and which it makes symbolic."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from jitloom._capture.program.numbers import BindingTime


@dataclass
class ValueProfile:
    """The numbers and extents that a function's captures have seen, by source path."""

    seen: dict[Hashable, Any] = field(default_factory=dict)
    changing: set[Hashable] = field(default_factory=set)

    def has_changed(self, path: Hashable, value: Any) -> bool:
        if repr(self.seen.setdefault(path, value)) != repr(value):
            self.changing.add(path)
        return path in self.changing


@dataclass(frozen=True)
class Policy:
    """How general a capture tries to be."""

    binding_time: BindingTime | None
    """That of the numbers which have been seen to change. None makes them constants."""
    declared: dict[int, frozenset[int]]
    """By the identity of a tensor, the axes that the user has called dynamic."""
    min_hint: int = 0
    """The least hint of a declared extent. Ops would specialize on 0 or 1."""
    item_hint: int = 2
    """The hint for an int that is read from a tensor."""
    peels: bool = False
    """Whether the first iteration of a loop is captured on its own."""
    is_for_saving: bool = False
    """A saved graph has no function to fall back on, and is never captured again."""

    @property
    def finds_counters(self) -> bool:
        """Whether external numbers that change become inputs."""
        return self.binding_time is not None and not self.is_for_saving
