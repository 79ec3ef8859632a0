"""Gathers and scatters: reading and writing by a mask, or by a tensor of indices."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from jitloom._engine.errors import DTypeError, JitloomError, ShapeError
from jitloom._engine.ir.dtypes import BOOL, UINT8
from jitloom._engine.ops import indexing
from jitloom._engine.ops.indexing import LOOKUP, WHOLE
from jitloom._engine.tensor.saved import saving
from jitloom.torch._ops.autocast import CUDA_PROMOTE, Policy, rounded_once
from jitloom.torch._ops.indexing import checked_value, index_update
from jitloom.torch._ops.manipulation import broadcast_shapes, broadcast_tensors
from jitloom.torch._ops.registry import method, operation
from jitloom.torch._ops.sorting import nonzero_indices
from jitloom.torch._tensor import views
from jitloom.torch._tensor.recording import Op, Operand, axis_in, laid_out_like, record
from jitloom.torch._tensor.sparse_gradients import note_lookup
from jitloom.torch._tensor.tensor import Tensor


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


@operation()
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
    return (index.long() if is_like_a_mask else index).reshape(index.numel())


@operation(linear=True)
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
    scaled = source * (alpha if source.is_floating_point() else int(alpha))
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


@operation(linear=True)
def take(input: Tensor, index: Tensor) -> Tensor:
    return record(indexing.take, input.flatten(), index, axis=0)


@operation(linear=True)
def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    """The gradient is dense, whatever `sparse_grad` allows."""
    axis = axis_in("gather", input, dim)
    if not (input.ndim and index.ndim):
        lifted = [each if each.ndim else each[None] for each in (input, index)]
        return gather(lifted[0], axis, lifted[1]).reshape(index.shape)
    found = record(indexing.gather, input, index, axis=axis, wrap=False)
    if sparse_grad:
        empty_mask = partial(input.new_zeros, input.shape, dtype=bool)
        note_lookup(input, found, lambda: scatter(empty_mask(), axis, index, True))
    return found


@operation()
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
