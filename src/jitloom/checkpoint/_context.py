"""What the readers of one file share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jitloom.checkpoint._limits import Budget
from jitloom.checkpoint._tensor import Tensor


class Context:
    def __init__(self, construct: Callable[[Tensor], Any], size: int, *, trusted: bool) -> None:
        self.trusted = trusted
        self.budget = Budget(size, trusted=trusted)
        self.notes: list[str] = []
        """For the one warning that a load may give."""
        self._construct = construct
        self._made: dict[int, Any] = {}
        """Kept alive, so that no other object gets one of their ids."""

    def make(self, tensor: Tensor) -> Any:
        """The front end's object for a tensor."""
        self.budget.spend(tensor.nbytes, f"a tensor of shape {list(tensor.shape)}")
        made = self._construct(tensor)
        self._made[id(made)] = made
        return made

    def has_made(self, made: Any) -> bool:
        return id(made) in self._made
