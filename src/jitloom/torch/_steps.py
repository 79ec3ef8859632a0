"""The steps that lead from a tensor to a view of it: how to take each, and how to undo it.

A step is one of the engine's ordinary composites, so a view that is only read costs nothing extra.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from operator import mul
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided, sliding_window_view
from numpy.typing import NDArray

from jitloom._engine.ir.call import CALLS
from jitloom._engine.ir.capture import CAPTURES
from jitloom._engine.ir.composite import Attributes, Composite
from jitloom._engine.ir.dtypes import INT64
from jitloom._engine.ops import creation, indexing, manipulation, shapes
from jitloom._engine.ops.elementwise import UNARY
from jitloom._engine.ops.indexing import LOOKUP, WHOLE, Key
from jitloom._engine.runtime.value import record, type_only
from jitloom._engine.tensor.handle import TensorT, apply
from jitloom._engine.tensor.mode import CONTEXT, PLACEMENT
from jitloom._engine.tensor.records import STOPPED, GradNode
from jitloom._engine.tensor.upkeep import LIVE_TENSORS
from jitloom.torch._layout import Layout

ViewOp: TypeAlias = tuple[Composite[..., Any], Attributes]
ViewSpec: TypeAlias = tuple[ViewOp, Layout]
"""A view op, and the layout of its result."""

NEGATION: ViewOp = UNARY["neg"], ()
"""Of a conjugate's imaginary part. No strides describe such a view."""

_INVERTIBLE = indexing.select, shapes.reshape, shapes.permute


def _reshaped(kind: type[TensorT], x: TensorT, shape: Sequence[int]) -> Any:
    return apply(kind, shapes.reshape, (x,), (("shape", shape),))


def take(kind: type[TensorT], x: TensorT, step: ViewOp) -> TensorT:
    """`apply`, less what no step needs. It cannot fail in a kernel, so its line is not sought."""
    storage, (op, attributes) = x._storage, step
    value = storage.stored if storage.backing is None else storage.value
    call = CALLS.get((op, attributes, value.type))
    if call is None or CAPTURES or len(LIVE_TENSORS.recent) > LIVE_TENSORS.deadline:
        result: TensorT = apply(kind, op, (x,), attributes)
        return result
    (moved,) = record(call, [value], PLACEMENT.device, value.site)
    if x._grad_fn.stopped or not CONTEXT.grad_enabled:
        return kind._of(moved, STOPPED)
    # A step is linear, so its gradient needs no elements.
    return kind._of(moved, GradNode(call, [x._grad_fn], [type_only(value)], [type_only(moved)]))


def follow(kind: type[TensorT], x: TensorT, steps: Sequence[ViewOp]) -> TensorT:
    for step in steps:
        x = take(kind, x, step)
    return x


def put_back(kind: type[TensorT], root: TensorT, steps: Sequence[ViewOp], new: TensorT) -> TensorT:
    """`root`, with `new` in the place of the view that `steps` lead to."""
    if NEGATION in steps:
        new = take(kind, new, NEGATION) if steps.count(NEGATION) % 2 else new
        steps = [step for step in steps if step != NEGATION]
        if not steps:
            return new
    if not all(op in _INVERTIBLE for op, _ in steps):
        return _scattered(kind, root, steps, new)
    stages = [root]
    for step in steps[:-1]:
        stages.append(take(kind, stages[-1], step))
    for old, (op, ((_, setting),)) in zip(reversed(stages), reversed(steps), strict=True):
        if op is indexing.select:
            new = apply(kind, indexing.update, (old, new), (("key", setting), ("op", "set")))
        elif op is shapes.reshape:
            new = _reshaped(kind, new, old._stored.type.shape)
        else:
            inverse = tuple(sorted(range(len(setting)), key=setting.__getitem__))
            new = apply(kind, op, (new,), (("axes", inverse),))
    return new if steps[0][0] is indexing.select else _kept(kind, new)


def _kept(kind: type[TensorT], x: TensorT) -> TensorT:
    """A flush stores no view unasked, so a root that stayed one would pile up all its writes."""
    result: TensorT = apply(kind, shapes.fusible_copy, (x,))
    return result


def _scattered(
    kind: type[TensorT], root: TensorT, steps: Sequence[ViewOp], new: TensorT
) -> TensorT:
    """For any steps at all: taking them on the elements' numbers tells where each one lies."""
    shape = root._stored.type.shape
    flat = (math.prod(shape),)
    numbers = apply(kind, creation.iota, (), (("shape", flat), ("axis", 0), ("dtype", INT64)))
    places = follow(kind, _reshaped(kind, numbers, shape), steps)
    operands = _reshaped(kind, root, flat), new, places
    written = apply(kind, indexing.update, operands, (("key", (LOOKUP,)), ("op", "set")))
    return _kept(kind, _reshaped(kind, written, shape))


def follow_on_host(array: NDArray[Any], steps: Sequence[ViewOp]) -> NDArray[Any] | None:
    """The same view of a NumPy array, or None if NumPy cannot give it without a copy."""
    for op, attributes in steps:
        setting: Any = attributes[0][1] if attributes else None
        if op is indexing.select:
            array = array[_subscripts(setting)]
        elif op is shapes.permute:
            array = array.transpose(setting)
        elif op is shapes.reshape:
            before, array = array, array.reshape(setting)
            if array.size and not np.may_share_memory(before, array):
                return None
        elif op is shapes.expand:
            kept = [n != 1 for n in array.shape]
            strides = [0] * (len(setting) - array.ndim) + [*map(mul, array.strides, kept)]
            array = as_strided(array, setting, strides)
        elif op is manipulation.diagonal:
            found = array.diagonal(setting, *attributes[1][1])
            found.flags.writeable = array.flags.writeable
            array = found
        elif op is shapes.sliding_windows:
            size, step = attributes[1][1], attributes[2][1]
            windows = sliding_window_view(array, size, setting, writeable=array.flags.writeable)
            array = windows[(*[slice(None)] * setting, slice(None, None, step))]
        elif op is shapes.strided:
            strides = [step * array.strides[0] for step in attributes[1][1]]
            array = as_strided(array[attributes[2][1] :], setting, strides)
        else:
            return None
    return array


@lru_cache(maxsize=1024)
def _subscripts(key: Key) -> tuple[Any, ...]:
    return *map(_subscript, key), ...


def _subscript(entry: Any) -> Any:
    if type(entry) is tuple:
        start, count, step = entry
        return slice(start, start + count * step, step)
    return slice(None) if entry is WHOLE else entry
