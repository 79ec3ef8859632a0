"""Weight and spectral normalisation as forward pre-hooks.

The first holds a weight as a magnitude and a direction, under the keys "weight_g" and "weight_v".
The second divides it by its largest singular value, which power iteration estimates.
"""

from __future__ import annotations

from typing import Any, TypeVar

from jitloom import torch
from jitloom._engine.ops.reductions import weight_norm as with_length
from jitloom.torch._tensor.recording import record_complex
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.nn.functional import normalize
from jitloom.torch.nn.parameter import Parameter

__all__ = ["remove_spectral_norm", "remove_weight_norm", "spectral_norm", "weight_norm"]

M = TypeVar("M")


def _slice_axes(weight: Tensor, dim: int | None) -> tuple[int, ...] | None:
    """The axes of a slice along `dim`. None and -1 both stand for the whole."""
    if dim is None or dim == -1:
        return None
    return tuple([axis for axis in range(weight.ndim) if axis != dim % weight.ndim])


def magnitude(weight: Tensor, dim: int | None) -> Tensor:
    axes = _slice_axes(weight, dim)
    return weight.abs() if axes == () else weight.norm(2, axes, keepdim=axes is not None)


def combined_weight(length: Tensor, direction: Tensor, dim: int | None) -> Tensor:
    return record_complex(with_length, direction, length, axes=_slice_axes(direction, dim))


class WeightNorm:
    """The hook that recomputes the weight before each call."""

    def __init__(self, name: str, dim: int | None) -> None:
        self.name, self.dim = name, dim

    def compute_weight(self, module: Any) -> Tensor:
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


def output_axis(module: Any, dim: int | None) -> int:
    return int(getattr(module, "transposed", False)) if dim is None else dim


def as_matrix(weight: Tensor, dim: int) -> Tensor:
    return weight.movedim(dim, 0).reshape(weight.shape[dim], -1)


def random_unit_vectors(matrix: Tensor, eps: float) -> list[Any]:
    return [normalize(matrix.new_empty(n).normal_(), dim=0, eps=eps) for n in matrix.shape]


def power_iteration(matrix: Tensor, u: Tensor, v: Tensor, count: int, eps: float) -> None:
    """Update the estimates `v` and then `u` of the leading singular vectors, in place."""
    with torch.no_grad():
        for _ in range(count):
            v.copy_(normalize(u @ matrix, dim=0, eps=eps))
            u.copy_(normalize(matrix @ v, dim=0, eps=eps))


def singular_value(matrix: Tensor, u: Tensor, v: Tensor) -> Tensor:
    """Clones the vectors, which a second call may update before this one's backward pass."""
    return u.clone() @ (matrix @ v.clone())


def check_iterations(count: int) -> None:
    if count < 1:
        raise ValueError(f"spectral_norm needs n_power_iterations >= 1, but got {count}.")


class SpectralNorm:
    """The hook that recomputes the weight before each call."""

    def __init__(self, name: str, n_power_iterations: int, dim: int, eps: float) -> None:
        check_iterations(n_power_iterations)
        self.name, self.n_power_iterations, self.dim, self.eps = name, n_power_iterations, dim, eps

    def compute_weight(self, module: Any, do_power_iteration: bool = False) -> Any:
        weight, u, v = (getattr(module, f"{self.name}_{part}") for part in ("orig", "u", "v"))
        matrix = as_matrix(weight, self.dim)
        if do_power_iteration:
            power_iteration(matrix, u, v, self.n_power_iterations, self.eps)
        return weight / singular_value(matrix, u, v)

    def __call__(self, module: Any, inputs: Any) -> None:
        setattr(module, self.name, self.compute_weight(module, module.training))

    def note_version(self, module: Any, state: Any, prefix: str, metadata: Any) -> None:
        """Without it, PyTorch takes a state dict for one of its oldest layout."""
        metadata.setdefault("spectral_norm", {})[f"{self.name}.version"] = 1


def spectral_norm(
    module: M,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
) -> M:
    """The keys become "weight_orig", "weight_u" and "weight_v"."""
    layer: Any = module
    hook = SpectralNorm(name, n_power_iterations, output_axis(module, dim), eps)
    weight = take_parameter(layer, name)
    layer.register_parameter(f"{name}_orig", weight)
    u, v = random_unit_vectors(as_matrix(weight, hook.dim), eps)
    layer.register_buffer(f"{name}_u", u)
    layer.register_buffer(f"{name}_v", v)
    setattr(layer, name, weight.data)
    layer.register_forward_pre_hook(hook)
    layer.register_state_dict_post_hook(hook.note_version)
    return module


def remove_spectral_norm(module: M, name: str = "weight") -> M:
    layer: Any = module
    hook = restore_parameter(layer, name, SpectralNorm, ("orig", "u", "v"))
    for number, each in list(layer._state_dict_hooks.items()):
        if each == hook.note_version:
            del layer._state_dict_hooks[number]
    return module
