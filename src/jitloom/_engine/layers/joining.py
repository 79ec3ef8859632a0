"""Joins of many parts, such as the results of a loop's rounds.

One call with all of them as operands would be traced and planned anew for each count. So each part
is placed by a call of its own, and those calls share a plan. A list that is joined again in each
round, as a decoder's history is, extends the last round's result by one call.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple
from weakref import ref

from jitloom._engine.backends.base import LOCK
from jitloom._engine.bounded import BoundedCache
from jitloom._engine.ir.capture import capturing
from jitloom._engine.ir.node import ArrayType
from jitloom._engine.ops import manipulation
from jitloom._engine.ops.elementwise import cast
from jitloom._engine.ops.indexing import WHOLE
from jitloom._engine.ops.shapes import identity
from jitloom._engine.ops.traits import Op
from jitloom._engine.purity import pure
from jitloom._engine.runtime.batched import TRANSFORMS
from jitloom._engine.tensor.base import TensorT, apply
from jitloom._engine.tensor.context import CONTEXT
from jitloom._engine.tensor.tape import STOPPED

FEW_EQUAL_PARTS, FEW_PARTS = 12, 64
"""Parts of different shapes, like a DenseNet's, seldom come from a loop whose count changes."""


@pure
def join(kind: type[TensorT], op: Op, parts: Sequence[TensorT], axis: int) -> TensorT:
    """`op` is `concat` or `stack`."""
    if capturing() or TRANSFORMS:
        return _join_all(kind, op, parts, axis)
    key = op, axis, parts[0]._stored.serial, CONTEXT.grad_enabled
    last = _LAST_JOINS.get(key)
    if last is None or last.length != len(parts) - 1 or not _are_alike(parts):
        _LAST_JOINS.put(key, _LastJoin(len(parts)))
        return _join_all(kind, op, parts, axis)

    tracked = [part._tracked() for part in parts]
    versions = [(value.serial, node.serial, node.stopped) for value, node in tracked]
    if versions[:-1] == last.versions and (earlier := last.result(kind)) is not None:
        extend = manipulation.push if op is manipulation.stack else op
        joined = apply(kind, extend, (earlier, parts[-1]), (("axis", axis),))
    else:
        joined = _join_all(kind, op, parts, axis)
    # The caller gets a node of its own, whose gradient has no share of the later joins'.
    result: TensorT = apply(kind, identity, (joined,))
    _LAST_JOINS[key] = _LastJoin(len(parts), versions, ref(result._stored), ref(joined._grad_fn))
    return result


class _LastJoin(NamedTuple):
    """Of a list, which is known by its first part. It keeps nothing alive."""

    length: int
    versions: Any = None
    value: Any = None
    node: Any = None

    def result(self, kind: type[TensorT]) -> TensorT | None:
        with LOCK:  # a running flush may be overwriting a value that only it reaches
            value, node = self.value(), self.node()
        if value is None or node is None or node.inputs is None:
            return None
        if node is not STOPPED and node.step is None:  # pruned
            return None
        holder = value.holder
        tensor = kind._of(value, node)
        value.holder = holder
        return tensor


_LAST_JOINS: BoundedCache[Hashable, _LastJoin] = BoundedCache(64)


def _are_alike(parts: Sequence[TensorT]) -> bool:
    type = parts[0]._stored.type
    return bool(type.size) and all(part._stored.type is type for part in parts)


def _join_all(kind: type[TensorT], op: Op, parts: Sequence[TensorT], axis: int) -> TensorT:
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
