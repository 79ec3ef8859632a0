"""Sorting, searching and counting."""

from __future__ import annotations

import operator
from typing import Any

from jitloom._engine.errors import DTypeError, JitloomError, ShapeError
from jitloom._engine.ir.dtypes import INT32, INT64
from jitloom._engine.maths import ordering, searching
from jitloom.torch import _creation
from jitloom.torch._dtypes import NAMED
from jitloom.torch._joining import cat, stack
from jitloom.torch._publishing import function, operation
from jitloom.torch._recording import axis_in, ints, record, record_all
from jitloom.torch._size import Size
from jitloom.torch._tensor import Tensor
from jitloom.torch.return_types import named

_SORT, _TOPK, _KTHVALUE, _MEDIAN, _MODE = map(named, ["sort", "topk", "kthvalue", "median", "mode"])
_NANMEDIAN = named("nanmedian")


def _along(op: Any, x: Tensor, dim: int, **attributes: Any) -> list[Tensor]:
    """Values and positions, also of a 0-d tensor."""
    axis = axis_in(op.name, x, dim)
    found = record_all(op, x if x.ndim else x[None], axis=axis, dtype=INT64, **attributes)
    return list(found) if x.ndim else [each.squeeze() for each in found]


@operation()
def sort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Any:
    """Always stable."""
    return _SORT(_along(ordering.sort, input, dim, descending=bool(descending)))


@operation()
def argsort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Any:
    return sort(input, dim, descending).indices


@operation()
def msort(input: Tensor) -> Any:
    return sort(input, 0).values


@operation()
def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """Always sorted."""
    return _TOPK(_along(ordering.topk, input, dim, count=operator.index(k), largest=bool(largest)))


@operation()
def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    rank = operator.index(k)
    return _KTHVALUE(_along(ordering.kth_smallest, input, dim, rank=rank, keepdims=bool(keepdim)))


@operation()
def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return record(ordering.median, input.flatten(), axis=0, keepdims=False)
    extent = input.shape[axis_in("median", input, dim)] if input.ndim else 1
    is_nan = input.isnan()
    middle = kthvalue(input, (extent + 1) // 2, dim, keepdim=True).indices
    position = is_nan.argmax(dim, keepdim=True).where(is_nan.any(dim, keepdim=True), middle)
    return _picked(_MEDIAN, input, dim, position, keepdim)


@operation()
def nanmedian(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return nanmedian(input.flatten(), 0).values
    rank = ((~input.isnan()).sum(dim, keepdim=True) - 1).clamp(min=0) // 2  # NaNs sort last
    return _picked(_NANMEDIAN, input, dim, argsort(input, dim).gather(dim, rank), keepdim)


def _picked(kind: Any, x: Tensor, dim: int, position: Tensor, keepdim: bool) -> Any:
    return kind(
        [each if keepdim else each.squeeze(dim) for each in (x.gather(dim, position), position)]
    )


@operation()
def mode(input: Tensor, dim: int = -1, keepdim: bool = False) -> Any:
    """The least of the most frequent values, and its last position."""
    if not input.ndim:
        return mode(input[None], dim)
    ordered, positions = sort(input.detach().movedim(dim, -1))
    ends = searchsorted(ordered, ordered, right=True)
    winner = (ends - searchsorted(ordered, ordered)).argmax(-1, keepdim=True)
    position = positions.gather(-1, ends.gather(-1, winner) - 1).movedim(-1, dim)
    return _picked(_MODE, input, dim, position, keepdim)


_ROUNDINGS = {"lower": "floor", "higher": "ceil", "nearest": "round"}


@operation()
def quantile(
    input: Tensor,
    q: Any,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Any:
    if interpolation not in (*_ROUNDINGS, "linear", "midpoint"):
        raise JitloomError(f"quantile has no interpolation {interpolation!r}.")
    if not input.is_floating_point():
        raise DTypeError(f"quantile takes floats, but got {input.dtype}.")
    levels = _creation.as_tensor(q, dtype=input.dtype)
    if levels.ndim > 1 or not ((levels >= 0) & (levels <= 1)).all():
        raise JitloomError("quantile takes a number or a vector of them, from 0 to 1.")
    ordered = sort(
        input.movedim(dim, -1) if dim is not None and input.ndim else input.flatten()
    ).values
    last = ordered.shape[-1] - 1
    ranks = (levels.reshape(-1) * last).where(~ordered[..., -1:].isnan(), last)
    if interpolation in _ROUNDINGS:
        result = ordered.gather(-1, getattr(ranks, _ROUNDINGS[interpolation])().long())
    else:
        below, above = (ordered.gather(-1, each.long()) for each in (ranks.floor(), ranks.ceil()))
        result = below.lerp(above, ranks.frac() if interpolation == "linear" else 0.5)
    shape = input.sum(dim, keepdim).shape
    return result.movedim(-1, 0).reshape(levels.shape + shape)


def coordinates_of(x: Tensor) -> tuple[Tensor, ...]:
    """Of the elements that are not zero. Their number is computed now."""
    x = x if x.ndim else x[None]
    count = record(searching.count_nonzero, x).item()
    return record_all(searching.nonzero, x, count=count, dtype=INT64)


@operation("argwhere")
def nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    found = coordinates_of(input)
    return found if as_tuple else stack(found, 1)[:, : input.ndim].contiguous()


@function()
def unravel_index(indices: Tensor, shape: Any) -> tuple[Tensor, ...]:
    extents = Size(ints("unravel_index", shape))
    return tuple(indices // extents[n + 1 :].numel() % extent for n, extent in enumerate(extents))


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
    return record(searching.searchsorted, ordered, _creation.as_tensor(input), **settings)


@function()
def bucketize(
    input: Tensor, boundaries: Tensor, *, out_int32: bool = False, right: bool = False
) -> Tensor:
    return searchsorted(boundaries, input, out_int32=out_int32, right=right)


@function()
def isin(
    elements: Any, test_elements: Any, *, assume_unique: bool = False, invert: bool = False
) -> Tensor:
    found = record(searching.isin, *map(_creation.as_tensor, (elements, test_elements)))
    return ~found if invert else found


def _chosen(values: Tensor, *extras: tuple[bool, Tensor]) -> Any:
    wanted = [each for is_wanted, each in extras if is_wanted]
    return (values, *wanted) if wanted else values


@operation()
def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """Always sorted."""
    x, axis = (input.flatten(), 0) if dim is None else (input, axis_in("unique", input, dim))
    groups, count = record_all(searching.group_slices, x, axis=axis, dtype=INT64)
    values, sizes = record_all(searching.distinct_slices, x, groups, axis=axis, count=count.item())
    inverse = groups.reshape(input.shape) if dim is None else groups
    return _chosen(values, (return_inverse, inverse), (return_counts, sizes))


@operation()
def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    x = input.flatten() if dim is None else input.movedim(dim, 0)
    differs = x[1:].ne(x[:-1]).unsqueeze(1).flatten(1).any(1)
    starts = cat([differs.new_ones(min(len(x), 1)), differs])
    groups, values = starts.cumsum(0) - 1, x[starts]
    sizes = groups.new_zeros(len(values)).index_add(0, groups, _creation.full_like(groups, 1))
    inverse = groups.reshape(input.shape) if dim is None else groups
    return _chosen(values.movedim(0, dim or 0), (return_inverse, inverse), (return_counts, sizes))


@operation()
def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Any:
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
