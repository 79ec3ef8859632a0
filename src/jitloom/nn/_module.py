"""`Module`, the base of every layer and model."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Self

from jitloom._var.tensor import Var


class Module:
    """Define `execute`; calling the module runs it. `super().__init__()` is optional.

    Children are the attributes that are modules. Parameters are the attributes that are Vars and
    whose names do not start with an underscore, running statistics included.
    """

    is_train = True

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self.execute(*args, **keywords)

    def execute(self, *args: Any, **keywords: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define execute.")

    def _members(self) -> Iterator[tuple[str, Any]]:
        return iter(vars(self).items())

    def named_children(self) -> list[tuple[str, Module]]:
        return [(name, each) for name, each in self._members() if isinstance(each, Module)]

    def children(self) -> list[Module]:
        return [child for _, child in self.named_children()]

    def named_modules(self) -> list[tuple[str, Module]]:
        """This module, named "", and all below it; each once, parents first."""
        found: dict[int, tuple[str, Module]] = {}
        stack: list[tuple[str, Module]] = [("", self)]
        while stack:
            path, module = stack.pop()
            if id(module) not in found:
                found[id(module)] = path, module
                below = module.named_children()
                stack += [(_joined(path, name), child) for name, child in reversed(below)]
        return list(found.values())

    def modules(self) -> list[Module]:
        return [module for _, module in self.named_modules()]

    def named_parameters(self, recurse: bool = True) -> list[tuple[str, Var]]:
        found: dict[int, tuple[str, Var]] = {}
        for path, module in self.named_modules() if recurse else [("", self)]:
            for name, member in module._members():
                if isinstance(member, Var) and not name.startswith("_"):
                    found.setdefault(id(member), (_joined(path, name), member))
        return list(found.values())

    def parameters(self, recurse: bool = True) -> list[Var]:
        """Each parameter once. Its dotted path becomes its `name()`."""
        return [parameter.name(path) for path, parameter in self.named_parameters(recurse)]

    def is_training(self) -> bool:
        return self.is_train

    def train(self) -> Self:
        """Enter training mode, and restart the gradients that `eval` stopped."""
        for module in self.modules():
            module.is_train = True
        for _, parameter in self.named_parameters():
            if vars(parameter).pop("_stopped_by_eval", False):
                parameter.start_grad()
        return self

    def eval(self) -> Self:
        """Leave training mode, and stop the gradient of every parameter."""
        for module in self.modules():
            module.is_train = False
        for _, parameter in self.named_parameters():
            if not parameter.is_stop_grad():
                vars(parameter.stop_grad())["_stopped_by_eval"] = True
        return self

    def extra_repr(self) -> str:
        """The settings that are shown when the module is printed."""
        plain = bool, int, float, str, tuple
        shown = {k: v for k, v in vars(self).items() if isinstance(v, plain) and k[0] != "_"}
        return ", ".join(f"{name}={value!r}" for name, value in shown.items() if name != "is_train")

    def __repr__(self) -> str:
        lines = [f"{name}: {child!r}" for name, child in self.named_children()]
        if not lines:
            return f"{type(self).__name__}({self.extra_repr()})"
        body = "\n".join(filter(None, [self.extra_repr(), *lines])).replace("\n", "\n    ")
        return f"{type(self).__name__}(\n    {body}\n)"


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
