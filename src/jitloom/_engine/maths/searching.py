"""Finding elements. Where the data decides a shape, the caller reads a count and passes it in."""

from __future__ import annotations

import math

from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import BOOL, INT32, INT64, DType
from jitloom._engine.ir.elementwise import where
from jitloom._engine.ir.expr import Lookup
from jitloom._engine.ir.node import Node
from jitloom._engine.ir.ordered import scan
from jitloom._engine.ir.reindex import axes_over, index, reduce, reindex_reduce, reshape


def counter_for(count: int) -> DType:
    return INT32 if count < 1 << 31 else INT64


@composite
def count_nonzero(x: Node) -> Node:
    return reduce("add", x.cast(BOOL).cast(counter_for(x.size)), range(x.ndim))


def flat_nonzero(x: Node, count: int) -> Node:
    """The row-major positions of the `count` elements that are not zero."""
    chosen, dtype = reshape(x.cast(BOOL), [x.size]), counter_for(x.size)
    slots = where(chosen, scan("add", chosen.cast(dtype)), 0) - 1
    (i,) = space = axes_over(x.size)
    return reindex_reduce("set", index(space, i, dtype), [count], [Lookup(0, i)], lookups=[slots])


@composite(sizes=("count",))
def nonzero(x: Node, *, count: int, dtype: DType) -> tuple[Node, ...]:
    """For each axis, the coordinates of the `count` elements that are not zero."""
    flat, found = flat_nonzero(x, count), []
    for axis, extent in enumerate(x.shape):
        coordinate = flat // math.prod(x.shape[axis + 1 :]) if axis < x.ndim - 1 else flat
        found.append((coordinate % extent if axis else coordinate).cast(dtype))
    return tuple(found)
