"""One step of a CPU plan, before its sizes are known."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from jitloom._engine.backends.compiled import Argument
from jitloom._engine.backends.kernel_cache import KernelSource
from jitloom._engine.ir.expr import Index

LaunchArgument: TypeAlias = "Argument | KernelSource"


@dataclass(frozen=True)
class Launch:
    """`source` defines `void KERNEL(const index_t *args, begin, end, void *scratch)`."""

    source: KernelSource
    arguments: list[LaunchArgument]
    """A `KernelSource` among them is passed as a function pointer."""
    tasks: Index
    work: Index
    """Roughly, in additions of one element. It decides how many threads are worth waking."""
    rearranges: bool = False
    """Whether it only rearranges one array, so that its result holds while that array does."""
