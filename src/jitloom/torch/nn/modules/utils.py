"""Helpers for writing layers: those of the built-in ones, and those that programs import."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

from jitloom import torch
from jitloom.torch.nn.modules.module import Module
from jitloom.torch.nn.parameter import Parameter

__all__ = ["consume_prefix_in_state_dict_if_present"]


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


def _ntuple(count: int, name: str = "") -> Callable[[Any], tuple[Any, ...]]:
    return lambda x: tuple(x) if isinstance(x, Iterable) else (x,) * count


_single, _pair, _triple, _quadruple = map(_ntuple, (1, 2, 3, 4))


def _reverse_repeat_tuple(t: Iterable[Any], n: int) -> tuple[Any, ...]:
    return tuple(x for x in reversed(list(t)) for _ in range(n))


def consume_prefix_in_state_dict_if_present(state_dict: dict[str, Any], prefix: str) -> None:
    """Remove `prefix` from the keys that have it, in place."""
    for table in state_dict, getattr(state_dict, "_metadata", {}):
        for key in [key for key in table if key and f"{key}.".startswith(prefix)]:
            table[key[len(prefix) :]] = table.pop(key)
