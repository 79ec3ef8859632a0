"""Modules that hold other modules."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any

from jitloom.nn._module import Module

Layer = Callable[..., Any]


class Sequential(Module):
    """Runs its layers in turn. It takes callables, lists of them, and mappings from names."""

    def __init__(self, *args: Any) -> None:
        self.layers: OrderedDict[str, Layer] = OrderedDict()
        for arg in args:
            if isinstance(arg, Mapping):
                for name, layer in arg.items():
                    self.add_module(name, layer)
            else:
                for layer in [arg] if callable(arg) else arg:
                    self.append(layer)

    def execute(self, x: Any) -> Any:
        for layer in self.layers.values():
            x = layer(x)
        return x

    def add_module(self, name: str, mod: Layer) -> None:
        if isinstance(mod, type) or not callable(mod):
            raise TypeError(f"Sequential takes layers, but got {mod!r}. Did you mean to call it?")
        self.layers[str(name)] = mod

    def append(self, mod: Layer) -> None:
        self.add_module(str(len(self.layers)), mod)

    def _members(self) -> Iterator[tuple[str, Any]]:
        return chain(self.layers.items(), super()._members())

    def __getitem__(self, key: int | str | slice) -> Any:
        return self.layers[key] if isinstance(key, str) else list(self.layers.values())[key]

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["layers"][name]
        except KeyError:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}") from None

    def __iter__(self) -> Iterator[Layer]:
        return iter(self.layers.values())

    def __len__(self) -> int:
        return len(self.layers)
