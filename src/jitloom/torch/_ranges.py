"""Tensors whose elements follow from their positions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from jitloom._engine.errors import DTypeError, ShapeError
from jitloom._engine.ir.dtypes import FLOAT64, INT64
from jitloom._engine.ops import creation
from jitloom._engine.ops.checks import check_shape
from jitloom._engine.purity import pure
from jitloom.torch import _dtypes
from jitloom.torch._creation import finished, tensor
from jitloom.torch._dtypes import DEFAULT, NAMED, as_dtype
from jitloom.torch._publishing import function
from jitloom.torch._recording import record, spread_ints
from jitloom.torch._tensor import Tensor


def _as_numbers(*values: Any) -> list[Any]:
    return [each.item() if isinstance(each, Tensor | np.generic) else each for each in values]


def _truncated(numbers: list[Any], dtype: Any) -> list[Any]:
    """PyTorch takes the bounds of a range of integers as integers."""
    if not as_dtype(dtype)._engine.is_integer:
        return numbers
    return [int(x) if isinstance(x, float) and math.isfinite(x) else x for x in numbers]


@function()
@pure
def arange(
    start: Any = None, end: Any = None, step: Any = 1, *, dtype: Any = None, **options: Any
) -> Tensor:
    start, end = (0, start) if end is None else (0 if start is None else start, end)
    numbers = _as_numbers(start, end, step)
    if dtype is not None and as_dtype(dtype) is NAMED["int64"]:  # the count too is of integers
        numbers = _truncated(numbers, dtype)
    start, end, step = numbers
    if not all(map(math.isfinite, numbers)) or step == 0 or (end - start) * step < 0:
        raise ShapeError(f"arange cannot go from {start} to {end} in steps of {step}.")
    is_whole = all(isinstance(each, int) for each in numbers)
    target = as_dtype(dtype or (NAMED["int64"] if is_whole else DEFAULT.dtype))
    count = -((start - end) // step) if is_whole else math.ceil((end - start) / step)
    first, stride = _truncated([start, step], target)
    steps = record(creation.arange, first, stride, count=count, dtype=target._engine)
    return finished(steps.to(target), **options)


@function(name="range")
def _range(start: Any, end: Any, step: Any = 1, *, dtype: Any = None, **options: Any) -> Tensor:
    """The old form, which includes `end` and gives floats."""
    steps = arange(math.floor((end - start) / step) + 1, dtype=NAMED["float64"])
    return finished((steps * step + start).to(dtype or DEFAULT.dtype), **options)


def _linspace(start: Any, end: Any, steps: int, dtype: _dtypes.dtype) -> Tensor:
    count = operator.index(steps)
    check_shape("linspace", [count])
    ends = float(start), float(end)
    return record(creation.linspace, *ends, count=count, dtype=dtype._engine)


@function()
def linspace(start: Any, end: Any, steps: int, *, dtype: Any = None, **options: Any) -> Tensor:
    target = as_dtype(dtype or DEFAULT.dtype)
    start, end = _truncated(_as_numbers(start, end), target)
    return finished(_linspace(start, end, steps, target).to(target), **options)


@function()
def logspace(
    start: Any, end: Any, steps: int, base: float = 10.0, *, dtype: Any = None, **options: Any
) -> Tensor:
    start, end = _truncated(_as_numbers(start, end), dtype or DEFAULT.dtype)
    powers = base ** _linspace(start, end, steps, _dtypes.REAL[FLOAT64])
    return finished(powers.to(dtype or DEFAULT.dtype), **options)


@function()
@pure
def eye(n: int, m: int | None = None, *, dtype: Any = None, **options: Any) -> Tensor:
    shape = spread_ints("eye", (n, n if m is None else m))
    row, column = (record(creation.iota, shape=shape, axis=a, dtype=INT64) for a in (0, 1))
    return finished(row.eq(column).to(dtype or DEFAULT.dtype), **options)


def _register_triangle_indices(name: str, keep: Callable[..., Any]) -> None:
    def indices(
        row: int, col: int, offset: int = 0, *, dtype: Any = None, **options: Any
    ) -> Tensor:
        return tensor(np.stack(keep(row, offset, col)), dtype=dtype or NAMED["int64"], **options)

    function(name=name)(indices)


_register_triangle_indices("tril_indices", np.tril_indices)
_register_triangle_indices("triu_indices", np.triu_indices)


def _window(
    length: int, periodic: bool, *coefficients: float, dtype: Any = None, **options: Any
) -> Tensor:
    target = as_dtype(dtype or DEFAULT.dtype)
    if not target.is_floating_point:
        raise DTypeError(f"A window holds floats, but {target} was asked for.")
    settings = {"count": operator.index(length), "is_periodic": bool(periodic)}
    return finished(record(creation.cosine_window, *coefficients, **settings).to(target), **options)


@function()
def hann_window(window_length: int, periodic: bool = True, **options: Any) -> Tensor:
    return _window(window_length, periodic, 0.5, -0.5, **options)


@function()
def hamming_window(
    window_length: int,
    periodic: bool = True,
    alpha: float = 0.54,
    beta: float = 0.46,
    **options: Any,
) -> Tensor:
    return _window(window_length, periodic, alpha, -beta, **options)


@function()
def blackman_window(window_length: int, periodic: bool = True, **options: Any) -> Tensor:
    return _window(window_length, periodic, 0.42, -0.5, 0.08, **options)
