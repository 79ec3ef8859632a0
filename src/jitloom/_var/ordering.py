"""Sorting and running totals. Ties keep their order, and NaN is the greatest value."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING

from jitloom._engine.ir.dtypes import INT64
from jitloom._engine.ops import reductions, sorting, statistics
from jitloom._var.dtypes import DTypeLike, index_dtype
from jitloom._var.recording import VarLike, as_var, axis_in, record, record_all
from jitloom._var.reductions import position_dtype, total_dtype

if TYPE_CHECKING:
    from jitloom._var.tensor import Var


def _axis(dim: int | None) -> int:
    return -1 if dim is None else operator.index(dim)


def argsort(
    x: VarLike, dim: int = -1, descending: bool = False, dtype: DTypeLike = "int32"
) -> tuple[Var, Var]:
    """The positions that sort `x` along `dim`, and then the sorted values."""
    x = as_var(x)
    target = index_dtype("argsort", dtype, x.shape[axis_in("argsort", x, dim)])
    values, positions = record_all(
        sorting.sort, x, axis=_axis(dim), descending=bool(descending), dtype=target
    )
    return positions, values


def sort(
    input: VarLike, dim: int = -1, descending: bool = False, stable: bool = False
) -> tuple[Var, Var]:
    """The sorted values, and then their positions. The sort is stable whatever `stable` says."""
    positions, values = argsort(input, dim, descending)
    return values, positions


def topk(
    input: VarLike, k: int, dim: int | None = None, largest: bool = True, sorted: bool = True
) -> tuple[Var, Var]:
    """The `k` most extreme values along `dim`, or the last axis, and then their positions.

    They come in order whatever `sorted` says.
    """
    x = as_var(input)
    values, positions = record_all(
        sorting.topk,
        x,
        count=operator.index(k),
        axis=_axis(dim),
        largest=bool(largest),
        dtype=position_dtype("topk", x, _axis(dim)),
    )
    return values, positions


def kthvalue(
    input: VarLike, k: int, dim: int | None = None, keepdim: bool = False, keepdims: bool = False
) -> tuple[Var, Var]:
    """The `k`th smallest value along `dim`, or the last axis, and then its position."""
    x = as_var(input)
    value, position = record_all(
        sorting.kthvalue,
        x,
        rank=operator.index(k),
        axis=_axis(dim),
        keepdims=bool(keepdim or keepdims),
        dtype=position_dtype("kthvalue", x, _axis(dim)),
    )
    return value, position


def median(
    x: VarLike, dim: int | None = None, keepdim: bool = False, keepdims: bool = False
) -> Var:
    """The middle value along `dim`, or of all; the lower one, if there are two."""
    x = as_var(x).flatten() if dim is None else as_var(x)
    settings = {"keepdims": bool(keepdim or keepdims), "skips_nan": False, "dtype": INT64}
    return record_all(statistics.median, x, axis=_axis(dim), **settings)[0]


def _countable(x: VarLike) -> Var:
    x = as_var(x)
    dtype = total_dtype(x)
    return x if dtype is None else x.cast(dtype.name)


def cumsum(x: VarLike, dim: int | None = None) -> Var:
    """The running sum along `dim`, or the last axis. It has the dtype that `sum` gives."""
    return record(reductions.cumsum, _countable(x), axis=_axis(dim))


def cumprod(x: VarLike, dim: int | None = None) -> Var:
    """The running product along `dim`, or the last axis."""
    return record(reductions.cumprod, _countable(x), axis=_axis(dim))
