"""An older home of joining, subscripts and pooling."""

from jitloom._var.indexing import getitem
from jitloom._var.indexing import write as _write
from jitloom._var.joining import cat, concat
from jitloom._var.tensor import Var
from jitloom.pool import pool

__all__ = ["argmax_pool", "cat", "concat", "getitem", "setitem"]


def setitem(x: Var, slices: object, value: Var | float) -> Var:
    """`x[slices] = value`. Unlike `jitloom.setitem`, it changes `x`, and returns it."""
    _write(x, slices, value)
    return x


def argmax_pool(x: Var, size: int, stride: int, padding: int = 0) -> Var:
    """The greatest value of each window: despite the name, not its position."""
    pooled: Var = pool(x, size, "maximum", padding, stride)
    return pooled
