"""Random ops: distributions, sampling by weight, and dropout.

The generator is counter-based: a draw depends only on the stream's `key` and its position in it.
"""

from __future__ import annotations

import math

from jitloom._engine.ir.algebra import ravel
from jitloom._engine.ir.autodiff import detach
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, UINT64, DType
from jitloom._engine.ir.elementwise import (
    CEIL,
    COS,
    LOG,
    LOG1P,
    SQRT,
    TAN,
    as_node,
    constant,
    where,
)
from jitloom._engine.ir.node import Node, Shape
from jitloom._engine.ir.reindex import axes_over, index, reduce, reshape
from jitloom._engine.ir.row_ops import argsort, prefix_reduce
from jitloom._engine.ops.activations import softmax
from jitloom._engine.ops.checks import axes_of, check_float, check_shape
from jitloom._engine.ops.elementwise import as_float, like
from jitloom._engine.ops.indexing import narrow
from jitloom._engine.ops.reductions import Axes, first_position, position_over
from jitloom._engine.ops.sorting import insertion_points, topk_indices

_GOLDEN_STEP = 0x9E3779B97F4A7C15
_MIXERS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


def random_bits(key: Node, offset: Node, shape: Shape) -> Node:
    """64 bits for each element: SplitMix64, entered at the element's position in the stream."""
    check_shape("random", shape)
    space = axes_over(*shape)
    position = index(space, ravel(space, shape), UINT64) + offset.cast(UINT64)
    bits = advanced(key, position)
    for shift, factor in _MIXERS:
        bits = (bits ^ (bits >> shift)) * constant(factor, UINT64)
    return bits ^ (bits >> 31)


def advanced(key: Node, steps: Node) -> Node:
    """The key of the stream that begins so many positions into this one."""
    return key.cast(UINT64) + steps * constant(_GOLDEN_STEP, UINT64)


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
def randint(key: Node, offset: Node, low: Node, last: Node, *, shape: Shape, dtype: DType) -> Node:
    """Uniform from `low` to `last`, both included."""
    low, bits = low.cast(UINT64), random_bits(key, offset, shape)
    count = last.cast(UINT64) - low + 1
    return (where(count.eq(0), bits, bits % count) + low).cast(dtype)


@composite(sizes=("count",))
def randperm(key: Node, offset: Node, *, count: int, dtype: DType) -> Node:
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


@composite
def min_positive_count(weights: Node) -> Node:
    """The least number of positive weights in a row; -1 if any is negative or not finite."""
    weights, last = weights.cast(FLOAT64), weights.ndim - 1
    is_valid = reduce("and", (weights >= 0) & (weights < math.inf), [last])
    choices = where(is_valid, reduce("add", (weights > 0).cast(INT32), [last]), -1)
    return reduce("minimum", choices, range(last))


@composite(sizes=("count",))
def multinomial(key: Node, offset: Node, weights: Node, *, count: int, dtype: DType) -> Node:
    """`count` positions on the last axis. Uses one number of the stream for each result."""
    totals, last = prefix_reduce("add", weights.cast(FLOAT64)), weights.ndim - 1
    whole = narrow(totals, last, weights.shape[-1] - 1, 1)
    targets = open_unit(key, offset, (*weights.shape[:-1], count)) * whole
    return insertion_points(totals, targets, right=False).cast(dtype)


@composite(sizes=("count",))
def multinomial_without_replacement(
    key: Node, offset: Node, weights: Node, *, count: int, dtype: DType
) -> Node:
    """The first to finish a race of exponential times. Uses one number for each weight."""
    speeds = weights.cast(FLOAT64) / -LOG(open_unit(key, offset, weights.shape))
    return topk_indices(speeds, count, descending=True).cast(dtype)


@composite
def gumbel_softmax(
    key: Node, offset: Node, logits: Node, temperature: Node, *, axes: Axes, hard: bool
) -> Node:
    """A softmax with Gumbel noise. If `hard` it is one-hot, but keeps the softmax's gradient."""
    check_float("gumbel_softmax", logits)
    scores, chosen = as_float(logits), axes_of("gumbel_softmax", logits, axes)
    times = exponential(key, offset, as_node(1.0), shape=scores.shape, dtype=scores.dtype)
    soft = softmax((scores - LOG(times)) / temperature, axes=chosen)
    if not hard:
        return like(soft, logits)
    winner = first_position(soft, reduce("maximum", soft, chosen, keepdims=True), chosen)
    one_hot = position_over(soft, chosen).eq(winner).cast(soft.dtype)
    return like(one_hot + (soft - detach(soft)), logits)


def _keep_mask(x: Node, key: Node, offset: Node, p: Node, independent: int) -> Node:
    """A boolean `key` is the flat mask itself, which another library's generator has drawn."""
    shape = x.shape[:independent] + (1,) * (x.ndim - independent)
    if key.dtype is BOOL:
        return reshape(key, shape)
    return unit_interval(key, offset, shape, FLOAT32) >= p


@composite
def dropout(x: Node, key: Node, offset: Node, p: Node, *, independent: int) -> Node:
    """Zero with probability `p`, and scale the rest so that the mean stays.

    There is one draw for each position of the first `independent` axes. The gradient draws the
    same numbers again, so no mask is stored.
    """
    check_float("dropout", x)
    scale = 1 / where(p < 1, 1 - p, 1)
    return like(where(_keep_mask(x, key, offset, p, independent), as_float(x) * scale, 0), x)


_SELU_FLOOR = -1.7580993408473766


@composite
def alpha_dropout(x: Node, key: Node, offset: Node, p: Node, *, independent: int) -> Node:
    """Drop to SELU's floor, then restore the mean 0 and variance 1 that SELU gives."""
    check_float("alpha_dropout", x)
    scale = where(p < 1, 1 / SQRT((1 - p) * (1 + p * _SELU_FLOOR**2)), 0.0)
    kept = where(_keep_mask(x, key, offset, p, independent), as_float(x), _SELU_FLOOR)
    return like((kept - p * _SELU_FLOOR) * scale, x)
