"""What the built-in layers share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from jitloom import torch
from jitloom.torch.nn.modules.module import Module
from jitloom.torch.nn.parameter import Parameter


class Layer(Module):
    _repr_format: ClassVar[str] = ""
    """Formats the attributes for `extra_repr`."""

    def extra_repr(self) -> str:
        return self._repr_format.format_map(vars(self))


def empty_parameter(shape: Sequence[int], device: Any, dtype: Any, wanted: object = True) -> Any:
    """A parameter for `reset_parameters` to fill, or None if it is not `wanted`."""
    return Parameter(torch.empty(shape, device=device, dtype=dtype)) if wanted else None


def non_default_repr(layer: Module, **defaults: Any) -> str:
    """The attributes that differ from their defaults, to go at the end of `extra_repr`."""
    values = {name: getattr(layer, name) for name in defaults}
    return "".join(f", {name}={x}" for name, x in values.items() if x != defaults[name])
