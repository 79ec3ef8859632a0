"""View ops: how to apply them, and how to write back through them.

Each is an ordinary composite, so a view that is only read costs nothing extra.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from jitloom._engine.ir.call import CALLS
from jitloom._engine.ir.capture import CAPTURES
from jitloom._engine.ir.dtypes import INT64
from jitloom._engine.ops import creation, indexing, shapes
from jitloom._engine.ops.elementwise import UNARY
from jitloom._engine.ops.indexing import LOOKUP
from jitloom._engine.runtime.batched import TRANSFORMS
from jitloom._engine.runtime.pending import record
from jitloom._engine.runtime.value import type_only
from jitloom._engine.tensor.base import TensorT, apply, new_tensor
from jitloom._engine.tensor.context import CONTEXT, PLACEMENT
from jitloom._engine.tensor.flushing import LIVE_TENSORS
from jitloom._engine.tensor.layout import Layout
from jitloom._engine.tensor.numpy_views import ViewOp
from jitloom._engine.tensor.tape import STOPPED, GradNode, stand_ins

ViewSpec: TypeAlias = tuple[ViewOp, Layout]
"""A view op, and the layout of its result."""

NEGATION: ViewOp = UNARY["neg"], ()
"""Of a conjugate's imaginary part. No strides describe such a view."""

_INVERTIBLE = indexing.select, shapes.reshape, shapes.permute


def _reshaped(kind: type[TensorT], x: TensorT, shape: Sequence[int]) -> Any:
    return apply(kind, shapes.reshape, (x,), (("shape", shape),))


def apply_view(kind: type[TensorT], x: TensorT, view_op: ViewOp) -> TensorT:
    """A fast path of `apply`. A view cannot fail in a kernel, so its call site is not looked up."""
    storage, (op, attributes) = x._storage, view_op
    value = storage.stored if storage.backing is None else storage.value
    call = CALLS.get((op, attributes, value.type))
    if call is None or CAPTURES or TRANSFORMS or len(LIVE_TENSORS.recent) > LIVE_TENSORS.deadline:
        result: TensorT = apply(kind, op, (x,), attributes)
        return result
    (moved,) = record(call, [value], PLACEMENT.device, value.site)
    node = STOPPED
    if not x._grad_fn.stopped and CONTEXT.grad_enabled:  # it is linear, so saves no elements
        node = GradNode(call, (x._grad_fn,), stand_ins(call), (type_only(moved),))
    return new_tensor(kind, moved, node)  # type: ignore[no-any-return]


def apply_views(kind: type[TensorT], x: TensorT, ops: Sequence[ViewOp]) -> TensorT:
    for op in ops:
        x = apply_view(kind, x, op)
    return x


def write_back(kind: type[TensorT], base: TensorT, ops: Sequence[ViewOp], new: TensorT) -> TensorT:
    """`base`, with `new` in the place of the view that `ops` lead to."""
    if NEGATION in ops:
        new = apply_view(kind, new, NEGATION) if ops.count(NEGATION) % 2 else new
        ops = [op for op in ops if op != NEGATION]
        if not ops:
            return new
    if not all(op in _INVERTIBLE for op, _ in ops):
        return _scattered(kind, base, ops, new)
    chain = [base]
    for each in ops[:-1]:
        chain.append(apply_view(kind, chain[-1], each))
    for old, (op, ((_, setting),)) in zip(reversed(chain), reversed(ops), strict=True):
        if op is indexing.select:
            new = apply(kind, indexing.update, (old, new), (("key", setting), ("op", "set")))
        elif op is shapes.reshape:
            new = _reshaped(kind, new, old._stored.type.shape)
        else:
            inverse = tuple(sorted(range(len(setting)), key=setting.__getitem__))
            new = apply(kind, op, (new,), (("axes", inverse),))
    return new if ops[0][0] is indexing.select else _storable(kind, new)


def _storable(kind: type[TensorT], x: TensorT) -> TensorT:
    """A flush stores no view unasked, so a base that stayed one would pile up all its writes."""
    result: TensorT = apply(kind, shapes.fusible_copy, (x,))
    return result


def _scattered(kind: type[TensorT], base: TensorT, ops: Sequence[ViewOp], new: TensorT) -> TensorT:
    """For any view ops: applied to the elements' positions, they tell where each one lies."""
    shape = base._stored.type.shape
    flat = (math.prod(shape),)
    numbers = apply(kind, creation.iota, (), (("shape", flat), ("axis", 0), ("dtype", INT64)))
    places = apply_views(kind, _reshaped(kind, numbers, shape), ops)
    operands = _reshaped(kind, base, flat), new, places
    written = apply(kind, indexing.update, operands, (("key", (LOOKUP,)), ("op", "set")))
    return _storable(kind, _reshaped(kind, written, shape))
