"""Weight initialisation: gains and fans, and the truncated normal by its inverse CDF."""

from __future__ import annotations

import math
from collections.abc import Sequence

from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import FLOAT64, DType
from jitloom._engine.ir.elementwise import ERF, MAXIMUM, MINIMUM
from jitloom._engine.ir.node import Node, Shape
from jitloom._engine.ops.random import uniform
from jitloom._engine.ops.special import erfinv
from jitloom._engine.purity import pure

_LINEAR = ("linear", *(f"{op}{rank}d" for op in ("conv", "conv_transpose") for rank in (1, 2, 3)))
_GAINS = {**dict.fromkeys(_LINEAR, 1), "sigmoid": 1, "tanh": 5 / 3, "relu": 2**0.5, "selu": 3 / 4}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on the standard deviation that makes up for `nonlinearity`."""
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        known = ", ".join([*_GAINS, "leaky_relu"])
        raise ValueError(f"There is no gain for {nonlinearity!r}; use one of {known}.")
    return _GAINS[nonlinearity]


@pure
def fan(shape: Sequence[int], mode: str) -> int:
    """How many inputs meet in an output, or the reverse, for [outputs, inputs, *kernel]."""
    if mode not in ("fan_in", "fan_out"):
        raise ValueError(f"An initialiser got mode={mode!r}; use 'fan_in' or 'fan_out'.")
    if len(shape) < 2:
        raise ValueError(f"A fan needs at least two axes, but the shape is {list(shape)}.")
    return max(shape[mode == "fan_in"] * math.prod(shape[2:]), 1)


@pure
def xavier_std(shape: Sequence[int], gain: float) -> float:
    return gain * math.sqrt(2 / (fan(shape, "fan_in") + fan(shape, "fan_out")))


@pure
def kaiming_std(shape: Sequence[int], mode: str, nonlinearity: str, slope: float) -> float:
    return calculate_gain(nonlinearity, slope) / math.sqrt(fan(shape, mode))


@composite(sizes=("shape",))
def truncated_normal(
    key: Node,
    offset: Node,
    mean: Node,
    std: Node,
    low: Node,
    high: Node,
    *,
    shape: Shape,
    dtype: DType,
) -> Node:
    scale, edge = std * math.sqrt(2), 1 - 2.0 ** (-53 if dtype is FLOAT64 else -24)
    least, greatest = (MINIMUM(MAXIMUM(ERF((x - mean) / scale), -edge), edge) for x in (low, high))
    draws = uniform(key, offset, least, greatest, shape=shape, dtype=dtype.working)
    return MINIMUM(MAXIMUM(erfinv(draws) * scale + mean, low), high).cast(dtype)


def is_in_a_tail(mean: float, std: float, low: float, high: float) -> bool:
    """Whether the draws need float64's digits. Raises if even those would not do."""
    if std <= 0 or low >= high:
        raise ValueError(f"trunc_normal_ needs std > 0 and a < b, but got {std}, {low} and {high}.")
    mass = (math.erf((high - mean) / std / 2**0.5) - math.erf((low - mean) / std / 2**0.5)) / 2
    if mass < 1e-11:
        raise ValueError(
            f"trunc_normal_ got [{low}, {high}], too far from mean {mean} for std {std}."
        )
    return mass < 0.01
