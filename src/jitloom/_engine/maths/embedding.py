"""Turning integer codes into vectors."""

from __future__ import annotations

from jitloom._engine.errors import DTypeError, ShapeError
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import BOOL, INT32, INT64, DType
from jitloom._engine.ir.elementwise import check_index
from jitloom._engine.ir.node import Node
from jitloom._engine.ir.reindex import axes_over, index, reindex
from jitloom._engine.maths.indexing import take


def as_codes(x: Node) -> Node:
    """Signed integers that hold each value of `x`. Floats are truncated."""
    fits = x.dtype is INT32 or x.dtype.itemsize < 4
    return x.cast(INT32 if fits else INT64)


@composite
def embedding(codes: Node, table: Node, *, wrap: bool) -> Node:
    """The row of `table` for each code. With `wrap`, negative codes count from the end."""
    if table.ndim != 2:
        raise ShapeError(f"embedding expects a weight of [rows, width], not {list(table.shape)}.")
    if codes.dtype is BOOL:
        raise DTypeError(f"embedding takes integer indices, but got {codes.type}.")
    return take(table, as_codes(codes), axis=0, wrap=wrap)


@composite(sizes=("classes",))
def one_hot(labels: Node, *, classes: int, dtype: DType) -> Node:
    labels = as_codes(labels)
    labels = check_index(labels, (labels >= 0) & (labels < classes), classes, "label")
    *places, class_ = space = axes_over(*labels.shape, classes)
    chosen = reindex(labels, space, places, in_bounds=True)
    return index(space, class_, labels.dtype).eq(chosen).cast(dtype)
