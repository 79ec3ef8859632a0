"""Scaled dot-product attention."""

from __future__ import annotations

import math
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

from jitloom._engine.errors import DTypeError, ShapeError
from jitloom._engine.ir.autodiff import backpropagate
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import BOOL, INT32
from jitloom._engine.ir.elementwise import broadcast_shapes, where
from jitloom._engine.ir.node import Gradients, Node, stored
from jitloom._engine.ir.reindex import axes_over, index, reduce
from jitloom._engine.ops.activations import softmax
from jitloom._engine.ops.autocast import low_precision
from jitloom._engine.ops.checks import check_float
from jitloom._engine.ops.indexing import narrow
from jitloom._engine.ops.joining import concat
from jitloom._engine.ops.products import matmul
from jitloom._engine.ops.reductions import as_float, like
from jitloom._engine.ops.shapes import swap_axes

Span: TypeAlias = tuple[int, int] | None
"""The first query of a block and the first after it, or None for all."""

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


@low_precision(operands=2)  # not the mask, whose large finite numbers would overflow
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
    return weights_of(_masked(scores, mask))


@composite
def weights_of(scores: Node) -> Node:
    """A softmax, but with zeros for a query that sees no key."""
    is_blind = reduce("maximum", scores, [scores.ndim - 1], keepdims=True).eq(-math.inf)
    return where(is_blind, 0, softmax(where(is_blind, 0, scores), axes=(-1,)))


@low_precision()
@composite
def attend(weights: Node, value: Node) -> Node:
    """The weighted sums of the values, in their dtype."""
    if value.ndim < 2 or value.shape[-2] != weights.shape[-1]:
        raise ShapeError(
            f"attention has {weights.shape[-1]} keys, but values of shape {list(value.shape)}."
        )
    return matmul(like(weights, value), value)


@low_precision(operands=3)
@composite
def attention(
    query: Node, key: Node, value: Node, mask: Node | None, scale: Node, *, causal: bool
) -> Node:
    """`attend` of `attention_weights`, in less time and memory where it is long."""
    is_long = (
        min(query.ndim, key.ndim) >= 2 and min(query.shape[-2], key.shape[-2]) >= LEAST_RECOMPUTED
    )
    return (_recomputing if is_long else _in_blocks)(query, key, value, mask, scale, causal=causal)


def _in_blocks(
    query: Node, key: Node, value: Node, mask: Node | None, scale: Node, *, causal: bool
) -> Node:
    whole = _Attention(query, key, value, mask, scale, causal)
    blocks = [whole.block(span) for span in whole.spans()]
    return concat(*blocks, axis=-2) if len(blocks) > 1 else blocks[0]


_recomputing = composite(_in_blocks)


@_recomputing.gradient
def _(
    grad: Node,
    out: Node,
    query: Node,
    key: Node,
    value: Node,
    mask: Node | None,
    scale: Node,
    *,
    causal: bool,
) -> Gradients:
    # Behind a barrier they are new nodes, so the compiler does not keep the first weights instead.
    again = _Attention(stored(query), stored(key), stored(value), mask, scale, causal)
    targets = [x for x in again[:4] if isinstance(x, Node) and x.dtype.is_float]
    totals: list[Any] = []
    for span in again.spans():  # each is done with before the next begins
        seed = grad if span is None else _rows(grad, *span)
        shares: list[Any] = backpropagate([(again.block(span), seed)], targets, {})
        totals = [stored(a + b) for a, b in zip(totals, shares, strict=True)] if totals else shares
    return totals


class _Attention(NamedTuple):
    query: Node
    key: Node
    value: Node
    mask: Node | None
    scale: Node
    causal: bool

    def spans(self) -> list[Span]:
        """Their count doubles with the length, so a block's weights grow no faster than that."""
        if not self._can_be_cut():
            return [None]
        length, count = self.query.shape[-2], 4
        while count < MOST_BLOCKS and length >= count * LEAST_BLOCKED:
            count *= 2
        return list(pairwise([n * (length // count) for n in range(count)] + [length]))

    def block(self, span: Span) -> Node:
        query, key, value, mask, scale, causal = self
        start = 0
        if span is not None:
            start, stop = span
            query = _rows(query, start, stop)
            if mask is not None and mask.shape[-2] != 1:
                mask = _rows(mask, start, stop)
            if causal:
                key, value = _rows(key, 0, stop), _rows(value, 0, stop)
            if causal and mask is not None and mask.shape[-1] != 1:
                mask = narrow(mask, mask.ndim - 1, 0, stop)
        return attend(_weights(query, key, mask, scale, start if causal else None), value)

    def _can_be_cut(self) -> bool:
        """Shapes that do not fit stay whole, so that the error names them."""
        if any(isinstance(x, Node) and x.ndim < 2 for x in self[:4]):
            return False
        queries, keys = self.query.shape[-2], self.key.shape[-2]
        if queries < LEAST_BLOCKED * (1 if self.causal else 2):
            return False
        rows, columns = (1, 1) if self.mask is None else self.mask.shape[-2:]
        fits = rows in (1, queries) and columns in (1, keys) and self.value.shape[-2] == keys
        return fits and (keys == queries or not self.causal)


def _rows(x: Node, start: int, stop: int) -> Node:
    return narrow(x, x.ndim - 2, start, stop - start)
