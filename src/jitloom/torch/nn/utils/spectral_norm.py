"""A weight divided by its greatest singular value, which power iteration estimates."""

from __future__ import annotations

from typing import Any, TypeVar

from jitloom import torch
from jitloom.torch._tensor import Tensor
from jitloom.torch.nn.functional import normalize
from jitloom.torch.nn.utils.weight_norm import restore_parameter, take_parameter

__all__ = ["SpectralNorm", "remove_spectral_norm", "spectral_norm"]

M = TypeVar("M")


def output_axis(module: Any, dim: int | None) -> int:
    return int(getattr(module, "transposed", False)) if dim is None else dim


def as_matrix(weight: Tensor, dim: int) -> Any:
    return weight.movedim(dim, 0).reshape(weight.shape[dim], -1)


def random_unit_vectors(matrix: Tensor, eps: float) -> list[Any]:
    return [normalize(matrix.new_empty(n).normal_(), dim=0, eps=eps) for n in matrix.shape]


def power_iteration(matrix: Tensor, u: Tensor, v: Tensor, count: int, eps: float) -> None:
    """Turn `v` and then `u` toward the greatest singular vectors, in place."""
    with torch.no_grad():
        for _ in range(count):
            v.copy_(normalize(u @ matrix, dim=0, eps=eps))
            u.copy_(normalize(matrix @ v, dim=0, eps=eps))


def singular_value(matrix: Tensor, u: Tensor, v: Tensor) -> Any:
    """Of copies of the vectors, which a second call may turn before this one's backward pass."""
    return u.clone() @ (matrix @ v.clone())


def check_iterations(count: int) -> None:
    if count < 1:
        raise ValueError(f"spectral_norm needs n_power_iterations >= 1, but got {count}.")


class SpectralNorm:
    """The hook that makes the weight anew before each call."""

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
    for part, vector in zip(
        "uv", random_unit_vectors(as_matrix(weight, hook.dim), eps), strict=True
    ):
        layer.register_buffer(f"{name}_{part}", vector)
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
