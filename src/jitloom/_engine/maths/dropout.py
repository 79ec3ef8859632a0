"""Dropping elements at random."""

from __future__ import annotations

from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import FLOAT32
from jitloom._engine.ir.elementwise import where
from jitloom._engine.ir.node import Node
from jitloom._engine.maths.checks import check_float
from jitloom._engine.maths.creation import uniform
from jitloom._engine.maths.reductions import as_float, like


@composite
def dropout(x: Node, key: Node, offset: Node, p: Node, *, independent: int) -> Node:
    """Zero with probability `p`, and scale the rest so that the mean stays.

    There is one draw for each position of the first `independent` axes. The gradient draws the
    same numbers again, so no mask is stored.
    """
    check_float("dropout", x)
    shape = x.shape[:independent] + (1,) * (x.ndim - independent)
    draws = uniform(key, offset, 0.0, 1.0, shape=shape, dtype=FLOAT32)  # type: ignore[arg-type]
    scale = 1 / where(p < 1, 1 - p, 1)
    return like(where(draws >= p, as_float(x) * scale, 0), x)
