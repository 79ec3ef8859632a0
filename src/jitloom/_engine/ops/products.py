"""Matrix products."""

from __future__ import annotations

from jitloom._engine.errors import DTypeError, ShapeError
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import DType, promote
from jitloom._engine.ir.elementwise import as_node, broadcast_shapes, where
from jitloom._engine.ir.node import Node
from jitloom._engine.ir.reindex import axes_over, broadcast_to, reduce, reindex
from jitloom._engine.ops.autocast import low_precision
from jitloom._engine.ops.checks import check_parameter, in_working_precision
from jitloom._engine.ops.einsum import einstein_sum


@low_precision()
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
    """`total` is in working precision, so the bias may still bring it into the range of `dtype`."""
    if bias is not None and bias.dtype.category > dtype.category:
        raise DTypeError(f"A bias of {bias.dtype} cannot be added to a product of {dtype}.")
    return (total if bias is None else total + bias).cast(dtype)


@composite
def add_matmul(
    addend: Node,
    a: Node,
    b: Node,
    beta: Node | None,
    alpha: Node | None,
    *,
    ignores_addend: bool,
    sums_batch: bool,
) -> Node:
    """`addend * beta + a @ b * alpha`, where an absent scale is 1."""
    a, b, dtype = in_working_precision(a, b)
    dtype = promote(dtype, addend.dtype)
    total = reduce("add", matmul(a, b), [0] if sums_batch else [])
    total, addend = total.cast(dtype.working), broadcast_to(addend.cast(dtype.working), total.shape)
    total = total if alpha is None else total * alpha.cast(total.dtype)
    if ignores_addend:  # its NaNs too, but it still gets a gradient, of zeros
        return where(as_node(True), total, addend).cast(dtype)
    return biased(total, addend if beta is None else addend * beta.cast(total.dtype), dtype)


@low_precision()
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


@low_precision()
@composite
def einsum(*operands: Node, equation: str) -> Node:
    return einstein_sum(equation, operands)
