"""Methods that end in `_`: each rebinds its first argument to the result, and returns it.

The initialisers among them leave it a leaf of its own dtype.
"""

# ruff: noqa: N805
# mypy: disable-error-code="no-any-return"

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeVar

from jitloom._engine.backends.base import LOCK
from jitloom._engine.ops import random
from jitloom._engine.ops.init import fan, is_in_a_tail, kaiming_std, truncated_normal, xavier_std
from jitloom._jittor.arguments import check_type
from jitloom._jittor.methods.base import NanoVector, VarBase, VarLike, draw, filled
from jitloom._jittor.methods.elementwise import Elementwise
from jitloom._jittor.methods.indexing import Indexing
from jitloom._jittor.methods.reductions import Reductions
from jitloom._jittor.methods.shaping import Shaping

V = TypeVar("V", bound="InPlace[Any]")


def _update(function: Callable[..., V], x: V, *args: Any) -> V:
    with LOCK:  # or another thread's write might fall between the read and this one
        return x.assign(function(x, *args))


def _shape(var: V) -> NanoVector:
    check_type("An in-place initialiser", var, VarBase, "a Var")
    return var.shape


def _refill(var: V, values: V) -> V:
    var._assign(values, keep_grad_fn=False)
    return var


def calculate_std(var: V, mode: str, nonlinearity: str, param: float = 0.01) -> float:
    """gain / sqrt(fan)."""
    return kaiming_std(var.shape, mode, nonlinearity, param)


class InPlace(Indexing[V]):
    def abs_(x: V) -> V:
        """Rebind `x` to `abs(x)`, and return `x`."""
        return _update(Elementwise.abs, x)

    def sqr_(x: V) -> V:
        """Rebind `x` to `sqr(x)`, and return `x`."""
        return _update(Elementwise.sqr, x)

    def sqrt_(x: V) -> V:
        """Rebind `x` to `sqrt(x)`, and return `x`."""
        return _update(Elementwise.sqrt, x)

    def rsqrt_(x: V) -> V:
        """Rebind `x` to `rsqrt(x)`, and return `x`."""
        return _update(Elementwise.rsqrt, x)

    def log2_(x: V) -> V:
        """Rebind `x` to `log2(x)`, and return `x`."""
        return _update(Elementwise.log2, x)

    def erf_(x: V) -> V:
        """Rebind `x` to `erf(x)`, and return `x`."""
        return _update(Elementwise.erf, x)

    def erfinv_(x: V) -> V:
        """Rebind `x` to `erfinv(x)`, and return `x`."""
        return _update(Elementwise.erfinv, x)

    def sigmoid_(x: V) -> V:
        """Rebind `x` to `sigmoid(x)`, and return `x`."""
        return _update(Elementwise.sigmoid, x)

    def deg2rad_(x: V) -> V:
        """Rebind `x` to `deg2rad(x)`, and return `x`."""
        return _update(Elementwise.deg2rad, x)

    def rad2deg_(x: V) -> V:
        """Rebind `x` to `rad2deg(x)`, and return `x`."""
        return _update(Elementwise.rad2deg, x)

    def add_(x: V, y: VarLike[V]) -> V:
        """Rebind `x` to `add(x, y)`, and return `x`."""
        return _update(Elementwise.add, x, y)

    def sub_(x: V, y: VarLike[V]) -> V:
        """Rebind `x` to `subtract(x, y)`, and return `x`."""
        return _update(Elementwise.subtract, x, y)

    def multiply_(x: V, y: VarLike[V]) -> V:
        """Rebind `x` to `multiply(x, y)`, and return `x`."""
        return _update(Elementwise.multiply, x, y)

    def div_(x: V, y: VarLike[V]) -> V:
        """Rebind `x` to `divide(x, y)`, and return `x`."""
        return _update(Elementwise.divide, x, y)

    def pow_(x: V, y: VarLike[V]) -> V:
        """Rebind `x` to `pow(x, y)`, and return `x`."""
        return _update(Elementwise.pow, x, y)

    def clamp_(x: V, min_v: VarLike[V] | None = None, max_v: VarLike[V] | None = None) -> V:
        """Rebind `x` to `clamp(x, min_v, max_v)`, and return `x`."""
        return _update(Elementwise.clamp, x, min_v, max_v)

    def cumsum_(x: V, dim: int | None = None) -> V:
        """Rebind `x` to `cumsum(x, dim)`, and return `x`."""
        return _update(Reductions.cumsum, x, dim)

    def cumprod_(x: V, dim: int | None = None) -> V:
        """Rebind `x` to `cumprod(x, dim)`, and return `x`."""
        return _update(Reductions.cumprod, x, dim)

    def tril_(x: V, diagonal: int = 0) -> V:
        """Rebind `x` to `tril(x, diagonal)`, and return `x`."""
        return _update(Shaping.tril, x, diagonal)

    def triu_(x: V, diagonal: int = 0) -> V:
        """Rebind `x` to `triu(x, diagonal)`, and return `x`."""
        return _update(Shaping.triu, x, diagonal)

    def masked_fill_(x: V, mask: VarLike[V], value: VarLike[V]) -> V:
        """Rebind `x` to `masked_fill(x, mask, value)`, and return `x`."""
        return _update(Indexing.masked_fill, x, mask, value)

    def scatter_(x: V, dim: int, index: VarLike[V], src: VarLike[V], reduce: str = "void") -> V:
        """Rebind `x` to `scatter(x, dim, index, src, reduce)`, and return `x`."""
        return _update(Indexing.scatter, x, dim, index, src, reduce)

    def index_add_(x: V, dim: int, index: VarLike[V], tensor: VarLike[V]) -> V:
        """Rebind `x` to `index_add(x, dim, index, tensor)`, and return `x`."""
        return _update(Indexing.index_add, x, dim, index, tensor)

    def index_fill_(x: V, dim: int, indexs: VarLike[V], val: VarLike[V]) -> V:
        """Rebind `x` to `index_fill(x, dim, indexs, val)`, and return `x`."""
        return _update(Indexing.index_fill, x, dim, indexs, val)

    def squeeze_(x: V, dim: int | None = None) -> V:
        """Rebind `x` to `squeeze(x, dim)`, and return `x`."""
        return _update(Shaping.squeeze, x, dim)

    def unsqueeze_(x: V, dim: int) -> V:
        """Rebind `x` to `unsqueeze(x, dim)`, and return `x`."""
        return _update(Shaping.unsqueeze, x, dim)

    def transpose_(x: V, *dim: Any) -> V:
        """Rebind `x` to `transpose(x, *dim)`, and return `x`."""
        return _update(Shaping.transpose, x, *dim)

    def t_(x: V) -> V:
        """Rebind `x` to `t(x)`, and return `x`."""
        return _update(Shaping.t, x)

    mul_ = multiply_

    def constant_(var: V, value: float = 0.0) -> V:
        """Refill `var` with `value`, and return it."""
        return _refill(var, filled(_shape(var), value, var.dtype))

    def zero_(var: V) -> V:
        """Refill `var` with zeros, and return it."""
        return InPlace.constant_(var, 0)

    def one_(var: V) -> V:
        """Refill `var` with ones, and return it."""
        return InPlace.constant_(var, 1)

    def eye_(var: V) -> V:
        """Refill a matrix with ones on its diagonal and zeros elsewhere, and return it."""
        if len(_shape(var)) != 2:
            raise ValueError(f"eye_ fills a matrix, but the shape is {var.shape}.")
        rows, columns = Shaping.index(var)
        return _refill(var, Elementwise.cast(rows == columns, var.dtype))

    def uniform_(var: V, low: float = 0, high: float = 1) -> V:
        """Refill `var` with numbers that are uniform from `low` to `high`, and return it."""
        low, high = sorted((float(low), float(high)))
        return _refill(var, draw(random.uniform, _shape(var), var.dtype, low, high))

    def random_(var: V) -> V:
        """Refill `var` with numbers that are uniform in [0, 1), and return it."""
        return InPlace.uniform_(var)

    def gauss_(var: V, mean: float = 0.0, std: float = 1.0) -> V:
        """Refill `var` with normal numbers, and return it."""
        if std < 0:
            raise ValueError(f"gauss got std={std}, which cannot be negative.")
        return _refill(var, draw(random.normal, _shape(var), var.dtype, float(mean), float(std)))

    def invariant_uniform_(var: V, mode: str = "fan_in") -> V:
        """Refill `var` uniformly within 1 / sqrt(fan) of zero, and return it."""
        bound = math.sqrt(1 / fan(_shape(var), mode))
        return InPlace.uniform_(var, -bound, bound)

    def relu_invariant_gauss_(var: V, mode: str = "fan_in") -> V:
        """Refill `var` with normal numbers of variance 2 / fan, and return it."""
        return InPlace.gauss_(var, 0, math.sqrt(2 / fan(_shape(var), mode)))

    def xavier_uniform_(var: V, gain: float = 1.0) -> V:
        """Refill `var` uniformly, with variance gain ** 2 * 2 / (fan_in + fan_out)."""
        bound = math.sqrt(3) * xavier_std(_shape(var), gain)
        return InPlace.uniform_(var, -bound, bound)

    def xavier_gauss_(var: V, gain: float = 1.0) -> V:
        """Refill `var` normally, with variance gain ** 2 * 2 / (fan_in + fan_out)."""
        return InPlace.gauss_(var, 0, xavier_std(_shape(var), gain))

    def kaiming_uniform_(
        var: V, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
    ) -> V:
        """Uniform with the deviation of `calculate_std`. `a` is the slope of a "leaky_relu"."""
        bound = math.sqrt(3) * calculate_std(var, mode, nonlinearity, a)
        return InPlace.uniform_(var, -bound, bound)

    def kaiming_normal_(
        var: V, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
    ) -> V:
        """Normal with the deviation of `calculate_std`. `a` is the slope of a "leaky_relu"."""
        return InPlace.gauss_(var, 0, calculate_std(var, mode, nonlinearity, a))

    def trunc_normal_(
        var: V, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0
    ) -> V:
        """Normal, given that it lies from `a` to `b`: these are values, not multiples of `std`."""
        shape, working = _shape(var), "float64" if is_in_a_tail(mean, std, a, b) else var.dtype
        drawn = draw(truncated_normal, shape, working, *map(float, (mean, std, a, b)))
        return _refill(var, Elementwise.cast(drawn, var.dtype))

    fill_, normal_ = constant_, gauss_
