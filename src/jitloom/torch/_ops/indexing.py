"""Indexing: reading and writing by subscript, and filling in place."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jitloom._engine.errors import DTypeError, ShapeError
from jitloom._engine.ir.capture import CAPTURES
from jitloom._engine.ir.dtypes import BOOL, UINT8
from jitloom._engine.ops import indexing
from jitloom._engine.ops.indexing import LOOKUP, Key, MaskOf, index_error, out_of_range, resolve
from jitloom._engine.ops.shapes import overwrite
from jitloom._engine.runtime.value import LOCK
from jitloom._engine.tensor import aliasing
from jitloom._engine.tensor.context import CONTEXT
from jitloom._engine.tensor.flushing import compute
from jitloom._engine.tensor.saved import saving
from jitloom.torch._ops import creation
from jitloom.torch._ops.creation import arange
from jitloom.torch._ops.registry import method
from jitloom.torch._ops.sorting import nonzero_indices
from jitloom.torch._tensor import exchange, view_specs, views
from jitloom.torch._tensor.memory_formats import laid_out_by_index
from jitloom.torch._tensor.recording import Operand, record, shape_of
from jitloom.torch._tensor.tensor import Tensor

_BASIC = frozenset((int, slice, type(None), type(...)))
_NOT_NUMBERS = Tensor, Sequence, np.ndarray, slice, type(None), type(...)


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item._stored.type.dtype in (BOOL, UINT8)


def _is_false(item: Any) -> bool:
    """A lone False selects nothing, along a new axis."""
    return item is False or (_is_mask(item) and not item.ndim and not item)


def _subscript(item: Any) -> Any:
    """Something basic, or a tensor or an ndarray of integers or booleans."""
    if isinstance(item, Tensor):
        if item._stored.type.dtype.is_float:
            raise index_error(f"a subscript must be integers or booleans, but got {item.dtype}")
        return item if item.ndim or _is_mask(item) else int(item)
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


def _is_basic(items: tuple[Any, ...]) -> bool:
    """Whether there is nothing to convert, and no step to check."""
    for item in items:
        if type(item) not in _BASIC or (type(item) is slice and item.step is not None):
            return False
    return True


def _parse(x: Tensor, subscript: Any) -> tuple[Key, Sequence[Tensor]]:
    """The key, and the index operands that it refers to."""
    items, shape = _items(subscript), shape_of(x)
    if _is_basic(items):
        return resolve(items, shape), ()
    marks, lookups = [], []
    for given in items:
        item = given if type(given) in _BASIC else _subscript(given)
        if type(item) is slice and item.step is not None and operator.index(item.step) < 1:
            raise ValueError(f"The step of a slice must be positive, but got {item.step}.")
        if type(item) in _BASIC:
            marks.append(item)
        elif not (_is_mask(item) or item.dtype == np.bool_):
            marks.append(LOOKUP)
            lookups.append(item)
        elif item.ndim:
            marks.append(MaskOf(tuple(item.shape)))
            lookups += nonzero_indices(item) if isinstance(item, Tensor) else item.nonzero()
        elif item:
            marks.append(None)
        else:
            raise index_error("jitloom does not have False beside other subscripts yet")
    key = resolve(marks, shape)
    if not lookups:
        return key, ()
    entries = [entry for entry in key if entry is not None]
    axes = [axis for axis, entry in enumerate(entries) if entry is LOOKUP]
    return key, [_index_tensor(each, n, shape[n]) for each, n in zip(lookups, axes, strict=True)]


@method(linear=True)
def __getitem__(input: Tensor, subscript: Any) -> Tensor:  # noqa: N807
    layout = input._strided()
    items = subscript if type(subscript) is tuple else (subscript,)
    if _is_basic(items):
        return aliasing.make_view(input, view_specs.select(layout, resolve(items, layout.shape)))
    if _is_false(subscript):
        return input[None][:0].clone()
    key, lookups = _parse(input, subscript)
    if lookups:
        rows = exchange.gather_rows(input, key, lookups)
        found = record(indexing.select, input, *lookups, key=key) if rows is None else rows
        return _saving_masks(laid_out_by_index(found, input, key, lookups), subscript)
    view = aliasing.make_view(input, view_specs.select(layout, key))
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


@method()
def fill_(input: Tensor, value: Operand) -> Tensor:
    if isinstance(value, Tensor) and value.ndim:
        raise ShapeError(f"fill_ takes a number or a 0-d tensor, not shape {list(value.shape)}.")
    target = input
    if input._layout is not None and 0 in input._layout.strides:  # each shared element once
        target = input[tuple([slice(None if step else 1) for step in input._layout.strides])]
    target._write(record(overwrite, _write_target(target), checked_value(input, value)))
    return input


@method()
def zero_(input: Tensor) -> Tensor:
    return input.fill_(0)


@method()
def fill_diagonal_(input: Tensor, fill_value: Operand) -> Tensor:
    if input.ndim < 2 or (input.ndim > 2 and len(set(input.shape)) > 1):
        raise ShapeError(f"fill_diagonal_ cannot find a diagonal in shape {list(input.shape)}.")
    input[(arange(min(input.shape)),) * input.ndim] = fill_value
    return input
