"""Sparse arrays, given as `values` and their `indices`, which has a row for each axis."""

from __future__ import annotations

from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import INT64, Scalar
from jitloom._engine.ir.elementwise import MAXIMUM, constant, full_like, where
from jitloom._engine.ir.node import Node, Shape
from jitloom._engine.ir.reindex import broadcast_to, identity_of
from jitloom._engine.ops.elementwise import in_working_precision
from jitloom._engine.ops.indexing import LOOKUP, WHOLE, select, take, update
from jitloom._engine.ops.reductions import position_over
from jitloom._engine.ops.shapes import unsqueeze


def _coordinates(indices: Node, rank: int) -> list[Node]:
    return [select(indices, key=(axis, WHOLE)) for axis in range(rank)]


@composite(sizes=("shape",))
def coo_to_dense(indices: Node, values: Node, *, shape: Shape) -> Node:
    """Values at the same place add up. Each may be a block of the last axes."""
    zeros, rank = broadcast_to(constant(0, values.dtype), shape), len(shape) + 1 - values.ndim
    key = (LOOKUP,) * rank + (WHOLE,) * (values.ndim - 1)
    return update(zeros, values, *_coordinates(indices, rank), key=key, op="add")


def _by_row(op: str, terms: Node, row: Node, rows: int, start: Scalar) -> Node:
    onto = broadcast_to(constant(start, terms.dtype), (rows, terms.shape[1]))
    return update(onto, terms, row, key=(LOOKUP, WHOLE), op=op)


def _is_first_extreme(op: str, terms: Node, row: Node, rows: int) -> Node:
    extremes = _by_row(op, terms, row, rows, identity_of(op, terms.dtype))
    wins, count = terms.eq(take(extremes, row, axis=0)) | terms.ne(terms), terms.shape[0]
    position = position_over(terms, [0], INT64)
    first = _by_row("minimum", where(wins, position, count), row, rows, INT64.limits[1])
    return position.eq(take(first, row, axis=0))


@composite(sizes=("rows",))
def spmm(indices: Node, values: Node, dense: Node, *, rows: int, reduction: str = "add") -> Node:
    """The matrix product, at a cost in proportion to the number of values.

    `reduction` is "add", "mean", "maximum" or "minimum". A row without values gives zeros.
    """
    values, dense, dtype = in_working_precision(values, dense)
    row, column = _coordinates(indices, 2)
    terms = unsqueeze(values, axis=1) * take(dense, column, axis=0)
    if reduction in ("maximum", "minimum"):
        terms = where(_is_first_extreme(reduction, terms, row, rows), terms, 0)
    total = _by_row("add", terms, row, rows, 0)
    if reduction == "mean":
        counts = _by_row("add", full_like(unsqueeze(row, axis=1), 1), row, rows, 0)
        total = total / MAXIMUM(counts, 1)
    return total.cast(dtype)
