"""Convolution layers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar

from jitloom._engine.ops.checks import PerAxis, check_choice, per_axis
from jitloom.torch._compat.absent import publish_module
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.nn import functional
from jitloom.torch.nn.functional._common import pad_widths, padding_sides
from jitloom.torch.nn.modules.lazy import LazyModuleMixin
from jitloom.torch.nn.modules.linear import reset_by_fan_in
from jitloom.torch.nn.modules.module import Module
from jitloom.torch.nn.modules.utils import empty_parameter, non_default_repr


class _ConvNd(Module):
    _rank: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: tuple[int, ...],
        stride: tuple[int, ...],
        padding: Any,
        dilation: tuple[int, ...],
        transposed: bool,
        output_padding: tuple[int, ...],
        groups: int,
        bias: bool,
        padding_mode: str,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        who = type(self).__name__
        modes = ("zeros",) if transposed else ("zeros", "reflect", "replicate", "circular")
        check_choice(who, "padding_mode", padding_mode, modes)
        if isinstance(padding, str):
            padding_sides(who, padding, kernel_size, stride, dilation)  # for its checks
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size, self.stride, self.dilation = kernel_size, stride, dilation
        self.padding, self.padding_mode = padding, padding_mode
        self.transposed, self.output_padding = transposed, output_padding
        self.weight = empty_parameter(self._weight_shape(), device, dtype)
        self.register_parameter("bias", empty_parameter((out_channels,), device, dtype, bias))
        self.reset_parameters()

    def _weight_shape(self) -> tuple[int, ...]:
        whole, split = self.out_channels, self.in_channels
        if self.transposed:
            whole, split = split, whole
        if self.groups < 1 or whole % self.groups or split % self.groups:
            raise ValueError(
                f"{type(self).__name__} cannot split {self.in_channels} and {self.out_channels} "
                f"channels into {self.groups} groups."
            )
        return whole, split // self.groups, *self.kernel_size

    def reset_parameters(self) -> None:
        reset_by_fan_in(self, math.prod(self.weight.shape[1:]))

    def extra_repr(self) -> str:
        zeros, ones = (0,) * len(self.stride), (1,) * len(self.stride)
        return (
            f"{self.in_channels}, {self.out_channels}, "
            f"kernel_size={self.kernel_size}, stride={self.stride}"
            + non_default_repr(self, padding=zeros, dilation=ones, output_padding=zeros, groups=1)
            + (", bias=False" if self.bias is None else "")
            + non_default_repr(self, padding_mode="zeros")
        )


def _window(layer: Any, *settings: Any) -> list[Any]:
    """Each setting as a tuple with an entry for each axis. A padding may also be a string."""
    names = "kernel_size", "stride", "padding", "dilation", "output_padding"
    who, pairs = type(layer).__name__, zip(names, settings, strict=True)
    return [x if isinstance(x, str) else per_axis(who, name, x, layer._rank) for name, x in pairs]


class _Conv(_ConvNd):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis | str = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        *window, extra = _window(self, kernel_size, stride, padding, dilation, 0)
        options: Any = *window, False, extra, groups, bias, padding_mode, device, dtype
        super().__init__(in_channels, out_channels, *options)

    def forward(self, input: Tensor) -> Any:
        return self._conv_forward(input, self.weight, self.bias)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        padding = self.padding
        if self.padding_mode != "zeros":
            widths = padding_sides(
                "A convolution", padding, self.kernel_size, self.stride, self.dilation
            )
            input, padding = functional.pad(input, pad_widths(widths), self.padding_mode), 0
        settings = self.stride, padding, self.dilation, self.groups
        return getattr(functional, f"conv{self._rank}d")(input, weight, bias, *settings)


class _ConvTransposeNd(_ConvNd):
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
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        *window, extra = _window(self, kernel_size, stride, padding, dilation, output_padding)
        options: Any = *window, True, extra, groups, bias, padding_mode, device, dtype
        super().__init__(in_channels, out_channels, *options)

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Any:
        extra = self._padding_for(input, output_size)
        settings = self.stride, self.padding, extra, self.groups, self.dilation
        convolve = getattr(functional, f"conv_transpose{self._rank}d")
        return convolve(input, self.weight, self.bias, *settings)

    def _padding_for(self, input: Tensor, output_size: Sequence[int] | None) -> Sequence[int]:
        """The output padding that gives `output_size`."""
        if output_size is None:
            return self.output_padding
        sides = self.kernel_size, self.stride, self.padding, self.dilation
        return [
            wanted - ((extent - 1) * stride + (taps - 1) * dilation + 1 - 2 * padding)
            for wanted, extent, taps, stride, padding, dilation in zip(
                output_size[-self._rank :], input.shape[-self._rank :], *sides, strict=True
            )
        ]


class _LazyConv(LazyModuleMixin):
    """Takes `in_channels` from its first input."""

    def __init__(self, out_channels: int, kernel_size: PerAxis, *args: Any, **kwargs: Any) -> None:
        super().__init__(0, out_channels, kernel_size, *args, **kwargs)
        self._defer()

    def initialize_parameters(self: Any, input: Tensor, *args: Any, **kwargs: Any) -> None:
        self.in_channels = input.shape[-self._rank - 1]
        self._materialize((self.out_channels,), weight=self._weight_shape())


class Conv1d(_Conv):
    _rank = 1


class Conv2d(_Conv):
    _rank = 2


class Conv3d(_Conv):
    _rank = 3


class ConvTranspose1d(_ConvTransposeNd):
    _rank = 1


class ConvTranspose2d(_ConvTransposeNd):
    _rank = 2


class ConvTranspose3d(_ConvTransposeNd):
    _rank = 3


class LazyConv1d(_LazyConv, Conv1d):
    cls_to_become = Conv1d


class LazyConv2d(_LazyConv, Conv2d):
    cls_to_become = Conv2d


class LazyConv3d(_LazyConv, Conv3d):
    cls_to_become = Conv3d


class LazyConvTranspose1d(_LazyConv, ConvTranspose1d):
    cls_to_become = ConvTranspose1d


class LazyConvTranspose2d(_LazyConv, ConvTranspose2d):
    cls_to_become = ConvTranspose2d


class LazyConvTranspose3d(_LazyConv, ConvTranspose3d):
    cls_to_become = ConvTranspose3d


publish_module(globals())
