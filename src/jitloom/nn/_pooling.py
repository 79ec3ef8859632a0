"""Pooling layers."""

from __future__ import annotations

from collections.abc import Sequence

from jitloom._engine.maths import pooling
from jitloom._var.recording import record, record_all
from jitloom._var.tensor import Var
from jitloom.nn._arguments import PerAxis, per_axis, sliding
from jitloom.nn._module import Module


class Pool(Module):
    """The "maximum", "minimum" or "mean" of each window over the last two axes."""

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
        if op not in ("maximum", "minimum", "mean"):
            raise ValueError(f"Pool got op={op!r}; use 'maximum', 'minimum' or 'mean'.")
        if return_indices:
            raise NotImplementedError("Pool does not support return_indices.")
        self.kernel_size = per_axis("Pool", "kernel_size", kernel_size, 2)
        steps = kernel_size if stride is None else stride
        self.stride, self.padding, self.dilation = sliding("Pool", 2, steps, padding, dilation or 1)
        self.ceil_mode = bool(ceil_mode)
        self.count_include_pad = bool(count_include_pad)
        self.op = op

    def execute(self, x: Var) -> Var:
        window = {
            "kernel": self.kernel_size,
            "sliding": sliding("Pool", 2, self.stride, self.padding, self.dilation),
            "ceil_mode": self.ceil_mode,
        }
        if self.op == "mean":
            return record(pooling.average_pool, x, **window, count_padding=self.count_include_pad)
        return record_all(pooling.extreme_pool, x, op=self.op, **window)[0]


def pool(
    x: Var, kernel_size: PerAxis, op: str, padding: PerAxis = 0, stride: PerAxis | None = None
) -> Var:
    """`Pool` as a function."""
    return Pool(kernel_size, stride, padding, op=op).execute(x)


class AdaptiveAvgPool2d(Module):
    """Averages the last two axes down to `output_size`, where None keeps an extent."""

    def __init__(self, output_size: int | Sequence[int | None]) -> None:
        sizes = tuple(output_size) if isinstance(output_size, Sequence) else (output_size,) * 2
        if len(sizes) != 2:
            raise ValueError(f"AdaptiveAvgPool2d needs one size or two, but got {output_size}.")
        self.output_size = sizes

    def execute(self, x: Var) -> Var:
        return record(pooling.adaptive_average_pool, x, shape=self.output_size)
