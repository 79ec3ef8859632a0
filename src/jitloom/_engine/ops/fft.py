"""Discrete Fourier transforms of any length, in n log n steps, and the STFT's framing.

A short transform is the `Fourier` primitive, which the CPU has a kernel for. Elsewhere its length
is split into small factors (Cooley and Tukey), each a product with a small matrix. A long one is
two rounds of shorter ones, and one with a large prime factor becomes a convolution (Bluestein).

In between, signals are [..., length, parts]: the real part and, unless it is zero, the imaginary.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import cast

from jitloom._engine.errors import DTypeError, ShapeError
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType
from jitloom._engine.ir.elementwise import where
from jitloom._engine.ir.fourier import MAX_LENGTH, MAX_RADIX, Fourier, Half, cosine, roots_of_unity
from jitloom._engine.ir.node import Node, stored
from jitloom._engine.ir.reindex import axes_over, index, reduce, reindex, reindex_reduce, reshape
from jitloom._engine.ops.checks import axes_of
from jitloom._engine.ops.indexing import narrow
from jitloom._engine.ops.manipulation import flip, pad
from jitloom._engine.ops.shapes import crop_or_pad, sliding_windows, squeeze, swap_axes, unsqueeze

_GOOD_RADIX = 32
_NORMS = ("backward", "forward", "ortho")


def _radices(length: int) -> list[int] | None:
    """Factors of about equal size; None if a prime factor is too large."""
    if length == 1:
        return []
    divisors = [n for n in range(2, MAX_RADIX + 1) if length % n == 0]
    if not divisors:
        return None
    stages = math.ceil(math.log2(length) / math.log2(_GOOD_RADIX))
    radix = min(divisors, key=lambda n: abs(math.log2(n) - math.log2(length) / stages))
    others = _radices(length // radix)
    return None if others is None else [radix, *others]


def _fitted(z: Node, length: int, parts: int = 2) -> Node:
    return crop_or_pad(z, *z.shape[:-2], length, parts)


def _complex_multiply(z: Node, w: Node) -> Node:
    """The complex product. `w` broadcasts to `z`."""
    (part,), last = axes_over(2), w.ndim - 1
    turned = flip(z, axes=(-1,)) * index([part], part * 2 - 1, z.dtype)
    return z * narrow(w, last, 0, 1) + turned * narrow(w, last, 1, 1)


def _cooley_tukey(z: Node, sign: int) -> Node:
    """Each stage puts its digit of the frequency in front of those found, so none is reordered."""
    *leading, rest, parts = z.shape
    batch, found = math.prod(leading), 1
    for radix in _radices(rest) or ():
        rest //= radix
        z = reshape(z, (batch, found, radix, rest, parts))
        k, out, j, part = square = axes_over(radix, 2, radix, parts)
        matrix = cosine(square, k * j * sign, radix, part - out, z.dtype)
        n, k, f, r, out, j, part = space = axes_over(batch, radix, found, rest, 2, radix, parts)
        inputs = reindex(z, space, (n, f, j, r, part), in_bounds=True)
        weights = reindex(matrix, space, (k, out, j, part), in_bounds=True)
        z = reduce("add", inputs * weights, [5, 6])
        if rest > 1:
            k, _, r, _ = space = axes_over(radix, 1, rest, 2)
            z = _complex_multiply(z, roots_of_unity(space, k * r * sign, radix * rest, z.dtype))
        found, parts = found * radix, 2
    return _fitted(reshape(z, (*leading, found, parts)), found)


def _four_step(z: Node, sign: int) -> Node:
    """The columns of the signal as a matrix, and then its rows."""
    *leading, length, parts = z.shape
    rows = max(n for n in range(2, math.isqrt(length) + 1) if length % n == 0)
    z = reshape(z, (*leading, rows, length // rows, parts))
    z = _transform(z, z.ndim - 3, rows, sign)
    z = _complex_multiply(z, _product_roots(rows, length // rows, sign, z.dtype))
    z = _transform(z, z.ndim - 2, length // rows, sign)
    z = stored(swap_axes(z, first=-3, second=-2), (z.ndim - 1, *range(z.ndim - 1)))
    return reshape(z, (*leading, length, 2))


def _product_roots(rows: int, columns: int, sign: int, dtype: DType) -> Node:
    """The roots for `row * column`, as products from two small tables, which spares the cosines."""
    width = next(n for n in range(math.isqrt(columns), columns + 1) if columns % n == 0)
    k, r, _, _ = coarse = axes_over(rows, columns // width, 1, 2)
    high = roots_of_unity(coarse, k * r * width * sign, rows * columns, FLOAT64)
    k, _, r, _ = fine = axes_over(rows, 1, width, 2)
    low = roots_of_unity(fine, k * r * sign, rows * columns, FLOAT64)
    high, low = (stored(each, (3, 0, 1, 2)) for each in (high, low))
    roots = stored(_complex_multiply(high, low).cast(dtype), (3, 0, 1, 2))
    return reshape(roots, (rows, columns, 2))


def _bluestein(z: Node, sign: int) -> Node:
    """By j * k = (j * j + k * k - (k - j) ** 2) / 2."""
    length = z.shape[-2]
    padded, axis = 1 << (2 * length - 2).bit_length(), z.ndim - 2
    j, _ = space = axes_over(length, 2)
    chirp = stored(roots_of_unity(space, j * j * sign, 2 * length, z.dtype), (1, 0))
    j, _ = space = axes_over(padded, 2)
    ahead, behind = (
        roots_of_unity(space, n * n * -sign, 2 * length, z.dtype) for n in (j + 0, padded - j)
    )
    kernel = _transform(where(index(space, j) < length, ahead, behind), 0, padded, -1)
    spectrum = _transform(_complex_multiply(_fitted(z, length), chirp), axis, padded, -1)
    z = _transform(_complex_multiply(spectrum, kernel), axis, padded, 1, scale=1 / padded)
    return _complex_multiply(_fitted(z, length), chirp)


def _multiplicities(length: int, dtype: DType) -> Node:
    """Of half a spectrum: 2 for each frequency that also stands for its negative, and else 1."""
    k, _ = space = axes_over(length // 2 + 1, 1)
    twice = index(space, k * 2, INT32 if length < 1 << 30 else INT64)
    return where(twice.eq(0) | twice.eq(length), 1, 2).cast(dtype)


def _by_full(full: Callable[[Node, int], Node], z: Node, dft: Fourier) -> Node:
    """`dft` in terms of the `full`, unscaled transform."""
    if dft.half == "input":
        z = _fitted(z * _multiplicities(dft.length, z.dtype), dft.length, z.shape[-1])
    made = dft.length // 2 + 1 if dft.half == "output" else dft.length
    z = _fitted(full(z, dft.sign), made, 1 if dft.half == "input" else 2)
    return z if dft.scale == 1 else z * dft.scale


@composite
def _short_transform(z: Node, *, dft: Fourier) -> Node:
    composed = _by_full(_cooley_tukey, z, dft)
    return Node(dft, (composed, z), composed.type)


@_short_transform.gradient
def _(grad: Node, out: Node, z: Node, *, dft: Fourier) -> list[Node]:
    """The adjoint is the transform the other way, in which each frequency counts once."""
    half = {None: None, "input": "output", "output": "input"}[dft.half]
    counts = _multiplicities(dft.length, z.dtype)
    grad = grad / counts if half == "input" else grad
    grad = _short_transform(grad, dft=replace(dft, sign=-dft.sign, half=cast("Half", half)))
    return [_fitted(grad * counts if half == "output" else grad, *z.shape[-2:])]


def _transform(
    z: Node, axis: int, length: int, sign: int, half: Half = None, scale: float = 1
) -> Node:
    """Of one axis, which is first cut or filled up to what `length` needs."""
    z, dft = swap_axes(z, first=axis, second=-2), Fourier(length, sign, half, scale)
    z = _fitted(z, length // 2 + 1 if half == "input" else length, z.shape[-1])
    if _radices(length) is None:
        z = _by_full(_bluestein, z, dft)
    elif 1 < length <= MAX_LENGTH:
        z = _short_transform(z, dft=dft)
    else:
        z = _by_full(_four_step if length > 1 else _cooley_tukey, z, dft)
    return swap_axes(z, first=axis, second=-2)


@composite
def fftn(
    real: Node,
    imag: Node | None,
    *,
    axes: tuple[int, ...] | None,
    lengths: tuple[int, ...] | None,
    inverse: bool,
    norm: str | None,
    half: Half,
) -> tuple[Node, Node | None]:
    """The transform over `axes`, by default the last `len(lengths)` or all, as in NumPy.

    A length of -1 is the input's own. `half` applies to the last of the axes.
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
    z, sign = unsqueeze(real.cast(dtype.working), axis=-1), 1 if inverse else -1
    if imag is not None:
        (part,) = space = axes_over(2)
        z = where(index(space, part, INT32).eq(0), z, unsqueeze(imag.cast(dtype.working), axis=-1))
    scale = math.prod(sizes) ** (-0.5 if norm == "ortho" else -int(inverse != (norm == "forward")))
    *others, (last, length) = zip(chosen, sizes, strict=True)
    if half != "input":
        z = _transform(z, last, length, sign, half, scale)
    for axis, size in others:
        z = _transform(z, axis, size, sign)
    if half == "input":
        return squeeze(_transform(z, last, length, sign, half, scale), axis=-1).cast(dtype), None
    real, imag = (squeeze(narrow(z, z.ndim - 1, n, 1), axis=-1).cast(dtype) for n in (0, 1))
    return real, imag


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
