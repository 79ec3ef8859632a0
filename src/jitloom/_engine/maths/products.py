"""Matrix products."""

from __future__ import annotations

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import DType
from jitloom._engine.ir.elementwise import broadcast_shapes
from jitloom._engine.ir.node import Node
from jitloom._engine.ir.reindex import axes_over, reduce, reindex
from jitloom._engine.maths.checks import check_parameter, in_working_precision
from jitloom._engine.maths.einsum import einstein_sum


@composite
def matmul(a: Node, b: Node) -> Node:
    """As in NumPy: leading axes broadcast, and a vector stands for a row or a column."""
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        raise ShapeError(
            f"matmul cannot multiply shapes {list(a.shape)} and {list(b.shape)}: "
            "the inner extents differ."
        )
    try:
        leading = broadcast_shapes("matmul", a.shape[:-2], b.shape[:-2])
    except ShapeError:
        raise ShapeError(
            f"matmul cannot broadcast the leading axes of {list(a.shape)} and {list(b.shape)}."
        ) from None
    a, b, dtype = in_working_precision(a, b)
    columns = b.shape[-1:] if b.ndim > 1 else ()
    space = axes_over(*leading, *a.shape[-2:-1], *columns, a.shape[-1])
    batch, k = space[: len(leading)], space[-1]
    row, column = space[len(leading) :][: a.ndim > 1], space[-2:-1][: b.ndim > 1]
    left = reindex(a, space, (*batch, *row, k)[-a.ndim :], in_bounds=True)
    right = reindex(b, space, (*batch, k, *column)[-b.ndim :], in_bounds=True)
    return reduce("add", left * right, [len(space) - 1]).cast(dtype)


def biased(total: Node, bias: Node | None, dtype: DType) -> Node:
    """The sum is rounded before the bias is added, so that a GPU can write it in 16 bits."""
    return (total.cast(dtype) if bias is None else total.cast(dtype) + bias).cast(dtype)


@composite
def linear(x: Node, weight: Node, bias: Node | None) -> Node:
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ShapeError(
            f"linear has a weight of shape {list(weight.shape)}, [outputs, inputs], "
            f"but the input has shape {list(x.shape)}."
        )
    check_parameter("linear", "bias", bias, weight.shape[:1])
    x, weight, dtype = in_working_precision(x, weight)
    *batch, feature, k = space = axes_over(*x.shape[:-1], *weight.shape)
    inputs = reindex(x, space, (*batch, k), in_bounds=True)
    weights = reindex(weight, space, (feature, k), in_bounds=True)
    y = reduce("add", inputs * weights, [len(space) - 1])
    return biased(y, bias, dtype)


@composite
def einsum(*operands: Node, equation: str) -> Node:
    return einstein_sum(equation, operands)
