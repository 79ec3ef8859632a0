"""Sorting, order statistics, searching and counting."""

from __future__ import annotations

import math
import operator
from typing import Any

from jitloom._engine.errors import JitloomError, ShapeError
from jitloom._engine.ir.dtypes import INT32, INT64
from jitloom._engine.ops import sorting, statistics
from jitloom._engine.tensor.host_indexing import nonzero_on_host
from jitloom.torch import return_types
from jitloom.torch._ops import creation
from jitloom.torch._ops.autocast import CPU_FP32
from jitloom.torch._ops.manipulation import stack
from jitloom.torch._ops.queries import result_type
from jitloom.torch._ops.registry import function, operation
from jitloom.torch._tensor.dtypes import NAMED
from jitloom.torch._tensor.memory_formats import column_major, laid_out_by, with_axis_order
from jitloom.torch._tensor.recording import Op, Operand, axis_in, ints, record, record_all
from jitloom.torch._tensor.size import Size
from jitloom.torch._tensor.tensor import Tensor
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


@operation(exact_out=True, separate_out=True)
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
        levels = creation.as_tensor(q, dtype=x.dtype)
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
        levels = _checked_quantiles(who, input, q)
        result = record(
            statistics.quantile,
            input,
            levels,
            axis=axis if input.ndim else None,
            keepdims=bool(keepdim),
            interpolation=interpolation,
            skips_nan=skips_nan,
        )
        has_levels = getattr(levels, "ndim", 0)
        return with_axis_order(result, (*range(1, result.ndim), 0)) if has_levels else result

    operation(name=f"{prefix}median")(median)
    operation(name=f"{prefix}quantile", autocast=CPU_FP32)(quantile)


_register_quantiles("", skips_nan=False)
_register_quantiles("nan", skips_nan=True)


def nonzero_indices(x: Tensor) -> tuple[Tensor, ...]:
    """The indices along each axis of the nonzero elements. Counting them flushes."""
    x = x if x.ndim else x[None]
    if (found := nonzero_on_host(Tensor, x)) is not None:
        return tuple([Tensor._from_numpy(found[axis], INT64) for axis in range(len(found))])
    if x.ndim > 1:
        flat = nonzero_indices(x.flatten())
        return record_all(sorting.coordinates_of, *flat, shape=tuple(x.shape), dtype=INT64)
    count = record(sorting.count_nonzero, x).item()
    return record_all(sorting.nonzero, x, count=count, dtype=INT64)


@operation("argwhere")
def nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    if as_tuple:
        return nonzero_indices(input)
    if input.ndim and (found := nonzero_on_host(Tensor, input)) is not None:
        return column_major(Tensor._from_numpy(found.T, INT64))
    return column_major(stack(nonzero_indices(input), 1)[:, : input.ndim].clone())


@operation()
def nonzero_static(input: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    """The first `size` rows of `nonzero`, padded with `fill_value`. It does not flush."""
    if size < 0:
        raise ShapeError(f"nonzero_static needs a size of at least 0, but got {size}.")
    if not (input.ndim and input.numel() and size):
        return input.new_full((size, input.ndim), fill_value, dtype=NAMED["int64"])
    found = stack(record_all(sorting.nonzero, input, count=operator.index(size), dtype=INT64), 1)
    return found.masked_fill(creation.arange(size)[:, None] >= input.count_nonzero(), fill_value)


@function()
def unravel_index(indices: Tensor, shape: Any) -> tuple[Tensor, ...]:
    extents = Size(ints("unravel_index", shape))
    indices = indices if indices.is_floating_point() else indices.long()
    return tuple(indices // extents[n + 1 :].numel() % extent for n, extent in enumerate(extents))


def _as_comparand(other: Any, given: Any) -> Tensor:
    """A Python float is not rounded to the default dtype if `other` is more precise."""
    is_number = isinstance(given, float) and isinstance(other, Tensor)
    return creation.as_tensor(given, result_type(other, given) if is_number else None)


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
    input: Tensor, dim: int | None, with_inverse: bool, with_counts: bool, *, sorts: bool
) -> Any:
    x, axis = (input.flatten(), 0) if dim is None else (input, axis_in("unique", input, dim))
    is_first, order = record_all(sorting.find_groups, x, axis=axis, sorts=sorts)
    operands = x, is_first, order, *nonzero_indices(is_first)
    values, groups, sizes = record_all(sorting.unique, *operands, axis=axis, dtype=INT64)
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
    return _unique(input, dim, return_inverse, return_counts, sorts=True)


@operation()
def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    return _unique(input, dim, return_inverse, return_counts, sorts=False)


@operation()
def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    if input.ndim != 1 or not input._stored.type.dtype.is_integer:
        raise ShapeError(f"bincount takes a vector of integers, but got {input._stored.type}.")
    least, greatest = record(sorting.extremes, input).tolist() if len(input) else (0, -1)
    if least < 0 or minlength < 0:
        raise JitloomError(f"bincount cannot take a negative number, {min(least, minlength)}.")
    if weights is not None and weights.shape != input.shape:
        raise ShapeError(f"bincount needs {len(input)} weights, but got {list(weights.shape)}.")
    if weights is not None and weights.dtype is not NAMED["float32"]:
        weights = weights.double()
    return record(sorting.bincount, input, weights, bins=max(greatest + 1, minlength))


def _bin_edges(values: Tensor, bins: Any, limits: Any) -> Tensor:
    """Finding the range of `values` flushes."""
    if isinstance(bins, Tensor):
        if bins.ndim != 1 or len(bins) < 2 or bins.dtype is not values.dtype or limits is not None:
            raise ShapeError(
                f"A histogram's edges are a vector of two or more {values.dtype}, and take no "
                f"range, but got {bins.dtype} of shape {list(bins.shape)} and range={limits}."
            )
        return bins.detach().clone()
    if limits is None:
        limits = stack(values.aminmax()).tolist() if len(values) else (0, 1)
    low, high = limits
    if bins < 1 or not -math.inf < low <= high < math.inf:
        raise ShapeError(f"A histogram cannot have {bins} bins from {low} to {high}.")
    margin = 0.5 if low == high else 0
    return creation.linspace(low - margin, high + margin, bins + 1, dtype=values.dtype)


@function()
def histogramdd(
    input: Tensor,
    bins: Any,
    range: Any = None,
    weight: Tensor | None = None,
    density: bool = False,
) -> Any:
    """Of points along the last axis. The last bin of each axis includes its right edge."""
    rank = input.shape[-1] if input.ndim > 1 else 0
    bins = [bins] * rank if isinstance(bins, int) else bins
    if not rank or len(bins) != rank or (range is not None and len(range) != 2 * rank):
        raise ShapeError(
            f"histogramdd needs bins, and any two limits, for each of the last axis's elements in "
            f"shape {list(input.shape)}, but got {len(bins)} and range={range}."
        )
    if not input.is_floating_point():
        raise NotImplementedError(f"A histogram takes floats, but got {input.dtype}.")
    weight = input.new_ones(input.shape[:-1]) if weight is None else weight.detach()
    if weight.shape != input.shape[:-1] or weight.dtype is not input.dtype:
        raise ShapeError(
            f"A histogram needs a weight of {input.dtype} for each of {list(input.shape[:-1])} "
            f"points, but got {weight.dtype} of shape {list(weight.shape)}."
        )
    weight, volumes, all_edges = weight.flatten(), input.new_ones(()), []
    cells = creation.full_like(weight, 0, dtype=NAMED["int64"])
    for n, values in enumerate(input.detach().flatten(0, -2).unbind(1)):
        edges = _bin_edges(values, bins[n], None if range is None else range[2 * n : 2 * n + 2])
        count, is_inside = len(edges) - 1, (values >= edges[0]) & (values <= edges[-1])
        cells = cells * count + (searchsorted(edges, values, right=True) - 1).clamp(0, count - 1)
        weight, volumes = weight.where(is_inside, 0), volumes[..., None] * edges.diff()
        all_edges.append(edges)
    totals = input.new_zeros(volumes.numel(), dtype=NAMED["float64"])  # float32 stops at 2 ** 24
    totals = totals.index_add(0, cells, weight.double()).view(volumes.shape)
    totals = totals / totals.sum() / volumes if density else totals
    return return_types.histogramdd(totals.to(input.dtype), tuple(all_edges))


@operation()
def histogram(
    input: Tensor,
    bins: Any = 100,
    *,
    range: Any = None,
    weight: Tensor | None = None,
    density: bool = False,
) -> Any:
    """`bins` is a count of equal bins, or a vector of their edges."""
    weights = None if weight is None else weight.flatten()
    totals, (edges,) = histogramdd(input.flatten()[:, None], [bins], range, weights, density)
    return return_types.histogram(totals, edges)
