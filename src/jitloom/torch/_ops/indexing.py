"""Reading and writing by subscript, by a mask or by a tensor of indices, and filling in place."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from jitloom._engine.backends.base import LOCK
from jitloom._engine.errors import DTypeError, JitloomError, ShapeError
from jitloom._engine.ir.capture import CAPTURES
from jitloom._engine.ir.dtypes import BOOL, UINT8
from jitloom._engine.ops import indexing
from jitloom._engine.ops.indexing import (
    LOOKUP,
    WHOLE,
    Key,
    MaskOf,
    index_error,
    out_of_range,
    resolve,
)
from jitloom._engine.ops.shapes import overwrite
from jitloom._engine.tensor import aliasing
from jitloom._engine.tensor.context import CONTEXT
from jitloom._engine.tensor.flushing import compute
from jitloom._engine.tensor.host_indexing import masked_on_host, take_on_host
from jitloom._engine.tensor.saved import saving
from jitloom._engine.tensor.vmap import level_among
from jitloom.torch._ops import creation
from jitloom.torch._ops.autocast import CUDA_PROMOTE, Policy, rounded_once
from jitloom.torch._ops.creation import arange
from jitloom.torch._ops.manipulation import broadcast_shapes, broadcast_tensors
from jitloom.torch._ops.registry import function, method, operation
from jitloom.torch._ops.sorting import nonzero_indices
from jitloom.torch._tensor import view_specs, views
from jitloom.torch._tensor.memory_formats import is_reordered, laid_out_by_index
from jitloom.torch._tensor.recording import Op, Operand, axis_in, laid_out_like, record, shape_of
from jitloom.torch._tensor.sparse_gradients import note_lookup
from jitloom.torch._tensor.tensor import Tensor

_BASIC = frozenset((int, slice, type(None), type(...)))
_BOUNDS = frozenset((int, type(None)))
_MASKS = BOOL, UINT8
_NOT_NUMBERS = Tensor, Sequence, np.ndarray, slice, type(None), type(...)


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item._storage.stored.type.dtype in _MASKS


def _is_false(item: Any) -> bool:
    """A lone False selects nothing, along a new axis."""
    return item is False or (_is_mask(item) and not item.ndim and not item)


def _subscript(item: Any) -> Any:
    """Something basic, or a tensor or an ndarray of integers or booleans."""
    if isinstance(item, Tensor):
        type = item._storage.stored.type
        if type.dtype.is_float:
            raise index_error(f"a subscript must be integers or booleans, but got {item.dtype}")
        return item if type.shape or _is_mask(item) or level_among([item]) else int(item)
    if isinstance(item, list | tuple) and any(isinstance(each, Tensor) for each in item):
        item = [each.tolist() if isinstance(each, Tensor) else each for each in item]
    array = np.asarray(item)
    if array.size == 0 and isinstance(item, Sequence):
        return array.astype(np.int64)
    if array.dtype.kind not in "biu":
        raise index_error(f"a subscript must be integers, a slice or a mask, but got {item!r}")
    return array if array.ndim or array.dtype.kind == "b" else int(array)


def _index_tensor(given: Any, axis: int, extent: int) -> Tensor:
    """An ndarray is on the host, so it is checked eagerly."""
    if isinstance(given, Tensor):
        return given
    for index in (int(given.min()), int(given.max())) if given.size else ():
        if not -extent <= index < extent:
            raise out_of_range(index, axis, extent)
    return creation.tensor(given.astype(np.int64))


def _items(subscript: Any) -> tuple[Any, ...]:
    """A short list that holds more than numbers counts as a tuple, as it once did in NumPy."""
    if isinstance(subscript, tuple):
        return subscript
    is_short_list = type(subscript) is list and len(subscript) < 32
    if is_short_list and any(isinstance(each, _NOT_NUMBERS) for each in subscript):
        return tuple(subscript)
    return (subscript,)


def _saving_masks(result: Tensor, subscript: Any) -> Tensor:
    """The op saves the positions in a mask, where PyTorch saves the mask."""
    items = _items(subscript) if result._grad_fn.step else ()
    if not any(map(_is_mask, items)):
        return result
    return saving("indexing", result, *[x for x in items if isinstance(x, Tensor)])


def _hashable(items: tuple[Any, ...], lookups: list[Tensor]) -> tuple[Any, ...] | None:
    """The items as `view_specs.resolved` takes them, or None if any needs converting or checking.

    Their tensors of indices are added to `lookups`.
    """
    found: list[Any] = []
    for item in items:
        if type(item) is slice:
            start, stop = item.start, item.stop
            if item.step is not None or type(start) not in _BOUNDS or type(stop) not in _BOUNDS:
                return None
            found.append((start, stop))
        elif type(item) in _BASIC:
            found.append(item)
        elif type(item) is Tensor and (own := item._storage.stored.type).dtype.kind == "int":
            if not own.shape:
                return None
            found.append(LOOKUP)
            lookups.append(item)
        else:
            return None
    return tuple(found)


def _parse(x: Tensor, subscript: Any) -> tuple[Key, Sequence[Tensor]]:
    """The key, and the index operands that it refers to."""
    items, shape = _items(subscript), shape_of(x)
    lookups: list[Tensor] = []
    if (usual := _hashable(items, lookups)) is not None:
        return view_specs.resolved(shape, usual), lookups
    marks, lookups, has_arrays = [], [], False
    for given in items:
        item = given if type(given) in _BASIC else _subscript(given)
        if type(item) in _BASIC:
            if type(item) is slice and item.step is not None and operator.index(item.step) < 1:
                raise ValueError(f"The step of a slice must be positive, but got {item.step}.")
            marks.append(item)
            continue
        is_tensor = isinstance(item, Tensor)
        has_arrays |= not is_tensor
        if not (_is_mask(item) if is_tensor else item.dtype == np.bool_):
            marks.append(LOOKUP)
            lookups.append(item)
        elif item.ndim:
            marks.append(MaskOf(shape_of(item) if is_tensor else item.shape))
            lookups += nonzero_indices(item) if is_tensor else item.nonzero()
        elif item:
            marks.append(None)
        else:
            raise index_error("jitloom does not have False beside other subscripts yet")
    key = resolve(marks, shape)
    if not has_arrays:
        return key, lookups
    entries = [entry for entry in key if entry is not None]
    axes = [axis for axis, entry in enumerate(entries) if entry is LOOKUP]
    return key, [_index_tensor(each, n, shape[n]) for each, n in zip(lookups, axes, strict=True)]


@method(linear=True)
def __getitem__(input: Tensor, subscript: Any) -> Tensor:  # noqa: N807
    lookups: Any = []
    usual = _hashable(subscript if type(subscript) is tuple else (subscript,), lookups)
    if usual is not None and not lookups:
        return aliasing.make_view(input, view_specs.subscripted(input._strided(), usual))
    if usual is None and (subscript is False or _is_mask(subscript)):
        if _is_false(subscript):
            return input[None][:0].clone()
        found = None if is_reordered(input) else masked_on_host(Tensor, input, subscript)
        if found is not None:
            return _saving_masks(found, subscript)
    if usual is None:
        key, lookups = _parse(input, subscript)
    else:
        key = view_specs.resolved(shape_of(input), usual)
    if lookups:
        found = take_on_host(Tensor, input, key, lookups)
        if found is None:
            found = _saving_masks(record(indexing.select, input, *lookups, key=key), subscript)
        return laid_out_by_index(found, input, key, lookups)
    view = aliasing.make_view(input, view_specs.select(input._strided(), key))
    has_mask = any(type(item) in (bool, np.bool_) or _is_mask(item) for item in _items(subscript))
    return view.clone() if has_mask else view


def checked_value(x: Tensor, value: Any) -> Any:
    """`value` as an operand that loses nothing on its way into `x`."""
    if isinstance(value, Tensor):
        return value
    if not isinstance(value, int | float | complex | np.generic):
        raise TypeError(f"A {type(value).__name__} cannot be written to a tensor; use a Tensor.")
    creation.check_fits(value, x.dtype)
    return value


def index_update(x: Tensor, subscript: Any, value: Any, op: str) -> Tensor:
    is_one_value = not isinstance(value, Tensor) or not value.ndim
    if op == "set" and is_one_value and _is_mask(subscript):
        # One value for all needs no indices, so nothing has to be computed now.
        resolve([MaskOf(shape_of(subscript))] if subscript.ndim else [], shape_of(x))
        mask = subscript.reshape(subscript.shape + (1,) * (x.ndim - subscript.ndim))
        return record(indexing.masked_fill, x, mask, value)
    key, lookups = _parse(x, subscript)
    if lookups and not is_one_value and value.dtype is not x.dtype:
        raise DTypeError(f"Values of {value.dtype} cannot be put into a tensor of {x.dtype}.")
    result = record(indexing.update, x, value, *lookups, key=key, op=op)
    return _saving_masks(result, subscript) if lookups else result


@method()
def __setitem__(input: Tensor, subscript: Any, value: Any) -> None:  # noqa: N807
    if subscript is False:
        return
    # Through a view, only the selection is touched: that matters in NumPy's memory, and in an
    # expanded tensor.
    is_indirect = input._view is not None or aliasing.is_borrowed(input)
    if is_indirect and _BASIC.issuperset(map(type, _items(subscript))):
        target = input[subscript]
        if not isinstance(value, Tensor) or not value.ndim:
            fill_(target, checked_value(input, value))
            return
        while value.ndim > target.ndim and len(value) == 1:
            value = value[0]
        copy_(target, value)
    else:
        with LOCK:
            input._write(index_update(input, subscript, checked_value(input, value), "set"))


@method()
def __iter__(input: Tensor) -> Iterator[Tensor]:  # noqa: N807
    if input.ndim == 1 and input._stored.type.dtype.is_integer and not CAPTURES:
        compute([aliasing.base_of(input)._stored])  # so that each item can be read without a flush
    return (views.sliced(input, 0, index) for index in range(len(input)))


@method()
def __reversed__(input: Tensor) -> Tensor:  # noqa: N807
    return input.flip(0)


@method()
def __contains__(input: Tensor, element: Operand) -> bool:  # noqa: N807
    return bool(input.eq(element).any())


@method()
def copy_(input: Tensor, other: Tensor, non_blocking: bool = False) -> Tensor:
    if isinstance(other, Tensor) and other._stored.type is input._stored.type:
        is_tracked = CONTEXT.grad_enabled and (input.requires_grad or other.requires_grad)
        if not is_tracked and input._parts is other._parts:  # the value itself, not a view of it
            return input._write(other)
    return input._write(record(overwrite, _write_target(input), other))


def _write_target(x: Tensor) -> Tensor:
    """What `overwrite` needs of `x`, without taking a snapshot of NumPy's memory."""
    if x.requires_grad or x._parts or not aliasing.is_borrowed(x):
        return x
    return creation.filled(shape_of(x), 0, x.dtype)


@operation()
def fill_(input: Tensor, value: Operand) -> Tensor:
    if isinstance(value, Tensor) and value.ndim:
        raise ShapeError(f"fill_ takes a number or a 0-d tensor, not shape {list(value.shape)}.")
    target = input
    if input._layout is not None and 0 in input._layout.strides:  # each shared element once
        target = input[tuple([slice(None if step else 1) for step in input._layout.strides])]
    target._write(record(overwrite, _write_target(target), checked_value(input, value)))
    return input


@function()
def fill(input: Tensor, value: Operand) -> Tensor:
    return fill_(input.clone(), value)


@operation()
def zero_(input: Tensor) -> Tensor:
    return input.fill_(0)


@method()
def fill_diagonal_(input: Tensor, fill_value: Operand, wrap: bool = False) -> Tensor:
    """With `wrap`, a tall matrix's diagonal starts again after a gap of one row."""
    if input.ndim < 2 or (input.ndim > 2 and len(set(input.shape)) > 1):
        raise ShapeError(f"fill_diagonal_ cannot find a diagonal in shape {list(input.shape)}.")
    if wrap and input.ndim == 2:
        rows, columns = input.shape
        return input.masked_fill_(
            (arange(rows) % (columns + 1))[:, None] == arange(columns), fill_value
        )
    input[(arange(min(input.shape)),) * input.ndim] = fill_value
    return input


@operation(in_place=True, autocast=CUDA_PROMOTE)
def index_put(
    input: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False
) -> Tensor:
    written = index_update(input, tuple(indices), values, "add" if accumulate else "set")
    return laid_out_like(written, input)


def _checked_mask(who: str, mask: Tensor) -> Tensor:
    if not isinstance(mask, Tensor):
        raise TypeError(f"{who} takes a Tensor as its mask, but got a {type(mask).__name__}.")
    if mask._stored.type.dtype is not BOOL:
        raise DTypeError(f"{who} takes a mask of booleans, but got {mask.dtype}.")
    return mask


@operation(in_place=True)
def masked_fill(input: Tensor, mask: Tensor, value: Operand) -> Tensor:
    if isinstance(value, Tensor) and value.ndim:
        raise ShapeError(f"masked_fill takes one value, but got shape {list(value.shape)}.")
    operands = input, _checked_mask("masked_fill", mask), checked_value(input, value)
    return record(indexing.masked_fill, *operands)


@operation(exact_out=True, separate_out=True)
def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    input, mask = broadcast_tensors(input, _checked_mask("masked_select", mask))
    return saving("masked_select", input.flatten()[mask.flatten()], mask)


@operation(in_place=True)
def masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    input, mask = broadcast_tensors(input, _checked_mask("masked_scatter", mask))
    if not input.ndim:
        return masked_scatter(input[None], mask, source)[0]
    indices = nonzero_indices(mask)
    if source.numel() < len(indices[0]):
        raise ShapeError(f"masked_scatter needs {len(indices[0])} values, not {source.numel()}.")
    result = index_update(input, indices, source.flatten()[: len(indices[0])], "set")
    return saving("masked_scatter", result, mask)


def _index_vector(who: str, index: Tensor) -> Tensor:
    if index.ndim > 1:
        raise IndexError(f"{who} takes a vector of indices, but got shape {list(index.shape)}.")
    if not index._stored.type.dtype.is_integer:
        raise DTypeError(f"{who} takes indices as integers, but got {index.dtype}.")
    is_like_a_mask = index._stored.type.dtype is UINT8
    index = index.long() if is_like_a_mask else index
    return index if index.ndim else index[None]


@operation(linear=True, exact_out=True, separate_out=True)
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    axis, indices = axis_in("index_select", input, dim), _index_vector("index_select", index)
    if not input.ndim:
        return index_select(input[None], 0, index).reshape(())
    return record(indexing.take, input, indices, axis=axis, wrap=False)


def _check_slices(who: str, x: Tensor, axis: int, indices: Tensor, source: Tensor) -> None:
    expected = (*x.shape[:axis], len(indices), *x.shape[axis + 1 :])
    if source.shape != expected and (source.ndim or expected != (1,)):
        raise ShapeError(f"{who} needs a source of {list(expected)}, not {list(source.shape)}.")


def _update_slices(who: str, x: Tensor, dim: int, index: Tensor, source: Tensor, op: str) -> Tensor:
    """Unlike a subscript, an index here cannot be negative."""
    axis, indices = axis_in(who, x, dim), _index_vector(who, index)
    if not x.ndim:
        return _update_slices(who, x[None], 0, index, source, op)[0]
    _check_slices(who, x, axis, indices, source)
    if source.dtype is not x.dtype:
        raise DTypeError(f"{who} cannot put values of {source.dtype} into {x.dtype}.")
    key = tuple([LOOKUP if n == axis else WHOLE for n in range(x.ndim)])
    return record(indexing.update, x, source, indices, key=key, op=op, wrap=False)


@operation(in_place=True)
def index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Tensor:
    if alpha == 1:
        return _update_slices("index_add", input, dim, index, source, "add")
    return _add_scaled_slices(input, dim, index, source, alpha)


@rounded_once
def _add_scaled_slices(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Any) -> Tensor:
    scaled = source * (alpha if source._stored.type.dtype.is_float else int(alpha))
    return _update_slices("index_add", x, dim, index, scaled.to(source.dtype), "add")


@operation(in_place=True)
def index_reduce(
    input: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: str,
    *,
    include_self: bool = True,
) -> Tensor:
    if not input.ndim:
        lifted = input[None], dim, index, source.flatten(), reduce
        return index_reduce(*lifted, include_self=include_self)[0]
    axis, indices = axis_in("index_reduce", input, dim), _index_vector("index_reduce", index)
    _check_slices("index_reduce", input, axis, indices, source)
    indices = indices.view(len(indices), *[1] * (input.ndim - 1 - axis)).expand_as(source)
    return scatter_reduce(input, dim, indices, source, reduce, include_self=include_self)


@operation(in_place=True)
def put(input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    if index.numel() != source.numel():
        raise IndexError(f"put got {index.numel()} indices for {source.numel()} values.")
    flat = index_put(input.flatten(), [index.flatten()], source.flatten(), accumulate)
    return laid_out_like(flat.view(input.shape).clone(), input)


@operation(in_place=True, autocast=Policy(cpu="promote"))
def index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _update_slices("index_copy", input, dim, index, source, "set")


@operation(in_place=True)
def index_fill(input: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    axis, x = axis_in("index_fill", input, dim), input if input.ndim else input[None]
    none = x.new_zeros(x.shape[axis], dtype=bool)
    chosen = index_update(none, (_index_vector("index_fill", index),), True, "set")
    filled = masked_fill(x, chosen.view(len(none), *[1] * (x.ndim - axis - 1)), value)
    return laid_out_like(filled, input) if input.ndim else filled[0]


def _scatter_into_view(x: Tensor, source: Tensor, find: Callable[[Tensor], Tensor]) -> Tensor:
    result: Tensor = x.clone()
    view = find(result)
    if view.shape != source.shape:
        raise ShapeError(f"A source of {list(source.shape)} does not fit {list(view.shape)}.")
    view.copy_(source)
    return result


@operation()
def select_scatter(input: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    return _scatter_into_view(input, src, lambda x: views.select(x, dim, index))


@operation()
def slice_scatter(
    input: Tensor, src: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Tensor:
    before = [slice(None)] * axis_in("slice_scatter", input, dim)
    return _scatter_into_view(input, src, lambda x: x[*before, start:end:step])


@operation()
def diagonal_scatter(
    input: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    return _scatter_into_view(input, src, lambda x: views.diagonal(x, offset, dim1, dim2))


@method()
def apply_(input: Tensor, callable: Callable[[Any], Any]) -> Tensor:
    results = [callable(each) for each in input.detach().flatten().tolist()]
    return input._write(input.new_tensor(results).view(input.shape))


@operation(linear=True, exact_out=True, separate_out=True)
def take(input: Tensor, index: Tensor) -> Tensor:
    return record(indexing.take, input.flatten(), index, axis=0)


@operation(linear=True, exact_out=True, separate_out=True)
def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    """The gradient is dense, whatever `sparse_grad` allows."""
    axis = axis_in("gather", input, dim)
    if 0 in shape_of(index):  # whatever its dtype and its other extents
        return input.flatten()[:0].reshape(index.shape).clone()
    if not (input.ndim and index.ndim):
        lifted = [each if each.ndim else each[None] for each in (input, index)]
        return gather(lifted[0], axis, lifted[1]).reshape(index.shape)
    found = record(indexing.gather, input, index, axis=axis, wrap=False)
    if sparse_grad:
        empty_mask = partial(input.new_zeros, input.shape, dtype=bool)
        note_lookup(input, found, lambda: scatter(empty_mask(), axis, index, True))
    return found


@operation(linear=True)
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        return index_select(input.flatten(), 0, indices.flatten())
    x, indices = input.movedim(dim, -1), indices.clone().movedim(dim, -1)  # as PyTorch saves a copy
    rows = broadcast_shapes(x.shape[:-1], indices.shape[:-1])
    x, indices = x.expand(*rows, -1), indices.expand(*rows, -1)
    return record(indexing.gather, x, indices, axis=-1).movedim(-1, dim).contiguous()


def _scatter(
    who: str, op: Op, x: Tensor, dim: int, index: Tensor, source: Any, /, **attributes: Any
) -> Tensor:
    axis = axis_in(who, x, dim)
    if not (x.ndim and index.ndim):
        lifted = [each if getattr(each, "ndim", 1) else each[None] for each in (x, index, source)]
        result = _scatter(who, op, lifted[0], 0, lifted[1], lifted[2], **attributes)
        return result if x.ndim else result[0]
    if isinstance(source, Tensor):
        if source.dtype is not x.dtype:
            raise DTypeError(f"{who} cannot put values of {source.dtype} into {x.dtype}.")
        if source.ndim != index.ndim or any(map(operator.lt, source.shape, index.shape)):
            raise ShapeError(
                f"{who} needs a source no smaller than the index, {list(index.shape)}, but got "
                f"{list(source.shape)}."
            )
    return record(op, x, index, checked_value(x, source), axis=axis, **attributes)


def _reduction(who: str, name: Any, choices: dict[Any, str]) -> str:
    if name not in choices:
        raise JitloomError(f"{who} takes a reduce among {list(choices)}, but got {name!r}.")
    return choices[name]


@operation(in_place=True)
def scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Operand | None = None,
    *,
    value: Operand | None = None,
    reduce: str | None = None,
) -> Tensor:
    op = _reduction("scatter", reduce, {None: "set", "add": "add", "multiply": "mul"})
    if (src is None) == (value is None):
        raise TypeError("scatter takes either src or value.")
    source = value if src is None else src
    return _scatter("scatter", indexing.scatter, input, dim, index, source, op=op, wrap=False)


@operation(in_place=True, autocast=CUDA_PROMOTE)
def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return _scatter("scatter_add", indexing.scatter, input, dim, index, src, op="add", wrap=False)


@operation(in_place=True)
def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    ops = {"sum": "add", "mean": "add", "prod": "mul", "amax": "maximum", "amin": "minimum"}
    op = _reduction("scatter_reduce", reduce, ops)
    settings = {"op": op, "averages": reduce == "mean", "include_self": bool(include_self)}
    return _scatter("scatter_reduce", indexing.scatter_reduce, input, dim, index, src, **settings)
