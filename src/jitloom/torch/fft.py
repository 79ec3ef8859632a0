"""Discrete Fourier transforms, of any length in n log n steps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jitloom._engine.ops.fft import fftn as fourier
from jitloom.torch._compat.absent import publish_module
from jitloom.torch._ops.autocast import CPU_FP32
from jitloom.torch._ops.creation import arange
from jitloom.torch._ops.registry import named, public
from jitloom.torch._tensor.dtypes import DEFAULT
from jitloom.torch._tensor.memory_formats import in_format_of, laid_out_by_fft
from jitloom.torch._tensor.recording import Dims, as_floats, ints, record_complex, tensors_in
from jitloom.torch._tensor.tensor import Tensor


def _family(
    name: str, doc: str, inverse: bool, half: str | None = None
) -> tuple[Callable[..., Tensor], ...]:
    """The transform over one axis, over two, and over any number."""

    def over_all(
        input: Tensor, s: Dims = None, dim: Dims = None, norm: str | None = None
    ) -> Tensor:
        (x,) = tensors_in(name, [input])
        lengths, axes = (None if each is None else ints(name, each) for each in (s, dim))
        settings = {"inverse": inverse, "norm": norm, "half": half}
        result = record_complex(fourier, as_floats(x), axes=axes, lengths=lengths, **settings)
        *others, last = [n % x.ndim for n in axes or range(-len(lengths or x.shape), 0)]
        read = list(result.shape)
        read[last] = read[last] // 2 + 1 if half == "input" else read[last]
        if half == "output" and lengths:
            read[last] = lengths[-1]
        is_padded = any(n > own for n, own in zip(read, x.shape, strict=True))
        passes = [[*others, last]] if half is None else [others, [last]]
        source = in_format_of(result, x) if is_padded else x
        return laid_out_by_fft(
            result, source, passes[::-1] if half == "output" and inverse else passes
        )

    def over_one(
        input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None
    ) -> Tensor:
        return over_all(input, n, dim, norm)

    def over_two(
        input: Tensor, s: Dims = None, dim: Dims = (-2, -1), norm: str | None = None
    ) -> Tensor:
        return over_all(input, s, dim, norm)

    over_one.__doc__ = over_two.__doc__ = over_all.__doc__ = doc
    over_many = public(autocast=None if "h" in name else CPU_FP32)  # as PyTorch's list has it
    return (
        public(autocast=CPU_FP32)(named(name, over_one)),
        over_many(named(f"{name}2", over_two)),
        over_many(named(f"{name}n", over_all)),
    )


fft, fft2, fftn = _family("fft", "The Fourier transform.", inverse=False)
ifft, ifft2, ifftn = _family("ifft", "The inverse transform.", inverse=True)
rfft, rfft2, rfftn = _family("rfft", "Half the spectrum of a real signal.", False, "output")
irfft, irfft2, irfftn = _family("irfft", "The real signal of half a spectrum.", True, "input")
hfft, hfft2, hfftn = _family("hfft", "The real spectrum of half a signal.", False, "input")
ihfft, ihfft2, ihfftn = _family("ihfft", "Half the signal of a real spectrum.", True, "output")


def _shifted(input: Tensor, dim: Dims, direction: int) -> Tensor:
    axes = tuple(range(input.ndim)) if dim is None else ints("fftshift", dim)
    return input.roll([direction * (input.shape[axis] // 2) for axis in axes], axes)


@public()
def fftshift(input: Tensor, dim: Dims = None) -> Tensor:
    """Move the frequency zero to the middle."""
    return _shifted(input, dim, 1)


@public()
def ifftshift(input: Tensor, dim: Dims = None) -> Tensor:
    """The inverse of `fftshift`."""
    return _shifted(input, dim, -1)


def _frequencies(bins: Tensor, span: float, dtype: Any, requires_grad: bool) -> Tensor:
    return (bins.to(dtype or DEFAULT.dtype) / span).requires_grad_(requires_grad)


@public()
def fftfreq(
    n: int, d: float = 1.0, *, dtype: Any = None, requires_grad: bool = False, **options: Any
) -> Tensor:
    """The frequencies of `fft`, for `n` samples that are `d` apart."""
    bins = ifftshift(arange(-(n // 2), (n + 1) // 2, **options))
    return _frequencies(bins, n * d, dtype, requires_grad)


@public()
def rfftfreq(
    n: int, d: float = 1.0, *, dtype: Any = None, requires_grad: bool = False, **options: Any
) -> Tensor:
    """The frequencies of `rfft`, for `n` samples that are `d` apart."""
    return _frequencies(arange(n // 2 + 1, **options), n * d, dtype, requires_grad)


publish_module(globals())
