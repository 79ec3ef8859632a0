"""Padding layers."""

from __future__ import annotations

from typing import ClassVar

from jitloom._engine.ops.checks import PerAxis
from jitloom.torch._compat.absent import publish_module
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.nn import functional
from jitloom.torch.nn.modules.utils import Layer, _ntuple


class _PadNd(Layer):
    _repr_format = "{padding}"
    _rank: ClassVar[int]
    _mode: ClassVar[str]
    value: float = 0.0

    def __init__(self, padding: PerAxis) -> None:
        super().__init__()
        self.padding = _ntuple(2 * self._rank)(padding)

    def forward(self, input: Tensor) -> Tensor:
        return functional.pad(input, self.padding, self._mode, self.value)


class _ConstantPadNd(_PadNd):
    _repr_format, _mode = "padding={padding}, value={value}", "constant"

    def __init__(self, padding: PerAxis, value: float) -> None:
        super().__init__(padding)
        self.value = value


class ConstantPad1d(_ConstantPadNd):
    _rank = 1


class ConstantPad2d(_ConstantPadNd):
    _rank = 2


class ConstantPad3d(_ConstantPadNd):
    _rank = 3


class ZeroPad1d(_PadNd):
    _rank, _mode = 1, "constant"


class ZeroPad2d(_PadNd):
    _rank, _mode = 2, "constant"


class ZeroPad3d(_PadNd):
    _rank, _mode = 3, "constant"


class ReflectionPad1d(_PadNd):
    _rank, _mode = 1, "reflect"


class ReflectionPad2d(_PadNd):
    _rank, _mode = 2, "reflect"


class ReflectionPad3d(_PadNd):
    _rank, _mode = 3, "reflect"


class ReplicationPad1d(_PadNd):
    _rank, _mode = 1, "replicate"


class ReplicationPad2d(_PadNd):
    _rank, _mode = 2, "replicate"


class ReplicationPad3d(_PadNd):
    _rank, _mode = 3, "replicate"


class CircularPad1d(_PadNd):
    _rank, _mode = 1, "circular"


class CircularPad2d(_PadNd):
    _rank, _mode = 2, "circular"


class CircularPad3d(_PadNd):
    _rank, _mode = 3, "circular"


publish_module(globals())
