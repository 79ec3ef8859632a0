"""A recorded round of calls as the body of a loop: the op behind `scan`."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any, NamedTuple, cast

from jitloom._engine.errors import DTypeError, ShapeError
from jitloom._engine.ir.autodiff import detach
from jitloom._engine.ir.call import ErasedType, restore_shape
from jitloom._engine.ir.checks import require
from jitloom._engine.ir.composite import Attributes, Composite, composite
from jitloom._engine.ir.dtypes import BOOL, UINT64, DType
from jitloom._engine.ir.elementwise import constant
from jitloom._engine.ir.loop import loop
from jitloom._engine.ir.node import ArrayType, Node, Shape
from jitloom._engine.ir.reindex import axes_over, broadcast_to, index
from jitloom._engine.ops.random import advanced
from jitloom._engine.runtime.executable import CallGraph, CallNode, Use, Zeros


class Unread(NamedTuple):
    """An operand of which only the type matters."""

    type: ErasedType

    def at(self, sizes: Iterator[int]) -> Zeros:
        """A declared gradient may still name it."""
        return Zeros(cast("ArrayType", restore_shape(self.type, sizes)))


class RoundCall(NamedTuple):
    op: Composite[..., Any]
    attributes: Attributes
    """With their sizes erased."""
    operands: tuple[Use | Unread | None, ...]

    def at(self, sizes: Iterator[int]) -> CallNode:
        attributes = self.op.with_sizes(self.attributes, sizes)
        operands = [x.at(sizes) if type(x) is Unread else x for x in self.operands]
        return CallNode(self.op, attributes, operands)  # type: ignore[arg-type]


class Round(NamedTuple):
    """Its inputs are the carries, the slices, and then the invariants."""

    calls: tuple[RoundCall, ...]
    carries: int
    slices: int
    outputs: tuple[Use, ...]
    """The next carries, and then what is stacked."""
    keys: tuple[int, ...]
    """The inputs that are keys of random streams."""


@lru_cache(maxsize=512)
def scan_op(round: Round) -> Composite[..., Any]:
    """After the round's inputs it takes, for each key, how many numbers a round draws from it."""
    return Composite(partial(_scan, round), ("sizes", "length"), "scan")


def _scan(
    round: Round, *operands: Node, sizes: Shape, length: int | None, reverse: bool
) -> tuple[Node, ...]:
    carries, moving, inputs = (
        round.carries,
        round.carries + round.slices,
        len(operands) - len(round.keys),
    )
    xs, remaining = list(operands[carries:moving]), iter(sizes)
    count = xs[0].shape[0] if length is None else length
    if count < 0:
        raise ShapeError(f"scan got a length of {count}.")
    if any(x.shape[0] != count for x in xs):
        shapes = " and ".join(str(list(x.shape)) for x in xs)
        wanted = "of one length" if length is None else f"of the given length, {length}"
        raise ShapeError(f"scan needs xs whose first axes are {wanted}, but got shapes {shapes}.")
    calls = {n: call.at(remaining) for n, call in enumerate(round.calls)}
    # Each round draws the numbers that it would in a Python loop.
    (t,) = axes_over(count)
    done = index((t,), count - 1 - t if reverse else t, UINT64)
    strides = zip(round.keys, operands[inputs:], strict=True)
    xs += [advanced(operands[n], done * stride.cast(UINT64)) for n, stride in strides]

    def step(state: list[Node], slices: list[Node]) -> tuple[list[Node], list[Node]]:
        given = [*state, *slices[: round.slices], *operands[moving:inputs]]
        for n, key in zip(round.keys, slices[round.slices :], strict=True):
            given[n] = key
        pairs = zip(CallGraph([], calls, round.outputs).apply(given), round.outputs, strict=True)
        results = [detach(x) if use.is_detached else x for x, use in pairs]
        for n, (old, new) in enumerate(zip(state, results, strict=False)):
            if old.dtype is not new.dtype or old.shape != new.shape:
                raise (ShapeError if old.dtype is new.dtype else DTypeError)(
                    f"scan's function turns a {old.type} into a {new.type}, as leaf {n} of "
                    "the carry.",
                    hint="Give init the shapes and dtypes that the function returns.",
                )
        return results[:carries], results[carries:]

    finals, stacks = loop(step, operands[:carries], xs, count, reverse=reverse)
    return *finals, *stacks


@composite(sizes=("shape",))
def round_variable(*, shape: Shape, dtype: DType) -> Node:
    """A carry or a slice while its round is recorded. It is computed only if it has escaped."""
    message = "An array from inside scan's function is used outside it; return it as an output"
    return require(broadcast_to(constant(0, dtype), shape), constant(False, BOOL), message)
