"""Initial values: functions that make a Var of a shape, and those that refill one."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from jitloom._engine.ops import random
from jitloom._engine.ops.init import fan, is_in_a_tail, kaiming_std, truncated_normal, xavier_std
from jitloom._var import tensor
from jitloom._var.arithmetic import cast
from jitloom._var.creation import draw, full, index
from jitloom._var.dtypes import DTypeLike
from jitloom._var.recording import ints

if TYPE_CHECKING:
    from jitloom._var.tensor import Var


def constant(shape: Sequence[int], dtype: DTypeLike = "float32", value: float = 0.0) -> Var:
    """`value` everywhere."""
    return full(shape, value, dtype)


def zero(shape: Sequence[int], dtype: DTypeLike = "float32") -> Var:
    """Zeros."""
    return full(shape, 0, dtype)


def one(shape: Sequence[int], dtype: DTypeLike = "float32") -> Var:
    """Ones."""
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
    """Uniform from `low` to `high`."""
    return draw(random.uniform, shape, dtype, float(min(low, high)), float(max(low, high)))


def gauss(
    shape: Sequence[int], dtype: DTypeLike = "float32", mean: float = 0.0, std: float = 1.0
) -> Var:
    """Normal with this mean and standard deviation."""
    if std < 0:
        raise ValueError(f"gauss got std={std}, which cannot be negative.")
    return draw(random.normal, shape, dtype, float(mean), float(std))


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
    return kaiming_std(var.shape, mode, nonlinearity, param)


def _refill(var: Var, make: Callable[..., Var], *settings: Any) -> Var:
    if not isinstance(var, tensor.Var):
        raise TypeError(f"An in-place initialiser takes a Var, but got a {type(var).__name__}.")
    var._assign(make(var.shape, var.dtype, *settings), keep_history=False)
    return var


def constant_(var: Var, value: float = 0.0) -> Var:
    """Refill `var` with `value`, and return it."""
    return _refill(var, constant, value)


fill = constant_


def zero_(var: Var) -> Var:
    """Refill `var` with zeros, and return it."""
    return _refill(var, zero)


def one_(var: Var) -> Var:
    """Refill `var` with ones, and return it."""
    return _refill(var, one)


def eye_(var: Var) -> Var:
    """Refill a matrix with ones on its diagonal and zeros elsewhere, and return it."""
    if isinstance(var, tensor.Var) and var.ndim != 2:
        raise ValueError(f"eye_ fills a matrix, but the shape is {var.shape}.")
    return _refill(var, eye)


def uniform_(var: Var, low: float = 0, high: float = 1) -> Var:
    """Refill `var` with numbers that are uniform from `low` to `high`, and return it."""
    return _refill(var, uniform, low, high)


def random_(var: Var) -> Var:
    """Refill `var` with numbers that are uniform in [0, 1), and return it."""
    return _refill(var, uniform)


def gauss_(var: Var, mean: float = 0.0, std: float = 1.0) -> Var:
    """Refill `var` with normal numbers, and return it."""
    return _refill(var, gauss, mean, std)


def invariant_uniform_(var: Var, mode: str = "fan_in") -> Var:
    """Refill `var` uniformly within 1 / sqrt(fan) of zero, and return it."""
    return _refill(var, invariant_uniform, mode)


def relu_invariant_gauss_(var: Var, mode: str = "fan_in") -> Var:
    """Refill `var` with normal numbers of variance 2 / fan, and return it."""
    return _refill(var, relu_invariant_gauss, mode)


def xavier_uniform_(var: Var, gain: float = 1.0) -> Var:
    """Refill `var` as `init.xavier_uniform` would make it, and return it."""
    return _refill(var, xavier_uniform, gain)


def xavier_gauss_(var: Var, gain: float = 1.0) -> Var:
    """Refill `var` as `init.xavier_gauss` would make it, and return it."""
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
