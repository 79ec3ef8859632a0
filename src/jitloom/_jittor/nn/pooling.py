"""Pooling layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, TypeAlias

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.dtypes import INT32
from jitloom._engine.ops import pooling
from jitloom._engine.ops.checks import PerAxis, check_choice, per_axis
from jitloom._engine.ops.convolution import sliding
from jitloom._jittor.arguments import ints
from jitloom._jittor.nn.module import Module
from jitloom._jittor.var import Var, record, record_all

OutputSize: TypeAlias = int | Sequence[int | None]


class _Pool(Module):
    _rank: ClassVar[int] = 2

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis | None = None,
        return_indices: bool | None = None,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        op: str = "maximum",
    ) -> None:
        who, steps = type(self).__name__, stride or kernel_size
        check_choice(who, "op", op, ("maximum", "minimum", "mean"))
        if return_indices and op == "mean":
            raise ValueError(f"{who} cannot return indices for op='mean'.")
        self.kernel_size = per_axis(who, "kernel_size", kernel_size, self._rank)
        self.stride, self.padding, self.dilation = sliding(
            who, self._rank, steps, padding, 1 if dilation is None else dilation
        )
        self.return_indices = bool(return_indices)
        self.ceil_mode = bool(ceil_mode)
        self.count_include_pad = bool(count_include_pad)
        self.op = op

    def execute(self, x: Var) -> Any:
        window = {
            "kernel": self.kernel_size,
            "sliding": sliding("Pool", self._rank, self.stride, self.padding, self.dilation),
            "ceil_mode": self.ceil_mode,
        }
        if self.op == "mean":
            return record(pooling.average_pool, x, **window, count_padding=self.count_include_pad)
        if self.return_indices:
            op = pooling.extreme_pool_with_positions
            return record_all(op, x, op=self.op, **window, dtype=INT32)
        return record_all(pooling.extreme_pool, x, op=self.op, **window)[0]


class Pool(_Pool):
    """The "maximum", "minimum" or "mean" of each window over the last two axes.

    With `return_indices` it also gives each winner's position, row-major over those axes.
    """


class Pool3d(_Pool):
    """`Pool` over the last three axes."""

    _rank = 3


class _MaxPool(_Pool):
    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis | None = None,
        return_indices: bool | None = None,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(kernel_size, stride, padding, dilation, return_indices, ceil_mode)


class MaxPool1d(_MaxPool):
    """The maximum of each window over the last axis."""

    _rank = 1


class MaxPool2d(_MaxPool):
    """The maximum of each window over the last two axes."""


class MaxPool3d(_MaxPool):
    """The maximum of each window over the last three axes."""

    _rank = 3


class _AvgPool(_Pool):
    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__(
            kernel_size, stride, padding, 1, None, ceil_mode, count_include_pad, "mean"
        )


class AvgPool1d(_AvgPool):
    """The mean of each window over the last axis."""

    _rank = 1


class AvgPool2d(_AvgPool):
    """The mean of each window over the last two axes."""


class AvgPool3d(_AvgPool):
    """The mean of each window over the last three axes."""

    _rank = 3


def pool(
    x: Var, kernel_size: PerAxis, op: str, padding: PerAxis = 0, stride: PerAxis | None = None
) -> Any:
    """`Pool` as a function."""
    return Pool(kernel_size, stride, padding, op=op).execute(x)


def pool3d(
    x: Var, kernel_size: PerAxis, op: str, padding: PerAxis = 0, stride: PerAxis | None = None
) -> Any:
    """`Pool3d` as a function."""
    return Pool3d(kernel_size, stride, padding, op=op).execute(x)


def max_pool2d(
    x: Var,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis | None = None,
    return_indices: bool | None = None,
    ceil_mode: bool = False,
) -> Any:
    """`MaxPool2d` as a function."""
    return MaxPool2d(kernel_size, stride, padding, dilation, return_indices, ceil_mode).execute(x)


def max_pool3d(
    x: Var,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis | None = None,
    return_indices: bool | None = None,
    ceil_mode: bool = False,
) -> Any:
    """`MaxPool3d` as a function."""
    return MaxPool3d(kernel_size, stride, padding, dilation, return_indices, ceil_mode).execute(x)


def avg_pool2d(
    x: Var,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Any:
    """`AvgPool2d` as a function."""
    return AvgPool2d(kernel_size, stride, padding, ceil_mode, count_include_pad).execute(x)


class _AdaptivePool(Module):
    _rank: ClassVar[int] = 2

    def __init__(self, output_size: OutputSize) -> None:
        who = type(self).__name__
        sizes = output_size if isinstance(output_size, Sequence) else (output_size,) * self._rank
        if len(sizes) != self._rank:
            raise ShapeError(f"{who} needs one size or {self._rank}, but got {output_size}.")
        self.output_size = tuple(None if n is None else ints(who, n)[0] for n in sizes)


class _AdaptiveAvgPool(_AdaptivePool):
    def execute(self, x: Var) -> Var:
        return record(pooling.adaptive_average_pool, x, shape=self.output_size, fixed=True)


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """`AdaptiveAvgPool2d` over the last axis."""

    _rank = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """Averages the last two axes down to `output_size`, where None keeps an extent.

    The windows are of one size, and extent // output apart. Where the sizes do not divide, they
    are Jittor's and not PyTorch's.
    """


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    """`AdaptiveAvgPool2d` over the last three axes."""

    _rank = 3


class _AdaptiveMaxPool(_AdaptivePool):
    def __init__(self, output_size: OutputSize, return_indices: bool = False) -> None:
        super().__init__(output_size)
        self.return_indices = return_indices

    def execute(self, x: Var) -> Any:
        op = pooling.adaptive_max_pool
        found = record_all(op, x, shape=self.output_size, fixed=True, dtype=INT32)
        return found if self.return_indices else found[0]


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    """The maximum of each window of `AdaptiveAvgPool2d`."""


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    """The maximum of each window of `AdaptiveAvgPool3d`."""

    _rank = 3


class _MaxUnpool(Module):
    _rank: ClassVar[int] = 2

    def __init__(self, kernel_size: PerAxis, stride: PerAxis | None = None) -> None:
        who = type(self).__name__
        self.kernel_size = per_axis(who, "kernel_size", kernel_size, self._rank)
        self.stride = per_axis(who, "stride", stride or kernel_size, self._rank)

    def execute(self, x: Var, id: Var, output_size: Sequence[int] | None = None) -> Var:
        if output_size is None:
            pooled = zip(x.shape[-self._rank :], self.stride, strict=False)
            output_size = [extent * step for extent, step in pooled]
        shape = ints(type(self).__name__, output_size)[-self._rank :]
        op = "set" if self.stride == self.kernel_size else "add"
        return record(pooling.unpool, x, id, shape=shape, op=op)


class MaxUnpool2d(_MaxUnpool):
    """Puts the maxima of `MaxPool2d` back at their indices, among zeros. Repeated ones add up."""


class MaxUnpool3d(_MaxUnpool):
    """Puts the maxima of `MaxPool3d` back at their indices, among zeros."""

    _rank = 3
