"""Discrete Fourier transforms of any length, in n log n steps, and the STFT's framing.

A length is split into small factors (Cooley and Tukey), each of which is a product with a small
matrix, so that the transform runs on the device's matrix kernels. A length with a large prime
factor becomes a convolution of a convenient length (Bluestein).

In between, signals are [batch, 2, length], with the real and the imaginary part on the middle axis.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

from jitloom._engine.errors import DTypeError, ShapeError
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import FLOAT32, FLOAT64, INT32, DType
from jitloom._engine.ir.elementwise import COS, where
from jitloom._engine.ir.expr import Axis, Index
from jitloom._engine.ir.node import Node
from jitloom._engine.ir.reindex import axes_over, index, reduce, reindex, reindex_reduce, reshape
from jitloom._engine.ops.checks import axes_of
from jitloom._engine.ops.indexing import narrow
from jitloom._engine.ops.manipulation import flip, pad
from jitloom._engine.ops.planar import Planar
from jitloom._engine.ops.shapes import crop_or_pad, sliding_windows, swap_axes

_GOOD_RADIX = 32
_GREATEST_RADIX = 128
_NORMS = ("backward", "forward", "ortho")


def _radices(length: int) -> list[int] | None:
    """Factors of about equal size; None if a prime factor is too large."""
    if length == 1:
        return []
    divisors = [n for n in range(2, _GREATEST_RADIX + 1) if length % n == 0]
    if not divisors:
        return None
    stages = math.ceil(math.log2(length) / math.log2(_GOOD_RADIX))
    radix = min(divisors, key=lambda n: abs(math.log2(n) - math.log2(length) / stages))
    others = _radices(length // radix)
    return None if others is None else [radix, *others]


def _cosine(
    space: Sequence[Axis], steps: Index, period: int, quarters: Index, dtype: DType
) -> Node:
    """cos(tau * (steps / period + quarters / 4)), with whole turns taken off exactly."""
    phase = index(space, steps * 4 + quarters * period) % (4 * period)
    return COS(phase.cast(FLOAT64) * (math.tau / (4 * period))).cast(dtype)


def _twiddles(space: Sequence[Axis], steps: Index, period: int, dtype: DType) -> Node:
    """exp(1j * tau * steps / period), where axis 1 of `space` is the part."""
    return _cosine(space, steps, period, -space[1], dtype)


def _complex_multiply(z: Node, w: Node) -> Node:
    """The complex product. `w` broadcasts to `z`."""
    _, part, *_ = space = axes_over(1, 2, *(1,) * (z.ndim - 2))
    signs = index(space, part * 2 - 1, z.dtype)
    return z * narrow(w, 1, 0, 1) + flip(z, axes=(1,)) * (narrow(w, 1, 1, 1) * signs)


def _cooley_tukey(z: Node, radices: list[int], sign: int) -> Node:
    """Each stage puts its digit of the frequency in front of those found, so none is reordered."""
    batch, parts, rest = z.shape
    found = 1
    for radix in radices:
        rest //= radix
        z = reshape(z, (batch, parts, found, radix, rest))
        out, k, part, j = square = axes_over(2, radix, parts, radix)
        matrix = _cosine(square, k * j * sign, radix, part - out, z.dtype)
        n, out, k, f, r, part, j = space = axes_over(batch, 2, radix, found, rest, parts, radix)
        inputs = reindex(z, space, (n, part, f, j, r), in_bounds=True)
        weights = reindex(matrix, space, (out, k, part, j), in_bounds=True)
        z = reduce("add", inputs * weights, [5, 6])
        if rest > 1:
            _, _, k, _, r = space = axes_over(1, 2, radix, 1, rest)
            z = _complex_multiply(z, _twiddles(space, k * r * sign, radix * rest, z.dtype))
        found, parts = found * radix, 2
    return reshape(z, (batch, parts, found))


def _fitted(z: Node, length: int) -> Node:
    """Cropped or zero-padded to two parts of `length`."""
    return crop_or_pad(z, z.shape[0], 2, length)


def _bluestein(z: Node, length: int, sign: int) -> Node:
    """By j * k = (j * j + k * k - (k - j) ** 2) / 2."""
    padded = 1 << (2 * length - 2).bit_length()
    radices = _radices(padded) or []
    *_, j = space = axes_over(1, 2, length)
    chirp = _twiddles(space, j * j * sign, 2 * length, z.dtype)
    *_, j = space = axes_over(1, 2, padded)
    ahead, behind = (
        _twiddles(space, n * n * -sign, 2 * length, z.dtype) for n in (j + 0, padded - j)
    )
    kernel = where(index(space, j) < length, ahead, behind) / padded
    spectrum = _cooley_tukey(
        _fitted(_complex_multiply(_fitted(z, length), chirp), padded), radices, -1
    )
    product = _complex_multiply(spectrum, _cooley_tukey(kernel, radices, -1))
    return _complex_multiply(_fitted(_cooley_tukey(product, radices, 1), length), chirp)


def _fft_axis(x: Planar, axis: int, length: int, sign: int) -> Planar:
    """The unscaled transform of one axis, which is first cut or filled up to `length`."""
    x = x.map(lambda part: swap_axes(part, first=axis, second=-1))
    *leading, extent = x.real.shape
    batch = math.prod(leading)
    n, part, j = space = axes_over(batch, 1 if x.imag is None else 2, length)
    x = x.map(lambda each: reindex(reshape(each, (batch, extent)), space, (n, j)))
    z = x.real if x.imag is None else where(index(space, part, INT32).eq(0), x.real, x.imag)
    radices = _radices(length)
    z = _bluestein(z, length, sign) if radices is None else _cooley_tukey(z, radices, sign)
    parts = (reshape(narrow(_fitted(z, length), 1, n, 1), (*leading, length)) for n in (0, 1))
    return Planar(*(swap_axes(each, first=axis, second=-1) for each in parts))


def _hermitian_weighted(x: Planar, axis: int, length: int) -> Planar:
    """Half a spectrum, with each frequency doubled that also stands for its negative."""
    space = axes_over(*(n if a == axis else 1 for a, n in enumerate(x.real.shape)))
    twice = index(space, space[axis] * 2)
    weights = where(twice.eq(0) | twice.eq(length), 1, where(twice < length, 2, 0))
    return x.map(lambda part: where(weights.eq(0), 0, part * weights.cast(part.dtype)))


@composite
def fftn(
    real: Node,
    imag: Node | None,
    *,
    axes: tuple[int, ...] | None,
    lengths: tuple[int, ...] | None,
    inverse: bool,
    norm: str | None,
    half: Literal["input", "output"] | None,
) -> tuple[Node, Node | None]:
    """The transform over `axes`, by default the last `len(lengths)` or all, as in NumPy.

    A length of -1 is the input's own. `half` names the side that has only the frequencies from 0
    up on the last of the axes; the other side is then real.
    """
    if norm not in (*_NORMS, None):
        raise ShapeError(f"fft got norm={norm!r}; use 'backward', 'forward' or 'ortho'.")
    if half == "output" and imag is not None:
        raise DTypeError("A transform to half a spectrum takes a real signal.")
    if axes is None and lengths is not None:
        axes = tuple(range(-len(lengths), 0))
    chosen = axes_of("fft", real, axes)
    own = [int(real.shape[axis]) for axis in chosen]
    if half == "input" and own:
        own[-1] = 2 * own[-1] - 2
    sizes = [n if given == -1 else given for n, given in zip(own, lengths or own, strict=False)]
    if len(lengths or own) != len(own) or min(sizes, default=0) < 1:
        raise ShapeError(
            f"fft cannot take lengths {list(lengths or own)} over axes {list(chosen)} of shape "
            f"{list(real.shape)}."
        )

    dtype = real.dtype if real.dtype.is_float else FLOAT32
    x, sign = Planar(real, imag).map(lambda part: part.cast(dtype.working)), 1 if inverse else -1
    *others, (last, length) = zip(chosen, sizes, strict=True)
    if half != "input":
        x = _fft_axis(x, last, length, sign)
    if half == "output":
        x = x.map(lambda part: narrow(part, last, 0, length // 2 + 1))
    for axis, size in others:
        x = _fft_axis(x, axis, size, sign)
    if half == "input":
        x = Planar(_fft_axis(_hermitian_weighted(x, last, length), last, length, sign).real)
    if norm == "ortho":
        x *= math.prod(sizes) ** -0.5
    elif inverse != (norm == "forward"):
        x *= 1 / math.prod(sizes)
    x = x.map(lambda part: part.cast(dtype))
    return x.real, x.imag


@composite(sizes=("hop",))
def stft_frames(x: Node, *, width: int, hop: int, margin: int, mode: str) -> Node:
    """[..., time] as [..., frame, width], once it is padded by `margin` at both ends."""
    if x.ndim not in (1, 2) or x.shape[-1] + 2 * margin < width:
        raise ShapeError(f"stft cannot cut frames of {width} from signals of {list(x.shape)}.")
    padded = pad(x, None, widths=((margin, margin),), mode=mode)
    return sliding_windows(padded, axis=x.ndim - 1, size=width, step=hop)


@composite(sizes=("hop", "start", "length"))
def overlap_add(frames: Node, *, hop: int, start: int, length: int) -> Node:
    """The adjoint of `stft_frames`: `length` samples of the sum of the frames, from `start` on."""
    *batch, frame, i = axes_over(*frames.shape)
    at = (*batch, frame * hop + i - start)
    return reindex_reduce("add", frames, (*frames.shape[:-2], length), at)
