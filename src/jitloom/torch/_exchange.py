"""A tensor's elements as Python numbers, or as another library's array."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.errors import DTypeError, GradientError, ShapeError
from jitloom._engine.handles.handle import apply
from jitloom._engine.maths import shapes
from jitloom.torch import _aliasing, _creation, _dtypes
from jitloom.torch._publishing import function, method, named, operation
from jitloom.torch._queries import numel
from jitloom.torch._tensor import Tensor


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
    """The elements, for reading only."""
    if x._parts is not None:
        joined = elements(x._parts[0]).astype(x.dtype._numpy)
        joined.imag = elements(x._parts[1])
        return joined
    array = _aliasing.host_array(x)
    return x._read() if array is None else array


def glimpse(x: Tensor) -> NDArray[Any]:
    """`elements`, with no flush or copy if they are at hand. A write to `x` may change them."""
    found = _aliasing.at_hand(x)
    return elements(x) if found is None else found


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
    from jitloom._var.tensor import Var  # noqa: PLC0415 - most programs never need it

    return apply(Var, shapes.identity, (input,))


@method()
def tolist(input: Tensor) -> Any:
    return glimpse(input).tolist()


@method()
def item(input: Tensor) -> Any:
    if numel(input) != 1:
        raise ShapeError(f"A tensor of {numel(input)} elements cannot be turned into one number.")
    return glimpse(input).item()


for _kind in (bool, int, float, complex):
    method()(named(f"__{_kind.__name__}__", lambda input, kind=_kind: kind(item(input))))


@method()
def __index__(input: Tensor) -> int:  # noqa: N807
    type = input._stored.type
    if type.dtype.is_float or type.size != 1:
        raise DTypeError(f"Only one integer can be used as an index, but got {type}.")
    return int(glimpse(input).item())


@operation()
def is_nonzero(input: Tensor) -> bool:
    return bool(input)
