"""Collectives: the only primitives whose result depends on other processes.

Each is a `Start` and a `Wait`, so that other work can run between them. Processes pair their
collectives by position, so a graph keeps its starts in the order of recording, and never merges
two that are alike.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

from jitloom._engine.ir.dtypes import DType
from jitloom._engine.ir.node import Primitive
from jitloom._engine.purity import opaque

Kind: TypeAlias = Literal["all_reduce", "reduce", "broadcast", "all_gather", "reduce_scatter"]
Ranks: TypeAlias = tuple[int, ...]
"""The members of a group, by their ranks in the job. The whole job is ()."""


@opaque
@dataclass(frozen=True)
class Collective:
    """What every process must agree on, beside the shapes."""

    kind: Kind
    op: str = "add"
    """Or "mul", "maximum" or "minimum"."""
    root: int = 0
    """Counted within the group."""
    subject: str = ""
    """Names the arrays in errors, if the program did not ask for the collective itself."""
    can_wait: bool = False
    """Whether the result is needed so late that all other work should go first."""
    ranks: Ranks = ()

    @property
    def reduces(self) -> bool:
        return "reduce" in self.kind

    def __str__(self) -> str:
        details = [self.op] * self.reduces
        details += [f"root {self.root}"] * (self.kind in ("reduce", "broadcast"))
        details += [f"ranks {list(self.ranks)}"] * bool(self.ranks)
        name = f"{self.kind} ({', '.join(details)})" if details else self.kind
        return f"{name} of {self.subject}" if self.subject else name


@dataclass(frozen=True)
class Start(Primitive):
    """Lays its first `parts` arguments end to end in its result, and starts the collective on it.

    For a gather, that is this process's share of the result. In a plan, one more argument is the
    start before it. Only a `Wait` may read the elements.
    """

    collective: Collective
    dtype: DType
    parts: int


@dataclass(frozen=True)
class Wait(Primitive):
    """The finished result of a `Start`, in the same memory."""

    can_wait: bool
