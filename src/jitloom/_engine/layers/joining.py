"""Joins of many parts, such as the results of a loop's rounds.

One call with all of them as operands would be traced and planned anew for each count. So each part
is placed by a call of its own, and those calls share a plan.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from jitloom._engine.ir.capture import capturing
from jitloom._engine.ir.node import ArrayType
from jitloom._engine.ops import manipulation
from jitloom._engine.ops.elementwise import cast
from jitloom._engine.ops.indexing import WHOLE
from jitloom._engine.ops.traits import Op
from jitloom._engine.purity import pure
from jitloom._engine.tensor.base import TensorT, apply

FEW_EQUAL_PARTS, FEW_PARTS = 12, 64
"""Parts of different shapes, like a DenseNet's, seldom come from a loop whose count changes."""


@pure
def join(kind: type[TensorT], op: Op, parts: Sequence[TensorT], axis: int) -> TensorT:
    """`op` is `concat` or `stack`."""
    joined: Any = None
    is_many = len(parts) > FEW_EQUAL_PARTS and not capturing()
    types = [part._stored.type for part in parts] if is_many else []
    if not (found := types and _places(types, axis, is_stack=op is manipulation.stack)):
        return apply(kind, op, parts, (("axis", axis),))  # type: ignore[no-any-return]
    (shape, keys), place = found, manipulation.PLACE[op]
    for part, key in zip(parts, keys, strict=True):
        joined = apply(kind, place, (joined, part), (("shape", shape), ("key", key)))
    if joined._stored.type.dtype is not types[0].dtype:
        joined = apply(kind, cast, (joined,), (("dtype", types[0].dtype),))
    return joined  # type: ignore[no-any-return]


def _places(
    types: list[ArrayType], axis: int, *, is_stack: bool
) -> tuple[tuple[int, ...], list[Any]] | None:
    """The result's shape and each part's key, or None where the one call is better, or raises."""
    first, distinct = types[0], set(types)
    rank = len(first.shape) + is_stack
    if not -rank <= axis < rank or (len(distinct) > 1 and (is_stack or len(types) <= FEW_PARTS)):
        return None
    axis %= rank
    before, after = first.shape[:axis], first.shape[axis + (not is_stack) :]
    entries: Sequence[Any] = range(len(types))
    total = len(types)
    if not is_stack:
        for each in distinct:
            around = each.dtype, len(each.shape), each.shape[:axis], each.shape[axis + 1 :]
            if around != (first.dtype, rank, before, after):
                return None
        counts = [each.shape[axis] for each in types]
        *starts, total = accumulate(counts, initial=0)
        entries = [(start, count, 1) for start, count in zip(starts, counts, strict=True)]
    leading, trailing = (WHOLE,) * len(before), (WHOLE,) * len(after)
    return (*before, total, *after), [(*leading, entry, *trailing) for entry in entries]
