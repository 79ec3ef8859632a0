"""Scaled dot-product attention, and the head splitting and masks of multi-head attention.

`batch_axis` is 0 for [batch, length, width], 1 for [length, batch, width], and None for
[length, width]. In multi-head attention's masks, unlike in `attention`'s, true hides a key.
"""

from __future__ import annotations

import math
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

from jitloom._engine.errors import DTypeError, ShapeError
from jitloom._engine.ir.autodiff import WithGradient, backpropagate, detach
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import BOOL, FLOAT32, INT32, DType
from jitloom._engine.ir.elementwise import broadcast_shapes, constant, where
from jitloom._engine.ir.node import Gradients, Node, Shape, stored
from jitloom._engine.ir.reindex import axes_over, broadcast_to, index, reduce, reshape
from jitloom._engine.ops.activations import softmax
from jitloom._engine.ops.checks import check_float
from jitloom._engine.ops.elementwise import as_float, like
from jitloom._engine.ops.indexing import narrow
from jitloom._engine.ops.manipulation import concat
from jitloom._engine.ops.products import matmul
from jitloom._engine.ops.reductions import mean
from jitloom._engine.ops.shapes import crop_or_pad, flatten, permute, squeeze, swap_axes, unsqueeze
from jitloom._engine.ops.traits import OTHER, low_precision, saves
from jitloom._engine.purity import pure

Span: TypeAlias = tuple[int, int] | None
"""The first query of a block and the first after it, or None for all."""

MIN_BLOCKED_QUERIES = 512
"""Causal attention of this many queries goes in blocks, each of which skips the keys after it.
Other attention does from twice as many."""
MAX_BLOCKS = 32
MIN_RECOMPUTED_LENGTH = 2048
"""From this many queries and keys on, the weights outweigh all else that a layer keeps."""


@pure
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
    scores = matmul(as_float(query), swap_axes(as_float(key), first=-1, second=-2))
    if query.dtype is key.dtype is not scores.dtype:  # so that the gradient's factors have 16 bits
        scores = _with_rounded_gradient(scores, query.dtype)
    scores *= scale
    if first is not None:
        i, j = space = axes_over(*scores.shape[-2:])
        scores = where(index(space, first + i - j, INT32) >= 0, scores, -math.inf)
    if mask is None:
        return softmax(scores, axes=(-1,))
    return safe_softmax(_masked(scores, mask))


def _with_rounded_gradient(x: Node, dtype: DType) -> Node:
    return Node(WithGradient(lambda grad, *_: [grad.cast(dtype)]), (x, x), x.type)


@composite
def safe_softmax(scores: Node) -> Node:
    """A softmax, but with zeros for a query that sees no key."""
    is_all_masked = reduce("maximum", scores, [scores.ndim - 1], keepdims=True).eq(-math.inf)
    return where(is_all_masked, 0, softmax(where(is_all_masked, 0, scores), axes=(-1,)))


@low_precision()
@composite
def attend(weights: Node, value: Node) -> Node:
    """The weighted sums of the values, in their dtype."""
    if value.ndim < 2 or value.shape[-2] != weights.shape[-1]:
        raise ShapeError(
            f"attention has {weights.shape[-1]} keys, but values of shape {list(value.shape)}."
        )
    return matmul(like(weights, value), value)


@saves(OTHER, output=OTHER)
@low_precision(operands=3)
@composite
def attention(
    query: Node,
    key: Node,
    value: Node,
    mask: Node | None,
    scale: Node,
    *,
    causal: bool,
    fused: bool = False,
) -> Node:
    """`attend` of `attention_weights`. Where it is long it goes in blocks of queries, to save time
    and memory, unless it is summed in float32 on a device where that is `fused`."""
    is_long = all(x.ndim >= 2 and x.shape[-2] >= MIN_RECOMPUTED_LENGTH for x in (query, key))
    operands = query, key, value, mask, scale
    if not (fused and query.dtype is key.dtype is value.dtype and query.dtype.working is FLOAT32):
        return (_recomputing if is_long else _in_blocks)(*operands, causal=causal)
    has_bias = mask is not None and mask.dtype.is_float
    return (_with_long_bias if is_long and has_bias else _whole)(*operands, causal=causal)


def _whole(*operands: Any, causal: bool) -> Node:
    return _Attention._make([*operands, causal]).block(None)


def _in_blocks(*operands: Any, causal: bool) -> Node:
    whole = _Attention._make([*operands, causal])
    blocks = [whole.block(span) for span in whole.spans()]
    return concat(*blocks, axis=-2) if len(blocks) > 1 else blocks[0]


_recomputing, _with_long_bias = composite(_in_blocks), composite(_whole)


@_recomputing.gradient
def _gradient_in_blocks(grad: Node, out: Node, *operands: Any, causal: bool) -> Gradients:
    query, key, value, mask, scale = operands
    # Behind a barrier they are new nodes, so the compiler does not keep the first weights instead.
    recomputed = _Attention(stored(query), stored(key), stored(value), mask, scale, causal)
    targets = [x for x in recomputed[:4] if isinstance(x, Node) and x.dtype.is_float]
    totals: list[Any] = []
    for span in recomputed.spans():  # each is done with before the next begins
        seed = grad if span is None else _rows(grad, *span)
        grads: list[Any] = backpropagate([(recomputed.block(span), seed)], targets, {})
        totals = [stored(a + b) for a, b in zip(totals, grads, strict=True)] if totals else grads
    return totals


@_with_long_bias.gradient
def _(grad: Node, out: Node, *operands: Any, causal: bool) -> Gradients:
    """The bias's gradient needs those of the scores stored. It goes in blocks, if it is wanted."""
    # Each is a node of its own, so that an array that is given twice gets each gradient once.
    matrices = [detach(x) for x in operands[:3]]
    whole = _whole(*matrices, *operands[3:], causal=causal)
    *_, of_bias = _gradient_in_blocks(grad, out, *operands, causal=causal)
    return [*backpropagate([(whole, grad)], matrices, {}), of_bias]


class _Attention(NamedTuple):
    query: Node
    key: Node
    value: Node
    mask: Node | None
    scale: Node
    causal: bool

    def spans(self) -> list[Span]:
        """Their count doubles with the length, so a block's weights grow no faster than that."""
        if not self._can_be_blocked():
            return [None]
        length, count = self.query.shape[-2], 4
        while count < MAX_BLOCKS and length >= count * MIN_BLOCKED_QUERIES:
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

    def _can_be_blocked(self) -> bool:
        """Shapes that do not fit stay whole, so that the error names them."""
        if any(isinstance(x, Node) and x.ndim < 2 for x in self[:4]):
            return False
        queries, keys = self.query.shape[-2], self.key.shape[-2]
        if queries < MIN_BLOCKED_QUERIES * (1 if self.causal else 2):
            return False
        rows, columns = (1, 1) if self.mask is None else self.mask.shape[-2:]
        fits = rows in (1, queries) and columns in (1, keys) and self.value.shape[-2] == keys
        return fits and (keys == queries or not self.causal)


def _rows(x: Node, start: int, stop: int) -> Node:
    return narrow(x, x.ndim - 2, start, stop - start)


@pure
def batch_axis_of(rank: int, batch_first: bool) -> int | None:
    if rank == 2:
        return None
    return 0 if batch_first else 1


@composite
def split_qkv(packed: Node, *, axis: int) -> tuple[Node, ...]:
    """The query's, the key's and the value's share of a joint projection or of its parameters."""
    axis %= packed.ndim
    if packed.shape[axis] % 3 != 0:
        raise ShapeError(f"Attention cannot cut a projection of {list(packed.shape)} in three.")
    width = packed.shape[axis] // 3
    return tuple(narrow(packed, axis, n * width, width) for n in range(3))


@composite
def split_heads(
    query: Node,
    key: Node,
    value: Node,
    bias_k: Node | None,
    bias_v: Node | None,
    static_k: Node | None,
    static_v: Node | None,
    mask: Node | None,
    padding: Node | None,
    *,
    heads: int,
    batch_axis: int | None,
    add_zero: bool,
    causal: bool = False,
) -> tuple[Node, Node, Node, Node | None]:
    """The projected inputs as [batch, heads, length, head width], and any term for the scores.

    `static_k` and `static_v` replace the keys and values. The biases, and zeros with `add_zero`,
    are further keys and values, which every query sees. `causal` makes a `mask` if there is none.
    """
    _check_inputs(query, key, value, heads, batch_axis)
    if (bias_k is None) != (bias_v is None):
        raise TypeError("Attention needs both of bias_k and bias_v, or neither.")
    if bias_k is not None and (static_k is not None or static_v is not None):
        raise ValueError("bias_k and bias_v cannot be added to static_k or static_v.")
    query, key, value = (_in_heads(x, heads, batch_axis) for x in (query, key, value))
    key, value = _replaced(key, static_k), _replaced(value, static_v)
    scores = (*query.shape[:3], key.shape[2])
    if mask is None and causal:
        i, j = space = axes_over(*scores[2:])
        mask = index(space, j - i, INT32) > 0
    if padding is not None and batch_axis is None:
        padding = unsqueeze(padding, axis=0)
    term = _merged_mask(mask, padding, scores)
    key, value = _with_extra_keys(key, bias_k, add_zero), _with_extra_keys(value, bias_v, add_zero)
    if term is not None:
        term = crop_or_pad(term, *term.shape[:-1], key.shape[2])  # zeros for the further keys
    return query, key, value, term


@composite
def merge_heads(x: Node, *, batch_axis: int | None) -> Node:
    """From [batch, heads, length, head width] back to the layout of the inputs."""
    order = (2, 0, 1, 3) if batch_axis == 1 else (0, 2, 1, 3)
    joined = flatten(permute(x, axes=order), first=2, last=3)
    return squeeze(joined, axis=0) if batch_axis is None else joined


@composite
def returned_weights(weights: Node, value: Node, *, averaged: bool, batch_axis: int | None) -> Node:
    """[batch, heads, queries, keys] in the dtype of `value`, perhaps `averaged` over the heads."""
    shown = like(mean(weights, axes=(1,), keepdims=False) if averaged else weights, value)
    return squeeze(shown, axis=0) if batch_axis is None else shown


def _check_inputs(query: Node, key: Node, value: Node, heads: int, batch_axis: int | None) -> None:
    if (
        query.ndim != (2 if batch_axis is None else 3)
        or key.ndim != query.ndim
        or key.shape != value.shape
        or (batch_axis is not None and key.shape[batch_axis] != query.shape[batch_axis])
        or heads < 1
        or query.shape[-1] % heads != 0
    ):
        shapes = ", ".join(str(list(x.shape)) for x in (query, key, value))
        raise ShapeError(f"{heads} heads cannot match a query, key and value of {shapes}.")


def _in_heads(x: Node, heads: int, batch_axis: int | None) -> Node:
    leading = (1, x.shape[0]) if batch_axis is None else x.shape[:2]
    order = (1, 2, 0, 3) if batch_axis == 1 else (0, 2, 1, 3)
    return permute(reshape(x, (*leading, heads, x.shape[-1] // heads)), axes=order)


def _replaced(x: Node, static: Node | None) -> Node:
    if static is None:
        return x
    batch, heads, _, width = x.shape
    if static.ndim != 3 or static.shape[::2] != (batch * heads, width):
        raise ShapeError(
            f"static_k and static_v must be [{batch * heads}, length, {width}], "
            f"but got shape {list(static.shape)}."
        )
    return reshape(static, (batch, heads, *static.shape[1:]))


def _with_extra_keys(x: Node, bias: Node | None, add_zero: bool) -> Node:
    batch, heads, _, width = x.shape
    rows = [] if bias is None else [reshape(bias, (heads, 1, width))]
    if add_zero:
        rows.append(constant(0, x.dtype))
    if not rows:
        return x
    return concat(x, *(broadcast_to(row, (batch, heads, 1, width)) for row in rows), axis=2)


def _merged_mask(mask: Node | None, padding: Node | None, scores: Shape) -> Node | None:
    batch, heads, queries, keys = scores
    if mask is not None:
        mask = _additive("attn_mask", mask, (queries, keys), (batch * heads, queries, keys))
        mask = mask if mask.ndim == 2 else reshape(mask, scores)
    if padding is None:
        return mask
    padding = reshape(_additive("key_padding_mask", padding, (batch, keys)), (batch, 1, 1, keys))
    return padding if mask is None else mask + padding


def _additive(name: str, mask: Node, *shapes: Shape) -> Node:
    if mask.shape not in shapes:
        wanted = " or ".join(str(list(shape)) for shape in shapes)
        raise ShapeError(f"Attention expects a {name} of {wanted}, but got {list(mask.shape)}.")
    if mask.dtype is BOOL:
        return where(mask, -math.inf, 0.0).cast(FLOAT32)
    if not mask.dtype.is_float:
        raise DTypeError(f"Attention takes a {name} of booleans or floats, not {mask.dtype}.")
    return mask
