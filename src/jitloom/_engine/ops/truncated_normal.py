"""Normal random numbers within bounds, by inverting the distribution function."""

from __future__ import annotations

import math

from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import FLOAT64, DType
from jitloom._engine.ir.elementwise import ERF, MAXIMUM, MINIMUM
from jitloom._engine.ir.node import Node, Shape
from jitloom._engine.ops.creation import uniform
from jitloom._engine.ops.transcendental import erfinv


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
