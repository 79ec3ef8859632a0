"""A tensor's storage: all of its elements, and giving a tensor another part of one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided as strided_array

from jitloom._engine.errors import JitloomError, ShapeError
from jitloom._engine.tensor import aliasing
from jitloom._engine.tensor import layout as _layout
from jitloom._engine.tensor.aliasing import base_of, make_view
from jitloom._engine.tensor.context import CONTEXT
from jitloom._engine.tensor.layout import Layout, span
from jitloom._engine.tensor.view_ops import NEGATION
from jitloom.torch._compat.absent import unsupported
from jitloom.torch._ops import creation
from jitloom.torch._ops.manipulation import cat
from jitloom.torch._ops.registry import function, method, operation
from jitloom.torch._tensor import dtypes, exchange, memory_formats
from jitloom.torch._tensor import view_specs as specs
from jitloom.torch._tensor.recording import ints, spread_ints
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch._tensor.views import permute, reshaped, sliced


def flat(x: Tensor) -> Tensor:
    """All the elements of the storage of `x`, as a vector that shares them."""
    if x._parts is not None:
        real, imaginary = x._parts
        if base_of(real)._storage is base_of(imaginary)._storage:
            pairs = flat(real)
            first = real._strided().offset % 2
            count = (len(pairs) - first) // 2
            return Tensor._from_parts(*[sliced(pairs, 0, (first + n, count, 2)) for n in (0, 1)])
        if not _layout.is_compact(*base_of(real)._strided()[:2]):  # NumPy's complex numbers
            return _spanning(Tensor._from_parts(base_of(real), base_of(imaginary)))
        return Tensor._from_parts(flat(real), flat(imaginary))
    base = base_of(x)
    layout = base._strided()
    if not _layout.is_compact(*layout[:2]):
        return _spanning(base)
    order = _layout.axis_order(layout.strides)
    in_memory = base if order == tuple(range(len(order))) else permute(base, order)
    return in_memory if len(order) == 1 else reshaped(in_memory, (-1,), must_alias=True)


def _spanning(base: Tensor) -> Tensor:
    """For a base that has the gaps of a NumPy array: its elements and all that lies between."""
    array = exchange.shared_array(base)
    count = span(array.shape, [step // array.itemsize for step in array.strides])
    return creation.from_numpy(strided_array(array, (count,), (array.itemsize,)))


def view_of(vector: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    """A dense block is a slice that is reshaped and permuted, so that it costs what those do."""
    spec = specs.as_strided(len(vector), tuple(shape), tuple(strides), offset)
    layout = spec[1]
    if 0 in shape or not _layout.is_compact(*layout[:2]):
        return make_view(vector, spec)
    order, count = _layout.axis_order(strides), span(shape, strides)
    block = vector if count == len(vector) else sliced(vector, 0, (offset, count, 1))
    result = reshaped(block, tuple([shape[axis] for axis in order]), must_alias=True)
    if order != tuple(range(len(order))):
        result = permute(result, np.argsort(order).tolist())
    result._layout = layout
    return result


@operation()
def as_strided(
    input: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Tensor:
    offset = input._strided().offset if storage_offset is None else storage_offset
    place = ints("as_strided", size), ints("as_strided", stride), offset
    view = view_of(flat(input), *place)
    if CONTEXT.grad_enabled and input.requires_grad and not view.requires_grad:
        # `input` is a leaf, but a view of a storage that does not require grad.
        tracked = flat(input).clone()
        view_of(tracked, *input._strided()[:3]).copy_(input)
        tracked = view_of(tracked, *place)
        for part, source in zip(view._parts or (view,), tracked._parts or (tracked,), strict=True):
            aliasing.set_grad_fn(part, source._tracked()[1])
    if aliasing.negations(input) % 2:
        return view.conj() if view._parts else make_view(view, (NEGATION, view._strided()))
    return view


@operation()
def as_strided_scatter(
    input: Tensor,
    src: Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    storage_offset: int | None = None,
) -> Tensor:
    """What `input` would hold after `src` was copied into that view of its storage."""
    if CONTEXT.grad_enabled and input.requires_grad:  # PyTorch's is not the derivative
        raise unsupported("a gradient for the input of as_strided_scatter")
    own, whole = input._strided(), as_strided(input, (len(flat(input)),), (1,), 0).clone()
    view = as_strided(whole, size, stride, own.offset if storage_offset is None else storage_offset)
    if view.shape != src.shape:
        raise ShapeError(f"A source of {list(src.shape)} does not fit {list(view.shape)}.")
    view.copy_(src)
    return view_of(whole, *own[:3]).clone()


@function()
def empty_strided(
    size: Sequence[int], stride: Sequence[int], *, requires_grad: bool = False, **options: Any
) -> Tensor:
    shape, strides = ints("empty_strided", size), ints("empty_strided", stride)
    if len(shape) != len(strides) or min(shape + strides, default=0) < 0:
        raise ShapeError(f"empty_strided cannot give shape {list(shape)} strides {list(strides)}.")
    if _layout.is_compact(shape, strides):
        x = creation.empty(shape, **options)
        for each in (x, *(x._parts or ())):
            each._layout = Layout(shape, strides, 0, True)
    else:
        x = view_of(creation.empty(span(shape, strides), **options), shape, strides, 0).detach()
    return x.requires_grad_(requires_grad)


@method()
def new_empty_strided(
    input: Tensor, size: Sequence[int], stride: Sequence[int], *, dtype: Any = None, **options: Any
) -> Tensor:
    return empty_strided(size, stride, **creation.options_like(input, dtype, options))


@function()
def empty_permuted(size: Sequence[int], physical_layout: Sequence[int], **options: Any) -> Tensor:
    """`physical_layout` lists the axes from the outermost in memory to the innermost."""
    shape, order = ints("empty_permuted", size), ints("empty_permuted", physical_layout)
    if sorted(order) != list(range(len(shape))):
        raise ShapeError(f"{list(order)} is no order of the axes of shape {list(shape)}.")
    return empty_strided(shape, _layout.dense(shape, True, order).strides, **options)


def _place(x: Tensor, other: Tensor, layout: Layout) -> None:
    """Have `x` lie at `layout` in the storage of `other`, which grows if it must."""
    if aliasing.negations(other) % 2:
        raise JitloomError("A conjugate view cannot be moved.", hint="Call resolve_conj() first.")
    whole = other.detach() if other._parts else base_of(other).detach()
    if whole.dtype is x.dtype and whole._strided()[:3] == layout[:3]:
        x.data = whole
        return
    vector, needed = flat(whole), layout.offset + span(layout.shape, layout.strides)
    vector = vector if vector.dtype is x.dtype else vector.view(x.dtype)
    if needed > len(vector) and 0 not in layout.shape:
        vector = _grown(whole, vector, needed)
    x.data = view_of(vector, *layout[:3])


def _grown(whole: Tensor, vector: Tensor, count: int) -> Tensor:
    """Longer storage, to which all the tensors of the old one move."""
    if aliasing.is_borrowed(whole._parts[0] if whole._parts else whole) and len(vector):
        raise JitloomError("A storage that is shared with NumPy or another process cannot grow.")
    longer = cat([vector, vector.new_zeros(count - len(vector))])
    for old, new in zip(vector._parts or (vector,), longer._parts or (longer,), strict=True):
        for member, layout in [(x, x._strided()) for x in aliasing.aliases(old)]:
            aliasing.share_storage(member, view_of(new, *layout[:3]))
    return longer


@method()
def resize_(input: Tensor, *sizes: Any, size: Any = None, memory_format: Any = None) -> Tensor:
    shape = spread_ints("resize_", sizes, size)
    if min(shape, default=0) < 0:
        raise ShapeError(f"resize_ got shape {list(shape)}, but an extent cannot be negative.")
    if shape == input.shape and memory_format is None:
        return input
    if input.requires_grad:
        raise JitloomError("A tensor that requires grad cannot be resized.")
    order = memory_formats.format_order(memory_format or dtypes.contiguous_format, len(shape))
    strides = _layout.dense(shape, True, order).strides
    _place(input, input, Layout(shape, strides, input._strided().offset, True))
    return input


@operation()
def resize_as_(input: Tensor, the_template: Tensor, *, memory_format: Any = None) -> Tensor:
    return resize_(input, the_template.shape, memory_format=memory_format)


@method()
def set_(
    input: Tensor,
    source: Any = None,
    storage_offset: int = 0,
    size: Sequence[int] | None = None,
    stride: Sequence[int] | None = None,
) -> Tensor:
    """Share the elements of `source`, which is a tensor or a storage."""
    aliasing.check_writable(input)
    if source is None or (isinstance(source, Tensor) and size is None):
        input.data = input.new_empty(0) if source is None else source
        return input
    other: Tensor = source if isinstance(source, Tensor) else source._root
    if size is None:
        size = (source.nbytes() // input.itemsize - storage_offset,)
    shape = ints("set_", size)
    strides = ints("set_", stride) if stride else _layout.dense(shape).strides
    offset = storage_offset + (other._strided().offset if other is source else 0)
    _place(input, other, Layout(shape, strides, offset, True))
    return input


@method()
def is_set_to(input: Tensor, tensor: Tensor) -> bool:
    ours, theirs = input._bases()[0], tensor._bases()[0]
    return ours._storage is theirs._storage and input._strided()[:3] == tensor._strided()[:3]
