"""Weight normalisation (Salimans and Kingma, 2016): a weight as a length and a direction."""

from __future__ import annotations

from typing import Any, TypeVar

from jitloom._engine.ops.reductions import weight_norm as with_length
from jitloom._jittor.arguments import chosen_axes
from jitloom._jittor.nn.module import Module
from jitloom._jittor.var import Var, record_all

__all__ = ["WeightNorm", "remove_weight_norm", "weight_norm"]

M = TypeVar("M", bound=Module)


class WeightNorm:
    """The hook that makes a module's weight afresh before each call."""

    def __init__(self, name: str, dim: int | None) -> None:
        self.name, self.dim = name, -1 if dim is None else dim
        self._handle: Any = None

    def compute_weight(self, module: Module) -> Var:
        """The direction, scaled to the length."""
        length, direction = (getattr(module, f"{self.name}_{part}") for part in "gv")
        axes = chosen_axes("weight_norm", self.dim)
        return record_all(with_length, direction, None, length, axes=axes)[0]

    @staticmethod
    def apply(module: Module, name: str, dim: int | None) -> WeightNorm:
        """Split the weight, and return the hook."""
        weight, hook = getattr(module, name, None), WeightNorm(name, dim)
        if hasattr(module, _slot(name)):
            raise ValueError(f"weight_norm has already split {name!r}.")
        if not isinstance(weight, Var):
            raise ValueError(f"weight_norm found no Var {name!r} in {type(module).__name__}.")
        for part, start in (("g", weight.norm(2, hook.dim, keepdims=True)), ("v", weight)):
            setattr(module, f"{name}_{part}", _parameter(start, module, like=weight))
        setattr(module, _slot(name), hook)
        hook._handle = module.register_pre_forward_hook(hook)
        hook(module)
        return hook

    def remove(self, module: Module) -> None:
        """Join the weight again."""
        direction = getattr(module, f"{self.name}_v")
        setattr(module, self.name, _parameter(self.compute_weight(module), module, like=direction))
        for name in (f"{self.name}_g", f"{self.name}_v", _slot(self.name)):
            delattr(module, name)
        self._handle.remove()

    def __call__(self, module: Module, *inputs: Any) -> None:
        setattr(module, self.name, self.compute_weight(module))


def _parameter(value: Var, module: Module, like: Var) -> Var:
    """A leaf that is frozen if the module's parameter `like` is."""
    leaf = value.detach()
    return leaf.start_grad() if any(like is x for x in module._trained()) else leaf.stop_grad()


def _slot(name: str) -> str:
    return f"_weight_norm_of_{name}"


def weight_norm(module: M, name: str = "weight", dim: int | None = -1) -> M:
    """Train `<name>_g` and `<name>_v` in place of that weight, and return the module.

    As in Jittor, and unlike in PyTorch, `dim` is the axis that the norm is taken over.
    """
    WeightNorm.apply(module, name, dim)
    return module


def remove_weight_norm(module: M, name: str = "weight") -> M:
    """Undo `weight_norm`, keeping the weight's present value, and return the module."""
    if not hasattr(module, _slot(name)):
        raise ValueError(f"{type(module).__name__} has no weight_norm on {name!r}.")
    getattr(module, _slot(name)).remove(module)
    return module
