"""Normal random numbers within bounds, by inverting the distribution function."""

from __future__ import annotations

import math

from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import FLOAT64, DType
from jitloom._engine.ir.elementwise import ERF, EXP, LOG, MAXIMUM, MINIMUM, SQRT, sign
from jitloom._engine.ir.node import Node, Shape
from jitloom._engine.maths.creation import uniform


def _inverse_erf(y: Node) -> Node:
    """Winitzki's approximation, good to 0.2 %, refined by Newton's method."""
    log = LOG((1 - y) * (1 + y))
    half = 2 / (math.pi * 0.147) + log / 2
    x = sign(y) * SQRT(MAXIMUM(SQRT(half * half - log / 0.147) - half, 0))
    for _ in range(4 if y.dtype is FLOAT64 else 2):
        x = x - (ERF(x) - y) * EXP(x * x) * (math.sqrt(math.pi) / 2)
    return x


@composite(sizes=("shape",))
def truncated_normal(
    key: Node, offset: Node, mean: Node, std: Node, low: Node, high: Node, *, shape: Shape,
    dtype: DType,
) -> Node:  # fmt: skip
    scale, edge = std * math.sqrt(2), 1 - 2.0 ** (-53 if dtype is FLOAT64 else -24)
    least, greatest = (MINIMUM(MAXIMUM(ERF((x - mean) / scale), -edge), edge) for x in (low, high))
    draws = uniform(key, offset, least, greatest, shape=shape, dtype=dtype.working)
    return MINIMUM(MAXIMUM(_inverse_erf(draws) * scale + mean, low), high).cast(dtype)
