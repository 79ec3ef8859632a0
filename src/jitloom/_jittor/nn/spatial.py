"""Padding images, cutting them into patches, resizing them and sampling them at given points."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from jitloom._engine.errors import ShapeError
from jitloom._engine.ops import convolution, manipulation, pooling, vision
from jitloom._engine.ops.checks import PerAxis, check_choice, per_axis
from jitloom._engine.ops.convolution import sliding
from jitloom._jittor.arguments import ints
from jitloom._jittor.nn.module import Module
from jitloom._jittor.var import Var, record


def pad(x: Var, padding: Sequence[int], mode: str = "constant", value: float = 0) -> Var:
    """`padding` is (left, right, top, bottom, ...), from the last axis back. Negatives crop.

    The modes are "constant", which fills with `value`, "replicate", "reflect" and "circular".
    """
    check_choice("pad", "mode", mode, manipulation.PAD_MODES)
    widths = manipulation.pad_widths(ints("pad", padding))
    fill = None if value is None or (not isinstance(value, Var) and value == 0) else value
    if fill is not None and mode != "constant":
        raise ValueError(f"pad got value={value}, which mode {mode!r} has no use for.")
    return record(manipulation.pad, x, fill, widths=widths, mode=mode)


class _Pad2d(Module):
    _mode = "constant"
    value: float = 0

    def __init__(self, padding: PerAxis) -> None:
        self.padding = per_axis(type(self).__name__, "padding", padding, 4)

    def execute(self, x: Var) -> Var:
        return pad(x, self.padding, self._mode, self.value)


class ZeroPad2d(_Pad2d):
    """Zeros around the last two axes: one width, or (left, right, top, bottom)."""


class ConstantPad2d(_Pad2d):
    """As `ZeroPad2d`, with `value`."""

    def __init__(self, padding: PerAxis, value: float) -> None:
        super().__init__(padding)
        self.value = value


class ReflectionPad2d(_Pad2d):
    """As `ZeroPad2d`, mirroring about the edge."""

    _mode = "reflect"


class ReplicationPad2d(_Pad2d):
    """As `ZeroPad2d`, repeating the edge."""

    _mode = "replicate"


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


Factors: TypeAlias = float | Sequence[float]

_KERNELS = {
    "nearest": "nearest",
    **dict.fromkeys(("linear", "bilinear", "trilinear"), "linear"),
    "bicubic": "cubic",
}
_RESIZE_MODES = (*_KERNELS, "area")


def _spatial_rank(x: Var) -> int:
    if x.ndim < 3:
        raise ShapeError(f"resize expects [batch, channels, *space], but got shape {x.shape}.")
    return x.ndim - 2


def resize(
    img: Var | None = None,
    size: PerAxis = (),
    mode: str = "nearest",
    align_corners: bool | None = False,
    tf_mode: bool = False,
    *,
    x: Var | None = None,
) -> Var:
    """[batch, channels, *space] resized to `size`. `x` is Jittor 1.1's name for `img`.

    The modes are "nearest", "bilinear" (also "linear" and "trilinear"), "bicubic" and "area".
    `align_corners` lines up the centres of the corner pixels, and `tf_mode` the first pixels.
    """
    image = img if x is None else x
    if image is None or (img is not None and x is not None):
        raise TypeError("resize needs exactly one image.")
    check_choice("resize", "mode", mode, _RESIZE_MODES)
    shape = per_axis("resize", "size", size, _spatial_rank(image))
    if mode == "area":
        if align_corners or tf_mode:
            raise ValueError("resize in mode 'area' takes neither align_corners nor tf_mode.")
        return record(pooling.adaptive_average_pool, image, shape=shape)
    align = "corners" if align_corners else "starts" if tf_mode or mode == "nearest" else "edges"
    return record(vision.resize, image, shape=shape, mode=_KERNELS[mode], align=align)


def interpolate(
    X: Var,  # noqa: N803 - Jittor's name
    size: PerAxis | None = None,
    scale_factor: Factors | None = None,
    mode: str = "bilinear",
    align_corners: bool | None = False,
    tf_mode: bool = False,
) -> Var:
    """`resize` to `size`, or by `scale_factor`, rounding down. It is bilinear by default."""
    if scale_factor is not None and size is None:
        rank = _spatial_rank(X)
        factors = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * rank
        if len(factors) != rank:
            raise ShapeError(f"interpolate got scale_factor={scale_factor} for shape {X.shape}.")
        size = [int(n * factor) for n, factor in zip(X.shape[2:], factors, strict=True)]
    elif scale_factor is not None or size is None:
        raise ValueError("interpolate needs either size or scale_factor, and not both.")
    return resize(X, size, mode, align_corners, tf_mode)


def grid_sample(
    input: Var,
    grid: Var,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
) -> Var:
    """`input` at the points of `grid`, [batch, rows, columns, 2], whose (x, y) are in [-1, 1].

    Volumes take [batch, depth, rows, columns, 3]. Outside it reads "zeros", the "border" or a
    "reflection".
    """
    check_choice("grid_sample", "mode", mode, ("bilinear", "nearest", "bicubic"))
    check_choice("grid_sample", "padding_mode", padding_mode, ("zeros", "border", "reflection"))
    how = {"mode": _KERNELS[mode], "padding": padding_mode, "align_corners": bool(align_corners)}
    return record(vision.grid_sample, input, grid, **how)


def affine_grid(theta: Var, size: Sequence[int], align_corners: bool = False) -> Var:
    """The grid for `grid_sample` that applies the matrices `theta` to an image of shape `size`."""
    shape = ints("affine_grid", size)
    return record(vision.affine_grid, theta, shape=shape, align_corners=bool(align_corners))


class Resize(Module):
    """`resize` as a layer."""

    def __init__(self, size: PerAxis, mode: str = "nearest", align_corners: bool = False) -> None:
        check_choice("Resize", "mode", mode, _RESIZE_MODES)
        self.size = size
        self.mode = mode
        self.align_corners = align_corners

    def execute(self, x: Var) -> Var:
        return resize(x, self.size, self.mode, self.align_corners)


class Upsample(Module):
    """`interpolate` as a layer. It takes the nearest pixel by default."""

    def __init__(
        self,
        scale_factor: Factors | None = None,
        mode: str = "nearest",
        align_corners: bool | None = False,
        *,
        size: PerAxis | None = None,
    ) -> None:
        check_choice("Upsample", "mode", mode, _RESIZE_MODES)
        if (scale_factor is None) == (size is None):
            raise ValueError("Upsample needs either scale_factor or size, and not both.")
        self.scale_factor = scale_factor
        self.mode = mode
        self.align_corners = align_corners
        self.size = size

    def execute(self, x: Var) -> Var:
        return interpolate(x, self.size, self.scale_factor, self.mode, self.align_corners)


class UpsamplingNearest2d(Upsample):
    """`Upsample` that takes the nearest pixel."""

    def __init__(self, scale_factor: Factors | None = None, *, size: PerAxis | None = None) -> None:
        super().__init__(scale_factor, "nearest", size=size)


class UpsamplingBilinear2d(Upsample):
    """Bilinear `Upsample`. As in Jittor, and unlike in PyTorch, it does not align the corners."""

    def __init__(self, scale_factor: Factors | None = None, *, size: PerAxis | None = None) -> None:
        super().__init__(scale_factor, "bilinear", size=size)
