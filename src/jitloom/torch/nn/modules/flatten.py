"""Layers that merge and split axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jitloom.torch._tensor import Tensor
from jitloom.torch.nn.modules._layer import Layer

__all__ = ["Flatten", "Unflatten"]


class Flatten(Layer):
    _repr_format = "start_dim={start_dim}, end_dim={end_dim}"

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__()
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: Tensor) -> Any:
        return input.flatten(self.start_dim, self.end_dim)


class Unflatten(Layer):
    _repr_format = "dim={dim}, unflattened_size={unflattened_size}"

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        super().__init__()
        self.dim, self.unflattened_size = dim, unflattened_size

    def forward(self, input: Tensor) -> Any:
        return input.unflatten(self.dim, self.unflattened_size)
