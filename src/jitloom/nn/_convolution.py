"""Convolution layers."""

from __future__ import annotations

import math

from jitloom import init
from jitloom._engine.errors import ShapeError
from jitloom._engine.maths.convolution import convolution
from jitloom._var.recording import record
from jitloom._var.tensor import Var
from jitloom.nn._arguments import PerAxis, per_axis, sliding
from jitloom.nn._linear import initial_bias
from jitloom.nn._module import Module


def conv2d(
    x: Var,
    weight: Var,
    bias: Var | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Var:
    """x is [batch, channels, height, width]; weight is [filters, channels / groups, *kernel]."""
    window = sliding("conv2d", 2, stride, padding, dilation)
    return record(convolution, x, weight, bias, sliding=window, groups=int(groups))


class Conv(Module):
    """A convolution over [batch, in_channels, height, width]."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ShapeError(
                f"Conv cannot split {in_channels} input and {out_channels} output channels "
                f"into {groups} groups."
            )
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.kernel_size = per_axis("Conv", "kernel_size", kernel_size, 2)
        self.stride, self.padding, self.dilation = sliding("Conv", 2, stride, padding, dilation)
        self.groups = groups
        self.weight = init.invariant_uniform(
            (out_channels, in_channels // groups, *self.kernel_size)
        )
        self.bias = initial_bias(out_channels, math.prod(self.weight.shape[1:])) if bias else None

    def execute(self, x: Var) -> Var:
        return conv2d(
            x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups
        )
