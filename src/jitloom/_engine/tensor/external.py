"""Ops whose work is done outside the compiler, at the call, on whole arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from jitloom._engine.backends.base import Device
from jitloom._engine.errors import GradientError
from jitloom._engine.ir.call import call_for
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import DType
from jitloom._engine.ir.graph import row_major
from jitloom._engine.ir.node import Node, Shape, stored
from jitloom._engine.ops.elementwise import BINARY
from jitloom._engine.purity import intrinsic, opaque
from jitloom._engine.runtime.pending import record
from jitloom._engine.runtime.value import Value, from_numpy, move, to_numpy
from jitloom._engine.tensor.handle import TensorBase, TensorT, apply
from jitloom._engine.tensor.mode import PLACEMENT
from jitloom._engine.tensor.records import STOPPED, Tracked
from jitloom._engine.tensor.rules import tensor_for, with_backward
from jitloom._engine.tensor.upkeep import compute

Partial: TypeAlias = Callable[[list[Value], list[Value], int, Value], Value]
"""The gradient of one input, from the inputs, the outputs, and one output's number and gradient."""


@opaque
class Output(NamedTuple):
    shape: Shape
    dtype: DType
    start: Value | None = None
    """The elements that it starts with, in place of zeros."""
    overwrites: Sequence[int] = ()
    """The positions of the inputs that are this same array."""


@composite
def _row_major_copy(x: Node) -> Node:
    return stored(x, row_major(x.type))


@intrinsic
def dense(values: Sequence[Value], device: Device) -> list[Value]:
    """Computed values with the same elements, row-major, in the memory of `device`."""
    compute(values)
    results: dict[Value, Value] = {}
    for value in dict.fromkeys(values):
        if device.pool is PLACEMENT.device.pool:
            move(value, PLACEMENT.device)
        if value.device.pool is not device.pool:  # a copy, since the next op wants it where it is
            results[value] = from_numpy(to_numpy(value), value.type.dtype, device)
        elif value.order != row_major(value.type):
            call = call_for(_row_major_copy, (value.type,), ())
            (results[value],) = record(call, [value], PLACEMENT.device, value.site)
    if results:
        compute(list(results.values()))
    return [results.get(value, value) for value in values]


@intrinsic
def with_partials(
    who: str,
    kind: type[TensorT],
    inputs: Sequence[Tracked],
    outputs: list[Value],
    partials: Sequence[Partial | None],
) -> list[TensorT]:
    """Tensors for `outputs`. `partials` differentiate them for the first inputs, once only."""
    values = [value for value, _ in inputs]

    def refuse(_: object) -> list[TensorT | None]:
        raise GradientError(
            f"The gradient of {who} cannot be differentiated again.",
            hint="Wrap it in a Function whose grad is written in differentiable ops.",
        )

    def gradient(partial: Partial, seeds: list[TensorT | None]) -> TensorT:
        given = {number: seed for number, seed in enumerate(seeds) if seed is not None}
        total, *others = [
            kind._of(partial(values, outputs, number, seed._storage.value), STOPPED)
            for number, seed in given.items()
        ]
        for other in others:
            total = apply(kind, BINARY["add"], [total, other])
        sources: list[TensorBase] = [*given.values(), *(tensor_for(kind, each) for each in inputs)]
        return with_backward(who, kind, sources, [total], refuse)[0]

    def backward(seeds: list[TensorT | None]) -> list[TensorT | None]:
        padded = [*partials, *[None] * (len(inputs) - len(partials))]
        return [
            None if partial is None or node.stopped else gradient(partial, seeds)
            for partial, (_, node) in zip(padded, inputs, strict=True)
        ]

    tensors = [tensor_for(kind, each) for each in inputs]
    results = [kind._of(value, STOPPED) for value in outputs]
    return with_backward(who, kind, tensors, results, backward if any(partials) else None)
