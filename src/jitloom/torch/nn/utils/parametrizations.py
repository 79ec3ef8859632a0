"""Weight and spectral normalisation as parametrizations."""

from __future__ import annotations

from typing import Any

from jitloom.torch._compat.absent import publish_module
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.nn.functional import normalize
from jitloom.torch.nn.modules.module import Module
from jitloom.torch.nn.utils._weight_norms import (
    as_matrix,
    check_iterations,
    combined_weight,
    magnitude,
    output_axis,
    power_iteration,
    random_unit_vectors,
    singular_value,
)
from jitloom.torch.nn.utils.parametrize import register_parametrization

_FIRST_ITERATIONS = 15


class _WeightNorm(Module):
    def __init__(self, name: str, dim: int | None) -> None:
        super().__init__()
        self.name, self.dim = name, dim

    def forward(self, weight_g: Tensor, weight_v: Tensor) -> Tensor:
        return combined_weight(weight_g, weight_v, self.dim)

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return magnitude(weight, self.dim), weight

    def rename_old_keys(self, module: Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        for number, part in enumerate("gv"):
            if (old := f"{prefix}{self.name}_{part}") in state:
                state[f"{prefix}parametrizations.{self.name}.original{number}"] = state.pop(old)


def weight_norm(module: Module, name: str = "weight", dim: int | None = 0) -> Module:
    """The module also loads the keys that `nn.utils.weight_norm` gives."""
    step = _WeightNorm(name, dim)
    module.register_load_state_dict_pre_hook(step.rename_old_keys)
    return register_parametrization(module, name, step, unsafe=True)


class _SpectralNorm(Module):
    def __init__(self, weight: Tensor, n_power_iterations: int, dim: int, eps: float) -> None:
        super().__init__()
        check_iterations(n_power_iterations)
        self.n_power_iterations, self.dim, self.eps = n_power_iterations, dim, eps
        if weight.ndim > 1:
            matrix = as_matrix(weight.detach(), dim)
            for name, vector in zip(("_u", "_v"), random_unit_vectors(matrix, eps), strict=True):
                self.register_buffer(name, vector)
            power_iteration(matrix.T, self._v, self._u, _FIRST_ITERATIONS, eps)

    def forward(self, weight: Tensor) -> Tensor:
        if weight.ndim == 1:
            return normalize(weight, dim=0, eps=self.eps)
        matrix = as_matrix(weight, self.dim)
        if self.training:
            power_iteration(matrix.T, self._v, self._u, self.n_power_iterations, self.eps)
        return weight / singular_value(matrix, self._u, self._v)

    def right_inverse(self, value: Tensor) -> Tensor:
        return value


def spectral_norm(
    module: Module,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
) -> Module:
    step = _SpectralNorm(getattr(module, name), n_power_iterations, output_axis(module, dim), eps)
    return register_parametrization(module, name, step)


publish_module(globals())
