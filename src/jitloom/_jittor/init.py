"""Initial values for parameters.

Functions of `(shape, dtype, ...)` make a Var. Those that end in an underscore refill the Var that
they are given, as a leaf of its own dtype, and return it.
"""

from __future__ import annotations

from collections.abc import Sequence

from jitloom._engine.ops.init import calculate_gain as calculate_gain
from jitloom._jittor.arguments import DTypeLike, ints
from jitloom._jittor.creation import full
from jitloom._jittor.methods.inplace import calculate_std as calculate_std
from jitloom._jittor.var import Var

__all__ = ["constant", "constant_", "eye", "eye_", "fill", "one", "one_", "zero", "zero_"]
__all__ += ["invariant_uniform", "invariant_uniform_", "random_", "uniform", "uniform_"]
__all__ += ["gauss", "gauss_", "relu_invariant_gauss", "relu_invariant_gauss_", "trunc_normal_"]
__all__ += ["xavier_gauss", "xavier_gauss_", "xavier_uniform", "xavier_uniform_"]
__all__ += ["calculate_gain", "calculate_std", "kaiming_normal_", "kaiming_uniform_"]
constant_ = fill = Var.constant_
zero_, one_, eye_, random_ = Var.zero_, Var.one_, Var.eye_, Var.random_
uniform_, gauss_, trunc_normal_ = Var.uniform_, Var.gauss_, Var.trunc_normal_
invariant_uniform_, relu_invariant_gauss_ = Var.invariant_uniform_, Var.relu_invariant_gauss_
xavier_uniform_, xavier_gauss_ = Var.xavier_uniform_, Var.xavier_gauss_
kaiming_uniform_, kaiming_normal_ = Var.kaiming_uniform_, Var.kaiming_normal_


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
    return eye_(full((extents[0], extents[-1]), 0, dtype))


def uniform(
    shape: Sequence[int], dtype: DTypeLike = "float32", low: float = 0, high: float = 1
) -> Var:
    """Uniform from `low` to `high`."""
    return uniform_(full(shape, 0, dtype), low, high)


def gauss(
    shape: Sequence[int], dtype: DTypeLike = "float32", mean: float = 0.0, std: float = 1.0
) -> Var:
    """Normal with this mean and standard deviation."""
    return gauss_(full(shape, 0, dtype), mean, std)


def invariant_uniform(
    shape: Sequence[int], dtype: DTypeLike = "float32", mode: str = "fan_in"
) -> Var:
    """Uniform within 1 / sqrt(fan) of zero."""
    return invariant_uniform_(full(shape, 0, dtype), mode)


def relu_invariant_gauss(
    shape: Sequence[int], dtype: DTypeLike = "float32", mode: str = "fan_in"
) -> Var:
    """Normal with variance 2 / fan."""
    return relu_invariant_gauss_(full(shape, 0, dtype), mode)


def xavier_uniform(shape: Sequence[int], dtype: DTypeLike = "float32", gain: float = 1.0) -> Var:
    """Uniform with variance gain ** 2 * 2 / (fan_in + fan_out)."""
    return xavier_uniform_(full(shape, 0, dtype), gain)


def xavier_gauss(shape: Sequence[int], dtype: DTypeLike = "float32", gain: float = 1.0) -> Var:
    """Normal with variance gain ** 2 * 2 / (fan_in + fan_out)."""
    return xavier_gauss_(full(shape, 0, dtype), gain)
