"""Convolution layers."""

from __future__ import annotations

import math
from functools import partial
from numbers import Integral
from typing import Any, ClassVar

from jitloom._engine.errors import ShapeError
from jitloom._engine.ops.checks import PerAxis, as_int, per_axis
from jitloom._engine.ops.convolution import convolution, sliding, transposed_convolution
from jitloom._engine.purity import pure
from jitloom._jittor import init
from jitloom._jittor.nn.dense import initial_bias
from jitloom._jittor.nn.module import Module
from jitloom._jittor.scopes import make_var, var_scope
from jitloom._jittor.var import Var, record


@pure
def _convolve(rank: int, x: Var, weight: Var, bias: Var | None, *settings: Any) -> Var:
    who, (stride, padding, dilation, groups) = f"conv{rank}d", settings
    window, groups = sliding(who, rank, stride, padding, dilation), as_int(who, "groups", groups)
    return record(convolution, x, weight, bias, sliding=window, groups=groups)


@pure
def _transposed(rank: int, x: Var, weight: Var, bias: Any, *settings: Any) -> Var:
    who, (stride, padding, output_padding, groups, dilation) = f"conv_transpose{rank}d", settings
    window, groups = sliding(who, rank, stride, padding, dilation), as_int(who, "groups", groups)
    extra = per_axis(who, "output_padding", output_padding, rank)
    op, operands = transposed_convolution, (x, weight, None if bias is False else bias)
    return record(op, *operands, sliding=window, groups=groups, output_padding=extra)


def conv1d(
    x: Var,
    weight: Var,
    bias: Var | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Var:
    """`x` is [batch, channels, length], and `weight` [filters, channels / groups, *kernel]."""
    return _convolve(1, x, weight, bias, stride, padding, dilation, groups)


def conv2d(
    x: Var,
    weight: Var,
    bias: Var | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Var:
    """`x` is [batch, channels, h, w], and `weight` [filters, channels / groups, *kernel]."""
    return _convolve(2, x, weight, bias, stride, padding, dilation, groups)


def conv3d(
    x: Var,
    weight: Var,
    bias: Var | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Var:
    """`x` is [batch, channels, d, h, w], and `weight` [filters, channels / groups, *kernel]."""
    return _convolve(3, x, weight, bias, stride, padding, dilation, groups)


def conv_transpose1d(
    input: Var,
    weight: Var,
    bias: Var | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Var:
    """The adjoint of `conv1d`. `weight` is [channels, filters / groups, *kernel]."""
    return _transposed(1, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose2d(
    input: Var,
    weight: Var,
    bias: Var | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Var:
    """The adjoint of `conv2d`. `weight` is [channels, filters / groups, *kernel]."""
    return _transposed(2, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose3d(
    input: Var,
    weight: Var,
    bias: Var | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Var:
    """The adjoint of `conv3d`. `weight` is [channels, filters / groups, *kernel]."""
    return _transposed(3, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv(x: Var, *args: Any, **keywords: Any) -> Var:
    """`conv2d`, or Jittor 1.1's form, which takes sizes and gets its weight from `make_var`:

    conv(x, in_planes, out_planes, kernel_size, padding, stride=1, init_method=None)
    """
    takes_sizes = isinstance(args[0], Integral) if args else "in_planes" in keywords
    return (_conv_of_sizes if takes_sizes else conv2d)(x, *args, **keywords)


def _conv_of_sizes(
    x: Var,
    in_planes: int,
    out_planes: int,
    kernel_size: PerAxis,
    padding: PerAxis,
    stride: PerAxis = 1,
    init_method: Any = None,
) -> Var:
    shape = [out_planes, in_planes, *per_axis("conv", "kernel_size", kernel_size, 2)]
    if init_method is None:
        init_method = partial(init.relu_invariant_gauss, mode="fan_out")
    with var_scope("conv"):
        weight = make_var(shape, init=init_method)
    return conv2d(x, weight, None, stride, padding)


def get_init_var_rand(shape: Any, dtype: Any) -> Var:
    """Standard normal values, as an `init` for `make_var`."""
    return init.gauss(shape, dtype)


class _ConvBase(Module):
    _rank: ClassVar[int] = 2

    def _set_window(
        self, channels: tuple[int, int], groups: int, kernel_size: PerAxis, *window: PerAxis
    ) -> None:
        who = type(self).__name__
        if groups < 1 or any(count < 0 or count % groups for count in channels):
            raise ShapeError(
                f"{who} cannot split {channels[0]} input and {channels[1]} output channels "
                f"into {groups} groups."
            )
        self.in_channels, self.out_channels = channels
        self.kernel_size = per_axis(who, "kernel_size", kernel_size, self._rank)
        self.stride, self.padding, self.dilation = checked = sliding(who, self._rank, *window)
        checked.check(who, self.kernel_size)
        self.groups = groups

    def _make_parameters(self, first: int, second: int, bias: bool) -> None:
        self.weight = init.invariant_uniform((first, second // self.groups, *self.kernel_size))
        fan_in = math.prod(self.weight.shape[1:])
        self.bias = initial_bias(self.out_channels, fan_in) if bias else None


class _ConvNd(_ConvBase):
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
        channels = in_channels, out_channels
        self._set_window(channels, groups, kernel_size, stride, padding, dilation)
        self._make_parameters(out_channels, in_channels, bias)

    def execute(self, x: Var) -> Var:
        window = self.stride, self.padding, self.dilation, self.groups
        return _convolve(self._rank, x, self.weight, self.bias, *window)


class Conv1d(_ConvNd):
    """A convolution over [batch, in_channels, length]."""

    _rank = 1


class Conv(_ConvNd):
    """A convolution over [batch, in_channels, height, width]."""


class Conv3d(_ConvNd):
    """A convolution over [batch, in_channels, depth, height, width]."""

    _rank = 3


class _ConvTransposeNd(_ConvBase):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        output_padding: PerAxis = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: PerAxis = 1,
    ) -> None:
        who, channels = type(self).__name__, (in_channels, out_channels)
        self._set_window(channels, groups, kernel_size, stride, padding, dilation)
        self.output_padding = per_axis(who, "output_padding", output_padding, self._rank)
        self._make_parameters(in_channels, out_channels, bias)

    def execute(self, x: Var) -> Var:
        window = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        return _transposed(self._rank, x, self.weight, self.bias, *window)


class ConvTranspose1d(_ConvTransposeNd):
    """The adjoint of `Conv1d`."""

    _rank = 1


class ConvTranspose(_ConvTransposeNd):
    """The adjoint of `Conv`."""


class ConvTranspose3d(_ConvTransposeNd):
    """The adjoint of `Conv3d`."""

    _rank = 3


class DepthwiseConv(Module):
    """Convolves each channel by itself, with the [filters, 1, *kernel] weight of the call."""

    def __init__(self, stride: PerAxis = 1, padding: PerAxis = 0, dilation: PerAxis = 1) -> None:
        self.stride, self.padding, self.dilation = stride, padding, dilation

    def execute(self, x: Var, weight: Var) -> Var:
        channels = x.shape[1] if x.ndim > 1 else 1
        return conv2d(x, weight, None, self.stride, self.padding, self.dilation, channels)
