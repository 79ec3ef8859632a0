"""The masks of attention with several heads, in which a boolean is true where a key is hidden."""

from __future__ import annotations

import math

from jitloom._engine.errors import DTypeError, ShapeError
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import BOOL, FLOAT32
from jitloom._engine.ir.elementwise import where
from jitloom._engine.ir.node import Node, Shape
from jitloom._engine.ir.reindex import reshape


def _additive(name: str, mask: Node, *shapes: Shape) -> Node:
    if mask.shape not in shapes:
        wanted = " or ".join(str(list(shape)) for shape in shapes)
        raise ShapeError(f"Attention expects a {name} of {wanted}, but got {list(mask.shape)}.")
    if mask.dtype is BOOL:
        return where(mask, -math.inf, 0.0).cast(FLOAT32)
    if not mask.dtype.is_float:
        raise DTypeError(f"Attention takes a {name} of booleans or floats, not {mask.dtype}.")
    return mask


@composite(sizes=("scores",))
def joint_mask(mask: Node | None, padding: Node | None, *, scores: Shape) -> Node:
    """One or both as a term for scores of the shape [batch, heads, queries, keys]."""
    batch, heads, queries, keys = scores
    terms = []
    if mask is not None:
        term = _additive("attn_mask", mask, (queries, keys), (batch * heads, queries, keys))
        terms.append(term if term.ndim == 2 else reshape(term, scores))
    if padding is not None:
        term = _additive("key_padding_mask", padding, (batch, keys))
        terms.append(reshape(term, (batch, 1, 1, keys)))
    return sum(terms[1:], terms[0])
