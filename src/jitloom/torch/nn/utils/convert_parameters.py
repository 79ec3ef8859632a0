"""A model's parameters as one vector."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from jitloom import torch
from jitloom.torch._tensor import Tensor

__all__ = ["parameters_to_vector", "vector_to_parameters"]


def parameters_to_vector(parameters: Iterable[Tensor]) -> Any:
    return torch.cat([parameter.reshape(-1) for parameter in parameters])


def vector_to_parameters(vec: Tensor, parameters: Iterable[Tensor]) -> None:
    """Each takes a copy: as a view of `vec`, its every update would be a write into the whole."""
    targets = list(parameters)
    parts = vec.detach().split([parameter.numel() for parameter in targets])
    for parameter, part in zip(targets, parts, strict=True):
        parameter.data = part.reshape(parameter.shape).clone()
