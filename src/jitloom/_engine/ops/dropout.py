"""Dropping elements at random."""

from __future__ import annotations

from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import FLOAT32
from jitloom._engine.ir.elementwise import SQRT, where
from jitloom._engine.ir.node import Node
from jitloom._engine.ops.checks import check_float
from jitloom._engine.ops.creation import unit_interval
from jitloom._engine.ops.reductions import as_float, like


def _survives(x: Node, key: Node, offset: Node, p: Node, independent: int) -> Node:
    shape = x.shape[:independent] + (1,) * (x.ndim - independent)
    return unit_interval(key, offset, shape, FLOAT32) >= p


@composite
def dropout(x: Node, key: Node, offset: Node, p: Node, *, independent: int) -> Node:
    """Zero with probability `p`, and scale the rest so that the mean stays.

    There is one draw for each position of the first `independent` axes. The gradient draws the
    same numbers again, so no mask is stored.
    """
    check_float("dropout", x)
    scale = 1 / where(p < 1, 1 - p, 1)
    return like(where(_survives(x, key, offset, p, independent), as_float(x) * scale, 0), x)


_SELU_FLOOR = -1.7580993408473766


@composite
def alpha_dropout(x: Node, key: Node, offset: Node, p: Node, *, independent: int) -> Node:
    """Drop to SELU's floor, then restore the mean 0 and variance 1 that SELU gives."""
    check_float("alpha_dropout", x)
    scale = where(p < 1, 1 / SQRT((1 - p) * (1 + p * _SELU_FLOOR**2)), 0.0)
    kept = where(_survives(x, key, offset, p, independent), as_float(x), _SELU_FLOOR)
    return like((kept - p * _SELU_FLOOR) * scale, x)
