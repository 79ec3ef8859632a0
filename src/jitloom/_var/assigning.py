"""Functions that end in `_`: each points its first argument at the result, and returns it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jitloom._engine.runtime.lock import LOCK
from jitloom._var import arithmetic, indexing, matrices, ordering, shaping
from jitloom._var.recording import VarLike

if TYPE_CHECKING:
    from jitloom._var.tensor import Var


def _update(function: Callable[..., Var], x: Var, *args: Any) -> Var:
    with LOCK:  # or another thread's write might fall between the read and this one
        return x.assign(function(x, *args))


def abs_(x: Var) -> Var:
    """Point `x` at `abs(x)`, and return `x`."""
    return _update(arithmetic.abs, x)


def sqr_(x: Var) -> Var:
    """Point `x` at `sqr(x)`, and return `x`."""
    return _update(arithmetic.sqr, x)


def sqrt_(x: Var) -> Var:
    """Point `x` at `sqrt(x)`, and return `x`."""
    return _update(arithmetic.sqrt, x)


def rsqrt_(x: Var) -> Var:
    """Point `x` at `rsqrt(x)`, and return `x`."""
    return _update(arithmetic.rsqrt, x)


def log2_(x: Var) -> Var:
    """Point `x` at `log2(x)`, and return `x`."""
    return _update(arithmetic.log2, x)


def erf_(x: Var) -> Var:
    """Point `x` at `erf(x)`, and return `x`."""
    return _update(arithmetic.erf, x)


def erfinv_(x: Var) -> Var:
    """Point `x` at `erfinv(x)`, and return `x`."""
    return _update(arithmetic.erfinv, x)


def sigmoid_(x: Var) -> Var:
    """Point `x` at `sigmoid(x)`, and return `x`."""
    return _update(arithmetic.sigmoid, x)


def deg2rad_(x: Var) -> Var:
    """Point `x` at `deg2rad(x)`, and return `x`."""
    return _update(arithmetic.deg2rad, x)


def rad2deg_(x: Var) -> Var:
    """Point `x` at `rad2deg(x)`, and return `x`."""
    return _update(arithmetic.rad2deg, x)


def add_(x: Var, y: VarLike) -> Var:
    """Point `x` at `add(x, y)`, and return `x`."""
    return _update(arithmetic.add, x, y)


def subtract_(x: Var, y: VarLike) -> Var:
    """Point `x` at `subtract(x, y)`, and return `x`."""
    return _update(arithmetic.subtract, x, y)


def multiply_(x: Var, y: VarLike) -> Var:
    """Point `x` at `multiply(x, y)`, and return `x`."""
    return _update(arithmetic.multiply, x, y)


def divide_(x: Var, y: VarLike) -> Var:
    """Point `x` at `divide(x, y)`, and return `x`."""
    return _update(arithmetic.divide, x, y)


def pow_(x: Var, y: VarLike) -> Var:
    """Point `x` at `pow(x, y)`, and return `x`."""
    return _update(arithmetic.pow, x, y)


def clamp_(x: Var, min_v: VarLike | None = None, max_v: VarLike | None = None) -> Var:
    """Point `x` at `clamp(x, min_v, max_v)`, and return `x`."""
    return _update(arithmetic.clamp, x, min_v, max_v)


def cumsum_(x: Var, dim: int | None = None) -> Var:
    """Point `x` at `cumsum(x, dim)`, and return `x`."""
    return _update(ordering.cumsum, x, dim)


def cumprod_(x: Var, dim: int | None = None) -> Var:
    """Point `x` at `cumprod(x, dim)`, and return `x`."""
    return _update(ordering.cumprod, x, dim)


def tril_(x: Var, diagonal: int = 0) -> Var:
    """Point `x` at `tril(x, diagonal)`, and return `x`."""
    return _update(matrices.tril, x, diagonal)


def triu_(x: Var, diagonal: int = 0) -> Var:
    """Point `x` at `triu(x, diagonal)`, and return `x`."""
    return _update(matrices.triu, x, diagonal)


def masked_fill_(x: Var, mask: VarLike, value: VarLike) -> Var:
    """Point `x` at `masked_fill(x, mask, value)`, and return `x`."""
    return _update(indexing.masked_fill, x, mask, value)


def scatter_(x: Var, dim: int, index: VarLike, src: VarLike, reduce: str = "void") -> Var:
    """Point `x` at `scatter(x, dim, index, src, reduce)`, and return `x`."""
    return _update(indexing.scatter, x, dim, index, src, reduce)


def index_add_(x: Var, dim: int, index: VarLike, tensor: VarLike) -> Var:
    """Point `x` at `index_add(x, dim, index, tensor)`, and return `x`."""
    return _update(indexing.index_add, x, dim, index, tensor)


def index_fill_(x: Var, dim: int, indexs: VarLike, val: VarLike) -> Var:
    """Point `x` at `index_fill(x, dim, indexs, val)`, and return `x`."""
    return _update(indexing.index_fill, x, dim, indexs, val)


def squeeze_(x: Var, dim: int | None = None) -> Var:
    """Point `x` at `squeeze(x, dim)`, and return `x`."""
    return _update(shaping.squeeze, x, dim)


def unsqueeze_(x: Var, dim: int) -> Var:
    """Point `x` at `unsqueeze(x, dim)`, and return `x`."""
    return _update(shaping.unsqueeze, x, dim)


def transpose_(x: Var, *dim: Any) -> Var:
    """Point `x` at `transpose(x, *dim)`, and return `x`."""
    return _update(shaping.transpose, x, *dim)


def t_(x: Var) -> Var:
    """Point `x` at `t(x)`, and return `x`."""
    return _update(shaping.t, x)
