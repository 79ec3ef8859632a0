"""Repeating, reversing, rotating and blanking out, into new tensors."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from jitloom._engine.errors import ShapeError
from jitloom._engine.ops import manipulation, sorting
from jitloom.torch._memory_formats import laid_out_by
from jitloom.torch._publishing import method, operation
from jitloom.torch._recording import Dims, axis_in, ints, record, spread_ints
from jitloom.torch._tensor import Tensor


@operation(linear=True)
def tile(input: Tensor, *counts: Any, dims: Any = None) -> Tensor:
    return record(manipulation.tile, input, counts=spread_ints("tile", counts, dims))


@method(linear=True)
def repeat(input: Tensor, *sizes: Any, repeats: Any = None) -> Tensor:
    counts = spread_ints("repeat", sizes, repeats)
    if len(counts) < input.ndim:
        raise ShapeError(f"repeat needs a count for each axis of {list(input.shape)}: {counts}.")
    return record(manipulation.tile, input, counts=counts)


def _repeated_indices(repeats: Tensor) -> Tensor:
    """0 as often as `repeats[0]` says, then 1, and so on. Summing them flushes."""
    if repeats.ndim != 1 or repeats.is_floating_point() or (repeats < 0).any():
        raise ShapeError("repeat_interleave takes repeats as a vector of integers from 0 up.")
    return record(sorting.repeat_indices, repeats, total=repeats.sum().item()).to(repeats.dtype)


def _repeated(x: Tensor, repeats: Any, axis: int) -> Tensor:
    if not isinstance(repeats, Tensor) or repeats.numel() == 1:
        return record(manipulation.repeat_interleave, x, count=operator.index(repeats), axis=axis)
    if repeats.shape != (x.shape[axis],):
        raise ShapeError(
            f"repeat_interleave needs {x.shape[axis]} repeats, but got {list(repeats.shape)}."
        )
    return x.index_select(axis, _repeated_indices(repeats))


@operation(linear=True)
def repeat_interleave(
    input: Tensor, repeats: Any = None, dim: int | None = None, *, output_size: int | None = None
) -> Tensor:
    x = input.flatten() if dim is None else input
    axis = axis_in("repeat_interleave", x, dim or 0)
    result = _repeated_indices(input) if repeats is None else _repeated(x, repeats, axis)
    if output_size not in (None, result.shape[axis]):
        raise ShapeError(f"output_size is {output_size}, but there are {result.shape[axis]}.")
    return result


@operation(linear=True)
def flip(input: Tensor, *axes: Any, dims: Dims = None) -> Tensor:
    chosen = [axis_in("flip", input, each) for each in spread_ints("flip", axes, dims)]
    flipped = record(manipulation.flip, input, axes=tuple(chosen) if input.ndim else ())
    return laid_out_by(flipped, input)


@operation()
def fliplr(input: Tensor) -> Tensor:
    return flip(input, 1)


@operation()
def flipud(input: Tensor) -> Tensor:
    if not input.ndim:
        raise ShapeError("flipud needs at least one axis, but got a 0-d tensor.")
    return flip(input, 0)


@operation()
def rot90(input: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    axes = [axis_in("rot90", input, each) for each in dims]
    if not len(axes) == len(set(axes)) == 2:
        raise ShapeError(f"rot90 needs two different dims, but got {dims}.")
    first, second = axes
    flipped = flip(input, [(), (second,), (first, second), (first,)][k % 4])
    return flipped.transpose(first, second) if k % 2 else flipped


@operation(linear=True)
def roll(input: Tensor, shifts: Dims, dims: Dims = None) -> Tensor:
    if dims is None or not ints("roll", dims):
        return roll(input.flatten(), shifts, 0).view(input.shape)
    distances, axes = ints("roll", shifts), ints("roll", dims)
    if len(distances) != len(axes):
        raise ShapeError(f"roll needs a shift for each dim, but got {shifts} and {dims}.")
    for distance, dim in zip(distances, axes, strict=True):
        axis = axis_in("roll", input, dim)
        shift = distance % (input.shape[axis] or 1)
        input = record(manipulation.roll, input, shift=shift, axis=axis)
    return input


@operation(in_place=True, linear=True)
def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    return record(manipulation.triangle, input, offset=operator.index(diagonal), upper=False)


@operation(in_place=True, linear=True)
def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    return record(manipulation.triangle, input, offset=operator.index(diagonal), upper=True)


@operation(linear=True)
def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    matrices = record(manipulation.diag_embed, input, offset=operator.index(offset))
    return matrices.movedim((-2, -1), (dim1, dim2)).contiguous()


@operation()
def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    if input.ndim not in (1, 2):
        raise ShapeError(f"diag takes a vector or a matrix, but got shape {list(input.shape)}.")
    return diag_embed(input, diagonal) if input.ndim == 1 else input.diagonal(diagonal).clone()


@operation()
def diagflat(input: Tensor, offset: int = 0) -> Tensor:
    return diag_embed(input.flatten(), offset)
