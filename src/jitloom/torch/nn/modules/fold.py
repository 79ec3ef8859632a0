"""Layers that cut an image into patches, and add patches up into one."""

from __future__ import annotations

from typing import Any

from jitloom._engine.ops.checks import PerAxis
from jitloom.torch._tensor import Tensor
from jitloom.torch.nn import functional
from jitloom.torch.nn.modules._layer import Layer

__all__ = ["Fold", "Unfold"]


class Unfold(Layer):
    _repr_format = (
        "kernel_size={kernel_size}, dilation={dilation}, padding={padding}, stride={stride}"
    )

    def __init__(
        self, kernel_size: PerAxis, dilation: PerAxis = 1, padding: PerAxis = 0, stride: PerAxis = 1
    ) -> None:
        super().__init__()
        self.kernel_size, self.dilation, self.padding = kernel_size, dilation, padding
        self.stride = stride

    def forward(self, input: Tensor) -> Any:
        return functional.unfold(input, self.kernel_size, self.dilation, self.padding, self.stride)


class Fold(Layer):
    _repr_format = "output_size={output_size}, " + Unfold._repr_format

    def __init__(
        self,
        output_size: PerAxis,
        kernel_size: PerAxis,
        dilation: PerAxis = 1,
        padding: PerAxis = 0,
        stride: PerAxis = 1,
    ) -> None:
        super().__init__()
        self.output_size, self.kernel_size, self.dilation = output_size, kernel_size, dilation
        self.padding, self.stride = padding, stride

    def forward(self, input: Tensor) -> Any:
        window = self.kernel_size, self.dilation, self.padding, self.stride
        return functional.fold(input, self.output_size, *window)
