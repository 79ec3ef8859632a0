"""Array manipulation: joining, grids, repeating, flipping, triangles, diagonals, copied views."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jitloom._engine.errors import JitloomError, ShapeError
from jitloom._engine.ir.elementwise import broadcast_shapes as common_shape
from jitloom._engine.layers.joining import join
from jitloom._engine.ops import manipulation, sorting
from jitloom._engine.purity import pure
from jitloom.torch._ops.registry import dispatched, function, method, operation
from jitloom.torch._tensor import exchange
from jitloom.torch._tensor.dtypes import contiguous_format
from jitloom.torch._tensor.memory_formats import has_channels_last, in_format_of, laid_out_by
from jitloom.torch._tensor.recording import (
    Dims,
    Op,
    axis_in,
    ints,
    record,
    shape_of,
    spread_ints,
    tensors_in,
)
from jitloom.torch._tensor.size import Size
from jitloom.torch._tensor.tensor import Tensor


def _join(op: Op, on_host: Callable[..., Any], parts: Sequence[Tensor], axis: int) -> Tensor:
    done = exchange.join_on_host(on_host, parts, axis)
    return join(Tensor, op, parts, axis) if done is None else done


@function("concat", "concatenate", linear=True, separate_out=True)
@pure
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    if not tensors_in("cat", tensors):
        raise ShapeError("cat needs at least one tensor.")
    joined = _join(manipulation.concat, np.concatenate, tensors, operator.index(dim))
    return in_format_of(joined, tensors[0]) if all(map(has_channels_last, tensors)) else joined


@function(linear=True, separate_out=True)
@pure
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    if not tensors_in("stack", tensors):
        raise ShapeError("stack needs at least one tensor.")
    return _join(manipulation.stack, np.stack, tensors, operator.index(dim))


def _at_least(rank: int, x: Tensor) -> Tensor:
    if rank == 3 and x.ndim < 3:
        return _at_least(2, x)[..., None]
    return x if x.ndim >= rank else x[(None,) * (rank - x.ndim)]


def _register_atleast(rank: int) -> None:
    def atleast(*tensors: Any) -> Any:
        if len(tensors) == 1 and isinstance(tensors[0], Tensor):
            return _at_least(rank, tensors[0])
        return tuple(_at_least(rank, x) for x in (tensors[0] if len(tensors) == 1 else tensors))

    function(name=f"atleast_{rank}d")(atleast)


for _rank in (1, 2, 3):
    _register_atleast(_rank)


@function(linear=True)
def hstack(tensors: Sequence[Tensor]) -> Tensor:
    parts = [_at_least(1, x) for x in tensors_in("hstack", tensors)]
    return cat(parts, int(any(x.ndim > 1 for x in parts)))


@function("row_stack", linear=True)
def vstack(tensors: Sequence[Tensor]) -> Tensor:
    return cat([_at_least(2, x) for x in tensors_in("vstack", tensors)])


@function(linear=True)
def dstack(tensors: Sequence[Tensor]) -> Tensor:
    return cat([_at_least(3, x) for x in tensors_in("dstack", tensors)], 2)


@function(linear=True)
def column_stack(tensors: Sequence[Tensor]) -> Tensor:
    return cat([x if x.ndim > 1 else x.reshape(-1, 1) for x in tensors], 1)


@function()
def block_diag(*tensors: Tensor) -> Tensor:
    blocks, rows, before = [_at_least(2, x) for x in tensors], [], 0
    width, join = sum(block.shape[1] for block in blocks), dispatched(cat)
    for block in blocks:
        height, after = len(block), width - before - block.shape[1]
        left, right = block.new_zeros(height, before), block.new_zeros(height, after)
        rows.append(join([left, block, right], 1))
        before += block.shape[1]
    return join(rows)


@function()
def broadcast_shapes(*shapes: Any) -> Size:
    return Size(common_shape("broadcast_shapes", (), *[ints("broadcast", s) for s in shapes]))


@function()
def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    shape = broadcast_shapes(*map(shape_of, tensors_in("broadcast_tensors", tensors)))
    return tuple([x.expand(shape) for x in tensors])


@function()
def meshgrid(*tensors: Any, indexing: str | None = None) -> tuple[Tensor, ...]:
    given = tensors[0] if len(tensors) == 1 and not isinstance(tensors[0], Tensor) else tensors
    vectors = tensors_in("meshgrid", given)
    if indexing not in (None, "ij", "xy"):
        raise JitloomError(f"meshgrid takes indexing 'ij' or 'xy', but got {indexing!r}.")
    if not vectors or any(x.ndim > 1 or x.dtype is not vectors[0].dtype for x in vectors):
        raise ShapeError("meshgrid takes one or more vectors, all of one dtype.")
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    aligned = [x.view(-1, *[1] * (len(axes) - 1 - n)) for x, n in zip(vectors, axes, strict=True)]
    return broadcast_tensors(*aligned)


@function()
def cartesian_prod(*tensors: Tensor) -> Tensor:
    grids = meshgrid(*tensors)
    return (
        tensors[0] if len(grids) == 1 else dispatched(stack)([grid.flatten() for grid in grids], 1)
    )


@function()
def combinations(input: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor:
    if input.ndim != 1 or r < 0:
        raise ShapeError(f"combinations cannot choose {r} from shape {list(input.shape)}.")
    if r == 0:
        return input.new_empty(0)
    choose = itertools.combinations_with_replacement if with_replacement else itertools.combinations
    return input[np.array(list(choose(range(len(input)), r)), np.int64).reshape(-1, r)]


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


@operation(linear=True)
def fliplr(input: Tensor) -> Tensor:
    return flip(input, 1)


@operation(linear=True)
def flipud(input: Tensor) -> Tensor:
    if not input.ndim:
        raise ShapeError("flipud needs at least one axis, but got a 0-d tensor.")
    return flip(input, 0)


@operation(linear=True)
def rot90(input: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    axes = [axis_in("rot90", input, each) for each in dims]
    if not len(axes) == len(set(axes)) == 2:
        raise ShapeError(f"rot90 needs two different dims, but got {dims}.")
    first, second = axes
    flipped = flip(input, [(), (second,), (first, second), (first,)][k % 4])
    return flipped.transpose(first, second) if k % 2 else flipped if k % 4 else flipped.contiguous()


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


@operation(linear=True)
def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    if input.ndim not in (1, 2):
        raise ShapeError(f"diag takes a vector or a matrix, but got shape {list(input.shape)}.")
    return diag_embed(input, diagonal) if input.ndim == 1 else input.diagonal(diagonal).clone()


@operation(linear=True)
def diagflat(input: Tensor, offset: int = 0) -> Tensor:
    return diag_embed(input.flatten(), offset)


def _register_copy(name: str, view: str) -> None:
    """Register the form of the method `view` whose results are row-major copies."""

    def copied(input: Tensor, *args: Any, **keywords: Any) -> Any:
        found = getattr(input, view)(*args, **keywords)
        if isinstance(found, Tensor):
            return found.clone(memory_format=contiguous_format)
        return tuple([each.clone(memory_format=contiguous_format) for each in found])

    (operation if name == "narrow" else function)(name=f"{name}_copy")(copied)


_VIEWS = (
    "as_strided detach diagonal expand narrow permute select split split_with_sizes squeeze t "
    "transpose unbind unfold unsqueeze view"
)
for _name in _VIEWS.split():
    _register_copy(_name, _name)
_register_copy("alias", "contiguous")
