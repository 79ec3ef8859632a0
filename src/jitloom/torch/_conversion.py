"""Asking what a tensor is, and turning it into another dtype, layout or library's array."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
from numpy.typing import NDArray

import jitloom
from jitloom._engine.errors import DTypeError, GradientError, ShapeError
from jitloom._engine.handles.handle import apply
from jitloom._engine.maths import elementwise, shapes
from jitloom.torch import _aliasing, _creation, _device, _dtypes, _layout
from jitloom.torch._dtypes import NAMED, as_dtype, contiguous_format, preserve_format
from jitloom.torch._publishing import function, method, named, operation
from jitloom.torch._recording import axis_in, laid_out_like, record, shape_of
from jitloom.torch._small_integers import worked_out
from jitloom.torch._tensor import Tensor


@method()
def size(input: Tensor, dim: int | None = None) -> Any:
    if dim is None:
        return input.shape
    if not input.ndim:
        raise IndexError(f"size got dim {dim}, but the tensor has no axes.")
    return shape_of(input)[axis_in("size", input, dim)]


@method("ndimension")
def dim(input: Tensor) -> int:
    return len(shape_of(input))


@operation("nelement")
def numel(input: Tensor) -> Any:
    return input._stored.type.size


@method()
def element_size(input: Tensor) -> int:
    return input.itemsize


@method()
def stride(input: Tensor, dim: int | None = None) -> Any:
    strides = input._strided().strides
    return strides if dim is None else strides[axis_in("stride", input, dim)]


@method()
def storage_offset(input: Tensor) -> int:
    return input._strided().offset


@method()
def data_ptr(input: Tensor) -> int:
    """Equal for tensors that start at the same element. It is not an address to read from."""
    x = input._parts[0] if input._parts else input
    return (id(_aliasing.root_of(x)._cell) << 32) + storage_offset(x) * x.itemsize


@operation()
def is_floating_point(input: Tensor) -> bool:
    return input.dtype.is_floating_point


@operation()
def is_complex(input: Tensor) -> bool:
    return input._parts is not None


@operation("is_neg")
def is_conj(input: Tensor) -> bool:
    """Nothing is conjugated or negated lazily."""
    return False


@operation()
def is_same_size(input: Tensor, other: Tensor) -> bool:
    return shape_of(input) == shape_of(other)


@operation()
def is_signed(input: Tensor) -> bool:
    return input.dtype.is_signed


@function()
def is_tensor(obj: Any) -> bool:
    return isinstance(obj, Tensor)


@operation()
def get_device(input: Tensor) -> int:
    return 0 if input.is_cuda else -1


@function()
def result_type(tensor: Any, other: Any) -> _dtypes.dtype:
    tensors = [x for x in (tensor, other) if isinstance(x, Tensor)]
    numbers = [_dtypes.dtype_of_number(x) for x in (tensor, other) if not isinstance(x, Tensor)]
    tiers = ([x.dtype for x in tensors if bool(x.ndim) == has_axes] for has_axes in (True, False))
    return _dtypes.common_dtype(*tiers, numbers)


@method()
def is_contiguous(input: Tensor, memory_format: Any = contiguous_format) -> bool:
    if memory_format is contiguous_format:
        return input._layout is None or _layout.is_dense(*input._layout[:2])
    try:
        order = _layout.format_order(memory_format, input.ndim)
    except ShapeError:
        return False
    return _layout.is_dense(*input._strided()[:2], order)


def _copied(x: Tensor, dtype: _dtypes.dtype, memory_format: Any) -> Tensor:
    """No element is copied: the new tensor has the same immutable value."""
    if dtype.is_complex:
        real, imaginary = x._parts or (x, _creation.zeros(x.shape))
        parts = [_copied(part, dtype.to_real(), memory_format) for part in (real, imaginary)]
        return Tensor._from_parts(*parts)
    if x._parts is not None:
        return x.ne(0) if dtype is NAMED["bool"] else _copied(x._parts[0], dtype, memory_format)
    if dtype._engine is x._stored.type.dtype:
        result = record(shapes.identity, x)
    else:
        result = record(elementwise.cast, x, dtype=dtype._engine)
    if memory_format is None or memory_format is preserve_format:
        return laid_out_like(result, x)
    result._layout = _layout.dense(shape_of(x), True, _layout.format_order(memory_format, x.ndim))
    return result


@operation()
def clone(input: Tensor, *, memory_format: Any = None) -> Tensor:
    return _copied(input, input.dtype, memory_format)


@method()
def contiguous(input: Tensor, memory_format: Any = contiguous_format) -> Tensor:
    if is_contiguous(input, memory_format):
        return input
    return _copied(input, input.dtype, memory_format)


def parse_to(
    *args: Any, device: Any = None, dtype: Any = None, memory_format: Any = None, **flags: Any
) -> tuple[_device.device | None, _dtypes.dtype | None, Any]:
    """The device, dtype and memory format that the arguments of `to` ask for."""
    if unknown := flags.keys() - {"non_blocking", "copy"}:
        raise TypeError(f"to got the unexpected keyword {min(unknown)!r}.")
    for given in args:
        if isinstance(given, _dtypes.dtype | type):
            dtype = given
        elif isinstance(given, Tensor):
            device, dtype = given.device, given.dtype
        elif given is not None and not isinstance(given, bool):
            device = given
    place = None if device is None else _device.device(device)
    return place, None if dtype is None else as_dtype(dtype), memory_format


@method()
def to(input: Tensor, *args: Any, **keywords: Any) -> Tensor:
    device, dtype, format = parse_to(*args, **keywords)
    must_copy = keywords.get("copy") or [each for each in args if isinstance(each, bool)][1:] == [
        True
    ]
    place = input.device if device is None else _device.use(device)
    keeps_layout = format in (None, preserve_format) or is_contiguous(input, format)
    if dtype in (None, input.dtype) and place is input.device and keeps_layout and not must_copy:
        return input
    result = _copied(input, dtype or input.dtype, format)
    if place is not _device.current():
        result._is_on_host = True
    return result


def _casting(name: str, dtype: _dtypes.dtype) -> None:
    def cast(input: Tensor, memory_format: Any = None) -> Tensor:
        if memory_format is not None:
            return to(input, dtype, memory_format=memory_format)
        return input if input.dtype is dtype else _copied(input, dtype, None)

    method()(named(name, cast))


SHORT_NAMES = {
    "bool": "bool", "byte": "uint8", "char": "int8", "short": "int16", "int": "int32",
    "long": "int64", "half": "float16", "bfloat16": "bfloat16", "float": "float32",
    "double": "float64", "cfloat": "complex64", "cdouble": "complex128",
}  # fmt: skip
for _name, _full_name in SHORT_NAMES.items():
    _casting(_name, NAMED[_full_name])


@method()
def type_as(input: Tensor, other: Tensor) -> Tensor:
    return to(input, other)


@method()
def cpu(input: Tensor, memory_format: Any = None) -> Tensor:
    return to(input, _device.CPU, memory_format=memory_format)


@method()
def cuda(
    input: Tensor, device: Any = None, non_blocking: bool = False, memory_format: Any = None
) -> Tensor:
    return to(input, _device.GPU if device is None else device, memory_format=memory_format)


@method()
def pin_memory(input: Tensor) -> Tensor:
    """The engine stages its own uploads."""
    return input


@method()
def is_pinned(input: Tensor) -> bool:
    return False


@method()
def _reinterpreted(input: Tensor, dtype: _dtypes.dtype) -> Tensor:
    """`view(dtype)`. Kernels cannot reinterpret bits, so both tensors move to NumPy's memory."""
    if dtype is input.dtype:
        return input.detach()  # type: ignore[no-any-return]
    try:
        return _creation.from_numpy(_shared(input).view(dtype._numpy))
    except ValueError as error:
        raise ShapeError(
            f"A tensor of {input.dtype} cannot be viewed as {dtype}: {error}"
        ) from None


def elements(x: Tensor) -> NDArray[Any]:
    """The elements, for reading at once."""
    if x._parts is not None:
        joined = elements(x._parts[0]).astype(x.dtype._numpy)
        joined.imag = elements(x._parts[1])
        return joined
    array = _aliasing.host_array(x)
    return x._read() if array is None else array


def _shared(x: Tensor) -> NDArray[Any]:
    return elements(x) if x._parts else _aliasing.shared_with_numpy(x)


@method()
def numpy(input: Tensor, *, force: bool = False) -> NDArray[Any]:
    """An array that shares the tensor's elements."""
    if input.requires_grad and not force:
        raise GradientError(
            "numpy() cannot be called on a tensor that requires grad.", hint="Use detach().numpy()."
        )
    return _shared(input)


@method()
def __array__(input: Tensor, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:  # noqa: N807
    return np.array(numpy(input), dtype, copy=copy)


@method()
def __array_wrap__(input: Tensor, array: NDArray[Any], *context: Any) -> Tensor:  # noqa: N807
    """So that NumPy's element-wise functions give tensors."""
    return _creation.from_numpy(array.view(np.uint8) if array.dtype == bool else array)


@method()
def __dlpack__(input: Tensor, **options: Any) -> Any:  # noqa: N807
    """Of the elements on the host, which it shares."""
    return numpy(input).__dlpack__(**{k: v for k, v in options.items() if v is not None})


@method()
def __dlpack_device__(input: Tensor) -> tuple[int, int]:  # noqa: N807
    return np.empty(0).__dlpack_device__()


@function()
def from_dlpack(ext_tensor: Any) -> Tensor:
    return _creation.from_numpy(np.from_dlpack(ext_tensor))


@method()
def as_var(input: Tensor) -> Any:
    """A Var with the same value and history. Nothing is copied or computed."""
    return apply(jitloom.Var, shapes.identity, (input,))


@method()
def tolist(input: Tensor) -> Any:
    return elements(input).tolist()


@method()
def item(input: Tensor) -> Any:
    if numel(input) != 1:
        raise ShapeError(f"A tensor of {numel(input)} elements cannot be turned into one number.")
    number = worked_out(input._stored)
    return elements(input).item() if number is None else number


for _kind in (bool, int, float, complex):
    method()(named(f"__{_kind.__name__}__", lambda input, kind=_kind: kind(item(input))))


@method()
def __index__(input: Tensor) -> int:  # noqa: N807
    if input._stored.type.dtype.is_float or numel(input) != 1:
        raise DTypeError(f"Only one integer can be used as an index, but got {input._stored.type}.")
    return int(item(input))


@operation()
def is_nonzero(input: Tensor) -> bool:
    return bool(input)


_ENGINE_STATE = frozenset(
    (
        "_view",
        "_family",
        "_layout",
        "_parts",
        "_pairs",
        "_leaf",
        "_grad",
        "_retains_grad",
        "_counts_writes",
    )
)


def _own_attributes(x: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(x).items() if name not in _ENGINE_STATE}


@method()
def __deepcopy__(input: Tensor, memo: dict[int, Any]) -> Tensor:  # noqa: N807
    if not input.is_leaf:
        raise GradientError("Only leaves can be deep-copied.", hint="Use detach() or clone().")
    made: Tensor = Tensor._make_subclass(type(input), clone(input.detach()), input.requires_grad)
    memo[id(input)] = made
    made.grad = None if input.grad is None else clone(input.grad.detach())
    vars(made).update(copy.deepcopy(_own_attributes(input), memo))
    return made


@method()
def __copy__(input: Tensor) -> Tensor:  # noqa: N807
    made: Tensor = Tensor._make_subclass(type(input), input, input.requires_grad)
    vars(made).update(_own_attributes(input))
    return made


@method()
def __reduce_ex__(input: Tensor, protocol: int) -> tuple[Any, ...]:  # noqa: N807
    arguments = type(input), np.array(elements(input)), input.requires_grad
    return Tensor._unpickled, arguments, _own_attributes(input) or None


def _unpickled(kind: type[Tensor], array: NDArray[Any], requires_grad: bool) -> Any:
    return Tensor._make_subclass(kind, _creation.tensor(array), requires_grad)


# Pickles name it by this path, which must therefore stay.
_unpickled.__module__, _unpickled.__qualname__ = "jitloom.torch", "Tensor._unpickled"
Tensor._unpickled = staticmethod(_unpickled)
