"""An older home of joining, subscripts and pooling."""

from jitloom._jittor.array_ops import cat, concat
from jitloom._jittor.functions import getitem
from jitloom._jittor.nn import pool
from jitloom._jittor.var import Var

__all__ = ["argmax_pool", "cat", "concat", "getitem", "setitem"]


def setitem(x: Var, slices: object, value: Var | float) -> Var:
    """`x[slices] = value`. Unlike `jitloom.setitem`, it changes `x`, and returns it."""
    x[slices] = value
    return x


def argmax_pool(x: Var, size: int, stride: int, padding: int = 0) -> Var:
    """The greatest value of each window: despite the name, not its position."""
    pooled: Var = pool(x, size, "maximum", padding, stride)
    return pooled
