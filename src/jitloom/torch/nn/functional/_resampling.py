"""Padding images, resizing them, and sampling them at given points."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any

from jitloom import torch
from jitloom._engine.ops import manipulation, pooling, vision
from jitloom._engine.ops.checks import PerAxis, check_choice, per_axis
from jitloom.torch._compat.absent import publish_module
from jitloom.torch._ops.autocast import CUDA_FP32, Cast, Policy
from jitloom.torch._ops.creation import check_fits
from jitloom.torch._tensor.memory_formats import in_format_of
from jitloom.torch._tensor.recording import ints, record
from jitloom.torch._tensor.tensor import Tensor

_KERNELS = {
    "nearest": "nearest",
    "nearest-exact": "closest",
    "area": "area",
    "linear": "linear",
    "bilinear": "linear",
    "trilinear": "linear",
    "bicubic": "cubic",
    "lanczos": "lanczos",
}
_RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "lanczos": 2, "trilinear": 3}


def _pad_cast(input: Any, pad: Any, mode: str = "constant", value: Any = None) -> Cast:
    return "float32" if mode == "replicate" or (mode == "reflect" and len(pad) < 6) else "off"


@Policy(cpu=_pad_cast)
def pad(
    input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    """`pad` has the widths before and after each axis, from the last backward. Negatives crop."""
    widths = manipulation.pad_widths(ints("pad", pad))
    if mode not in manipulation.PAD_MODES:
        raise NotImplementedError(f"pad got mode={mode!r}; use one of {manipulation.PAD_MODES}.")
    if value and mode != "constant":
        raise RuntimeError(f"pad in mode {mode!r} takes no value, but got {value}.")

    check_fits(value, input.dtype)

    def padded(x: Tensor, fill: float | None) -> Tensor:
        y = record(manipulation.pad, x, fill or None, widths=widths, mode=mode)
        keeps_format = mode == "constant" or (mode != "circular" and len(widths) == x.ndim - 2)
        return in_format_of(y, x) if keeps_format else y

    if input._parts is None:
        return padded(input, value)
    (real, imaginary), fill = input._parts, complex(value or 0)
    return Tensor._from_parts(padded(real, fill.real), padded(imaginary, fill.imag))


@lru_cache(maxsize=256)
def _spacing(factor: float, old: int, new: int) -> vision.Ratio:
    ratio = 1 / Fraction(factor).limit_denominator(1 << 24)
    return None if ratio * new == old else (ratio.numerator, ratio.denominator)


def _snaps_to_whole_factors(x: Tensor, size: Sequence[int]) -> bool:
    """Whether PyTorch takes the CPU kernel that ignores the factor of a kept or doubled extent."""
    if not x.is_cpu or x.ndim not in (4, 5):
        return False
    last = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
    is_small = x.ndim == 4 and sum(size) <= 128
    return is_small or (x.shape[1] > 3 and x.is_contiguous(memory_format=last))


def _interpolate_cast(
    input: Any, size: Any = None, scale_factor: Any = None, mode: str = "", *args: Any, **more: Any
) -> Cast:
    return "off" if mode == "area" else "float32"


@Policy(cuda=_interpolate_cast)
def interpolate(
    input: Tensor,
    size: PerAxis | None = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize [batch, channels, *space] to `size`, or by `scale_factor`, rounding down."""
    old = input.shape[2:]
    if mode not in _KERNELS or not old or len(old) != _RANKS.get(mode, len(old)):
        raise NotImplementedError(f"interpolate has no mode {mode!r} for {list(input.shape)}.")
    if align_corners is not None and mode not in _RANKS:
        raise ValueError(f"interpolate in mode {mode!r} does not take align_corners.")
    if antialias and _RANKS.get(mode) != 2:
        raise ValueError(f"interpolate in mode {mode!r} does not take antialias.")
    if mode == "lanczos" and (align_corners or not antialias):
        raise ValueError("interpolate in mode 'lanczos' needs antialias, and no align_corners.")
    if (size is None) == (scale_factor is None) or (size is not None and recompute_scale_factor):
        raise ValueError("interpolate needs either size or scale_factor, and not both.")
    ratios = None
    if size is None:
        factors = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * len(old)
        if len(factors) != len(old):
            raise ValueError(f"interpolate got scale_factor={factors} for {list(input.shape)}.")
        factors = [*map(float, factors)]
        are_whole = all(
            factor.is_integer() for factor in factors
        )  # then a dynamic size stays exact
        pairs = zip(old, factors, strict=True)
        size = [n * int(factor) if are_whole else math.floor(n * factor) for n, factor in pairs]
        if not (are_whole or recompute_scale_factor or align_corners) and min(size) > 0:
            ratios = tuple(map(_spacing, factors, old, size))
            if mode == "nearest" and any(ratios) and _snaps_to_whole_factors(input, size):
                sides = zip(ratios, old, size, strict=True)
                ratios = tuple([None if new in (n, 2 * n) else ratio for ratio, n, new in sides])
    shape = per_axis("interpolate", "size", size, len(old))
    if mode == "area":
        return in_format_of(record(pooling.adaptive_average_pool, input, shape=shape), input)
    align = "corners" if align_corners else "starts" if mode == "nearest" else "edges"
    resized = record(
        vision.resize,
        input,
        shape=shape,
        mode=_KERNELS[mode],
        align=align,
        ratios=ratios,
        antialias=bool(antialias),
        like_pytorch=True,
    )
    return in_format_of(resized, input)


upsample = interpolate


@CUDA_FP32
def upsample_nearest(input: Tensor, size: Any = None, scale_factor: Any = None) -> Tensor:
    return interpolate(input, size, scale_factor)


@CUDA_FP32
def upsample_bilinear(input: Tensor, size: Any = None, scale_factor: Any = None) -> Tensor:
    return interpolate(input, size, scale_factor, "bilinear", align_corners=True)


@Policy("float32", "promote")
def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """`input` at the points of `grid`, whose coordinates run from -1 to 1, last axis first."""
    check_choice("grid_sample", "mode", mode, ("bilinear", "nearest", "bicubic"))
    check_choice("grid_sample", "padding_mode", padding_mode, ("zeros", "border", "reflection"))
    return record(
        vision.grid_sample,
        input,
        grid,
        mode=_KERNELS[mode],
        padding=padding_mode,
        align_corners=bool(align_corners),
    )


def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    shape = ints("affine_grid", size)
    return record(vision.affine_grid, theta, shape=shape, align_corners=bool(align_corners))


publish_module(globals())
