"""Products beyond that of matrices."""

from __future__ import annotations

from string import ascii_letters

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import promote
from jitloom._engine.ir.node import Node
from jitloom._engine.ir.reindex import reshape
from jitloom._engine.ops.autocast import low_precision
from jitloom._engine.ops.checks import axes_of, check_parameter, in_working_precision
from jitloom._engine.ops.einsum import einstein_sum
from jitloom._engine.ops.products import biased


@composite
def kron(a: Node, b: Node) -> Node:
    rank = max(a.ndim, b.ndim)
    outer, inner = ((1,) * (rank - x.ndim) + x.shape for x in (a, b))
    blocks = reshape(a, [n for extent in outer for n in (extent, 1)])
    within = reshape(b, [n for extent in inner for n in (1, extent)])
    return reshape(blocks * within, [m * n for m, n in zip(outer, inner, strict=True)])


@low_precision()
@composite
def tensordot(a: Node, b: Node, *, axes: int | tuple[tuple[int, ...], tuple[int, ...]]) -> Node:
    """Sum over pairs of axes. A count pairs the last axes of `a` with the first of `b`."""
    shapes = f"shapes {list(a.shape)} and {list(b.shape)}"
    if isinstance(axes, int):
        if not 0 <= axes <= min(a.ndim, b.ndim):
            raise ShapeError(f"tensordot cannot sum over {axes} axes of {shapes}.")
        axes = tuple(range(-axes, 0)), tuple(range(axes))
    first, second = axes_of("tensordot", a, axes[0]), axes_of("tensordot", b, axes[1])
    extents = [(a.shape[i], b.shape[j]) for i, j in zip(first, second, strict=False)]
    if len(first) != len(second) or any(m != n and 1 not in (m, n) for m, n in extents):
        raise ShapeError(
            f"tensordot cannot pair axes {list(first)} and {list(second)} of {shapes}."
        )
    left = ascii_letters[: a.ndim]
    summed = {j: left[i] for i, j in zip(first, second, strict=True)}
    right = "".join(summed.get(j, ascii_letters[a.ndim + j]) for j in range(b.ndim))
    kept = "".join(label for label in left + right if label not in summed.values())
    return einstein_sum(f"{left},{right}->{kept}", [a, b])


@low_precision(is_contraction=False)
@composite
def bilinear(x: Node, y: Node, weight: Node, bias: Node | None) -> Node:
    """out[..., o] = x[...] @ weight[o] @ y[...] + bias[o]."""
    if x.shape[:-1] != y.shape[:-1] or weight.shape[1:] != (*x.shape[-1:], *y.shape[-1:]):
        raise ShapeError(
            f"bilinear has a weight of shape {list(weight.shape)}, [outputs, inputs, inputs], "
            f"but the inputs have shapes {list(x.shape)} and {list(y.shape)}."
        )
    check_parameter("bilinear", "bias", bias, weight.shape[:1])
    x, weight, dtype = in_working_precision(x, weight)
    total = einstein_sum("...oj,...j->...o", [einstein_sum("...i,oij->...oj", [x, weight]), y])
    return biased(total, bias, promote(dtype, y.dtype))
