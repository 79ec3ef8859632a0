"""Scaled dot-product attention."""

from __future__ import annotations

import math
from itertools import pairwise
from typing import Any, TypeAlias

from jitloom._engine.errors import DTypeError, ShapeError
from jitloom._engine.ir.autodiff import backpropagate
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import BOOL, INT32
from jitloom._engine.ir.elementwise import broadcast_shapes, where
from jitloom._engine.ir.node import Gradients, Node, stored
from jitloom._engine.ir.reindex import axes_over, index, reduce
from jitloom._engine.maths.activations import softmax
from jitloom._engine.maths.checks import check_float
from jitloom._engine.maths.indexing import narrow
from jitloom._engine.maths.joining import concat
from jitloom._engine.maths.products import matmul
from jitloom._engine.maths.reductions import as_float, like
from jitloom._engine.maths.shapes import swap_axes

Span: TypeAlias = tuple[int, int]
"""The first query of a block, and the first after it."""

LEAST_BLOCKED = 512
"""Causal attention of this many queries goes in blocks, each of which skips the keys after it.
Other attention does from twice as many."""
MOST_BLOCKS = 32
LEAST_RECOMPUTED = 2048
"""From this many queries and keys on, the weights outweigh all else that a layer keeps."""


def scale_for(width: int, given: float | None) -> float:
    """By default, the one that keeps the variance of the scores the same at any width."""
    return 1 / math.sqrt(max(width, 1)) if given is None else given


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
    return _weights(query, key, mask, scale, 0 if causal else None)


def _weights(query: Node, key: Node, mask: Node | None, scale: Node, first: int | None) -> Node:
    """Given `first`, query i sees keys 0 to first + i."""
    check_float("attention", query)
    if query.ndim < 2 or key.ndim < 2 or query.shape[-1] != key.shape[-1]:
        raise ShapeError(
            "attention expects [..., queries, width] and [..., keys, width], "
            f"but got shapes {list(query.shape)} and {list(key.shape)}."
        )
    scores = matmul(as_float(query), swap_axes(as_float(key), first=-1, second=-2)) * scale
    if first is not None:
        i, j = space = axes_over(*scores.shape[-2:])
        scores = where(index(space, first + i - j, INT32) >= 0, scores, -math.inf)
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


@composite
def attention(query: Node, key: Node, value: Node, scale: Node, *, causal: bool) -> Node:
    """`attend` of `attention_weights` with no mask, in less time and memory where it is long."""
    is_long = (
        min(query.ndim, key.ndim) >= 2 and min(query.shape[-2], key.shape[-2]) >= LEAST_RECOMPUTED
    )
    return (_recomputing if is_long else _in_blocks)(query, key, value, scale, causal=causal)


def _block_count(query: Node, key: Node, value: Node, *, causal: bool) -> int:
    """It doubles with the length, so that a block's weights grow no faster than the length does."""
    if min(query.ndim, key.ndim, value.ndim) < 2 or key.shape[-2] != value.shape[-2]:
        return 1
    length = query.shape[-2]
    if length < LEAST_BLOCKED * (1 if causal else 2) or (causal and key.shape[-2] != length):
        return 1
    count = 4
    while count < MOST_BLOCKS and length >= count * LEAST_BLOCKED:
        count *= 2
    return count


def _in_blocks(query: Node, key: Node, value: Node, scale: Node, *, causal: bool) -> Node:
    count = _block_count(query, key, value, causal=causal)
    if count == 1:
        return attend(attention_weights(query, key, None, scale, causal=causal), value)
    spans = _spans(query.shape[-2], count)
    return concat(*[_block(query, key, value, scale, span, causal) for span in spans], axis=-2)


def _spans(length: int, count: int) -> list[Span]:
    return list(pairwise([n * (length // count) for n in range(count)] + [length]))


def _rows(x: Node, start: int, stop: int) -> Node:
    return narrow(x, x.ndim - 2, start, stop - start)


def _block(query: Node, key: Node, value: Node, scale: Node, span: Span, causal: bool) -> Node:
    start, stop = span
    keys, values = (_rows(x, 0, stop) if causal else x for x in (key, value))
    weights = _weights(_rows(query, start, stop), keys, None, scale, start if causal else None)
    return attend(weights, values)


_recomputing = composite(_in_blocks)


@_recomputing.gradient
def _(grad: Node, out: Node, *operands: Node, causal: bool) -> Gradients:
    # Behind a barrier they are new nodes, so the compiler does not keep the first weights instead.
    query, key, value = fresh = [stored(each) for each in operands[:3]]
    scale, count = operands[3], _block_count(query, key, value, causal=causal)
    if count == 1:
        return backpropagate([(_in_blocks(*fresh, scale, causal=causal), grad)], fresh, {})
    totals: list[Any] = []
    for span in _spans(query.shape[-2], count):  # each is done with before the next begins
        again = _block(query, key, value, scale, span, causal)
        shares: list[Any] = backpropagate([(again, _rows(grad, *span))], fresh, {})
        totals = [stored(a + b) for a, b in zip(totals, shares, strict=True)] if totals else shares
    return totals
