"""Making Vars from data, constants, ranges and random numbers.

A random op takes its counters from the global generator when it is called, not when it runs.
"""

from __future__ import annotations

import math
import operator
import random as python_random
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.backends.world import WORLD
from jitloom._engine.errors import DTypeError, ShapeError
from jitloom._engine.ir.dtypes import INT32
from jitloom._engine.ir.elementwise import broadcast_shapes
from jitloom._engine.ops import creation
from jitloom._engine.ops import random as random_ops
from jitloom._engine.ops.checks import check_choice, check_shape
from jitloom._engine.purity import impure, pure
from jitloom._engine.tensor.generator import GENERATOR
from jitloom._engine.tensor.storage import borrow
from jitloom._engine.tensor.vmap import reduce_slices
from jitloom._jittor.arguments import (
    DTypeLike,
    check_fits,
    engine_dtype,
    index_dtype,
    ints,
    shape_and_dtype,
)
from jitloom._jittor.methods.base import NanoString, stream
from jitloom._jittor.var import Var, VarLike, as_var, copy_of, draw, filled, record

bool_: NanoString[Var] = NanoString("bool")
"""True or False."""
int8: NanoString[Var] = NanoString("int8")
"""8-bit integers."""
int16: NanoString[Var] = NanoString("int16")
"""16-bit integers."""
int32: NanoString[Var] = NanoString("int32")
"""32-bit integers."""
int64: NanoString[Var] = NanoString("int64")
"""64-bit integers."""
uint8: NanoString[Var] = NanoString("uint8")
"""8-bit integers without a sign."""
uint16: NanoString[Var] = NanoString("uint16")
"""16-bit integers without a sign."""
uint32: NanoString[Var] = NanoString("uint32")
"""32-bit integers without a sign."""
uint64: NanoString[Var] = NanoString("uint64")
"""64-bit integers without a sign."""
float16: NanoString[Var] = NanoString("float16")
"""16-bit floats, which end at 65504."""
bfloat16: NanoString[Var] = NanoString("bfloat16")
"""16-bit floats with the range of float32."""
float32: NanoString[Var] = NanoString("float32")
"""32-bit floats."""
float64: NanoString[Var] = NanoString("float64")
"""64-bit floats."""


def array(data: Any, dtype: DTypeLike | None = None) -> Var:
    """A Var with a copy of `data`. Without `dtype`, 64-bit numbers become 32-bit."""
    return copy_of(data, dtype)


def array64(data: Any, dtype: DTypeLike | None = None) -> Var:
    """`array` without the narrowing."""
    return array(data, dtype or (data if isinstance(data, Var) else np.asarray(data)).dtype)


def reuse_np_array(obj: NDArray[Any]) -> Var:
    """A Var that shares the memory of `obj`, and has its dtype, until it is assigned."""
    if not isinstance(obj, np.ndarray) or not obj.dtype.isnative:
        raise TypeError(f"reuse_np_array takes an ndarray in native byte order, not {obj!r}.")
    shared = np.atleast_1d(np.asarray(obj))
    result = empty(shared.shape, shared.dtype)
    borrow(result._storage, shared, writes_through=False)
    return result


def full(shape: Any, val: Any, dtype: DTypeLike = "float32") -> Var:
    """A Var with `val` everywhere."""
    return filled(shape, val, dtype)


def zeros(*shape: Any, dtype: DTypeLike = "float32") -> Var:
    """Takes `zeros(2, 3)`, `zeros((2, 3))` or `zeros((2, 3), dtype)`."""
    extents, dtype = shape_and_dtype("zeros", shape, dtype)
    return full(extents, 0, dtype)


def ones(*shape: Any, dtype: DTypeLike = "float32") -> Var:
    """Takes `ones(2, 3)`, `ones((2, 3))` or `ones((2, 3), dtype)`."""
    extents, dtype = shape_and_dtype("ones", shape, dtype)
    return full(extents, 1, dtype)


def empty(*shape: Any, dtype: DTypeLike = "float32") -> Var:
    """A Var to be written later. It holds zeros, which cost nothing until they are stored."""
    return zeros(*shape, dtype=dtype)


def full_like(x: Var, val: Any, dtype: DTypeLike | None = None) -> Var:
    """`full` in the shape of `x` and, by default, its dtype."""
    x = as_var(x)
    return full(x.shape, val, dtype or x.dtype)


def zeros_like(x: Var, dtype: DTypeLike | None = None) -> Var:
    """Zeros in the shape of `x` and, by default, its dtype."""
    return full_like(x, 0, dtype)


def ones_like(x: Var, dtype: DTypeLike | None = None) -> Var:
    """Ones in the shape of `x` and, by default, its dtype."""
    return full_like(x, 1, dtype)


def _number(who: str, value: Any) -> Any:
    number = value.item() if isinstance(value, Var | np.generic | np.ndarray) else value
    if not isinstance(number, int | float):
        raise TypeError(f"{who} expects numbers, but got {value!r}.")
    return number


def arange(start: Any = 0, end: Any = None, step: Any = 1, dtype: DTypeLike | None = None) -> Var:
    """Numbers from `start` up to, but without, `end`: int32, or float32 if any is a float."""
    bounds = (0, start, step) if end is None else (start, end, step)
    start, end, step = (_number("arange", each) for each in bounds)
    if step == 0 or not all(map(math.isfinite, (start, end, step))):
        raise ValueError(f"arange cannot count from {start} to {end} in steps of {step}.")
    is_whole = all(isinstance(each, int) for each in (start, end, step))
    count = len(range(start, end, step)) if is_whole else max(math.ceil((end - start) / step), 0)
    target = engine_dtype(dtype or ("int32" if is_whole else "float32"))
    if count:
        ends = int(start), int(start + (count - 1) * step)
        check_fits("arange", min(ends), max(ends), target)
    return record(creation.arange, start, step, count=count, dtype=target)


def linspace(start: Any, end: Any, steps: int, dtype: DTypeLike = "float32") -> Var:
    """`steps` evenly spaced numbers, from `start` to `end`."""
    first, last = (float(_number("linspace", each)) for each in (start, end))
    (count,) = ints("linspace", steps)
    check_shape("linspace", [count])
    return record(creation.linspace, first, last, count=count, dtype=engine_dtype(dtype))


def random(shape: Any, dtype: DTypeLike = "float32", type: str = "uniform") -> Var:
    """Numbers that are "uniform" in [0, 1), or standard "normal"."""
    check_choice("random", "type", type, ("uniform", "normal"))
    op = random_ops.uniform if type == "uniform" else random_ops.normal
    return draw(op, shape, dtype, 0.0, 1.0)


def rand(*size: Any, dtype: DTypeLike = "float32", requires_grad: bool = True) -> Var:
    """Numbers that are uniform in [0, 1)."""
    result = random(*shape_and_dtype("rand", size, dtype))
    return result if requires_grad else result.stop_grad()


def randn(*size: Any, dtype: DTypeLike = "float32", requires_grad: bool = True) -> Var:
    """Standard normal numbers."""
    result = random(*shape_and_dtype("randn", size, dtype), type="normal")
    return result if requires_grad else result.stop_grad()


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
    drawn = stream(math.prod(extents))
    return record(random_ops.randint, *drawn, low, high - 1, shape=extents, dtype=target)


def randint_like(x: Var, low: int, high: int | None = None) -> Var:
    """`randint` in the shape and dtype of `x`."""
    x = as_var(x)
    return randint(low, high, x.shape, x.dtype)


def randperm(n: int, dtype: DTypeLike = "int32") -> Var:
    """The numbers below `n`, shuffled."""
    count = operator.index(n)
    check_shape("randperm", [count])
    target = index_dtype("randperm", dtype, count)
    return record(random_ops.randperm, *stream(count), count=count, dtype=target)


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
    return draw(random_ops.normal, draw_shape("normal", size, mean, std), dtype, mean, std)


def bernoulli(input: VarLike) -> Var:
    """1 with the probability that each element gives, else 0."""
    x = as_var(input)
    if not x.dtype.is_float():
        raise DTypeError(f"bernoulli takes probabilities as floats, but got {x.dtype}.")
    return record(random_ops.bernoulli, *stream(x.numel()), x)


def multinomial(weights: VarLike, num_samples: int, replacement: bool = False) -> Var:
    """Positions on the last axis, drawn in proportion to `weights`, which are checked at once."""
    x, count = as_var(weights), operator.index(num_samples)
    check_shape("multinomial", [count])
    choices = reduce_slices("minimum", record(random_ops.min_positive_count, x)).item()
    if choices < 0:
        raise ValueError("multinomial got a weight that is negative, infinite or NaN.")
    if choices < (1 if replacement else count):
        raise ValueError(
            f"multinomial cannot draw {count} from a row of {choices} positive weights."
        )
    if replacement or count == 1:
        op, drawn = random_ops.multinomial, stream(x.shape[:-1].numel() * count)
    else:
        op, drawn = random_ops.multinomial_without_replacement, stream(x.numel())
    return record(op, *drawn, x, count=count, dtype=INT32)


def seed(seed: int) -> None:
    """Restart jitloom's random stream. Draws that are already recorded keep their values."""
    GENERATOR.reseed(ints("seed", seed)[0])


set_seed = seed


@impure
def get_seed() -> int:
    """The seed that the random stream last started from."""
    return GENERATOR.seed


def set_global_seed(seed: int, different_seed_for_mpi: bool = True) -> None:
    """Seed jitloom, NumPy's global generator and Python's.

    `different_seed_for_mpi` adds the rank to the seed, so that each draws its own numbers.
    """
    (seed,) = ints("set_global_seed", seed)
    seed += WORLD.rank if different_seed_for_mpi else 0
    GENERATOR.reseed(seed)
    python_random.seed(seed)
    np.random.seed(seed % (1 << 32))  # noqa: NPY002 - programs expect this very generator seeded


def get_rng_state() -> dict[str, Any]:
    """The state of jitloom's, NumPy's and Python's global generators, as data that can be saved."""
    numpy_state: Any = np.random.get_state(legacy=False)  # noqa: NPY002 - transforms use this one
    numpy_state["state"] = {
        name: part.tolist() if isinstance(part, np.ndarray) else part
        for name, part in numpy_state["state"].items()
    }
    own = {"seed": GENERATOR.seed, "key": GENERATOR.key, "offset": GENERATOR.offset}
    return {"jitloom": own, "numpy": numpy_state, "python": python_random.getstate()}


def set_rng_state(state: Mapping[str, Any]) -> None:
    """Go on from where `get_rng_state` was called. If `state` is unusable, nothing changes."""
    before = get_rng_state()
    try:
        _restore_rng_state(state)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        _restore_rng_state(before)
        raise ValueError(
            f"set_rng_state expects what get_rng_state returned, but reading it raised {error!r}."
        ) from error


def _restore_rng_state(state: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"a {type(state).__name__} is not a dict")
    seed, key, offset = (
        operator.index(state["jitloom"][name]) for name in ("seed", "key", "offset")
    )
    if not (-(1 << 63) <= key < 1 << 63 and 0 <= offset < 1 << 63):
        raise ValueError("the key or the offset is out of range")
    version, words, gaussian = state["python"]
    python_random.setstate((version, tuple(words), gaussian))
    np.random.set_state(state["numpy"])  # noqa: NPY002
    GENERATOR.seed, GENERATOR.key, GENERATOR.offset = seed, key, offset
