"""`FloatTensor` and its kin: the legacy constructors, which also stand for a dtype and a device."""

from __future__ import annotations

from typing import Any

from jitloom.torch import _creation, _device, _dtypes
from jitloom.torch._absent import lacks
from jitloom.torch._conversion import SHORT_NAMES
from jitloom.torch._publishing import function, method
from jitloom.torch._tensor import Tensor

_TITLES = {"bfloat16": "BFloat16", "cfloat": "ComplexFloat", "cdouble": "ComplexDouble"}


class TensorType(type):
    dtype: _dtypes.dtype
    is_cuda: bool

    def __call__(cls, *args: Any, device: Any = None) -> Tensor:
        return _creation.legacy(cls.dtype, *args, device=_device.GPU if cls.is_cuda else device)

    def __instancecheck__(cls, x: Any) -> bool:
        return isinstance(x, Tensor) and x.dtype is cls.dtype and x.is_cuda == cls.is_cuda


def _types_of(module: str) -> dict[str, TensorType]:
    found = {}
    for short, name in SHORT_NAMES.items():
        title = f"{_TITLES.get(short, short.title())}Tensor"
        members = {"dtype": _dtypes.NAMED[name], "is_cuda": module != "torch", "__module__": module}
        found[title] = TensorType(title, (), members)
    return found


ON_CPU, ON_GPU = _types_of("torch"), _types_of("torch.cuda")
_BY_NAME = {f"{t.__module__}.{t.__name__}": t for t in (*ON_CPU.values(), *ON_GPU.values())}


def _tensor_type(given: Any) -> TensorType:
    if given is Tensor:
        given = next(each for each in ON_CPU.values() if each.dtype is _dtypes.DEFAULT.dtype)
    found = _BY_NAME.get(given) if isinstance(given, str) else given
    if not isinstance(found, TensorType):
        kind = ValueError if isinstance(given, str) else TypeError
        raise kind(f"{given!r} is not a type of tensor, such as torch.FloatTensor.")
    return found


@method(name="type")
def _type(input: Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
    if dtype is None:
        names = [name for name, kind in _BY_NAME.items() if isinstance(input, kind)]
        if not names:
            raise lacks(f"a type for tensors of {input.dtype}")
        return names[0]
    if isinstance(dtype, _dtypes.dtype):
        return input.to(dtype)
    kind = _tensor_type(dtype)
    return input.to(_device.GPU if kind.is_cuda else _device.CPU, kind.dtype)


@function()
def typename(obj: Any) -> str:
    return str(_type(obj)) if isinstance(obj, Tensor) else type(obj).__qualname__


@function()
def set_default_tensor_type(t: Any) -> None:
    kind = _tensor_type(t)
    if kind.is_cuda:
        _device.use(_device.GPU)
    _dtypes.set_default_dtype(kind.dtype)
