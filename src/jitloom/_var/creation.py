"""Making Vars from data, constants, coordinates and random numbers."""

from __future__ import annotations

import math
import random as python_random
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.backends.world import WORLD
from jitloom._engine.errors import DTypeError
from jitloom._engine.ir.composite import Composite
from jitloom._engine.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType
from jitloom._engine.ops import creation, elementwise
from jitloom._engine.ops import random as _random
from jitloom._engine.ops.checks import check_shape
from jitloom._engine.purity import impure, pure
from jitloom._engine.tensor.generator import GENERATOR
from jitloom._engine.tensor.handle import TensorBase
from jitloom._var import tensor
from jitloom._var.dtypes import DTypeLike, engine_dtype, index_dtype
from jitloom._var.flags import flags
from jitloom._var.recording import as_var, ints, record, spread_ints

if TYPE_CHECKING:
    from jitloom._var.tensor import Var


_NARROWED = {FLOAT64: FLOAT32, INT64: INT32}


def check_fits(who: str, least: int, greatest: int, dtype: DType) -> None:
    low, high = dtype.limits
    if dtype.is_integer and not low <= least <= greatest <= high:
        raise OverflowError(
            f"{who} got the integer {least if least < low else greatest}, "
            f"which does not fit in {dtype}. Ask for a wider dtype."
        )


@pure
def host_array(data: Any, dtype: DTypeLike | None) -> tuple[NDArray[Any], DType]:
    """`data` as an array of at least one axis, and the dtype that its Var gets."""
    values = np.asarray(data)
    if values.dtype.kind not in "biuf" and values.dtype.name != "bfloat16":
        raise DTypeError(f"array takes real numbers, but got elements of type {values.dtype}.")
    if dtype is not None:
        target = engine_dtype(dtype)
    else:
        target = engine_dtype(values.dtype)
        target = _NARROWED.get(target, target) if flags.auto_convert_64_to_32 else target
    if values.size and values.dtype.kind in "iu" and not np.can_cast(values.dtype, target.numpy):
        check_fits("array", int(values.min()), int(values.max()), target)
    return values.reshape(1) if values.ndim == 0 else values, target


def array(data: Any, dtype: DTypeLike | None = None) -> Var:
    """A Var with a copy of `data`. Without `dtype`, 64-bit numbers become 32-bit."""
    if isinstance(data, TensorBase):
        own = data._stored.type.dtype
        return record(elementwise.cast, data, dtype=own if dtype is None else engine_dtype(dtype))
    return tensor.Var._from_numpy(*host_array(data, dtype))


def array64(data: Any, dtype: DTypeLike | None = None) -> Var:
    """`array` without the narrowing."""
    return array(data, dtype or (data if isinstance(data, tensor.Var) else np.asarray(data)).dtype)


def _shape_and_dtype(who: str, args: Sequence[Any], dtype: DTypeLike) -> tuple[Any, DTypeLike]:
    if args and isinstance(args[-1], str | type | np.dtype):
        if engine_dtype(dtype) not in (FLOAT32, engine_dtype(args[-1])):
            raise TypeError(f"{who} got two dtypes, {args[-1]} and {dtype}.")
        args, dtype = args[:-1], args[-1]
    return spread_ints(who, args), dtype


def full(shape: Any, val: Any, dtype: DTypeLike = "float32") -> Var:
    """A Var with `val` everywhere."""
    target = engine_dtype(dtype)
    if isinstance(val, int | np.integer):
        check_fits("full", int(val), int(val), target)
    return record(creation.full, val, shape=ints("full", shape) or (1,), dtype=target)


def zeros(*shape: Any, dtype: DTypeLike = "float32") -> Var:
    """Takes `zeros(2, 3)`, `zeros((2, 3))` or `zeros((2, 3), dtype)`."""
    extents, dtype = _shape_and_dtype("zeros", shape, dtype)
    return full(extents, 0, dtype)


def ones(*shape: Any, dtype: DTypeLike = "float32") -> Var:
    """Takes `ones(2, 3)`, `ones((2, 3))` or `ones((2, 3), dtype)`."""
    extents, dtype = _shape_and_dtype("ones", shape, dtype)
    return full(extents, 1, dtype)


def empty(*shape: Any, dtype: DTypeLike = "float32") -> Var:
    """A Var to be written later. It holds zeros, which cost nothing until they are stored."""
    return zeros(*shape, dtype=dtype)


def new_full(x: Var, size: Any, val: Any) -> Var:
    """`full` in the dtype of `x`."""
    return full(size, val, x.dtype)


def new_zeros(x: Var, *size: Any) -> Var:
    """`zeros` in the dtype of `x`."""
    return zeros(*size, dtype=x.dtype)


def new_ones(x: Var, *size: Any) -> Var:
    """`ones` in the dtype of `x`."""
    return ones(*size, dtype=x.dtype)


new_empty = new_zeros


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


def index(shape: Any, dim: int | DTypeLike | None = None, dtype: DTypeLike = "int32") -> Any:
    """Each element's coordinate along `dim`; without `dim`, a list with a Var for each axis.

    `shape` may be a Var, which stands for its shape.
    """
    extents = shape._stored.type.shape if isinstance(shape, TensorBase) else ints("index", shape)
    if dim is None or isinstance(dim, str | type | np.dtype):
        return [index(extents, axis, dim or dtype) for axis in range(len(extents))]
    target, axis = engine_dtype(dtype), int(dim)
    if target.is_integer and -len(extents) <= axis < len(extents):
        index_dtype("index", dtype, extents[axis])
    return record(creation.iota, shape=extents, axis=axis, dtype=target)


def _number(who: str, value: Any) -> Any:
    number = value.item() if isinstance(value, tensor.Var | np.generic | np.ndarray) else value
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


def draw(op: Composite[..., Any], shape: Any, dtype: DTypeLike, *settings: Any) -> Var:
    """Record a random op on the next unused stretch of the global stream."""
    extents, target = ints("random", shape) or (1,), engine_dtype(dtype)
    check_shape("random", extents)
    if not target.is_float:
        raise DTypeError(f"random makes floats, but was asked for {target}.", hint="Use randint.")
    key, offset = GENERATOR.take(math.prod(extents))
    return record(op, key, offset, *settings, shape=extents, dtype=target)


def random(shape: Any, dtype: DTypeLike = "float32", type: str = "uniform") -> Var:
    """Numbers that are "uniform" in [0, 1), or standard "normal"."""
    if type not in ("uniform", "normal"):
        raise ValueError(f"random got type={type!r}; use 'uniform' or 'normal'.")
    return draw(_random.uniform if type == "uniform" else _random.normal, shape, dtype, 0.0, 1.0)


def rand(*size: Any, dtype: DTypeLike = "float32", requires_grad: bool = True) -> Var:
    """Numbers that are uniform in [0, 1)."""
    result = random(*_shape_and_dtype("rand", size, dtype))
    return result if requires_grad else result.stop_grad()


def randn(*size: Any, dtype: DTypeLike = "float32", requires_grad: bool = True) -> Var:
    """Standard normal numbers."""
    result = random(*_shape_and_dtype("randn", size, dtype), type="normal")
    return result if requires_grad else result.stop_grad()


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
