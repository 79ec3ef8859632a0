"""Modules that hold other modules, or Vars."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any, Self

from jitloom._jittor.nn.module import Module
from jitloom._jittor.var import Var, VarLike, as_var


def Parameter(data: VarLike, requires_grad: bool = True) -> Var:  # noqa: N802 - Jittor's name
    """A clone of `data`. Any Var attribute is a parameter already."""
    parameter = as_var(data).clone()
    parameter.requires_grad = requires_grad
    return parameter


class _Container(Module):
    """Items in order. Each has a name, which is its position unless one was given."""

    _items: OrderedDict[str, Any]

    def __init__(self, *args: Any) -> None:
        self._items = OrderedDict()
        for arg in args:
            if isinstance(arg, Mapping):
                self.update(arg)
            else:
                self.extend([arg] if self._is_item(arg) or not isinstance(arg, Iterable) else arg)

    def _is_item(self, item: Any) -> bool:
        raise NotImplementedError

    def add_module(self, name: str, mod: Any) -> None:
        if not self._is_item(mod):
            advice = " Did you mean to call it?" if isinstance(mod, type) else ""
            raise TypeError(f"{type(self).__name__} cannot hold {mod!r}.{advice}")
        self._items[str(name)] = mod

    def append(self, mod: Any) -> Self:
        position = len(self._items)
        while str(position) in self._items:
            position += 1
        self.add_module(str(position), mod)
        return self

    def extend(self, items: Iterable[Any]) -> Self:
        for item in list(items):
            self.append(item)
        return self

    def update(self, items: Mapping[str, Any]) -> None:
        for name, item in items.items():
            self.add_module(name, item)

    def keys(self) -> Iterable[str]:
        return self._items.keys()

    def values(self) -> Iterable[Any]:
        return self._items.values()

    def items(self) -> Iterable[tuple[str, Any]]:
        return self._items.items()

    def _members(self) -> Iterator[tuple[str, Any]]:
        return chain(self._items.items(), super()._members())

    def __getitem__(self, key: int | str | slice) -> Any:
        return self._items[key] if isinstance(key, str) else list(self._items.values())[key]

    def __setitem__(self, key: int | str, item: Any) -> None:
        self.add_module(key if isinstance(key, str) else list(self._items)[key], item)

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["_items"][name]
        except KeyError:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}") from None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_items", ()):
            self.add_module(name, value)
        else:
            super().__setattr__(name, value)

    def __contains__(self, key: object) -> bool:
        return key in self._items if isinstance(key, str) else any(key is item for item in self)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items.values())

    def __len__(self) -> int:
        return len(self._items)


class Sequential(_Container):
    """Runs its layers in turn. It takes callables, lists of them, and mappings from names."""

    @property
    def layers(self) -> OrderedDict[str, Callable[..., Any]]:
        return self._items

    @layers.setter
    def layers(self, layers: Any) -> None:
        _Container.__init__(self, layers)

    def _is_item(self, item: Any) -> bool:
        return callable(item) and not isinstance(item, type)

    def _printed_children(self) -> list[tuple[str, Any]]:
        return list({**self._items, **dict(self.named_children())}.items())

    def execute(self, x: Any) -> Any:
        for layer in self._items.values():
            x = layer(x)
        return x


class ParameterList(_Container):
    """Holds Vars, by position or by name, so that they count as parameters."""

    def _is_item(self, item: Any) -> bool:
        return isinstance(item, Var)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}: {v.dtype}{list(v.shape)}" for name, v in self.items())


def identity(input: Any) -> Any:
    """Returns its input."""
    return input


class Identity(Module):
    """Returns its input. It takes any arguments, so that it can stand in for any layer."""

    def execute(self, input: Any) -> Any:
        return input
