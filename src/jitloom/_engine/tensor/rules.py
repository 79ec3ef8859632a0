"""Gradient rules that are written in Python, on handles."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.node import ArrayType
from jitloom._engine.ops.elementwise import cast
from jitloom._engine.ops.shapes import identity
from jitloom._engine.tensor.backward import attach_rule
from jitloom._engine.tensor.handle import TensorBase, TensorT, apply, fresh_leaf
from jitloom._engine.tensor.mode import CONTEXT
from jitloom._engine.tensor.records import STOPPED, Tracked

Backward: TypeAlias = Callable[[list[TensorT | None]], Sequence[TensorT | None]]
"""From the gradient of each output to that of each input. None stands for no gradient."""


def tensor_for(kind: type[TensorT], tracked: Tracked) -> TensorT:
    """A handle that passes its gradient on to the record, which keeps its owner."""
    value, history = tracked
    handle = kind._of(value, STOPPED)
    if not history.stopped:
        handle._grad_fn = history
        handle = apply(kind, identity, [handle])
    return handle


def with_backward(
    who: str,
    kind: type[TensorT],
    inputs: Sequence[TensorBase],
    outputs: Sequence[TensorT],
    backward: Backward[TensorT] | None,
) -> list[TensorT]:
    """New handles for `outputs`, as if one op with the gradient `backward` had made them.

    Without `backward`, they start a history of their own.
    """
    floats = [each for each in inputs if each._stored.type.dtype.is_float]
    is_tracked = any(not each._grad_fn.stopped for each in floats)
    if not outputs or not CONTEXT.grad_enabled or backward is None or not is_tracked:
        values = [each._storage.value for each in outputs]
        is_stopped = bool(floats) and not is_tracked
        return [kind._of(v, STOPPED if is_stopped else fresh_leaf(v.type.dtype)) for v in values]
    expected = [(each._stored.type, each._grad_fn) for each in inputs]

    def rule(seeds: list[Tracked | None]) -> list[Tracked | None]:
        grads = backward([seed and tensor_for(kind, seed) for seed in seeds])
        return [
            None
            if grad is None or parent.stopped
            else fitted(f"The gradient that {who} gave for input {number}", grad, wanted)
            for number, (grad, (wanted, parent)) in enumerate(zip(grads, expected, strict=False))
        ]

    return attach_rule(kind, inputs, outputs, rule)


def fitted(what: str, grad: TensorBase, wanted: ArrayType) -> Tracked:
    """A gradient that a user gave, in the dtype that is due."""
    shape = grad._stored.type.shape
    if shape != wanted.shape:
        raise ShapeError(f"{what} has shape {list(shape)}, but must have {list(wanted.shape)}.")
    result: TensorBase = apply(type(grad), cast, [grad], (("dtype", wanted.dtype),))
    return result._tracked()
