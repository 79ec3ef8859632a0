"""How a device describes itself to the passes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from jitloom._engine.ir.expr import Index, hint
from jitloom._engine.ir.graph import Graph
from jitloom._engine.ir.node import Node, Primitive

if TYPE_CHECKING:
    from jitloom._engine.compiler.graph_passes.contraction import Contraction
    from jitloom._engine.compiler.graph_passes.layout import Layouts


class LibraryCall(Primitive):
    """Work that a device does by its own means. It reads stored operands and writes row-major."""

    @property
    def epilogue_space(self) -> tuple[Index, ...] | None:
        """The loops of an epilogue over the result, if this routine can run one."""
        return None

    @property
    def operations(self) -> Index:
        """The arithmetic that it does, for reports."""
        return 0


class ReductionShape(NamedTuple):
    rows: Index
    length: Index
    along_memory: bool
    footprint: int
    """The elements of the largest array that it reads."""

    @property
    def streams(self) -> bool:
        """Whether it reads about as many elements as it combines, rather than reusing a few."""
        return 4 * self.footprint >= hint(self.rows * self.length)


@dataclass(frozen=True)
class Target:
    lanes: int
    """How many neighbouring elements are best processed together."""
    recompute_limit: int
    """The cost, in additions, from which a value with several readers is stored."""
    claim: Callable[[Contraction, Layouts], Node | None]
    """The contraction's result in terms of routines, or None to leave it to a loop nest."""
    reduction_parts: Callable[[ReductionShape], int]
    """Into how many parts to cut it. That must not depend on the number of threads, or the
    result would."""
    regroup: Callable[[Graph], Graph] = lambda graph: graph
    """The device's own pass over the routines that it has claimed."""
