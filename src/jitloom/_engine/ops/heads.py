"""What attention with several heads does before and after the attention itself.

`batch_axis` is 0 for [batch, length, width], 1 for [length, batch, width], and None for
[length, width]. In the masks, a boolean is true where a key is hidden.
"""

from __future__ import annotations

import math

from jitloom._engine.errors import DTypeError, ShapeError
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import BOOL, FLOAT32, INT32
from jitloom._engine.ir.elementwise import constant, where
from jitloom._engine.ir.node import Node, Shape
from jitloom._engine.ir.reindex import axes_over, broadcast_to, index, reindex, reshape
from jitloom._engine.ops.indexing import narrow
from jitloom._engine.ops.joining import concat
from jitloom._engine.ops.reductions import like, mean
from jitloom._engine.ops.shapes import flatten, permute, squeeze, unsqueeze


def batch_axis_of(rank: int, batch_first: bool) -> int | None:
    if rank == 2:
        return None
    return 0 if batch_first else 1


@composite
def thirds(packed: Node, *, axis: int) -> tuple[Node, ...]:
    """The query's, the key's and the value's share of a joint projection or of its parameters."""
    axis %= packed.ndim
    if packed.shape[axis] % 3 != 0:
        raise ShapeError(f"Attention cannot cut a projection of {list(packed.shape)} in three.")
    width = packed.shape[axis] // 3
    return tuple(narrow(packed, axis, n * width, width) for n in range(3))


@composite
def split(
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
    term = _joint_mask(mask, padding, scores)
    key, value = _extended(key, bias_k, add_zero), _extended(value, bias_v, add_zero)
    if term is not None:
        space = axes_over(*term.shape[:-1], key.shape[2])
        term = reindex(term, space, space)  # zeros for the further keys
    return query, key, value, term


@composite
def join(x: Node, *, batch_axis: int | None) -> Node:
    """From [batch, heads, length, head width] back to the layout of the inputs."""
    order = (2, 0, 1, 3) if batch_axis == 1 else (0, 2, 1, 3)
    joined = flatten(permute(x, axes=order), first=2, last=3)
    return squeeze(joined, axis=0) if batch_axis is None else joined


@composite
def shown_weights(weights: Node, value: Node, *, averaged: bool, batch_axis: int | None) -> Node:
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


def _extended(x: Node, learnt: Node | None, add_zero: bool) -> Node:
    batch, heads, _, width = x.shape
    rows = [] if learnt is None else [reshape(learnt, (heads, 1, width))]
    if add_zero:
        rows.append(constant(0, x.dtype))
    if not rows:
        return x
    return concat(x, *(broadcast_to(row, (batch, heads, 1, width)) for row in rows), axis=2)


def _joint_mask(mask: Node | None, padding: Node | None, scores: Shape) -> Node | None:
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
