"""Initial values for parameters.

Functions of `(shape, dtype, ...)` make a Var. Those that end in an underscore refill the Var that
they are given, as a leaf of its own dtype, and return it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from jitloom._engine.maths import creation
from jitloom._engine.maths.gains import calculate_gain, fan, xavier_std
from jitloom._engine.maths.truncated_normal import is_in_a_tail, truncated_normal
from jitloom._var.arithmetic import cast
from jitloom._var.creation import draw, full, index
from jitloom._var.dtypes import DTypeLike
from jitloom._var.recording import ints
from jitloom._var.tensor import Var

__all__ = [
    "calculate_gain",
    "calculate_std",
    "constant",
    "constant_",
    "eye",
    "eye_",
    "fill",
    "gauss",
    "gauss_",
    "invariant_uniform",
    "invariant_uniform_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "one",
    "one_",
    "random_",
    "relu_invariant_gauss",
    "relu_invariant_gauss_",
    "trunc_normal_",
    "uniform",
    "uniform_",
    "xavier_gauss",
    "xavier_gauss_",
    "xavier_uniform",
    "xavier_uniform_",
    "zero",
    "zero_",
]


def constant(shape: Sequence[int], dtype: DTypeLike = "float32", value: float = 0.0) -> Var:
    return full(shape, value, dtype)


def zero(shape: Sequence[int], dtype: DTypeLike = "float32") -> Var:
    return full(shape, 0, dtype)


def one(shape: Sequence[int], dtype: DTypeLike = "float32") -> Var:
    return full(shape, 1, dtype)


def eye(shape: int | Sequence[int], dtype: DTypeLike = "float32") -> Var:
    """Ones on the diagonal of a matrix, which is square if `shape` is one number."""
    extents = ints("eye", shape)
    if len(extents) not in (1, 2):
        raise ValueError(f"eye makes a matrix, but the shape is {list(extents)}.")
    rows, columns = index((extents[0], extents[-1]))
    return cast(rows == columns, dtype)


def uniform(
    shape: Sequence[int], dtype: DTypeLike = "float32", low: float = 0, high: float = 1
) -> Var:
    return draw(creation.uniform, shape, dtype, float(min(low, high)), float(max(low, high)))


def gauss(
    shape: Sequence[int], dtype: DTypeLike = "float32", mean: float = 0.0, std: float = 1.0
) -> Var:
    if std < 0:
        raise ValueError(f"gauss got std={std}, which cannot be negative.")
    return draw(creation.normal, shape, dtype, float(mean), float(std))


def invariant_uniform(
    shape: Sequence[int], dtype: DTypeLike = "float32", mode: str = "fan_in"
) -> Var:
    """Uniform within 1 / sqrt(fan) of zero."""
    bound = math.sqrt(1 / fan(shape, mode))
    return uniform(shape, dtype, -bound, bound)


def relu_invariant_gauss(
    shape: Sequence[int], dtype: DTypeLike = "float32", mode: str = "fan_in"
) -> Var:
    """Normal with variance 2 / fan."""
    return gauss(shape, dtype, 0, math.sqrt(2 / fan(shape, mode)))


def xavier_uniform(shape: Sequence[int], dtype: DTypeLike = "float32", gain: float = 1.0) -> Var:
    """Uniform with variance gain ** 2 * 2 / (fan_in + fan_out)."""
    bound = math.sqrt(3) * xavier_std(shape, gain)
    return uniform(shape, dtype, -bound, bound)


def xavier_gauss(shape: Sequence[int], dtype: DTypeLike = "float32", gain: float = 1.0) -> Var:
    """Normal with variance gain ** 2 * 2 / (fan_in + fan_out)."""
    return gauss(shape, dtype, 0, xavier_std(shape, gain))


def calculate_std(var: Var, mode: str, nonlinearity: str, param: float = 0.01) -> float:
    """gain / sqrt(fan)."""
    return calculate_gain(nonlinearity, param) / math.sqrt(fan(var.shape, mode))


def _refill(var: Var, make: Callable[..., Var], *settings: Any) -> Var:
    if not isinstance(var, Var):
        raise TypeError(f"An in-place initialiser takes a Var, but got a {type(var).__name__}.")
    var._assign(make(var.shape, var.dtype, *settings), keep_history=False)
    return var


def constant_(var: Var, value: float = 0.0) -> Var:
    return _refill(var, constant, value)


fill = constant_


def zero_(var: Var) -> Var:
    return _refill(var, zero)


def one_(var: Var) -> Var:
    return _refill(var, one)


def eye_(var: Var) -> Var:
    if isinstance(var, Var) and var.ndim != 2:
        raise ValueError(f"eye_ fills a matrix, but the shape is {var.shape}.")
    return _refill(var, eye)


def uniform_(var: Var, low: float = 0, high: float = 1) -> Var:
    return _refill(var, uniform, low, high)


def random_(var: Var) -> Var:
    return _refill(var, uniform)


def gauss_(var: Var, mean: float = 0.0, std: float = 1.0) -> Var:
    return _refill(var, gauss, mean, std)


def invariant_uniform_(var: Var, mode: str = "fan_in") -> Var:
    return _refill(var, invariant_uniform, mode)


def relu_invariant_gauss_(var: Var, mode: str = "fan_in") -> Var:
    return _refill(var, relu_invariant_gauss, mode)


def xavier_uniform_(var: Var, gain: float = 1.0) -> Var:
    return _refill(var, xavier_uniform, gain)


def xavier_gauss_(var: Var, gain: float = 1.0) -> Var:
    return _refill(var, xavier_gauss, gain)


def kaiming_uniform_(
    var: Var, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Var:
    """Uniform with the deviation of `calculate_std`. `a` is the slope of a "leaky_relu"."""
    bound = math.sqrt(3) * calculate_std(var, mode, nonlinearity, a)
    return uniform_(var, -bound, bound)


def kaiming_normal_(
    var: Var, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Var:
    """Normal with the deviation of `calculate_std`. `a` is the slope of a "leaky_relu"."""
    return gauss_(var, 0, calculate_std(var, mode, nonlinearity, a))


def trunc_normal_(
    var: Var, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0
) -> Var:
    """Normal, given that it lies from `a` to `b`: these are values, not multiples of `std`."""
    is_tail = is_in_a_tail(mean, std, a, b)

    def make(shape: Sequence[int], dtype: DTypeLike) -> Var:
        working = "float64" if is_tail else dtype
        return cast(draw(truncated_normal, shape, working, *map(float, (mean, std, a, b))), dtype)

    return _refill(var, make)
