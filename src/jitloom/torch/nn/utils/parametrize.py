"""A module's tensor as a function of others, computed at each read."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from jitloom import torch
from jitloom.torch._compat.absent import publish_module
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.nn.modules.container import ModuleDict, ModuleList
from jitloom.torch.nn.modules.module import Module
from jitloom.torch.nn.parameter import Parameter

_CACHES: list[dict[Any, Tensor]] = []


@contextmanager
def cached() -> Iterator[None]:
    """Compute each parametrised tensor once."""
    _CACHES.append({})
    try:
        yield
    finally:
        _CACHES.pop()


def _right_inverse(steps: Any, value: Any) -> list[Tensor]:
    """The originals that give `value`. A step that cannot be inverted counts as the identity."""
    with torch.no_grad():
        for step in reversed(list(steps)):
            if hasattr(step, "right_inverse"):
                with suppress(NotImplementedError):
                    value = step.right_inverse(value)
    return _listed(value)


def _listed(originals: Any) -> list[Tensor]:
    return [originals] if isinstance(originals, Tensor) else list(originals)


def _of_same_kind(value: Tensor, like: Tensor) -> Tensor:
    return Parameter(value, like.requires_grad) if isinstance(like, Parameter) else value


def _register(module: Module, name: str, tensor: Tensor) -> None:
    if isinstance(tensor, Parameter):
        module.register_parameter(name, tensor)
    else:
        module.register_buffer(name, tensor)


class ParametrizationList(ModuleList):
    """The steps, and what they start from: "original", or "original0", "original1" and so on."""

    def __init__(self, modules: list[Module], original: Tensor) -> None:
        super().__init__(modules)
        parts = _right_inverse(modules, original)
        if len(parts) == 1:  # an optimiser may hold it already
            self._names, original.data = ["original"], parts[0].detach()
            _register(self, "original", original)
        else:
            self._names = [f"original{n}" for n in range(len(parts))]
            for name, part in zip(self._names, parts, strict=True):
                _register(self, name, _of_same_kind(part, original))

    def _originals(self) -> list[Any]:
        return [getattr(self, name) for name in self._names]

    def right_inverse(self, value: Tensor) -> None:
        """Set the originals so that they give `value`."""
        with torch.no_grad():
            for step in reversed(list(self)):
                if not hasattr(step, "right_inverse"):
                    raise RuntimeError(
                        f"{type(step).__name__} has no right_inverse, so its tensor cannot be set."
                    )
                value = step.right_inverse(value)
        pairs = list(zip(self._originals(), _listed(value), strict=True))
        for original, part in pairs:
            if part.dtype != original.dtype:
                raise ValueError(f"An original of {original.dtype} cannot become {part.dtype}.")
        for original, part in pairs:
            original.data = part.detach()

    def forward(self) -> Any:
        values = self._originals()
        for step in self:
            values = [step(*values)]
        return values[0]


def _property(name: str) -> property:
    def read(module: Module) -> Tensor:
        steps, cache = module.parametrizations[name], _CACHES[0] if _CACHES else {}
        if steps not in cache:
            cache[steps] = steps()
        return cache[steps]

    return property(read, lambda module, value: module.parametrizations[name].right_inverse(value))


def _rebuild_class(module: Any, base: type) -> None:
    """Properties live on a class, so the module gets one of its own."""
    names = list(getattr(module, "parametrizations", ()))
    members = {name: _property(name) for name in names}
    module.__class__ = type(f"Parametrized{base.__name__}", (base,), members) if names else base


def is_parametrized(module: Module, tensor_name: str | None = None) -> bool:
    names = module._modules.get("parametrizations") or ()
    return bool(names) if tensor_name is None else tensor_name in names


def type_before_parametrizations(module: Module) -> type:
    return type(module).__bases__[0] if is_parametrized(module) else type(module)


def register_parametrization(
    module: Module, tensor_name: str, parametrization: Module, *, unsafe: bool = False
) -> Module:
    """Unless `unsafe`, the step must keep the tensor's shape and dtype."""
    before, base = getattr(module, tensor_name, None), type_before_parametrizations(module)
    if not isinstance(before, Tensor):
        raise ValueError(f"{base.__name__} has no parameter or buffer {tensor_name!r}.")
    parametrization.train(module.training)
    if not unsafe:
        after = parametrization(*_right_inverse([parametrization], before))
        if (after.shape, after.dtype) != (before.shape, before.dtype):
            raise ValueError(
                f"The parametrization turns {before.dtype} of {list(before.shape)} into "
                f"{after.dtype} of {list(after.shape)}. Pass unsafe=True if that is meant."
            )
    if is_parametrized(module, tensor_name):
        module.parametrizations[tensor_name].append(parametrization)
        return module
    steps = ParametrizationList([parametrization], before)
    delattr(module, tensor_name)
    if not is_parametrized(module):
        module.parametrizations = ModuleDict()
    module.parametrizations[tensor_name] = steps
    _rebuild_class(module, base)
    return module


def remove_parametrizations(
    module: Module, tensor_name: str, leave_parametrized: bool = True
) -> Module:
    """The tensor keeps its present value, or else goes back to its original."""
    if not is_parametrized(module, tensor_name):
        raise ValueError(f"{type(module).__name__} has no parametrization on {tensor_name!r}.")
    steps, base = module.parametrizations[tensor_name], type_before_parametrizations(module)
    kept, *others = steps._originals()
    if others and not leave_parametrized:
        raise ValueError(f"{tensor_name!r} has several originals, so none to go back to.")
    if others:
        kept = _of_same_kind(steps().detach(), kept)
    elif leave_parametrized:
        kept.data = steps().detach()
    del module.parametrizations[tensor_name]
    if not module.parametrizations:
        del module.parametrizations
    _rebuild_class(module, base)
    _register(module, tensor_name, kept)
    return module


publish_module(globals())
