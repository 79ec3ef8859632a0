"""Scaled dot-product attention."""

from __future__ import annotations

import math

from jitloom._engine.errors import DTypeError, ShapeError
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import BOOL, INT32
from jitloom._engine.ir.elementwise import broadcast_shapes, where
from jitloom._engine.ir.node import Node
from jitloom._engine.ir.reindex import axes_over, index, reduce
from jitloom._engine.maths.activations import softmax
from jitloom._engine.maths.checks import check_float
from jitloom._engine.maths.products import matmul
from jitloom._engine.maths.reductions import as_float, like
from jitloom._engine.maths.shapes import swap_axes


def _masked(scores: Node, mask: Node) -> Node:
    if broadcast_shapes("attention's mask", scores.shape, mask.shape) != scores.shape:
        raise ShapeError(
            f"attention has scores of shape {list(scores.shape)}, "
            f"but the mask has shape {list(mask.shape)}."
        )
    if mask.dtype is BOOL:
        return where(mask, scores, -math.inf)
    if not mask.dtype.is_float:
        raise DTypeError(
            f"attention got a mask of {mask.type}.",
            hint="Booleans choose the keys, and floats are added to the scores.",
        )
    return scores + mask.cast(scores.dtype)


@composite
def attention_weights(
    query: Node, key: Node, mask: Node | None, scale: Node, *, causal: bool
) -> Node:
    """[..., queries, keys], in working precision. A query that may see no key gets zeros.

    A boolean mask is true where a key may be seen. With `causal`, query i sees keys 0 to i.
    """
    check_float("attention", query)
    if query.ndim < 2 or key.ndim < 2 or query.shape[-1] != key.shape[-1]:
        raise ShapeError(
            "attention expects [..., queries, width] and [..., keys, width], "
            f"but got shapes {list(query.shape)} and {list(key.shape)}."
        )
    scores = matmul(as_float(query), swap_axes(as_float(key), first=-1, second=-2)) * scale
    if causal:
        i, j = space = axes_over(*scores.shape[-2:])
        scores = where(index(space, i - j, INT32) >= 0, scores, -math.inf)
    if mask is None:
        return softmax(scores, axes=(-1,))
    scores = _masked(scores, mask)
    is_blind = reduce("maximum", scores, [scores.ndim - 1], keepdims=True).eq(-math.inf)
    return where(is_blind, 0, softmax(where(is_blind, 0, scores), axes=(-1,)))


@composite
def attend(weights: Node, value: Node) -> Node:
    """The weighted sums of the values, in their dtype."""
    if value.ndim < 2 or value.shape[-2] != weights.shape[-1]:
        raise ShapeError(
            f"attention has {weights.shape[-1]} keys, but values of shape {list(value.shape)}."
        )
    return matmul(like(weights, value), value)
