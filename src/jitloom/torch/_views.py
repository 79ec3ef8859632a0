"""Operations whose results share their operand's elements."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

from jitloom._engine.errors import AxisError, ShapeError
from jitloom._engine.ir.node import Shape
from jitloom._engine.maths import indexing, rearranging, shapes
from jitloom._engine.maths.subscripts import WHOLE, Key, out_of_range
from jitloom.torch import _aliasing, _dtypes, _layout
from jitloom.torch._layout import Layout
from jitloom.torch._publishing import attribute, function, method, named, operation
from jitloom.torch._recording import Dims, axis_in, ints, record, shape_of, spread_ints
from jitloom.torch._steps import Step
from jitloom.torch._tensor import Tensor


def _viewed(x: Tensor, step: Step, layout: Layout) -> Tensor:
    if x._parts is None:
        return _aliasing.view(x, step, layout)
    return Tensor._from_parts(*[_aliasing.view(part, step, layout) for part in x._parts])


def selected(x: Tensor, key: Key) -> Tensor:
    """`x[key]`, for a key without index operands."""
    return _viewed(x, (indexing.select, (("key", key),)), _layout.selected(x._strided(), key))


def sliced(x: Tensor, axis: int, entry: Any) -> Tensor:
    return selected(x, (WHOLE,) * axis + (entry,) + (WHOLE,) * (len(shape_of(x)) - axis - 1))


def _permuted(x: Tensor, axes: Shape) -> Tensor:
    return _viewed(x, (shapes.permute, (("axes", axes),)), _layout.permuted(x._strided(), axes))


def reshaped(x: Tensor, shape: Shape, *, must_alias: bool = False) -> Tensor:
    """A view where strides allow one, and otherwise a copy."""
    old = x._strided()
    shape, layout = _reshaping(old, shape)
    if layout is None and not must_alias:
        copies = [record(shapes.reshape, part, shape=shape) for part in x._parts or (x,)]
        return Tensor._from_parts(*copies) if x._parts else copies[0]
    if layout is None and old.is_known:
        raise ShapeError(
            f"view cannot turn shape {list(old.shape)} with strides {list(old.strides)} into "
            f"{list(shape)}.",
            hint="Use reshape, or call contiguous first.",
        )
    return _viewed(x, (shapes.reshape, (("shape", shape),)), layout or _layout.dense(shape, False))


@lru_cache(maxsize=4096)
def _reshaping(old: Layout, wanted: Shape) -> tuple[Shape, Layout | None]:
    shape = _resolved(old.shape, wanted)
    strides = _layout.reshaped_strides(old.shape, old.strides, shape)
    return shape, None if strides is None else Layout(shape, strides, old.offset, old.is_known)


def _resolved(old: Shape, new: Shape) -> Shape:
    """`new`, with its -1 worked out."""
    count, known = math.prod(old), math.prod(new)
    shape = new
    if known < 0 and -1 in new:
        gap = new.index(-1)
        shape = (*new[:gap], count // -known, *new[gap + 1 :])
    if math.prod(shape) != count or (shape and min(shape) < 0):
        raise ShapeError(f"The shape {list(new)} is invalid for a tensor of shape {list(old)}.")
    return shape


@method()
def view(input: Tensor, *shape: Any, size: Any = None, dtype: Any = None) -> Tensor:
    if dtype is not None or (shape and type(shape[0]) is _dtypes.dtype):
        reinterpreted: Tensor = input._reinterpreted(dtype or shape[0])
        return reinterpreted
    return reshaped(input, spread_ints("view", shape, size), must_alias=True)


@operation()
def reshape(input: Tensor, *extents: Any, shape: Any = None) -> Tensor:
    return reshaped(input, spread_ints("reshape", extents, shape))


@method()
def view_as(input: Tensor, other: Tensor) -> Tensor:
    return reshaped(input, shape_of(other), must_alias=True)


@method()
def reshape_as(input: Tensor, other: Tensor) -> Tensor:
    return reshaped(input, shape_of(other))


@operation()
def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    first, last = axis_in("flatten", input, start_dim), axis_in("flatten", input, end_dim)
    shape = shape_of(input)
    if first > last:
        raise ShapeError(f"flatten got start_dim {start_dim} after end_dim {end_dim}.")
    if first == last and shape:
        return input
    return reshaped(input, (*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :]))


@operation()
def ravel(input: Tensor) -> Tensor:
    return reshaped(input.contiguous(), (-1,))


@operation()
def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    axis, shape = axis_in("unflatten", input, dim), shape_of(input)
    middle = _resolved(shape[axis : axis + 1], ints("unflatten", sizes))
    return reshaped(input, (*shape[:axis], *middle, *shape[axis + 1 :]))


@operation()
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    layout = _layout.unsqueezed(input._strided(), axis_in("unsqueeze", input, dim, 1))
    return _viewed(input, (shapes.reshape, (("shape", layout.shape),)), layout)


@operation()
def squeeze(input: Tensor, *dims: Any, dim: Dims = None) -> Tensor:
    old = input._strided()
    chosen: Sequence[int] = range(len(old.shape))
    if dims or dim is not None:
        chosen = [axis_in("squeeze", input, each) for each in spread_ints("squeeze", dims, dim)]
    kept = tuple([n for n, extent in enumerate(old.shape) if extent != 1 or n not in chosen])
    layout = _layout.permuted(old, kept)
    return _viewed(input, (shapes.reshape, (("shape", layout.shape),)), layout)


@operation()
def permute(input: Tensor, *order: Any, dims: Any = None) -> Tensor:
    given = spread_ints("permute", order, dims)
    if sorted(given) == list(range(len(shape_of(input)))):
        return _permuted(input, given)
    axes = tuple([axis_in("permute", input, each) for each in given])
    if not len(axes) == len(set(axes)) == len(shape_of(input)):
        raise ShapeError(f"permute got dims {list(given)} for shape {list(shape_of(input))}.")
    return _permuted(input, axes)


@operation("swapdims")
def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    axes = list(range(len(shape_of(input))))
    try:
        axes[dim0], axes[dim1] = axes[dim1], axes[dim0]
    except IndexError:  # right only for a 0-d tensor
        for dim in dim0, dim1:
            axis_in("transpose", input, dim)
    return _permuted(input, tuple(axes))


@operation()
def swapaxes(input: Tensor, axis0: int, axis1: int) -> Tensor:
    return transpose(input, axis0, axis1)


@operation()
def t(input: Tensor) -> Tensor:
    if input.ndim > 2:
        raise ShapeError(f"t takes at most 2 axes, but got shape {list(input.shape)}.")
    return transpose(input, 0, -1)


def _matrix_transpose(input: Tensor) -> Tensor:
    if input.ndim == 1:
        raise ShapeError(f"mT is for matrices, but the tensor has shape {list(input.shape)}.")
    return transpose(input, -2, -1) if input.ndim else input


attribute("T", lambda input: _permuted(input, tuple(reversed(range(input.ndim)))))
attribute("mT", _matrix_transpose)
attribute("H", lambda input: t(input).conj())
attribute("mH", operation()(named("adjoint", lambda input: _matrix_transpose(input).conj())))


@operation("moveaxis")
def movedim(input: Tensor, source: Dims, destination: Dims) -> Tensor:
    moved = [axis_in("movedim", input, each) for each in ints("movedim", source)]
    places = [axis_in("movedim", input, each) for each in ints("movedim", destination)]
    if not len(moved) == len(set(moved)) == len(places) == len(set(places)):
        raise ShapeError(f"movedim cannot move dims {source} to {destination}.")
    axes = [axis for axis in range(input.ndim) if axis not in moved]
    for place, axis in sorted(zip(places, moved, strict=True)) if input.ndim else ():
        axes.insert(place, axis)
    return _permuted(input, tuple(axes))


@method()
def expand(input: Tensor, *sizes: Any, size: Any = None) -> Tensor:
    wanted = spread_ints("expand", sizes, size)
    old, steps, offset, is_known = input._strided()
    spare = len(wanted) - len(old)
    own = [*[(None, 0)] * spare, *zip(old, steps, strict=True)]
    shape, strides = [], []
    for asked, (extent, step) in zip(wanted, own, strict=False):
        new = extent if asked == -1 else asked
        if spare < 0 or new is None or new < 0 or extent not in (None, 1, new):
            break
        shape.append(new)
        strides.append(step if new == extent else 0)
    if len(shape) != len(own):
        raise ShapeError(f"expand cannot turn shape {list(old)} into {list(wanted)}.")
    layout = Layout(tuple(shape), tuple(strides), offset, is_known)
    return _viewed(input, (shapes.expand, (("shape", layout.shape),)), layout)


@method()
def expand_as(input: Tensor, other: Tensor) -> Tensor:
    return expand(input, shape_of(other))


@operation()
def broadcast_to(input: Tensor, size: Sequence[int]) -> Tensor:
    return expand(input, size)


def _existing_axis(who: str, x: Tensor, dim: int) -> int:
    if not shape_of(x):
        raise AxisError(f"{who} cannot be applied to a 0-d tensor.")
    return axis_in(who, x, dim)


@operation()
def select(input: Tensor, dim: int, index: int) -> Tensor:
    axis, position = _existing_axis("select", input, dim), operator.index(index)
    extent = shape_of(input)[axis]
    if not -extent <= position < extent:
        raise out_of_range(position, axis, extent)
    return sliced(input, axis, position % extent)


@operation()
def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    axis, (first, count) = _existing_axis("narrow", input, dim), ints("narrow", (start, length))
    extent = shape_of(input)[axis]
    if not -extent <= first <= extent:
        raise out_of_range(first, axis, extent)
    first += extent if first < 0 else 0
    if not 0 <= count <= extent - first:
        raise ShapeError(f"narrow cannot take {count} from {start} on, in an axis of {extent}.")
    return sliced(input, axis, (first, count, 1))


@operation()
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    axis = _existing_axis("unbind", input, dim)
    return tuple([sliced(input, axis, n) for n in range(shape_of(input)[axis])])


def _pieces(x: Tensor, axis: int, bounds: Sequence[int]) -> tuple[Tensor, ...]:
    return tuple([sliced(x, axis, (a, max(b - a, 0), 1)) for a, b in pairwise(bounds)])


@operation()
def split_with_sizes(input: Tensor, split_sizes: Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    axis, sizes = _existing_axis("split", input, dim), ints("split", split_sizes)
    if sum(sizes) != shape_of(input)[axis] or min(sizes, default=0) < 0:
        raise ShapeError(f"split cannot cut dim {dim} of {list(input.shape)} into {list(sizes)}.")
    return _pieces(input, axis, list(accumulate(sizes, initial=0)))


@method()
def split(input: Tensor, split_size: Any, dim: int = 0) -> tuple[Tensor, ...]:
    if isinstance(split_size, tuple | list):
        return split_with_sizes(input, split_size, dim)
    axis, size = _existing_axis("split", input, dim), operator.index(split_size)
    extent = shape_of(input)[axis]
    if size < (extent > 0):
        raise ShapeError(f"split cannot cut dim {dim} of {list(input.shape)} into {size}s.")
    return _pieces(input, axis, [*range(0, extent or 1, size or 1), extent])


def _split(tensor: Tensor, split_size_or_sections: Any, dim: int = 0) -> tuple[Tensor, ...]:
    return split(tensor, split_size_or_sections, dim)


function()(named("split", _split))


@operation()
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    axis = _existing_axis("chunk", input, dim)
    if chunks < 1:
        raise ShapeError(f"chunk needs at least one chunk, but got {chunks}.")
    extent = shape_of(input)[axis]
    return split(input, -(-extent // chunks) if extent else [0] * chunks, axis)


@operation()
def tensor_split(input: Tensor, indices_or_sections: Any, dim: int = 0) -> tuple[Tensor, ...]:
    axis, cuts = _existing_axis("tensor_split", input, dim), indices_or_sections
    extent = shape_of(input)[axis]
    cuts = cuts.tolist() if isinstance(cuts, Tensor) else cuts
    if isinstance(cuts, tuple | list):
        inner = [slice(cut, None).indices(extent)[0] for cut in ints("tensor_split", cuts)]
        return _pieces(input, axis, [0, *inner, extent])
    if cuts < 1:
        raise ShapeError(f"tensor_split needs at least one section, but got {cuts}.")
    size, longer = divmod(extent, cuts)
    return _pieces(input, axis, [n * size + min(n, longer) for n in range(cuts + 1)])


def _even_split(name: str, axis: int) -> None:
    def cut(input: Tensor, indices_or_sections: Any) -> tuple[Tensor, ...]:
        dim = 0 if name == "hsplit" and input.ndim == 1 else axis
        if isinstance(indices_or_sections, int) and input.size(dim) % (indices_or_sections or 1):
            raise ShapeError(f"{name} cannot cut {input.size(dim)} into {indices_or_sections}.")
        return tensor_split(input, indices_or_sections, dim)

    operation()(named(name, cut))


for _axis, _name in enumerate(("vsplit", "hsplit", "dsplit")):
    _even_split(_name, _axis)


@operation()
def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    axes = axis_in("diagonal", input, dim1), axis_in("diagonal", input, dim2)
    if axes[0] == axes[1]:
        raise ShapeError(f"diagonal needs two different dims, but got {dim1} and {dim2}.")
    old = input._strided()
    (rows, columns), (down, across), start, _ = _layout.permuted(old, axes)
    rest = _layout.permuted(old, tuple([n for n in range(input.ndim) if n not in axes]))
    row, column = max(-offset, 0), max(offset, 0)
    shape = (*rest.shape, max(min(rows - row, columns - column), 0))
    start += row * down + column * across
    layout = Layout(shape, (*rest.strides, down + across), start, old.is_known)
    return _viewed(input, (rearranging.diagonal, (("offset", offset), ("axes", axes))), layout)


@method()
def unfold(input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    if not shape_of(input) and dimension in (0, -1):
        return select(unfold(reshaped(input, (1,)), 0, size, step), 0, 0)
    axis = _existing_axis("unfold", input, dimension)
    old, steps, offset, is_known = input._strided()
    if not 0 <= size <= old[axis] or step < 1:
        raise ShapeError(f"unfold cannot take windows of {size} every {step} from {old[axis]}.")
    shape = (*old[:axis], (old[axis] - size) // step + 1, *old[axis + 1 :], size)
    strides = (*steps[:axis], steps[axis] * step, *steps[axis + 1 :], steps[axis])
    windows = shapes.sliding_windows, (("axis", axis), ("size", size), ("step", step))
    return _viewed(input, windows, Layout(shape, strides, offset, is_known))


@operation()
def as_strided(
    input: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Tensor:
    shape, strides = ints("as_strided", size), ints("as_strided", stride)
    offset = input._strided().offset if storage_offset is None else storage_offset
    root = _aliasing.root_of(input)
    in_memory = _permuted(root, _layout.axis_order(root._strided().strides))
    flat = reshaped(in_memory, (-1,), must_alias=True)
    reach = sum((n - 1) * step for n, step in zip(shape, strides, strict=False))
    is_inside = 0 in shape or offset + reach < len(flat)
    if len(shape) != len(strides) or min((*shape, *strides, offset)) < 0 or not is_inside:
        raise ShapeError(
            f"as_strided cannot find shape {list(shape)} with strides {list(strides)} from "
            f"{offset} on, in {len(flat)} elements."
        )
    step = shapes.strided, (("shape", shape), ("strides", strides), ("offset", offset))
    return _viewed(flat, step, Layout(shape, strides, offset, True))


def _changing_shape(plain: Any) -> None:
    """Publish the form of a view that turns the tensor itself into the view."""

    def change(input: Tensor, *args: Any, **keywords: Any) -> Tensor:
        _aliasing.check_writable(input)
        _aliasing.become(input, lambda former: plain(former, *args, **keywords))
        return input

    method()(named(f"{plain.__name__}_", change))


for _plain in (squeeze, unsqueeze, transpose, t):
    _changing_shape(_plain)
