"""A tensor's elements on the host: as Python numbers, as another library's array, or as a batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from jitloom._alias import front_end
from jitloom._engine.backends.base import LOCK, META, no_data
from jitloom._engine.errors import DTypeError, GradientError, ShapeError
from jitloom._engine.ir.dtypes import INT64
from jitloom._engine.ir.node import ArrayType
from jitloom._engine.ops import shapes
from jitloom._engine.purity import impure
from jitloom._engine.tensor import aliasing, storage
from jitloom._engine.tensor import layout as _layout
from jitloom._engine.tensor.base import apply
from jitloom._engine.tensor.context import CONTEXT
from jitloom.torch._ops import creation
from jitloom.torch._ops.queries import numel
from jitloom.torch._ops.registry import function, method, named, operation
from jitloom.torch._tensor import dtypes, shared_bytes
from jitloom.torch._tensor.tensor import Tensor


@method()
def _reinterpreted(input: Tensor, dtype: dtypes.dtype) -> Tensor:
    """`view(dtype)`. Kernels cannot reinterpret bits, so both tensors move to NumPy's memory."""
    if dtype is input.dtype:
        return input.detach()
    try:
        made: Tensor = creation.from_numpy(shared_array(input).view(dtype._numpy))
    except ValueError as error:
        raise ShapeError(
            f"A tensor of {input.dtype} cannot be viewed as {dtype}: {error}"
        ) from None
    if not aliasing.negations(input):
        shared_bytes.join(input, made)
    return made


@impure
def elements(x: Tensor) -> NDArray[Any]:
    """The elements, for reading only."""
    if x._parts is not None:
        joined = elements(x._parts[0]).astype(x.dtype._numpy)
        joined.imag = elements(x._parts[1])
        return joined
    array = aliasing.borrowed_view(x)
    return x._read() if array is None else array


def peek_elements(x: Tensor) -> NDArray[Any]:
    """`elements`, with no flush or copy if they are on the host. A write to `x` may change them."""
    found = aliasing.host_view(x)
    return elements(x) if found is None else found


def _read(x: Tensor, convert: Callable[[NDArray[Any]], Any]) -> Any:
    base = x if x._view is None else x._view.base
    held = base._storage.stored  # so that no other thread's flush reuses its memory meanwhile
    found = None if held.call is not None else aliasing.host_view(x)
    if found is not None and base._storage.stored is held:
        return convert(found)
    return x._read(convert) if x._parts is None else convert(elements(x))


@impure
def shared_array(x: Tensor) -> NDArray[Any]:
    """An array over the tensor's own memory, or a copy where that holds negated elements."""
    if META.is_in_use and x.is_meta:
        no_data()
    if (x._view or x._parts) and aliasing.negations(x):
        return np.array(elements(x))
    with LOCK:
        if x._parts is not None:
            return _shared_complex(x, x._parts[0])
        base = aliasing.base_of(x)
        if base._storage.backing is None:
            aliasing.invalidate_views(base)
        whole = storage.lend(base._storage, base._layout and base._layout.strides)
        found = whole.view() if base is x else aliasing.borrowed_view(x)
    if found is None:
        raise ShapeError(
            f"No strides describe this view of shape {list(x.shape)}.",
            hint="Use reshape in place of view, or call contiguous first.",
        )
    return found


def _shared_complex(x: Tensor, real: Tensor) -> NDArray[Any]:
    bases = x._bases()
    if bases[0]._storage is not bases[1]._storage and not _are_interleaved(bases):
        relocate(x, lambda nbytes: np.empty(nbytes, np.uint8))
    first = shared_array(real)
    pairs = as_strided(first, (*first.shape, 2), (*first.strides, first.itemsize))
    return pairs.view(x.dtype._numpy)[..., 0]


def _are_interleaved(bases: list[Tensor]) -> bool:
    first, second = map(aliasing.borrowed_view, bases)
    if first is None or second is None:
        return False
    return second.ctypes.data - first.ctypes.data == first.itemsize or not first.size


def relocate(x: Tensor, allocate: Callable[[int], NDArray[np.uint8]]) -> None:
    """Move the storage of `x` to new bytes, where the parts of a complex one are interleaved."""
    if group := shared_bytes.shared_bytes(x):
        group.move_to(allocate(group.stop - group.start))
        for base in x._bases():
            base._storage.has_address = True
        return
    bases = list({id(r._storage): r for r in x._bases()}.values())
    type, layout = bases[0]._stored.type, bases[0]._strided()
    has_gaps = not _layout.is_compact(*layout[:2])
    strides = [step * (1 if has_gaps else len(bases)) for step in layout.strides]
    itemsize = type.dtype.itemsize
    buffer = allocate((_layout.span(layout.shape, strides) + len(bases) - 1) * itemsize)
    for position, base in enumerate(bases):
        array = storage.strided_over(buffer[position * itemsize :], type, strides)
        array[...] = elements(base)
        aliasing.invalidate_views(base)
        storage.borrow(base._storage, array)
        base._storage.has_address, base._storage.home = True, None


@method()
@impure
def data_ptr(input: Tensor) -> int:
    """Where the elements lie on the host. Ask again after the tensor has been used."""
    if input.is_meta or not numel(input):
        return 0
    if input._parts is not None:
        return int(_shared_complex(input, input._parts[0]).ctypes.data)
    with LOCK:
        base = aliasing.base_of(input)
        aliasing.invalidate_views(base)
        start = storage.address(base._storage, base._strided().strides)
    return start + (0 if base is input else input._strided().offset * input.itemsize)


@method()
@impure
def numpy(input: Tensor, *, force: bool = False) -> NDArray[Any]:
    """An array that shares the tensor's elements."""
    if input.requires_grad and not force:
        raise GradientError(
            "numpy() cannot be called on a tensor that requires grad.", hint="Use detach().numpy()."
        )
    return shared_array(input)


@method()
@impure
def __array__(input: Tensor, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:  # noqa: N807
    return np.array(numpy(input), dtype, copy=copy)


@method()
@impure
def __array_wrap__(input: Tensor, array: NDArray[Any], *context: Any) -> Tensor:  # noqa: N807
    """So that NumPy's element-wise functions give tensors."""
    return creation.from_numpy(array.view(np.uint8) if array.dtype == bool else array)


@method()
@impure
def __dlpack__(input: Tensor, **options: Any) -> Any:  # noqa: N807
    """Of the elements on the host, which it shares."""
    return numpy(input).__dlpack__(**{k: v for k, v in options.items() if v is not None})


@method()
@impure
def __dlpack_device__(input: Tensor) -> tuple[int, int]:  # noqa: N807
    return np.empty(0).__dlpack_device__()


@function()
@impure
def from_dlpack(ext_tensor: Any) -> Tensor:
    return creation.from_numpy(np.from_dlpack(ext_tensor))


@method()
@impure
def as_var(input: Tensor) -> Any:
    """A Var with the same value and `grad_fn`. Nothing is copied or computed."""
    return apply(front_end("jittor").Var, shapes.identity, (input,))


@method()
@impure
def tolist(input: Tensor) -> Any:
    return _read(input, np.ndarray.tolist)


@method()
@impure
def item(input: Tensor) -> Any:
    if input._storage.stored.type.size != 1:
        raise ShapeError(f"A tensor of {numel(input)} elements cannot be turned into one number.")
    return _read(input, np.ndarray.item)


for _kind in (bool, int, float, complex):
    method()(named(f"__{_kind.__name__}__", lambda input, kind=_kind: kind(item(input))))


@method()
@impure
def __index__(input: Tensor) -> int:  # noqa: N807
    type = input._stored.type
    if type.dtype.is_float or type.size != 1:
        raise DTypeError(f"Only one integer can be used as an index, but got {type}.")
    return int(_read(input, np.ndarray.item))


@operation()
@impure
def is_nonzero(input: Tensor) -> bool:
    return bool(input)


# Batching on the host, without a flush. Programs write `stack([data[i : i + n] for i in starts])`.
# As recorded ops, each of those numbers would cost a flush, and each count of parts a plan. Copying
# elements and adding integers round nothing, so doing this much eagerly changes no result.

ONE_INTEGER = ArrayType((), INT64)
_FEWEST_PARTS = 4
_MOST_ELEMENTS = 1 << 20


def _number(x: Any) -> int | None:
    if type(x) is int:
        return x
    is_integer = isinstance(x, Tensor) and x._stored.type is ONE_INTEGER
    found = aliasing.host_view(x) if is_integer else None
    return None if found is None else int(found)


def fold_integers(function: Callable[[int, int], int], left: Any, right: Any) -> Tensor | None:
    """`function` of two integers, if both are on the host and the result does not overflow."""
    a, b = _number(left), _number(right)
    if a is None or b is None or (result := function(a, b)).bit_length() > 63:
        return None
    return aliasing.borrowing(Tensor, np.array(result, np.int64), INT64)


def join_on_host(join: Callable[..., Any], parts: Sequence[Tensor], axis: int) -> Tensor | None:
    """NumPy's `join` of many small parts, if all are on the host and have one dtype."""
    if len(parts) < _FEWEST_PARTS:
        return None
    dtype, arrays, count = parts[0]._stored.type.dtype, [], 0
    for part in parts:
        array = None if CONTEXT.grad_enabled and part.requires_grad else aliasing.host_view(part)
        if array is None or part._stored.type.dtype is not dtype:
            return None
        if (count := count + array.size) > _MOST_ELEMENTS:
            return None
        arrays.append(array)
    try:
        return Tensor._from_numpy(join(arrays, axis), dtype)
    except ValueError:  # the recorded op explains what is wrong
        return None
