"""Random Vars beyond `rand` and `randn`. Each takes its numbers when it is called."""

from __future__ import annotations

import math
import operator
from numbers import Real
from typing import TYPE_CHECKING, Any

from jitloom._engine.errors import DTypeError, ShapeError
from jitloom._engine.ir.dtypes import INT32
from jitloom._engine.ir.elementwise import broadcast_shapes
from jitloom._engine.ops import random
from jitloom._engine.ops.checks import check_shape
from jitloom._engine.purity import pure
from jitloom._engine.tensor.generator import GENERATOR
from jitloom._var.creation import check_fits, draw, rand, randn
from jitloom._var.dtypes import DTypeLike, engine_dtype, index_dtype
from jitloom._var.recording import VarLike, as_var, ints, record

if TYPE_CHECKING:
    from jitloom._var.tensor import Var


def _float_dtype(x: Var, dtype: DTypeLike | None) -> DTypeLike:
    return dtype or (x.dtype if x.dtype.is_float() else "float32")


def rand_like(x: Var, dtype: DTypeLike | None = None) -> Var:
    """`rand` in the shape of `x` and, if that is a float, its dtype."""
    x = as_var(x)
    return rand(x.shape, dtype=_float_dtype(x, dtype))


def randn_like(x: Var, dtype: DTypeLike | None = None) -> Var:
    """`randn` in the shape of `x` and, if that is a float, its dtype."""
    x = as_var(x)
    return randn(x.shape, dtype=_float_dtype(x, dtype))


def randint(
    low: int, high: int | None = None, shape: Any = (1,), dtype: DTypeLike = "int32"
) -> Var:
    """Integers from `low` up to, but without, `high`. Given alone, `low` is the upper bound."""
    low, high = ints("randint", (0, low) if high is None else (low, high))
    extents, target = ints("randint", shape) or (1,), engine_dtype(dtype)
    if low >= high:
        raise ValueError(f"randint needs low < high, but got {low} and {high}.")
    check_fits("randint", low, high - 1, target)
    check_shape("randint", extents)
    stream = GENERATOR.take(math.prod(extents))
    return record(random.randint, *stream, low, high - 1, shape=extents, dtype=target)


def randint_like(x: Var, low: int, high: int | None = None) -> Var:
    """`randint` in the shape and dtype of `x`."""
    x = as_var(x)
    return randint(low, high, x.shape, x.dtype)


def randperm(n: int, dtype: DTypeLike = "int32") -> Var:
    """The numbers below `n`, shuffled."""
    count = operator.index(n)
    check_shape("randperm", [count])
    target = index_dtype("randperm", dtype, count)
    return record(random.randperm, *GENERATOR.take(count), count=count, dtype=target)


@pure
def draw_shape(who: str, size: Any, *parameters: Any) -> tuple[int, ...]:
    """`size`, which the parameters must broadcast to; without it, their own shape."""
    shapes = [each.shape for each in parameters if hasattr(each, "shape")]
    wanted = () if size is None else ints(who, size)
    shape = broadcast_shapes(who, (1,), wanted, *shapes)
    if wanted and shape != wanted:
        raise ShapeError(f"{who} cannot draw shape {list(wanted)} from parameters of {shapes}.")
    return shape


def normal(mean: VarLike, std: VarLike, size: Any = None, dtype: DTypeLike = "float32") -> Var:
    """Normal numbers. Gradients reach a `mean` or `std` that is a Var."""
    if isinstance(std, Real) and std < 0:
        raise ValueError(f"normal needs a std of at least 0, but got {std}.")
    mean, std = (each if isinstance(each, int | float) else as_var(each) for each in (mean, std))
    return draw(random.normal, draw_shape("normal", size, mean, std), dtype, mean, std)


def bernoulli(input: VarLike) -> Var:
    """1 with the probability that each element gives, else 0."""
    x = as_var(input)
    if not x.dtype.is_float():
        raise DTypeError(f"bernoulli takes probabilities as floats, but got {x.dtype}.")
    return record(random.bernoulli, *GENERATOR.take(x.numel()), x)


def multinomial(weights: VarLike, num_samples: int, replacement: bool = False) -> Var:
    """Positions on the last axis, drawn in proportion to `weights`, which are checked at once."""
    x, count = as_var(weights), operator.index(num_samples)
    check_shape("multinomial", [count])
    choices = record(random.min_positive_count, x).item()
    if choices < 0:
        raise ValueError("multinomial got a weight that is negative, infinite or NaN.")
    if choices < (1 if replacement else count):
        raise ValueError(
            f"multinomial cannot draw {count} from a row of {choices} positive weights."
        )
    if replacement or count == 1:
        op, stream = random.multinomial, GENERATOR.take(x.shape[:-1].numel() * count)
    else:
        op, stream = random.multinomial_without_replacement, GENERATOR.take(x.numel())
    return record(op, *stream, x, count=count, dtype=INT32)
