"""Pooling layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from jitloom._engine.ops.checks import PerAxis, per_axis
from jitloom.torch._compat.absent import publish_module
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.nn import functional
from jitloom.torch.nn.modules.utils import Layer


class _PoolNd(Layer):
    _repr_format = "kernel_size={kernel_size}, stride={stride}, padding={padding}"
    _rank: ClassVar[int]

    def _function(self, name: str) -> Any:
        return getattr(functional, f"{name}{self._rank}d")


class _MaxPoolNd(_PoolNd):
    _repr_format = _PoolNd._repr_format + ", dilation={dilation}, ceil_mode={ceil_mode}"

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride, self.padding = kernel_size, stride or kernel_size, padding
        self.dilation, self.return_indices, self.ceil_mode = dilation, return_indices, ceil_mode

    def forward(self, input: Tensor) -> Any:
        window = self.kernel_size, self.stride, self.padding, self.dilation
        return self._function("max_pool")(input, *window, self.ceil_mode, self.return_indices)


class _MaxUnpoolNd(_PoolNd):
    def __init__(
        self, kernel_size: PerAxis, stride: PerAxis | None = None, padding: PerAxis = 0
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride, self.padding = kernel_size, stride or kernel_size, padding

    def forward(self, input: Tensor, indices: Tensor, output_size: Any = None) -> Any:
        window = self.kernel_size, self.stride, self.padding
        return self._function("max_unpool")(input, indices, *window, output_size)


class _AvgPoolNd(_PoolNd):
    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride, self.padding = kernel_size, stride or kernel_size, padding
        self.ceil_mode, self.count_include_pad = ceil_mode, count_include_pad
        self.divisor_override = divisor_override

    def forward(self, input: Tensor) -> Any:
        window = self.kernel_size, self.stride, self.padding, self.ceil_mode
        divisor = self.count_include_pad, self.divisor_override
        return self._function("avg_pool")(input, *window, *divisor)


class _LPPoolNd(_PoolNd):
    _repr_format = (
        "norm_type={norm_type}, kernel_size={kernel_size}, stride={stride}, ceil_mode={ceil_mode}"
    )

    def __init__(
        self,
        norm_type: float,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__()
        self.norm_type, self.kernel_size, self.stride = norm_type, kernel_size, stride
        self.ceil_mode = ceil_mode

    def forward(self, input: Tensor) -> Any:
        window = self.kernel_size, self.stride, self.ceil_mode
        return self._function("lp_pool")(input, self.norm_type, *window)


class _AdaptiveMaxPoolNd(_PoolNd):
    _repr_format = "output_size={output_size}"

    def __init__(self, output_size: Any, return_indices: bool = False) -> None:
        super().__init__()
        self.output_size, self.return_indices = output_size, return_indices

    def forward(self, input: Tensor) -> Any:
        return self._function("adaptive_max_pool")(input, self.output_size, self.return_indices)


class _AdaptiveAvgPoolNd(_PoolNd):
    _repr_format = "output_size={output_size}"

    def __init__(self, output_size: Any) -> None:
        super().__init__()
        self.output_size = output_size

    def forward(self, input: Tensor) -> Any:
        return self._function("adaptive_avg_pool")(input, self.output_size)


class _FractionalMaxPoolNd(_PoolNd):
    _repr_format = ""

    def __init__(
        self,
        kernel_size: PerAxis,
        output_size: PerAxis | None = None,
        output_ratio: Any = None,
        return_indices: bool = False,
        _random_samples: Tensor | None = None,
    ) -> None:
        super().__init__()
        who, rank = type(self).__name__, self._rank
        if (output_size is None) == (output_ratio is None):
            raise ValueError(f"{who} needs either output_size or output_ratio, and not both.")
        if output_size is not None:
            output_size = per_axis(who, "output_size", output_size, rank)
        elif not isinstance(output_ratio, Sequence):
            output_ratio = (output_ratio,) * rank
        if not all(0 < ratio < 1 for ratio in output_ratio or ()):
            raise ValueError(f"{who} needs an output_ratio between 0 and 1, not {output_ratio}.")
        self.kernel_size = per_axis(who, "kernel_size", kernel_size, rank)
        self.output_size, self.output_ratio = output_size, output_ratio
        self.return_indices = return_indices
        self.register_buffer("_random_samples", _random_samples)

    def forward(self, input: Tensor) -> Any:
        sizes = self.kernel_size, self.output_size, self.output_ratio
        pool = self._function("fractional_max_pool")
        return pool(input, *sizes, self.return_indices, self._random_samples)


class MaxPool1d(_MaxPoolNd):
    _rank = 1


class MaxPool2d(_MaxPoolNd):
    _rank = 2


class MaxPool3d(_MaxPoolNd):
    _rank = 3


class MaxUnpool1d(_MaxUnpoolNd):
    _rank = 1


class MaxUnpool2d(_MaxUnpoolNd):
    _rank = 2


class MaxUnpool3d(_MaxUnpoolNd):
    _rank = 3


class AvgPool1d(_AvgPoolNd):
    _rank = 1


class AvgPool2d(_AvgPoolNd):
    _rank = 2


class AvgPool3d(_AvgPoolNd):
    _rank = 3


class LPPool1d(_LPPoolNd):
    _rank = 1


class LPPool2d(_LPPoolNd):
    _rank = 2


class LPPool3d(_LPPoolNd):
    _rank = 3


class AdaptiveMaxPool1d(_AdaptiveMaxPoolNd):
    _rank = 1


class AdaptiveMaxPool2d(_AdaptiveMaxPoolNd):
    _rank = 2


class AdaptiveMaxPool3d(_AdaptiveMaxPoolNd):
    _rank = 3


class AdaptiveAvgPool1d(_AdaptiveAvgPoolNd):
    _rank = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPoolNd):
    _rank = 2


class AdaptiveAvgPool3d(_AdaptiveAvgPoolNd):
    _rank = 3


class FractionalMaxPool2d(_FractionalMaxPoolNd):
    _rank = 2


class FractionalMaxPool3d(_FractionalMaxPoolNd):
    _rank = 3


publish_module(globals())
