"""Fully connected layers."""

from __future__ import annotations

import math
from typing import Any

from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.nn import functional, init
from jitloom.torch.nn.modules.lazy import LazyModuleMixin
from jitloom.torch.nn.modules.module import Module
from jitloom.torch.nn.modules.utils import empty_parameter

__all__ = ["Bilinear", "Identity", "LazyLinear", "Linear"]


def reset_by_fan_in(layer: Module, fan_in: int) -> None:
    bound = 1 / math.sqrt(fan_in) if fan_in else 0
    for parameter in layer.weight, layer.bias:
        if parameter is not None:
            init.uniform_(parameter, -bound, bound)


class Identity(Module):
    """Takes any arguments, so that it can stand in for any layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, input: Tensor) -> Tensor:
        return input


class Linear(Module):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.weight = empty_parameter((out_features, in_features), device, dtype)
        self.register_parameter("bias", empty_parameter((out_features,), device, dtype, bias))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_by_fan_in(self, self.in_features)

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}"


class NonDynamicallyQuantizableLinear(Linear):
    """The class of an attention layer's `out_proj`, which pickled models name."""


class LazyLinear(LazyModuleMixin, Linear):
    """Takes `in_features` from its first input."""

    cls_to_become = Linear

    def __init__(
        self, out_features: int, bias: bool = True, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__(0, out_features, bias, device, dtype)
        self._defer()

    def initialize_parameters(self, input: Tensor) -> None:
        self.in_features = input.shape[-1]
        self._materialize((self.out_features,), weight=(self.out_features, self.in_features))


class Bilinear(Module):
    def __init__(
        self,
        in1_features: int,
        in2_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.in1_features, self.in2_features = in1_features, in2_features
        self.out_features = out_features
        self.weight = empty_parameter((out_features, in1_features, in2_features), device, dtype)
        self.register_parameter("bias", empty_parameter((out_features,), device, dtype, bias))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_by_fan_in(self, self.in1_features)

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        return functional.bilinear(input1, input2, self.weight, self.bias)

    def extra_repr(self) -> str:
        inputs = f"in1_features={self.in1_features}, in2_features={self.in2_features}"
        return f"{inputs}, out_features={self.out_features}, bias={self.bias is not None}"
