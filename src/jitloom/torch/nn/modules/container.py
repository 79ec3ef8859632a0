"""Lists and dicts whose items are registered as members."""

from __future__ import annotations

import operator
from collections import OrderedDict
from collections.abc import Iterable, Iterator, KeysView, Mapping
from itertools import groupby
from typing import Any, Self

from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.nn.modules.module import Module
from jitloom.torch.nn.parameter import Parameter

__all__ = ["ModuleDict", "ModuleList", "ParameterDict", "ParameterList", "Sequential"]


def _position(container: Any, index: Any) -> int:
    number, count = operator.index(index), len(container)
    if not -count <= number < count:
        raise IndexError(f"{type(container).__name__} has {count} items, so none at {number}.")
    return number % count


def _pairs(who: str, given: Any) -> Iterable[Any]:
    if not isinstance(given, Iterable):
        raise TypeError(f"{who} takes a dict or pairs, but got a {type(given).__name__}.")
    return given.items() if hasattr(given, "items") else given


class _ModuleSequence(Module):
    """A sequence of modules, named by their positions unless they were given names."""

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._modules.values())

    def _name_at(self, index: Any) -> str:
        return list(self._modules)[_position(self, index)]

    def __setitem__(self, index: int, module: Module) -> None:
        setattr(self, self._name_at(index), module)

    def __delitem__(self, index: int | slice) -> None:
        modules = list(self)
        del modules[index]
        self.__renumber(modules)

    def __renumber(self, modules: list[Module]) -> None:
        self._modules = {str(number): module for number, module in enumerate(modules)}

    def append(self, module: Module) -> Self:
        self.add_module(str(len(self)), module)
        return self

    def extend(self, modules: Iterable[Module]) -> Self:
        for module in list(modules):
            self.append(module)
        return self

    def __iadd__(self, modules: Iterable[Module]) -> Self:
        return self.extend(modules)

    def insert(self, index: int, module: Module) -> Self:
        if not isinstance(module, Module):
            raise TypeError(f"{type(self).__name__} holds Modules, not a {type(module).__name__}.")
        modules = list(self)
        self.__renumber([*modules[:index], module, *modules[index:]])
        return self

    def pop(self, key: int | slice) -> Any:
        found = self[key]  # type: ignore[index]
        del self[key]
        return found


class Sequential(_ModuleSequence):
    """Calls each module on the output of the one before. An `OrderedDict` gives them names."""

    def __init__(self, *args: Any) -> None:
        super().__init__()
        is_named = len(args) == 1 and isinstance(args[0], OrderedDict)
        for name, module in args[0].items() if is_named else enumerate(args):
            self.add_module(str(name), module)

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return type(self)(OrderedDict(list(self._modules.items())[index]))
        return self._modules[self._name_at(index)]

    def __add__(self, other: Sequential) -> Sequential:
        if not isinstance(other, Sequential):
            raise ValueError(f"A Sequential is added to another, not a {type(other).__name__}.")
        return Sequential(*self, *other)

    def __mul__(self, times: int) -> Sequential:
        if operator.index(times) < 1:
            raise ValueError(f"A Sequential cannot be repeated {times} times.")
        return Sequential(*list(self) * times)

    __rmul__ = __mul__

    def __imul__(self, times: int) -> Self:
        return self.extend(list(self * times)[len(self) :])


class ModuleList(_ModuleSequence):
    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__()
        if modules is not None:
            self.extend(modules)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return type(self)(list(self)[index])
        return self._modules[self._name_at(index)]

    def _name_at(self, index: Any) -> str:
        return str(_position(self, index))

    def __add__(self, other: Iterable[Module]) -> ModuleList:
        return ModuleList([*self, *other])

    def __repr__(self) -> str:
        lines, first = [], 0
        for text, run in groupby(map(repr, self)):
            count = len(list(run))
            last = f"-{first + count - 1}): {count} x" if count > 1 else "):"
            lines.append(f"({first}{last} {text}")
            first += count
        return self._framed(lines)


class _DictModule(Module):
    """The methods of a dict, given its items by key.

    Subclasses translate keys in the public methods, so these go by `_stored_keys` alone.
    """

    def _stored_keys(self) -> KeysView[str]:
        raise NotImplementedError

    def keys(self) -> KeysView[str]:
        return self._stored_keys()

    def __getitem__(self, key: str) -> Any:
        raise NotImplementedError

    def __setitem__(self, key: str, item: Any) -> None:
        raise NotImplementedError

    def __len__(self) -> int:
        return len(self._stored_keys())

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored_keys())

    def __contains__(self, key: object) -> bool:
        return key in self._stored_keys()

    def __delitem__(self, key: str) -> None:
        if key not in self._stored_keys():
            raise KeyError(key)
        delattr(self, key)

    def pop(self, key: str) -> Any:
        found = self[key]
        del self[key]
        return found

    def clear(self) -> None:
        for key in list(self):
            del self[key]

    def update(self, items: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        for key, item in _pairs(type(self).__name__, items):
            self[key] = item


class ModuleDict(_DictModule):
    def __init__(self, modules: Any = None) -> None:
        super().__init__()
        if modules is not None:
            self.update(modules)

    def _stored_keys(self) -> KeysView[str]:
        return self._modules.keys()

    def items(self) -> Any:
        return self._modules.items()

    def values(self) -> Any:
        return self._modules.values()

    def __getitem__(self, key: str) -> Any:
        return self._modules[key]

    def __setitem__(self, key: str, item: Any) -> None:
        self.add_module(key, item)


def _as_parameter(item: Any) -> Any:
    return Parameter(item) if isinstance(item, Tensor) and not isinstance(item, Parameter) else item


def _summary(items: Iterable[tuple[Any, Any]]) -> str:
    return "\n".join(
        f"({key}): Parameter containing: [{x.dtype} of size {'x'.join(map(str, x.shape))}]"
        for key, x in items
        if isinstance(x, Tensor)
    )


class ParameterList(Module):
    """A tensor that is put in becomes a parameter."""

    def __init__(self, values: Iterable[Any] | None = None) -> None:
        super().__init__()
        self._size = 0
        if values is not None:
            self.extend(values)

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, str(number)) for number in range(self._size))

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return type(self)(list(self)[index])
        return getattr(self, str(_position(self, index)))

    def __setitem__(self, index: int, value: Any) -> None:
        setattr(self, str(_position(self, index)), _as_parameter(value))

    def append(self, value: Any) -> Self:
        self._size += 1
        self[-1] = value
        return self

    def extend(self, values: Iterable[Any]) -> Self:
        if isinstance(values, Tensor):
            raise TypeError("ParameterList takes a list of tensors, but got one tensor.")
        for value in list(values):
            self.append(value)
        return self

    def __iadd__(self, values: Iterable[Any]) -> Self:
        return self.extend(values)

    def extra_repr(self) -> str:
        return _summary(enumerate(self))


class ParameterDict(_DictModule):
    """A tensor that is put in becomes a parameter. The keys of a plain dict are sorted."""

    def __init__(self, parameters: Any = None) -> None:
        super().__init__()
        self._keys: dict[str, None] = {}
        if parameters is not None:
            self.update(parameters)

    def _stored_keys(self) -> KeysView[str]:
        return self._keys.keys()

    def items(self) -> Any:
        return {key: self[key] for key in self}.items()

    def values(self) -> Any:
        return {key: self[key] for key in self}.values()

    def __getitem__(self, key: str) -> Any:
        return getattr(self, key)

    def __setitem__(self, key: str, item: Any) -> None:
        setattr(self, key, _as_parameter(item))
        self._keys[key] = None

    def __delitem__(self, key: str) -> None:
        super().__delitem__(key)
        del self._keys[key]

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self._keys else default

    def copy(self) -> ParameterDict:
        return ParameterDict(OrderedDict(self.items()))

    def popitem(self) -> tuple[str, Any]:
        if not self._keys:
            raise KeyError("The ParameterDict is empty.")
        key = next(reversed(self._keys))
        return key, self.pop(key)

    def setdefault(self, key: str, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def update(self, items: Any) -> None:
        is_unordered = isinstance(items, Mapping) and not isinstance(items, OrderedDict)
        super().update(sorted(items.items(), key=operator.itemgetter(0)) if is_unordered else items)

    def extra_repr(self) -> str:
        return _summary(self.items())
