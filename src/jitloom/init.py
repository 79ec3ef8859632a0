"""Initial values for parameters."""

from __future__ import annotations

import math
from collections.abc import Sequence

from jitloom._engine.maths import creation
from jitloom._var.creation import draw, full
from jitloom._var.dtypes import DTypeLike
from jitloom._var.tensor import Var

__all__ = ["constant", "gauss", "invariant_uniform", "relu_invariant_gauss", "uniform"]


def constant(shape: Sequence[int], dtype: DTypeLike = "float32", value: float = 0.0) -> Var:
    return full(shape, value, dtype)


def uniform(
    shape: Sequence[int], dtype: DTypeLike = "float32", low: float = 0, high: float = 1
) -> Var:
    return draw(creation.uniform, shape, dtype, float(min(low, high)), float(max(low, high)))


def gauss(
    shape: Sequence[int], dtype: DTypeLike = "float32", mean: float = 0.0, std: float = 1.0
) -> Var:
    return draw(creation.normal, shape, dtype, float(mean), float(std))


def _fan(shape: Sequence[int], mode: str) -> int:
    if mode not in ("fan_in", "fan_out"):
        raise ValueError(f"An initialiser got mode={mode!r}; use 'fan_in' or 'fan_out'.")
    if len(shape) < 2:
        raise ValueError(f"A fan needs at least two axes, but the shape is {list(shape)}.")
    return max(shape[mode == "fan_in"] * math.prod(shape[2:]), 1)


def invariant_uniform(
    shape: Sequence[int], dtype: DTypeLike = "float32", mode: str = "fan_in"
) -> Var:
    """Uniform within 1 / sqrt(fan) of zero."""
    bound = math.sqrt(1 / _fan(shape, mode))
    return uniform(shape, dtype, -bound, bound)


def relu_invariant_gauss(
    shape: Sequence[int], dtype: DTypeLike = "float32", mode: str = "fan_in"
) -> Var:
    """Normal with variance 2 / fan."""
    return gauss(shape, dtype, 0, math.sqrt(2 / _fan(shape, mode)))
