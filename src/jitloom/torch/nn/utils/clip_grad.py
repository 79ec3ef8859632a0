"""Limiting gradients, in place."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import reduce
from typing import Any, TypeAlias

from jitloom import torch
from jitloom._engine.ops.optimizers import clip_by_norm, clip_given_norm, norm_for
from jitloom._engine.tensor.tape import STOPPED
from jitloom.torch._compat.absent import publish_module, unsupported
from jitloom.torch._tensor.recording import record_all
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.overrides import _is_intercepted

Tensors: TypeAlias = Tensor | Iterable[Tensor]


def _listed(tensors: Tensors) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _gradients(parameters: Tensors) -> list[Tensor]:
    return [grad for each in _listed(parameters) if (grad := each.grad) is not None]


def _real_parts(tensors: list[Tensor]) -> list[Tensor]:
    return [part for each in tensors for part in each._parts or (each,)]


def _clipped(
    tensors: list[Tensor], limit: float, norm_type: float, must_be_finite: bool
) -> tuple[Tensor, list[Tensor] | None]:
    """The joint norm, and the `_real_parts` scaled to a norm of at most `limit`, in one op.

    Where `__torch_function__` must see the ops, only the norm is computed.
    """
    power, scaled = float(norm_type), None
    if not power > 0:
        raise ValueError(f"A norm of gradients needs norm_type > 0, but got {norm_type}.")
    if not tensors:
        return torch.tensor(0.0), []
    parts = _real_parts(tensors)
    with torch.no_grad():
        if _is_intercepted(tensors):
            norm = torch.linalg.vector_norm
            total = norm(torch.stack([norm(each, power) for each in tensors]), power)
        elif power != 2 and len(parts) > len(tensors):  # only the 2-norm is also that of the parts
            raise unsupported(f"norm_type={norm_type} for complex gradients")
        else:
            operands = float(limit), power, *parts
            total, *scaled = record_all(clip_by_norm, *operands, norm=norm_for(power))
    if must_be_finite and not math.isfinite(total):
        raise RuntimeError(f"The gradients have a norm of {float(total)}, which is non-finite.")
    return total.to(reduce(torch.promote_types, {part.dtype for part in parts})), scaled


def _scale(grads: list[Tensor], limit: float, total: Tensor, scaled: Any = None) -> None:
    """`scaled` holds the new values of the `_real_parts`, if they are already recorded."""
    with torch.no_grad():
        if scaled is None and _is_intercepted(grads):
            factor = torch.clamp(float(limit) / (total + 1e-6), max=1.0)
            for grad in grads:
                grad.mul_(factor)
            return
        if scaled is None:
            scaled = record_all(clip_given_norm, float(limit), total, *_real_parts(grads))
    for part, new in zip(_real_parts(grads), scaled, strict=True):
        part._rebind(new._stored, STOPPED)


def get_total_norm(
    tensors: Tensors,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """The norm of all the tensors' elements together."""
    return _clipped(_listed(tensors), math.inf, norm_type, error_if_nonfinite)[0]


def clip_grad_norm_(
    parameters: Tensors,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients so that their joint norm is at most `max_norm`. Returns what it was."""
    grads = _gradients(parameters)
    total, scaled = _clipped(grads, max_norm, norm_type, error_if_nonfinite)
    _scale(grads, max_norm, total, scaled)
    return total


clip_grad_norm = clip_grad_norm_


def clip_grads_with_norm_(
    parameters: Tensors, max_norm: float, total_norm: Tensor, foreach: bool | None = None
) -> None:
    """As `clip_grad_norm_`, given the norm that `get_total_norm` has found."""
    if grads := _gradients(parameters):
        _scale(grads, max_norm, total_norm)


def clip_grad_value_(parameters: Tensors, clip_value: float, foreach: bool | None = None) -> None:
    with torch.no_grad():
        for grad in _gradients(parameters):
            grad.clamp_(-float(clip_value), float(clip_value))


publish_module(globals())
