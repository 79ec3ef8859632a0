"""Turning integer codes into vectors."""

from __future__ import annotations

from jitloom._engine.errors import DTypeError, ShapeError
from jitloom._engine.ir.autodiff import detach
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import BOOL, INT32, INT64, DType
from jitloom._engine.ir.elementwise import MAXIMUM, check_index, full_like, where
from jitloom._engine.ir.expr import Lookup
from jitloom._engine.ir.node import Node, Shape
from jitloom._engine.ir.reindex import axes_over, index, reduce, reindex, reindex_reduce, reshape
from jitloom._engine.ops.elementwise import as_float, like
from jitloom._engine.ops.indexing import take
from jitloom._engine.ops.reductions import renorm
from jitloom._engine.ops.shapes import unsqueeze
from jitloom._engine.ops.sorting import run_numbers


def as_indices(x: Node) -> Node:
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
    return take(table, as_indices(codes), axis=0, wrap=wrap)


def _occurrences(codes: Node, rows: int, dtype: DType) -> Node:
    """How often each row is named."""
    space = axes_over(*codes.shape)
    ones = full_like(codes.cast(dtype), 1)
    return reindex_reduce("add", ones, [rows], [Lookup(0, *space)], lookups=[codes])


@composite(sizes=("rows",))
def named_rows(codes: Node, padding: Node | None, *, rows: int) -> Node:
    """A column that is true in each row that is named, but for row `padding`."""
    codes = codes if padding is None else where(codes.eq(padding), -1, codes)
    return unsqueeze(_occurrences(codes, rows, BOOL), axis=-1)


@composite
def embedding_with_gradient_rules(
    codes: Node, table: Node, frozen: Node | None, *, by_frequency: bool
) -> Node:
    """Row `frozen` gets no gradient. `by_frequency` divides a row's by how often it is named."""
    rows = embedding(codes, table, wrap=False)
    if by_frequency:
        counts = _occurrences(as_indices(codes), table.shape[0], table.dtype.working)
        shared = rows / unsqueeze(take(counts, as_indices(codes), axis=0), axis=-1)
        rows = detach(rows) + (shared - detach(shared)).cast(rows.dtype)
    if frozen is None:
        return rows
    return where(unsqueeze(codes, axis=-1).eq(frozen), detach(rows), rows)


@composite
def embedding_renorm(table: Node, codes: Node, limit: Node, power: Node | None) -> Node:
    """`table`, in which each named row is scaled to a `power`-norm of at most `limit`.

    Without `power`, the norm is the greatest magnitude.
    """
    limited = renorm(table, power, limit, order="inf" if power is None else "any", axes=(1,))
    is_named = unsqueeze(_occurrences(as_indices(codes), table.shape[0], INT32), axis=-1) > 0
    return where(is_named, limited, table)


def _checked_starts(starts: Node, count: int) -> Node:
    """Other starts would silently leave rows out, or count them in the wrong bag."""
    (i,) = space = axes_over(*starts.shape)
    is_first = index(space, i, INT32).eq(0)
    is_in_order = where(is_first, starts.eq(0), starts >= reindex(starts, space, [i - 1]))
    what = "offsets start at 0 and never fall, so offset"
    return check_index(starts, is_in_order & (starts <= count), count, what)


@composite
def embedding_bag(
    rows: Node, starts: Node, counted: Node | None, factors: Node | None, *, op: str, closed: bool
) -> Node:
    """The "sum", "mean" or "max" of the `counted` rows from each start to the next; 0 for none.

    Each row is first multiplied by any `factors`. With `closed`, the last of `starts` only ends
    the last bag.
    """
    starts = _checked_starts(starts, rows.shape[0])
    working, bags = as_float(rows), starts.shape[0] - closed
    working = working if factors is None else working * factors
    places = index(space := axes_over(rows.shape[0]), space[0], starts.dtype)
    bag_of = run_numbers(starts, rows.shape[0])
    bag_of = bag_of if counted is None else where(counted, bag_of, -1)
    row, column = axes_over(*rows.shape)
    at, shape = [Lookup(0, row), column], [bags, rows.shape[1]]
    counts = unsqueeze(_occurrences(bag_of, bags, working.dtype), axis=-1)
    if op != "max":
        total = reindex_reduce("add", working, shape, at, lookups=[bag_of])
        return like(total if op == "sum" else total / MAXIMUM(counts, 1), rows)
    # Only the first of the rows that tie gets the gradient, and a repeated code always ties.
    greatest = reindex_reduce("maximum", detach(working), shape, at, lookups=[bag_of])
    wins = working.eq(reindex(greatest, (row, column), at, lookups=[bag_of])) | working.ne(working)
    candidates = where(wins, unsqueeze(places, axis=-1), rows.shape[0])
    winner = reindex_reduce("minimum", candidates, shape, at, lookups=[bag_of])
    bag, column = space = axes_over(*shape)
    return like(reindex(working, space, [Lookup(0, bag, column), column], lookups=[winner]), rows)


@composite(sizes=("shape",))
def equal_bags(rows: Node, factors: Node | None, *, shape: Shape, op: str) -> Node:
    """The "sum" or "mean" of `embedding_bag`, as a reduction, for [bags, rows in each]."""
    working = as_float(rows) if factors is None else as_float(rows) * factors
    total = reduce("add", reshape(working, (*shape, rows.shape[1])), [1])
    return like(total if op == "sum" else total / max(shape[1], 1), rows)


@composite(sizes=("classes",))
def one_hot(labels: Node, *, classes: int, dtype: DType) -> Node:
    labels = as_indices(labels)
    labels = check_index(labels, (labels >= 0) & (labels < classes), classes, "label")
    *places, class_ = space = axes_over(*labels.shape, classes)
    chosen = reindex(labels, space, places, in_bounds=True)
    return index(space, class_, labels.dtype).eq(chosen).cast(dtype)
