"""A weight as a length and a direction, under the keys "weight_g" and "weight_v"."""

from __future__ import annotations

from typing import Any, TypeVar

from jitloom._engine.ops.reductions import weight_norm as with_length
from jitloom.torch._recording import record_complex
from jitloom.torch._tensor import Tensor
from jitloom.torch.nn.parameter import Parameter

__all__ = ["WeightNorm", "remove_weight_norm", "weight_norm"]

M = TypeVar("M")


def _slice_axes(weight: Tensor, dim: int | None) -> tuple[int, ...] | None:
    """The axes of a slice along `dim`. None and -1 both stand for the whole."""
    if dim is None or dim == -1:
        return None
    return tuple([axis for axis in range(weight.ndim) if axis != dim % weight.ndim])


def magnitude(weight: Tensor, dim: int | None) -> Any:
    axes = _slice_axes(weight, dim)
    return weight.abs() if axes == () else weight.norm(2, axes, keepdim=axes is not None)


def combined_weight(length: Tensor, direction: Tensor, dim: int | None) -> Any:
    return record_complex(with_length, direction, length, axes=_slice_axes(direction, dim))


class WeightNorm:
    """The hook that makes the weight anew before each call."""

    def __init__(self, name: str, dim: int | None) -> None:
        self.name, self.dim = name, dim

    def compute_weight(self, module: Any) -> Any:
        length, direction = (getattr(module, f"{self.name}_{part}") for part in "gv")
        return combined_weight(length, direction, self.dim)

    def __call__(self, module: Any, inputs: Any) -> None:
        setattr(module, self.name, self.compute_weight(module))


def weight_norm(module: M, name: str = "weight", dim: int | None = 0) -> M:
    layer: Any = module
    weight, hook = take_parameter(layer, name).detach(), WeightNorm(name, dim)
    layer.register_parameter(f"{name}_g", Parameter(magnitude(weight, dim)))
    layer.register_parameter(f"{name}_v", Parameter(weight))
    layer.register_forward_pre_hook(hook)
    hook(layer, ())
    return module


def remove_weight_norm(module: M, name: str = "weight") -> M:
    restore_parameter(module, name, WeightNorm, ("g", "v"))
    return module


def take_parameter(module: Any, name: str) -> Any:
    if module._parameters.get(name) is None:
        raise RuntimeError(f"{type(module).__name__} has no plain parameter {name!r}.")
    return module._parameters.pop(name)


def restore_parameter(module: Any, name: str, kind: type[Any], parts: tuple[str, ...]) -> Any:
    """Put the present weight in place of a hook of `kind` and its tensors, and return the hook."""
    for number, hook in module._forward_pre_hooks.items():
        if isinstance(hook, kind) and hook.name == name:
            weight = Parameter(hook.compute_weight(module).detach())
            del module._forward_pre_hooks[number]
            for part in parts:
                delattr(module, f"{name}_{part}")
            setattr(module, name, weight)
            return hook
    raise ValueError(f"{type(module).__name__} has no {kind.__name__} on {name!r}.")
