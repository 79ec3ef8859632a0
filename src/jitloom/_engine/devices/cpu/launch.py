"""One step of a CPU plan, before its sizes are known."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from jitloom._engine.compiler.terms import Buffer
from jitloom._engine.devices.building import Source
from jitloom._engine.devices.c_writer import Argument
from jitloom._engine.ir.expr import Index


class FaultRecord:
    """As an argument: where a kernel reports a failed check."""


class Shifted(NamedTuple):
    """As an argument: the address of an element other than the first."""

    buffer: Buffer
    elements: Index


LaunchArgument: TypeAlias = "Argument | Shifted | Source | type[FaultRecord]"


@dataclass(frozen=True)
class Launch:
    """`source` defines `void KERNEL(const index_t *args, begin, end, void *scratch)`."""

    source: Source
    arguments: list[LaunchArgument]
    """A `Source` among them is passed as a function pointer."""
    tasks: Index
    work: Index
    """Roughly, in additions of one element. It decides how many threads are worth waking."""
