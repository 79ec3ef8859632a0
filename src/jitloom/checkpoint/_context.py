"""What the readers of one file share."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from jitloom.checkpoint._limits import Budget
from jitloom.checkpoint._tensor import Tensor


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


class Context:
    def __init__(
        self,
        construct: Callable[[Tensor], Any],
        size: int,
        *,
        trusted: bool,
        dialect: Dialect = PLAIN,
    ) -> None:
        self.trusted = trusted
        self.dialect = dialect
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
