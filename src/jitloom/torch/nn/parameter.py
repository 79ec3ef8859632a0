"""Tensors that a module registers when they are assigned to it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

from jitloom import torch
from jitloom.torch._ops.dispatch import PLAIN, disabled_torch_function, overrides
from jitloom.torch._tensor.tensor import Tensor

__all__ = ["Buffer", "Parameter", "UninitializedBuffer", "UninitializedParameter", "is_lazy"]


class _ParameterMeta(type):
    def __instancecheck__(cls, instance: object) -> bool:
        if type.__instancecheck__(cls, instance):
            return True
        return cls is Parameter and isinstance(instance, Tensor) and hasattr(instance, "_is_param")


class Parameter(Tensor, metaclass=_ParameterMeta):
    """A leaf that shares its elements with `data`, and needs a gradient by default.

    Of a subclass with a `__torch_function__` it gives another of that class, marked as a parameter.
    """

    __torch_function__ = staticmethod(disabled_torch_function)
    _is_param = True

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Self:
        if data is not None and not isinstance(data, Tensor):
            raise TypeError(f"Parameter takes a Tensor, but got a {type(data).__name__}.")
        source = torch.empty(0) if data is None else data
        if type(source) is Tensor or not overrides(type(source)):
            made: Self = Tensor._make_subclass(cls, source, requires_grad)
            return made
        marked = source.detach().requires_grad_(requires_grad)
        if type(marked) is not type(source):
            raise RuntimeError(
                f"A {type(source).__name__} can be a Parameter only if its detach() gives another, "
                f"but that gave a {type(marked).__name__}."
            )
        marked._instance_dict["_is_param"] = True
        return marked  # type: ignore[return-value]

    def __repr__(self) -> str:
        return f"Parameter containing:\n{self.detach().requires_grad_(self.requires_grad)!r}"


PLAIN.add(Parameter)


class _BufferMeta(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return hasattr(instance, "_is_buffer")


class Buffer(metaclass=_BufferMeta):
    """Gives a plain tensor, marked so that assigning it to a module registers a buffer."""

    def __new__(cls, data: Tensor | None = None, *, persistent: bool = True) -> Any:
        source = torch.empty(0) if data is None else data
        marked = source.detach().requires_grad_(source.requires_grad)
        marked._instance_dict.update(_is_buffer=True, persistent=persistent)
        return marked


def _materialize(x: Tensor, kind: type[Tensor], shape: Sequence[int], **options: Any) -> None:
    x.data = x.new_empty(shape, **options)
    x.__class__ = kind  # as in PyTorch: an optimiser may already hold this object


class UninitializedParameter(Parameter):
    """A placeholder until a lazy module sees its first input, and then becomes a `Parameter`."""

    def __new__(cls, requires_grad: bool = True, device: Any = None, dtype: Any = None) -> Self:
        return super().__new__(cls, torch.empty(0, device=device, dtype=dtype), requires_grad)

    def materialize(self, shape: Sequence[int], device: Any = None, dtype: Any = None) -> None:
        _materialize(self, Parameter, shape, device=device, dtype=dtype)

    def __repr__(self) -> str:
        return "<UninitializedParameter>"


class UninitializedBuffer(Tensor):
    """A placeholder until a lazy module sees its first input, and then becomes a `Tensor`."""

    __torch_function__ = staticmethod(disabled_torch_function)

    def __new__(cls, requires_grad: bool = False, device: Any = None, dtype: Any = None) -> Self:
        empty = torch.empty(0, device=device, dtype=dtype)
        made: Self = Tensor._make_subclass(cls, empty, requires_grad)
        return made

    def materialize(self, shape: Sequence[int], device: Any = None, dtype: Any = None) -> None:
        _materialize(self, Tensor, shape, device=device, dtype=dtype)

    def __repr__(self) -> str:
        return "<UninitializedBuffer>"


def is_lazy(param: object) -> bool:
    return isinstance(param, UninitializedParameter | UninitializedBuffer)
