"""A layer that interleaves groups of channels."""

from __future__ import annotations

from typing import Any

from jitloom.torch._tensor import Tensor
from jitloom.torch.nn import functional
from jitloom.torch.nn.modules._layer import Layer

__all__ = ["ChannelShuffle"]


class ChannelShuffle(Layer):
    _repr_format = "groups={groups}"

    def __init__(self, groups: int) -> None:
        super().__init__()
        self.groups = groups

    def forward(self, input: Tensor) -> Any:
        return functional.channel_shuffle(input, self.groups)
