"""What a capture takes for a constant, and what for an input."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from jitloom._capture.program.numbers import BindingTime


@dataclass
class Experience:
    """What the captures of one function have seen of its numbers and extents, by their paths."""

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
    """Of the numbers that have been seen to change. None makes them constants."""
    declared: dict[int, frozenset[int]]
    """By the identity of an array, the axes that the user has called dynamic."""
    least_hint: int = 0
    """For a declared extent. At 0 or 1, ops would take it for a constant."""
    guess: int = 2
    """The hint for an int that is read from an array."""
    peels: bool = False
    """Whether the first round of a loop is captured on its own."""
    is_for_saving: bool = False
    """Then there will be no function to fall back on, and no other capture."""

    @property
    def finds_counters(self) -> bool:
        """Whether numbers from outside that change become inputs."""
        return self.binding_time is not None and not self.is_for_saving
