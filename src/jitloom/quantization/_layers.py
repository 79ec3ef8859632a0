"""Quantised layers. Each stays an instance of its class, and its weight becomes a property.

So code that knows only the class, such as an adapter or the layer's own `forward`, goes on working.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Any, Literal, TypeAlias

import numpy as np

from jitloom._engine.ops import quantization as ops
from jitloom._engine.purity import pure
from jitloom._engine.tensor.base import apply
from jitloom._engine.tensor.tape import STOPPED
from jitloom._pickle_paths import stored
from jitloom.quantization._tensor import QuantizedTensor, dequantized, read_only

Mode: TypeAlias = Literal["linear", "rounded", "own"]
"""What a call runs: `quantized_linear`, or the class's own code on a rounded or a plain input."""


class QuantizedLayer:
    _quantized: dict[str, tuple[tuple[int, ...], bool]]
    """The shape of each weight, and whether it is transposed."""
    _recipe: tuple[Any, ...]
    """The arguments of `_quantized_class`."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _new_layer, self._recipe, self.__getstate__()


def _weight_property(name: str) -> property:
    codes, scales, like = f"{name}_codes", f"{name}_scales", f"{name}_dtype"

    def get(layer: Any) -> Any:
        parts = getattr(layer, codes), getattr(layer, scales), getattr(layer, like)
        return read_only(dequantized(*parts, *layer._quantized[name]))

    def set(layer: Any, weight: Any) -> None:
        if not isinstance(weight, QuantizedTensor):
            raise TypeError(
                f"The {name} of a quantised layer must be a QuantizedTensor, "
                f"not a {type(weight).__name__}."
            )
        if (weight.shape, weight.is_transposed) != layer._quantized[name]:
            raise ValueError(f"{weight} does not have the shape and the groups of this {name}.")
        kind = type(getattr(layer, like))
        for key, x in (codes, weight.codes), (scales, weight.scales):
            layer.register_buffer(
                key, x if type(x) is kind else kind._of(x._storage.value, STOPPED)
            )

    return property(get, set)


@pure
def _integer_linear(x: Any, codes: Any, scales: Any, bias: Any, width: int) -> Any:
    return apply(type(codes), ops.quantized_linear, (x, codes, scales, bias), (("width", width),))


@pure
def _rounded(x: Any, codes: Any, scales: Any) -> Any:
    return apply(type(codes), ops.rounded_input, (x, codes, scales))


def _linear(layer: Any, input: Any) -> Any:
    width = layer._quantized["weight"][0][1]
    return _integer_linear(input, layer.weight_codes, layer.weight_scales, layer.bias, width)


@cache
def _quantized_class(base: type, method: str, names: tuple[str, ...], mode: Mode) -> type:
    members: dict[str, Any] = {name: _weight_property(name) for name in names}
    own = getattr(base, method)

    def with_rounding(layer: Any, x: Any) -> Any:
        return own(layer, _rounded(x, layer.weight_codes, layer.weight_scales))

    if mode != "own":
        members[method] = _linear if mode == "linear" else with_rounding
    members |= {"_recipe": (base, method, names, mode), "__module__": __name__}
    return type(f"Quantized{base.__name__}", (QuantizedLayer, base), members)


@stored
def _new_layer(*recipe: Any) -> Any:
    return object.__new__(_quantized_class(*recipe))


def convert(layer: Any, method: str, weights: Mapping[str, QuantizedTensor], mode: Mode) -> None:
    """Put `weights` in the place of the members of their names. `method` is what a call runs."""
    for name, weight in weights.items():
        # It has no use but its dtype, which follows the model's casts.
        like = type(weight.codes)._from_numpy(np.zeros(1), getattr(layer, name)._stored.type.dtype)
        delattr(layer, name)
        layer.register_buffer(f"{name}_dtype", like, persistent=False)
    layer._quantized = {name: (x.shape, x.is_transposed) for name, x in weights.items()}
    base: type = type(layer)
    layer.__class__ = _quantized_class(base, method, tuple(weights), mode)
    for name, weight in weights.items():
        setattr(layer, name, weight)
