"""Sorting, and the statistics that follow from the order."""

from __future__ import annotations

import operator
from typing import Any

from jitloom._engine.errors import JitloomError
from jitloom._engine.ir.dtypes import INT64
from jitloom._engine.ops import sorting, statistics
from jitloom.torch import _creation, return_types
from jitloom.torch._autocast import (
    CPU_FP32,
)
from jitloom.torch._memory_formats import laid_out_by
from jitloom.torch._publishing import operation
from jitloom.torch._recording import Op, axis_in, record, record_all
from jitloom.torch._tensor import Tensor
from jitloom.torch.return_types import ValuesAndIndices


def _along_dim(op: Op, x: Tensor, dim: int, **attributes: Any) -> list[Tensor]:
    """Values and indices, also of a 0-d tensor."""
    axis = axis_in(op.name, x, dim)
    found = record_all(op, x if x.ndim else x[None], axis=axis, dtype=INT64, **attributes)
    return list(found) if x.ndim else [each.squeeze() for each in found]


@operation()
def sort(
    input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False
) -> ValuesAndIndices:
    """Always stable."""
    found = _along_dim(sorting.sort, input, dim, descending=bool(descending))
    return return_types.sort([laid_out_by(each, input) for each in found])


@operation()
def argsort(
    input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False
) -> Tensor:
    return sort(input, dim, descending).indices


@operation()
def msort(input: Tensor) -> Tensor:
    return sort(input, 0).values


@operation()
def topk(
    input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> ValuesAndIndices:
    """Always sorted."""
    found = _along_dim(sorting.topk, input, dim, count=operator.index(k), largest=bool(largest))
    return return_types.topk(found)


@operation()
def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> ValuesAndIndices:
    settings = {"rank": operator.index(k), "keepdims": bool(keepdim)}
    return return_types.kthvalue(_along_dim(sorting.kthvalue, input, dim, **settings))


@operation()
def mode(input: Tensor, dim: int = -1, keepdim: bool = False) -> ValuesAndIndices:
    """The least of the most frequent values, and its last index."""
    return return_types.mode(_along_dim(statistics.mode, input, dim, keepdims=bool(keepdim)))


def _checked_quantiles(who: str, x: Tensor, q: Any) -> Any:
    """A number is checked without a flush."""
    if isinstance(q, int | float):
        levels: Any = float(q)
        are_valid = 0 <= q <= 1
    else:
        levels = _creation.as_tensor(q, dtype=x.dtype)
        are_valid = levels.ndim <= 1 and bool(((levels >= 0) & (levels <= 1)).all())
    if not are_valid:
        raise JitloomError(f"{who} takes a number or a vector of them, from 0 to 1.")
    return levels


def _register_quantiles(prefix: str, *, skips_nan: bool) -> None:
    """Register `median` and `quantile`, with `prefix` before their names."""
    pair = return_types.nanmedian if skips_nan else return_types.median

    def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
        if dim is None:
            return record(statistics.median_of_all, input, skips_nan=skips_nan)
        settings = {"keepdims": bool(keepdim), "skips_nan": skips_nan}
        return pair(_along_dim(statistics.median, input, dim, **settings))

    def quantile(
        input: Tensor,
        q: Any,
        dim: int | None = None,
        keepdim: bool = False,
        *,
        interpolation: str = "linear",
    ) -> Tensor:
        who = f"{prefix}quantile"
        if interpolation not in statistics.INTERPOLATIONS:
            raise JitloomError(f"{who} has no interpolation {interpolation!r}.")
        axis = None if dim is None else axis_in(who, input, dim)
        return record(
            statistics.quantile,
            input,
            _checked_quantiles(who, input, q),
            axis=axis if input.ndim else None,
            keepdims=bool(keepdim),
            interpolation=interpolation,
            skips_nan=skips_nan,
        )

    operation(name=f"{prefix}median")(median)
    operation(name=f"{prefix}quantile", autocast=CPU_FP32)(quantile)


_register_quantiles("", skips_nan=False)
_register_quantiles("nan", skips_nan=True)
