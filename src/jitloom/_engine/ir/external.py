"""A user's own compiled function, as a primitive: a plan calls it on whole row-major arrays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from jitloom._engine.ir.autodiff import Projection
from jitloom._engine.ir.dtypes import FLOAT32
from jitloom._engine.ir.expr import Index
from jitloom._engine.ir.graph import row_major
from jitloom._engine.ir.node import ArrayType, Gradients, Node, Primitive, Stored, stored


class ExternalFunction(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def source(self) -> str: ...
    @property
    def key(self) -> int:
        """63 bits that identify it in any process, so that a plan that calls it can be stored."""

    def run(self, addresses: Sequence[int], extents: Sequence[int], *, on_gpu: bool) -> None:
        """Of the operands and then the results. `extents` has their shapes end to end.

        It may be called on any thread, while the one that flushes holds the runtime's lock.
        """

    def gradient(
        self, seeds: Mapping[int, Node], operands: Sequence[Node], results: Sequence[Node]
    ) -> Gradients:
        """For each operand, from the gradients of some results by their positions."""


EXTERNAL_FUNCTIONS: dict[int, ExternalFunction] = {}
"""By key. Like their libraries, they last as long as the process."""


@dataclass(frozen=True)
class External(Primitive):
    """Projections give its results, the `extras`. Its own one element is never written."""

    key: int
    extras: tuple[ArrayType, ...]
    function: ExternalFunction = field(compare=False, repr=False)

    def gradient(self, grad: Any, out: Node, *args: Node) -> Gradients:
        again, saved = call_external(self.function, args, self.extras), grad.saved_results()
        results = [saved.get(each.primitive, each) for each in again]
        seeds = {projection.position: seed for projection, seed in grad.items()}
        return self.function.gradient(seeds, args, results)


def call_external(
    function: ExternalFunction, operands: Sequence[Node], types: Sequence[ArrayType]
) -> list[Node]:
    EXTERNAL_FUNCTIONS[function.key] = function
    args = tuple([_row_major(x) for x in operands])
    call = Node(External(function.key, tuple(types), function), args, ArrayType((1,), FLOAT32))
    return [Node(Projection(n), (call,), type) for n, type in enumerate(types)]


def _row_major(x: Node) -> Node:
    """Never stored twice over, so that a gradient's call merges with the forward one."""
    return x if x.primitive == Stored(order := row_major(x.type)) else stored(x, order)


def extents_of(node: Node) -> list[Index]:
    """What `ExternalFunction.run` gets for a node of `External`."""
    assert isinstance(node.primitive, External)
    types = *(arg.type for arg in node.args), *node.primitive.extras
    return [extent for type in types for extent in type.extents]
