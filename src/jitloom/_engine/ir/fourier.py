"""The discrete Fourier transform, as a primitive that a backend may claim."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from jitloom._engine.ir.dtypes import FLOAT64, INT32, INT64, DType
from jitloom._engine.ir.elementwise import COS, where
from jitloom._engine.ir.expr import Axis, Index
from jitloom._engine.ir.node import Gradients, Node, Primitive
from jitloom._engine.ir.reindex import along_leading_axes, index

Half: TypeAlias = Literal["input", "output"] | None
"""The side that has only the frequencies from 0 up. The other side is then real."""

MAX_LENGTH = 8192
MAX_RADIX = 128


@dataclass(frozen=True)
class Fourier(Primitive):
    """Its first argument, which is the transform of the second, written in the meta-operators.

    Signals are [..., length, parts], with one part if they are real. The `length` is from 2 to
    `MAX_LENGTH`, and has no prime factor above `MAX_RADIX`.
    """

    length: int
    sign: int
    half: Half
    scale: float

    def gradient(self, grad: Node, out: Node, *args: Node) -> Gradients:
        return (grad,)

    batched = along_leading_axes


def cosine(space: Sequence[Axis], steps: Index, period: int, quarters: Index, dtype: DType) -> Node:
    """cos(tau * (steps / period + quarters / 4)), with exact zeros and whole turns."""
    turned = index(space, steps * 4 + quarters * period, INT32 if period < 1 << 12 else INT64)
    phase = turned % (4 * period)
    values = COS(phase.cast(FLOAT64) * (math.tau / (4 * period))).cast(dtype)
    return where(phase.eq(period) | phase.eq(3 * period), 0, values)


def roots_of_unity(space: Sequence[Axis], steps: Index, period: int, dtype: DType) -> Node:
    """exp(1j * tau * steps / period), where the last axis of `space` is the part."""
    return cosine(space, steps, period, -space[-1], dtype)
