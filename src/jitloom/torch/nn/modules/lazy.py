"""Layers that take their sizes from their first input."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jitloom import torch
from jitloom.torch.nn.parameter import UninitializedBuffer, UninitializedParameter, is_lazy

__all__ = ["LazyModuleMixin"]


class LazyModuleMixin:
    """Define `initialize_parameters`, which gets the arguments of the first call."""

    cls_to_become: type | None = None

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        first_call = LazyModuleMixin._infer_parameters
        self._initialize_hook = self.register_forward_pre_hook(first_call, with_kwargs=True)

    def has_uninitialized_params(self: Any) -> bool:
        return any(map(is_lazy, [*self._parameters.values(), *self._buffers.values()]))

    def _infer_parameters(self: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with torch.no_grad():
            self.initialize_parameters(*args, **kwargs)
        if self.has_uninitialized_params():
            raise RuntimeError(f"{type(self).__name__} has left a parameter without a shape.")
        vars(self).pop("_initialize_hook").remove()
        self.__class__ = self.cls_to_become or type(self)

    def _defer(self: Any) -> None:
        """Replace the tensors that the base layer has made with uninitialised ones."""
        kinds = (self._parameters, UninitializedParameter), (self._buffers, UninitializedBuffer)
        for table, kind in kinds:
            for name, x in table.items():
                if x is not None and x.ndim:
                    table[name] = kind(device=x.device, dtype=x.dtype)

    def _materialize(self: Any, shape: Sequence[int], **other_shapes: Sequence[int]) -> None:
        """Materialise the uninitialised tensors, unless loading a state dict already has."""
        lazy = {k: x for k, x in (self._parameters | self._buffers).items() if is_lazy(x)}
        for name, x in lazy.items():
            x.materialize(other_shapes.get(name, shape))
        if lazy:
            self.reset_parameters()
