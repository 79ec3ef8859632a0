"""Arrays that are made from nothing but a shape."""

from __future__ import annotations

import math

from jitloom._engine.errors import AxisError
from jitloom._engine.ir.algebra import ravel
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT64, DType
from jitloom._engine.ir.elementwise import (
    CEIL,
    COS,
    LOG,
    LOG1P,
    SQRT,
    TAN,
    constant,
    full_like,
    where,
)
from jitloom._engine.ir.node import Node, Shape
from jitloom._engine.ir.reindex import axes_over, broadcast_to, index
from jitloom._engine.ir.row_ops import argsort
from jitloom._engine.ops.checks import check_shape

_GOLDEN_STEP = 0x9E3779B97F4A7C15
_MIXERS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


@composite(sizes=("shape",))
def full(value: Node, *, shape: Shape, dtype: DType) -> Node:
    check_shape("full", shape)
    return broadcast_to(value.cast(dtype), shape)


@composite
def ones_like(x: Node) -> Node:
    return full_like(x, 1)


@composite
def zeros_like(x: Node) -> Node:
    return full_like(x, 0)


@composite(sizes=("shape",))
def coordinate(*, shape: Shape, axis: int, dtype: DType) -> Node:
    """Each element's own position along `axis`."""
    check_shape("index", shape)
    if not -len(shape) <= axis < len(shape):
        raise AxisError(f"index got axis {axis}, but the shape is {list(shape)}.")
    space = axes_over(*shape)
    return index(space, space[axis], dtype)


@composite(sizes=("count",))
def progression(start: Node, step: Node, *, count: int, dtype: DType) -> Node:
    """start, start + step, and so on, worked out in 64 bits so that no error builds up."""
    wide = FLOAT64 if start.dtype.is_float or step.dtype.is_float else INT64
    return (coordinate(shape=(count,), axis=0, dtype=wide) * step + start).cast(dtype)


@composite(sizes=("count",))
def evenly_spaced(first: Node, last: Node, *, count: int, dtype: DType) -> Node:
    """`count` numbers, whose ends are exactly `first` and `last`."""
    steps, gaps = coordinate(shape=(count,), axis=0, dtype=FLOAT64), max(count - 1, 1)
    return where(steps.eq(gaps), last, steps * (last - first) / gaps + first).cast(dtype)


@composite(sizes=("count",))
def cosine_window(*coefficients: Node, count: int, is_periodic: bool) -> Node:
    """The sum of `coefficients[k] * cos(k * angle)`, as the angle goes round once."""
    check_shape("window", [count])
    steps = coordinate(shape=(count,), axis=0, dtype=FLOAT64)
    if count == 1:
        return full_like(steps, 1)
    angle = steps * math.tau / (count if is_periodic else count - 1)
    total = coefficients[0]
    for k, coefficient in enumerate(coefficients[1:], 1):
        total = total + COS(angle * k) * coefficient
    return total


def random_bits(key: Node, offset: Node, shape: Shape) -> Node:
    """64 bits for each element: SplitMix64, entered at the element's position in the stream."""
    check_shape("random", shape)
    space = axes_over(*shape)
    position = index(space, ravel(space, shape), UINT64) + offset.cast(UINT64)
    bits = key.cast(UINT64) + position * constant(_GOLDEN_STEP, UINT64)
    for shift, factor in _MIXERS:
        bits = (bits ^ (bits >> shift)) * constant(factor, UINT64)
    return bits ^ (bits >> 31)


def _fraction(bits: Node, digits: int, dtype: DType) -> Node:
    """The top `digits` bits as a number in [0, 1)."""
    return (bits >> 64 - digits).cast(INT32 if digits < 32 else INT64).cast(dtype) * 2.0**-digits


_DIGITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}


def unit_interval(key: Node, offset: Node, shape: Shape, dtype: DType) -> Node:
    """Uniform in [0, 1), with the digits that `dtype` holds, but in working precision."""
    return _fraction(random_bits(key, offset, shape), _DIGITS[dtype.name], dtype.working)


@composite(sizes=("shape",))
def uniform(key: Node, offset: Node, low: Node, high: Node, *, shape: Shape, dtype: DType) -> Node:
    """What rounds up to `high` goes to `low`, which is short of just as much."""
    draws = (unit_interval(key, offset, shape, dtype) * (high - low) + low).cast(dtype)
    end = high.cast(dtype)
    return where(where(low < high, draws >= end, draws <= end), low.cast(dtype), draws)


@composite(sizes=("shape",))
def normal(key: Node, offset: Node, mean: Node, std: Node, *, shape: Shape, dtype: DType) -> Node:
    """By the Box-Muller transform of the two halves of each draw."""
    bits = random_bits(key, offset, shape)
    working, digits = (FLOAT64, 32) if dtype is FLOAT64 else (FLOAT32, 24)
    radius = SQRT(-2 * LOG(1 - _fraction(bits, digits, working)))
    angle = _fraction(bits << 32, digits, working) * math.tau
    return (radius * COS(angle) * std + mean).cast(dtype)


@composite(sizes=("shape",))
def integers(key: Node, offset: Node, low: Node, last: Node, *, shape: Shape, dtype: DType) -> Node:
    """Uniform from `low` to `last`, both included."""
    low, bits = low.cast(UINT64), random_bits(key, offset, shape)
    count = last.cast(UINT64) - low + 1
    return (where(count.eq(0), bits, bits % count) + low).cast(dtype)


@composite(sizes=("count",))
def permutation(key: Node, offset: Node, *, count: int, dtype: DType) -> Node:
    return argsort(random_bits(key, offset, (count,)).cast(INT64)).cast(dtype)


def open_unit(key: Node, offset: Node, shape: Shape) -> Node:
    """Uniform float64 numbers that are neither 0 nor 1."""
    return _fraction(random_bits(key, offset, shape), 52, FLOAT64) + 2.0**-53


@composite(sizes=("shape",))
def exponential(key: Node, offset: Node, rate: Node, *, shape: Shape, dtype: DType) -> Node:
    return (LOG(open_unit(key, offset, shape)) / -rate).cast(dtype)


@composite(sizes=("shape",))
def geometric(key: Node, offset: Node, chance: Node, *, shape: Shape, dtype: DType) -> Node:
    """The trials up to and with the first success."""
    return CEIL(exponential(key, offset, -LOG1P(-chance), shape=shape, dtype=FLOAT64)).cast(dtype)


@composite(sizes=("shape",))
def cauchy(key: Node, offset: Node, mode: Node, scale: Node, *, shape: Shape, dtype: DType) -> Node:
    return (TAN((open_unit(key, offset, shape) - 0.5) * math.pi) * scale + mode).cast(dtype)


@composite
def bernoulli(key: Node, offset: Node, chance: Node) -> Node:
    working = FLOAT64 if chance.dtype is FLOAT64 else FLOAT32
    return (unit_interval(key, offset, chance.shape, working) < chance).cast(chance.dtype)
