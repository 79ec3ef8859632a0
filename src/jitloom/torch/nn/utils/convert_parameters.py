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
    """Each becomes a view of its stretch of `vec`."""
    start = 0
    for parameter in parameters:
        parameter.data = vec.data[start : start + parameter.numel()].view_as(parameter)
        start += parameter.numel()
