"""Limiting gradients, in place."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, TypeAlias

from jitloom import torch
from jitloom._engine.handles.records import STOPPED
from jitloom._engine.maths.optimizers import clip_by_norm
from jitloom.torch._recording import record_all
from jitloom.torch._tensor import Tensor

__all__ = [
    "clip_grad_norm", "clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_",
    "get_total_norm",
]  # fmt: skip

Tensors: TypeAlias = Tensor | Iterable[Tensor]


def _listed(tensors: Tensors) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _gradients(parameters: Tensors) -> list[Tensor]:
    return [grad for each in _listed(parameters) if (grad := each.grad) is not None]


def _clipped(tensors: list[Tensor], limit: Any, power: Any, must_be_finite: bool) -> list[Any]:
    """The joint norm, and then each tensor scaled so that the norm is at most `limit`."""
    if not float(power) > 0:
        raise ValueError(f"A norm of gradients needs norm_type > 0, but got {power}.")
    if not tensors:
        return [torch.tensor(0.0)]
    norm = {2.0: "euclidean", math.inf: "maximum"}.get(float(power), "power")
    with torch.no_grad():
        total, *scaled = record_all(clip_by_norm, float(limit), float(power), *tensors, norm=norm)
    if must_be_finite and not math.isfinite(total):
        raise RuntimeError(f"The gradients have a norm of {float(total)}, which is non-finite.")
    return [total, *scaled]


def get_total_norm(
    tensors: Tensors, norm_type: float = 2.0, error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Any:  # fmt: skip
    """The norm of all the tensors' elements together."""
    return _clipped(_listed(tensors), math.inf, norm_type, error_if_nonfinite)[0]


def clip_grad_norm_(
    parameters: Tensors, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Any:  # fmt: skip
    """Scale the gradients so that their joint norm is at most `max_norm`. Returns what it was."""
    grads = _gradients(parameters)
    total, *scaled = _clipped(grads, max_norm, norm_type, error_if_nonfinite)
    for grad, new in zip(grads, scaled, strict=True):
        grad._rebind(new._stored, STOPPED)
    return total


clip_grad_norm = clip_grad_norm_


def clip_grads_with_norm_(
    parameters: Tensors, max_norm: float, total_norm: Tensor, foreach: bool | None = None
) -> None:
    with torch.no_grad():
        scale = (max_norm / (total_norm + 1e-6)).clamp(max=1.0)
        for grad in _gradients(parameters):
            grad.mul_(scale)


def clip_grad_value_(parameters: Tensors, clip_value: float, foreach: bool | None = None) -> None:
    with torch.no_grad():
        for grad in _gradients(parameters):
            grad.clamp_(-float(clip_value), float(clip_value))
