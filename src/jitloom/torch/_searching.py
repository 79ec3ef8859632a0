"""Finding and counting elements."""

from __future__ import annotations

from typing import Any

from jitloom._engine.errors import JitloomError, ShapeError
from jitloom._engine.ir.dtypes import INT32, INT64
from jitloom._engine.ops import sorting
from jitloom.torch import _creation
from jitloom.torch._dtypes import NAMED
from jitloom.torch._joining import stack
from jitloom.torch._memory_formats import column_major
from jitloom.torch._publishing import function, operation
from jitloom.torch._queries import result_type
from jitloom.torch._recording import Op, Operand, axis_in, ints, record, record_all
from jitloom.torch._size import Size
from jitloom.torch._tensor import Tensor


def coordinates_of(x: Tensor) -> tuple[Tensor, ...]:
    """The indices along each axis of the nonzero elements. Counting them flushes."""
    x = x if x.ndim else x[None]
    count = record(sorting.count_nonzero, x).item()
    return record_all(sorting.nonzero, x, count=count, dtype=INT64)


@operation("argwhere")
def nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    found = coordinates_of(input)
    return found if as_tuple else column_major(stack(found, 1)[:, : input.ndim].clone())


@function()
def unravel_index(indices: Tensor, shape: Any) -> tuple[Tensor, ...]:
    extents = Size(ints("unravel_index", shape))
    indices = indices if indices.is_floating_point() else indices.long()
    return tuple(indices // extents[n + 1 :].numel() % extent for n, extent in enumerate(extents))


def _as_comparand(other: Any, given: Any) -> Tensor:
    """A Python float is not rounded to the default dtype if `other` is more precise."""
    is_number = isinstance(given, float) and isinstance(other, Tensor)
    return _creation.as_tensor(given, result_type(other, given) if is_number else None)


@function()
def searchsorted(
    sorted_sequence: Tensor,
    input: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    if side not in (None, "left", "right") or (right and side == "left"):
        raise JitloomError(f"searchsorted got side={side!r} with right={right}.")
    ordered = sorted_sequence if sorter is None else sorted_sequence.gather(-1, sorter)
    settings = {"right": bool(right) or side == "right", "dtype": INT32 if out_int32 else INT64}
    return record(sorting.searchsorted, ordered, _as_comparand(ordered, input), **settings)


@function(takes_number=True)
def bucketize(
    input: Operand, boundaries: Tensor, *, out_int32: bool = False, right: bool = False
) -> Tensor:
    return searchsorted(boundaries, input, out_int32=out_int32, right=right)


@function()
def isin(
    elements: Any, test_elements: Any, *, assume_unique: bool = False, invert: bool = False
) -> Tensor:
    operands = _as_comparand(test_elements, elements), _as_comparand(elements, test_elements)
    found = record(sorting.isin, *operands)
    return ~found if invert else found


def _unique(
    grouping: Op,
    input: Tensor,
    dim: int | None,
    with_inverse: bool,
    with_counts: bool,
) -> Any:
    x, axis = (input.flatten(), 0) if dim is None else (input, axis_in("unique", input, dim))
    groups, count = record_all(grouping, x, axis=axis, dtype=INT64)
    values, sizes = record_all(sorting.unique_values, x, groups, axis=axis, count=count.item())
    extras = []
    if with_inverse:
        extras.append(groups.reshape(input.shape) if dim is None else groups)
    if with_counts:
        extras.append(sizes)
    return (values, *extras) if extras else values


@operation()
def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """Always sorted."""
    return _unique(sorting.unique_inverse, input, dim, return_inverse, return_counts)


@operation()
def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    return _unique(sorting.unique_consecutive_inverse, input, dim, return_inverse, return_counts)


@operation()
def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    if input.ndim != 1 or not input._stored.type.dtype.is_integer:
        raise ShapeError(f"bincount takes a vector of integers, but got {input._stored.type}.")
    least, greatest = stack(input.aminmax()).tolist() if len(input) else (0, -1)
    if least < 0 or minlength < 0:
        raise JitloomError(f"bincount cannot take a negative number, {min(least, minlength)}.")
    if weights is None:
        weights = _creation.full_like(input, 1, dtype=NAMED["int64"])
    elif weights.dtype is not NAMED["float32"]:
        weights = weights.double()
    return weights.new_zeros(max(greatest + 1, minlength)).index_add(0, input.long(), weights)
