"""Reading and writing by subscript, by mask, and by a tensor of positions."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jitloom._engine.errors import DTypeError, JitloomError, ShapeError
from jitloom._engine.handles.handle import compute
from jitloom._engine.ir.capture import CAPTURES
from jitloom._engine.ir.dtypes import BOOL, UINT8
from jitloom._engine.maths import indexing
from jitloom._engine.maths.shapes import overwrite
from jitloom._engine.maths.subscripts import LOOKUP, Key, MaskOf, index_error, out_of_range, resolve
from jitloom.torch import _aliasing, _creation, _views
from jitloom.torch._host import HostCell
from jitloom.torch._joining import broadcast_tensors
from jitloom.torch._ordering import coordinates_of
from jitloom.torch._publishing import method, operation
from jitloom.torch._recording import Operand, axis_in, laid_out_like, record, shape_of
from jitloom.torch._tensor import Tensor

_BASIC = frozenset((int, slice, type(None), type(...)))


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item._stored.type.dtype in (BOOL, UINT8)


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


def _positions(given: Any, axis: int, extent: int) -> Tensor:
    """An ndarray is at hand, so it is checked at once."""
    if isinstance(given, Tensor):
        return given
    for position in (int(given.min()), int(given.max())) if given.size else ():
        if not -extent <= position < extent:
            raise out_of_range(position, axis, extent)
    return _creation.tensor(given.astype(np.int64))


def _parse(x: Tensor, subscript: Any) -> tuple[Key, Sequence[Tensor]]:
    """The key, and the index operands that it refers to."""
    items = subscript if isinstance(subscript, tuple) else (subscript,)
    if type(subscript) is list and any(isinstance(each, slice | None) for each in subscript):
        items = tuple(subscript)
    shape = shape_of(x)
    if all(type(item) in _BASIC and getattr(item, "step", None) is None for item in items):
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
            lookups += coordinates_of(item) if isinstance(item, Tensor) else item.nonzero()
        elif item:
            marks.append(None)
        else:
            raise index_error("jitloom does not have a lone False as a subscript yet")
    key = resolve(marks, shape)
    if not lookups:
        return key, ()
    entries = [entry for entry in key if entry is not None]
    axes = [axis for axis, entry in enumerate(entries) if entry is LOOKUP]
    return key, [_positions(each, n, shape[n]) for each, n in zip(lookups, axes, strict=True)]


@method()
def __getitem__(input: Tensor, subscript: Any) -> Tensor:  # noqa: N807
    key, lookups = _parse(input, subscript)
    if not lookups:
        return _views.selected(input, key)
    return record(indexing.select, input, *lookups, key=key)


def _written(x: Tensor, value: Any) -> Any:
    """`value` as an operand that loses nothing on its way into `x`."""
    if isinstance(value, Tensor):
        return value
    if not isinstance(value, int | float | complex | np.generic):
        raise TypeError(f"A {type(value).__name__} cannot be written to a tensor; use a Tensor.")
    _creation.check_fits(value, x.dtype)
    return value


def _with_written(x: Tensor, subscript: Any, value: Any, op: str) -> Tensor:
    is_one_value = not isinstance(value, Tensor) or not value.ndim
    if op == "set" and is_one_value and _is_mask(subscript):
        # One value for all needs no positions, so nothing has to be computed now.
        resolve([MaskOf(shape_of(subscript))] if subscript.ndim else [], shape_of(x))
        mask = subscript.reshape(subscript.shape + (1,) * (x.ndim - subscript.ndim))
        return record(indexing.masked_fill, x, mask, value)
    key, lookups = _parse(x, subscript)
    if lookups and not is_one_value and value.dtype is not x.dtype:
        raise DTypeError(f"Values of {value.dtype} cannot be put into a tensor of {x.dtype}.")
    return record(indexing.update, x, value, *lookups, key=key, op=op)


@method()
def __setitem__(input: Tensor, subscript: Any, value: Any) -> None:  # noqa: N807
    items = subscript if isinstance(subscript, tuple) else (subscript,)
    # Through a view, only the selection is touched: that matters in NumPy's memory, and in an
    # expanded tensor.
    is_indirect = input._view is not None or type(input._cell) is HostCell
    if is_indirect and _BASIC.issuperset(map(type, items)):
        target = input[subscript]
        if not isinstance(value, Tensor) or not value.ndim:
            fill_(target, _written(input, value))
            return
        while value.ndim > target.ndim and len(value) == 1:
            value = value[0]
        copy_(target, value)
    else:
        input._write(_with_written(input, subscript, _written(input, value), "set"))


@method()
def __iter__(input: Tensor) -> Iterator[Tensor]:  # noqa: N807
    if input.ndim == 1 and input._stored.type.dtype.is_integer and not CAPTURES:
        compute([input._stored])  # so that each of the numbers is at hand
    return map(input.__getitem__, range(len(input)))


@method()
def __reversed__(input: Tensor) -> Any:  # noqa: N807
    return input.flip(0)


@method()
def __contains__(input: Tensor, element: Operand) -> bool:  # noqa: N807
    return bool(input.eq(element).any())


@method()
def copy_(input: Tensor, other: Tensor, non_blocking: bool = False) -> Tensor:
    return input._write(record(overwrite, _blank(input), other))


def _blank(x: Tensor) -> Tensor:
    """What `overwrite` needs of `x`, without taking a snapshot of NumPy's memory."""
    if x.requires_grad or x._parts or _aliasing.host_array(x) is None:
        return x
    return _creation.filled(shape_of(x), 0, x.dtype)


@method()
def fill_(input: Tensor, value: Operand) -> Tensor:
    if isinstance(value, Tensor) and value.ndim:
        raise ShapeError(f"fill_ takes a number or a 0-d tensor, not shape {list(value.shape)}.")
    target = input
    if input._layout is not None and 0 in input._layout.strides:  # each shared element once
        target = input[tuple([slice(None if step else 1) for step in input._layout.strides])]
    target._write(record(overwrite, _blank(target), _written(input, value)))
    return input


@method()
def zero_(input: Tensor) -> Any:
    return input.fill_(0)


@method()
def fill_diagonal_(input: Tensor, fill_value: Operand) -> Tensor:
    if input.ndim < 2 or (input.ndim > 2 and len(set(input.shape)) > 1):
        raise ShapeError(f"fill_diagonal_ cannot find a diagonal in shape {list(input.shape)}.")
    input[(_creation.arange(min(input.shape)),) * input.ndim] = fill_value
    return input


@operation(in_place=True)
def index_put(
    input: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False
) -> Tensor:
    return _with_written(input, tuple(indices), values, "add" if accumulate else "set")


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
    operands = input, _checked_mask("masked_fill", mask), _written(input, value)
    return laid_out_like(record(indexing.masked_fill, *operands), input)


@operation()
def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    input, mask = broadcast_tensors(input, _checked_mask("masked_select", mask))
    selected: Tensor = input.flatten()[mask.flatten()]
    return selected


@operation(in_place=True)
def masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    input, mask = broadcast_tensors(input, _checked_mask("masked_scatter", mask))
    if not input.ndim:
        return masked_scatter(input[None], mask, source)[0]
    places = coordinates_of(mask)
    if source.numel() < len(places[0]):
        raise ShapeError(f"masked_scatter needs {len(places[0])} values, not {source.numel()}.")
    return _with_written(input, places, source.flatten()[: len(places[0])], "set")


def _vector(who: str, index: Tensor) -> Any:
    if index.ndim > 1:
        raise IndexError(f"{who} takes a vector of positions, but got shape {list(index.shape)}.")
    return index.reshape(index.numel())


@operation()
def index_select(input: Tensor, dim: int, index: Tensor) -> Any:
    axis, positions = axis_in("index_select", input, dim), _vector("index_select", index)
    if not input.ndim:
        return index_select(input[None], 0, index).reshape(())
    return record(indexing.take, input, positions, axis=axis, wrap=False)


def _with_slices(who: str, x: Tensor, dim: int, index: Tensor, source: Any, op: str) -> Tensor:
    axis, positions = axis_in(who, x, dim), _vector(who, index)
    if not x.ndim:
        return _with_slices(who, x[None], 0, index, source, op)[0]
    if isinstance(source, Tensor) and source.ndim:
        expected = (*x.shape[:axis], len(positions), *x.shape[axis + 1 :])
        if source.shape != expected:
            raise ShapeError(f"{who} needs a source of {list(expected)}, not {list(source.shape)}.")
    return _with_written(x, (*[slice(None)] * axis, positions), source, op)


@operation(in_place=True)
def index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Tensor:
    scaled = source if alpha == 1 else source * alpha
    return _with_slices("index_add", input, dim, index, scaled, "add")


@operation(in_place=True)
def index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _with_slices("index_copy", input, dim, index, source, "set")


@operation(in_place=True)
def index_fill(input: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    axis, x = axis_in("index_fill", input, dim), input if input.ndim else input[None]
    none = x.new_zeros(x.shape[axis], dtype=bool)
    chosen = _with_slices("index_fill", none, 0, index, True, "set")
    filled = masked_fill(x, chosen.view(len(none), *[1] * (x.ndim - axis - 1)), value)
    return filled if input.ndim else filled[0]


def _replaced(x: Tensor, source: Tensor, find: Callable[[Tensor], Tensor]) -> Tensor:
    result: Tensor = x.clone()
    place = find(result)
    if place.shape != source.shape:
        raise ShapeError(f"A source of {list(source.shape)} does not fit {list(place.shape)}.")
    place.copy_(source)
    return result


@operation()
def select_scatter(input: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    return _replaced(input, src, lambda x: _views.select(x, dim, index))


@operation()
def slice_scatter(
    input: Tensor, src: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Tensor:
    before = [slice(None)] * axis_in("slice_scatter", input, dim)
    return _replaced(input, src, lambda x: x[*before, start:end:step])


@operation()
def diagonal_scatter(
    input: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    return _replaced(input, src, lambda x: _views.diagonal(x, offset, dim1, dim2))


@method()
def apply_(input: Tensor, callable: Callable[[Any], Any]) -> Tensor:
    results = [callable(each) for each in input.detach().flatten().tolist()]
    return input._write(input.new_tensor(results).view(input.shape))


@operation()
def take(input: Tensor, index: Tensor) -> Tensor:
    return record(indexing.take, input.flatten(), index, axis=0)


@operation()
def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Any:
    """The gradient is dense, whatever `sparse_grad` allows."""
    axis = axis_in("gather", input, dim)
    if not (input.ndim and index.ndim):
        lifted = [each if each.ndim else each[None] for each in (input, index)]
        return gather(lifted[0], axis, lifted[1]).reshape(index.shape)
    return record(indexing.gather, input, index, axis=axis, wrap=False)


@operation()
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Any:
    if dim is None:
        return take(input, indices.flatten())
    x, positions = input.movedim(dim, -1), indices.movedim(dim, -1)
    rows = np.broadcast_shapes(x.shape[:-1], positions.shape[:-1])
    x, positions = x.expand(*rows, -1), positions.expand(*rows, -1)
    return record(indexing.gather, x, positions, axis=-1).movedim(-1, dim)


def _scattered(
    who: str, op: Any, x: Tensor, dim: int, index: Tensor, source: Any, /, **attributes: Any
) -> Tensor:
    axis = axis_in(who, x, dim)
    if not (x.ndim and index.ndim):
        lifted = [each if getattr(each, "ndim", 1) else each[None] for each in (x, index, source)]
        result = _scattered(who, op, lifted[0], 0, lifted[1], lifted[2], **attributes)
        return result if x.ndim else result[0]
    if isinstance(source, Tensor):
        if source.dtype is not x.dtype:
            raise DTypeError(f"{who} cannot put values of {source.dtype} into {x.dtype}.")
        if source.ndim != index.ndim or any(map(operator.lt, source.shape, index.shape)):
            raise ShapeError(
                f"{who} needs a source no smaller than the index, {list(index.shape)}, but got "
                f"{list(source.shape)}."
            )
    return record(op, x, index, _written(x, source), axis=axis, **attributes)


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
    source = value if src is None else src
    return _scattered("scatter", indexing.scatter, input, dim, index, source, op=op, wrap=False)


@operation(in_place=True)
def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return _scattered("scatter_add", indexing.scatter, input, dim, index, src, op="add", wrap=False)


@operation(in_place=True)
def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    ops = {"sum": "add", "mean": "add", "prod": "mul", "amax": "maximum", "amin": "minimum"}
    op = _reduction("scatter_reduce", reduce, ops)
    settings = {"op": op, "averages": reduce == "mean", "include_self": bool(include_self)}
    return _scattered("scatter_reduce", indexing.scatter_reduce, input, dim, index, src, **settings)
