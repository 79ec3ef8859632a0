"""Joining, repeating and rearranging into new tensors."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitloom._engine.errors import JitloomError, ShapeError
from jitloom._engine.ir.elementwise import broadcast_shapes as common_shape
from jitloom._engine.maths import joining, rearranging, searching
from jitloom.torch import _aliasing, _at_hand
from jitloom.torch._publishing import function, method, named, operation
from jitloom.torch._recording import Dims, axis_in, ints, record, shape_of, spread_ints, tensors_in
from jitloom.torch._size import Size
from jitloom.torch._tensor import Tensor


def _joined(op: Any, on_host: Any, parts: Sequence[Tensor], axis: int) -> Tensor:
    done = _at_hand.joined(on_host, parts, axis)
    return record(op, *parts, axis=axis) if done is None else done


@function("concat", "concatenate")
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    if not tensors_in("cat", tensors):
        raise ShapeError("cat needs at least one tensor.")
    return _joined(joining.concat, np.concatenate, tensors, operator.index(dim))


@function()
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    if not tensors_in("stack", tensors):
        raise ShapeError("stack needs at least one tensor.")
    return _joined(joining.stack, np.stack, tensors, operator.index(dim))


def _at_least(rank: int, x: Tensor) -> Tensor:
    if rank == 3 and x.ndim < 3:
        return _at_least(2, x)[..., None]
    return x if x.ndim >= rank else x[(None,) * (rank - x.ndim)]


def _lifting(rank: int) -> None:
    def lift(*tensors: Any) -> Any:
        if len(tensors) == 1 and isinstance(tensors[0], Tensor):
            return _at_least(rank, tensors[0])
        return tuple(_at_least(rank, x) for x in (tensors[0] if len(tensors) == 1 else tensors))

    function()(named(f"atleast_{rank}d", lift))


for _rank in (1, 2, 3):
    _lifting(_rank)


@function()
def hstack(tensors: Sequence[Tensor]) -> Tensor:
    parts = [_at_least(1, x) for x in tensors_in("hstack", tensors)]
    return cat(parts, int(any(x.ndim > 1 for x in parts)))


@function("row_stack")
def vstack(tensors: Sequence[Tensor]) -> Tensor:
    return cat([_at_least(2, x) for x in tensors_in("vstack", tensors)])


@function()
def dstack(tensors: Sequence[Tensor]) -> Tensor:
    return cat([_at_least(3, x) for x in tensors_in("dstack", tensors)], 2)


@function()
def column_stack(tensors: Sequence[Tensor]) -> Tensor:
    return cat([x if x.ndim > 1 else x.reshape(-1, 1) for x in tensors], 1)


@function()
def block_diag(*tensors: Tensor) -> Tensor:
    blocks, rows, before = [_at_least(2, x) for x in tensors], [], 0
    width = sum(block.shape[1] for block in blocks)
    for block in blocks:
        height, after = len(block), width - before - block.shape[1]
        rows.append(
            cat([block.new_zeros(height, before), block, block.new_zeros(height, after)], 1)
        )
        before += block.shape[1]
    return cat(rows)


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
    spread = [x.view(-1, *[1] * (len(axes) - 1 - n)) for x, n in zip(vectors, axes, strict=True)]
    return broadcast_tensors(*spread)


@function()
def cartesian_prod(*tensors: Tensor) -> Tensor:
    if len(tensors) == 1:
        return tensors[0]
    return stack([grid.flatten() for grid in meshgrid(*tensors)], 1)


@function()
def combinations(input: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor:
    choose = itertools.combinations_with_replacement if with_replacement else itertools.combinations
    return input[np.array(list(choose(range(len(input)), r)), np.int64).reshape(-1, r)]


@method()
def resize_(input: Tensor, *sizes: Any, size: Any = None) -> Tensor:
    """The tensor gets storage of its own, unless the number of its elements stays."""
    shape, flat = Size(spread_ints("resize_", sizes, size)), input.detach().flatten()
    if input.requires_grad:
        raise JitloomError("A tensor that requires grad cannot be resized.")
    if shape.numel() != len(flat):
        flat = cat([flat[: shape.numel()], flat.new_zeros(max(shape.numel() - len(flat), 0))])
    input.data = flat.view(shape)
    return input


@method()
def set_(input: Tensor, source: Tensor | None = None) -> Tensor:
    """Share the elements of `source`."""
    _aliasing.check_writable(input)
    input.data = input.new_empty(0) if source is None else source
    return input


@method()
def resize_as_(input: Tensor, the_template: Tensor) -> Tensor:
    return resize_(input, the_template.shape)


@operation()
def tile(input: Tensor, *counts: Any, dims: Any = None) -> Tensor:
    return record(rearranging.tile, input, counts=spread_ints("tile", counts, dims))


@method()
def repeat(input: Tensor, *sizes: Any, repeats: Any = None) -> Tensor:
    counts = spread_ints("repeat", sizes, repeats)
    if len(counts) < input.ndim:
        raise ShapeError(f"repeat needs a count for each axis of {list(input.shape)}: {counts}.")
    return record(rearranging.tile, input, counts=counts)


@operation()
def repeat_interleave(
    input: Tensor, repeats: Any = None, dim: int | None = None, *, output_size: int | None = None
) -> Tensor:
    if repeats is None:
        if (input < 0).any():
            raise ShapeError("repeat_interleave cannot repeat a negative number of times.")
        total = input.sum().item()
        result = record(searching.owners, input, total=total).to(input.dtype)
        axis = 0
    else:
        x = input.flatten() if dim is None else input
        axis = axis_in("repeat_interleave", x, dim or 0)
        if not isinstance(repeats, Tensor) or repeats.numel() == 1:
            result = record(rearranging.repeat_each, x, count=operator.index(repeats), axis=axis)
        elif repeats.shape == (x.shape[axis],):
            result = x.index_select(axis, repeat_interleave(repeats))
        else:
            raise ShapeError(
                f"repeat_interleave needs {x.shape[axis]} repeats, but got {list(repeats.shape)}."
            )
    if output_size not in (None, result.shape[axis]):
        raise ShapeError(f"output_size is {output_size}, but there are {result.shape[axis]}.")
    return result  # type: ignore[no-any-return]


@operation()
def flip(input: Tensor, *axes: Any, dims: Dims = None) -> Tensor:
    chosen = [axis_in("flip", input, each) for each in spread_ints("flip", axes, dims)]
    return record(rearranging.flip, input, axes=tuple(chosen) if input.ndim else ())


@operation()
def fliplr(input: Tensor) -> Tensor:
    return flip(input, 1)


@operation()
def flipud(input: Tensor) -> Tensor:
    return flip(input, 0)


@operation()
def rot90(input: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Any:
    axes = [axis_in("rot90", input, each) for each in dims]
    if not len(axes) == len(set(axes)) == 2:
        raise ShapeError(f"rot90 needs two different dims, but got {dims}.")
    first, second = axes
    flipped = flip(input, [(), (second,), (first, second), (first,)][k % 4])
    return flipped.transpose(first, second) if k % 2 else flipped


@operation()
def roll(input: Tensor, shifts: Dims, dims: Dims = None) -> Any:
    if dims is None or not ints("roll", dims):
        return roll(input.flatten(), shifts, 0).view(input.shape)
    distances, axes = ints("roll", shifts), ints("roll", dims)
    if len(distances) != len(axes):
        raise ShapeError(f"roll needs a shift for each dim, but got {shifts} and {dims}.")
    for distance, dim in zip(distances, axes, strict=True):
        axis = axis_in("roll", input, dim)
        input = record(
            rearranging.roll, input, shift=distance % (input.shape[axis] or 1), axis=axis
        )
    return input


@operation(in_place=True)
def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    return record(rearranging.triangle, input, offset=operator.index(diagonal), upper=False)


@operation(in_place=True)
def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    return record(rearranging.triangle, input, offset=operator.index(diagonal), upper=True)


@operation()
def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Any:
    matrices = record(rearranging.diagonal_matrix, input, offset=operator.index(offset))
    return matrices.movedim((-2, -1), (dim1, dim2)).contiguous()


@operation()
def diag(input: Tensor, diagonal: int = 0) -> Any:
    if input.ndim not in (1, 2):
        raise ShapeError(f"diag takes a vector or a matrix, but got shape {list(input.shape)}.")
    return diag_embed(input, diagonal) if input.ndim == 1 else input.diagonal(diagonal).clone()


@operation()
def diagflat(input: Tensor, offset: int = 0) -> Any:
    return diag_embed(input.flatten(), offset)
