"""Moving patches of an image to and from its channels."""

from __future__ import annotations

from jitloom._engine.ops import convolution
from jitloom._engine.ops.checks import PerAxis, per_axis
from jitloom._engine.ops.convolution import sliding
from jitloom._jittor.arguments import ints
from jitloom._jittor.var import Var, record
from jitloom.nn._module import Module


def unfold(
    X: Var,  # noqa: N803 - Jittor's name
    kernel_size: PerAxis,
    dilation: PerAxis = 1,
    padding: PerAxis = 0,
    stride: PerAxis = 1,
) -> Var:
    """Each window of [batch, channels, h, w] as a column of [batch, channels * taps, windows]."""
    kernel = per_axis("unfold", "kernel_size", kernel_size, 2)
    window = sliding("unfold", 2, stride, padding, dilation)
    return record(convolution.unfold, X, kernel=kernel, sliding=window)


def fold(
    X: Var,  # noqa: N803
    output_size: PerAxis,
    kernel_size: PerAxis,
    dilation: PerAxis = 1,
    padding: PerAxis = 0,
    stride: PerAxis = 1,
) -> Var:
    """Puts the columns of `unfold` back into an image, and adds them where they overlap."""
    shape = per_axis("fold", "output_size", output_size, 2)
    kernel = per_axis("fold", "kernel_size", kernel_size, 2)
    window = sliding("fold", 2, stride, padding, dilation)
    return record(convolution.fold, X, shape=shape, kernel=kernel, sliding=window)


class PixelShuffle(Module):
    """Trades a factor of `upscale_factor ** 2` in channels for height and width."""

    def __init__(self, upscale_factor: int) -> None:
        (self.upscale_factor,) = ints("PixelShuffle", upscale_factor)

    def execute(self, x: Var) -> Var:
        return record(convolution.pixel_shuffle, x, factor=self.upscale_factor)
