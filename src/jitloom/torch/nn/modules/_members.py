"""A module's tree: registering parameters, buffers and submodules, and walking over them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from jitloom._engine.state_keys import qualified
from jitloom.torch._tensor import Tensor
from jitloom.torch.nn.parameter import Parameter

if TYPE_CHECKING:
    from jitloom.torch.nn.modules.module import Module

_TABLES = "_parameters", "_buffers", "_modules"


class Members:
    _parameters: dict[str, Parameter | None]
    _buffers: dict[str, Tensor | None]
    _modules: dict[str, Any]
    _non_persistent_buffers_set: set[str]

    def __getattr__(self, name: str) -> Any:
        own = self.__dict__
        if "_modules" in own:
            for table in _TABLES:
                if name in own[table]:
                    return own[table][name]
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        own = self.__dict__
        if isinstance(value, Parameter):
            self.__forget(name, but="_parameters")
            self.register_parameter(name, value)
        elif name in own.get("_parameters", ()):
            self.register_parameter(name, value)
        elif isinstance(value, Members):
            self.__forget(name, but="_modules")
            self._modules[name] = value
        elif name in own.get("_modules", ()):
            self.add_module(name, value)
        elif isinstance(value, Tensor) and hasattr(value, "_is_buffer"):
            self.__forget(name, but="_buffers")
            self.register_buffer(name, value, vars(value)["persistent"])
        elif name in own.get("_buffers", ()):
            Members.register_buffer(self, name, value, name not in self._non_persistent_buffers_set)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if any(name in self.__dict__.get(table, ()) for table in _TABLES):
            self.__forget(name)
        else:
            super().__delattr__(name)

    def __dir__(self) -> list[str]:
        members = [name for table in _TABLES for name in self.__dict__[table]]
        return sorted(name for name in {*super().__dir__(), *members} if not name[0].isdigit())

    def __forget(self, name: str, but: str = "") -> None:
        self.__check_initialised(name)
        for table in _TABLES:
            if table != but:
                self.__dict__[table].pop(name, None)
        self.__dict__.pop(name, None)
        self._non_persistent_buffers_set.discard(name)

    def __check_initialised(self, name: str) -> None:
        if "_modules" not in self.__dict__:
            raise AttributeError(
                f"{type(self).__name__} must call super().__init__() before it sets {name!r}."
            )

    def __register(self, table: str, name: str, value: Any, kind: type) -> None:
        self.__check_initialised(name)
        if not isinstance(name, str):
            raise TypeError(f"A module's member needs a string as its name, but got {name!r}.")
        if value is not None and not isinstance(value, kind):
            wanted = "Module" if kind is Members else kind.__name__
            raise TypeError(f"{name!r} must be a {wanted} or None, not a {type(value).__name__}.")
        if not name or "." in name:
            raise KeyError(f"A member's name cannot be empty or hold a dot, but got {name!r}.")
        if name not in self.__dict__[table] and hasattr(self, name):
            raise KeyError(f"{type(self).__name__} already has an attribute {name!r}.")
        self.__dict__[table][name] = value

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        self.__register("_parameters", name, param, Parameter)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """State that is not trained. Only a `persistent` buffer is in the state dict."""
        self.__register("_buffers", name, tensor, Tensor)
        if not persistent:
            self._non_persistent_buffers_set.add(name)
        elif name in self._non_persistent_buffers_set:
            self._non_persistent_buffers_set.remove(name)

    def add_module(self, name: str, module: Module | None) -> None:
        self.__register("_modules", name, module, Members)

    def register_module(self, name: str, module: Module | None) -> None:
        self.add_module(name, module)

    def get_submodule(self, target: str) -> Any:
        found = self
        for name in target.split(".") if target else ():
            found = getattr(found, name)
            if not isinstance(found, Members):
                raise AttributeError(f"{name!r} in {target!r} is not a Module.")
        return found

    def set_submodule(self, target: str, module: Module, strict: bool = False) -> None:
        """With `strict`, there must be one to replace."""
        path, _, name = target.rpartition(".")
        if not name or not isinstance(module, Members):
            raise ValueError(f"set_submodule needs a name and a Module, but got {target!r}.")
        owner = self.get_submodule(path)
        if strict or hasattr(owner, name):
            owner.get_submodule(name)
        setattr(owner, name, module)

    def __member(self, target: str, table: str) -> Any:
        path, _, name = target.rpartition(".")
        members = getattr(self.get_submodule(path), table)
        if name not in members:
            raise AttributeError(f"{target!r} is not among the {table[1:]} of the module.")
        return members[name]

    def get_parameter(self, target: str) -> Any:
        return self.__member(target, "_parameters")

    def get_buffer(self, target: str) -> Any:
        return self.__member(target, "_buffers")

    def named_children(self) -> Iterator[tuple[str, Any]]:
        seen = set()
        for name, child in self._modules.items():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                yield name, child

    def children(self) -> Iterator[Any]:
        return (child for _, child in self.named_children())

    def named_modules(
        self, memo: set[Any] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Any]]:
        """This module and all below it, parents first."""
        seen = set() if memo is None else memo
        stack = [(prefix, self)]
        while stack:
            path, module = stack.pop()
            if module is None or module in seen:
                continue
            if remove_duplicate:
                seen.add(module)
            yield path, module
            if module._modules:
                stem = f"{path}." if path else ""
                stack += [(stem + name, child) for name, child in module._modules.items()][::-1]

    def modules(self, remove_duplicate: bool = True) -> Iterator[Any]:
        return (module for _, module in self.named_modules(remove_duplicate=remove_duplicate))

    def __tensors(self, table: str, prefix: str, recurse: bool, once: bool) -> Iterator[Any]:
        seen = set()
        for path, module in self.named_modules(None, prefix, once) if recurse else [(prefix, self)]:
            for name, tensor in module.__dict__[table].items():
                if tensor is not None and id(tensor) not in seen:
                    if once:
                        seen.add(id(tensor))
                    yield qualified(path, name), tensor

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        return self.__tensors("_parameters", prefix, recurse, remove_duplicate)

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        return self.__tensors("_buffers", prefix, recurse, remove_duplicate)

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))
