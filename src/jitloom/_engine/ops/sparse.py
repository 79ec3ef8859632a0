"""Sparse arrays, given as `values` and their `indices`, which has a row for each axis."""

from __future__ import annotations

from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.elementwise import constant
from jitloom._engine.ir.node import Node, Shape
from jitloom._engine.ir.reindex import broadcast_to
from jitloom._engine.ops.elementwise import in_working_precision
from jitloom._engine.ops.indexing import LOOKUP, WHOLE, select, take, update
from jitloom._engine.ops.shapes import unsqueeze


def _coordinates(indices: Node, rank: int) -> list[Node]:
    return [select(indices, key=(axis, WHOLE)) for axis in range(rank)]


@composite(sizes=("shape",))
def coo_to_dense(indices: Node, values: Node, *, shape: Shape) -> Node:
    """Values at the same place add up. Each may be a block of the last axes."""
    zeros, rank = broadcast_to(constant(0, values.dtype), shape), len(shape) + 1 - values.ndim
    key = (LOOKUP,) * rank + (WHOLE,) * (values.ndim - 1)
    return update(zeros, values, *_coordinates(indices, rank), key=key, op="add")


@composite(sizes=("rows",))
def spmm(indices: Node, values: Node, dense: Node, *, rows: int) -> Node:
    """The matrix product, at a cost in proportion to the number of values."""
    values, dense, dtype = in_working_precision(values, dense)
    row, column = _coordinates(indices, 2)
    terms = unsqueeze(values, axis=1) * take(dense, column, axis=0)
    zeros = broadcast_to(constant(0, terms.dtype), (rows, dense.shape[1]))
    return update(zeros, terms, row, key=(LOOKUP, WHOLE), op="add").cast(dtype)
