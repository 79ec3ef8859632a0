"""Discrete Fourier transforms of Vars and `nn.ComplexNumber`s, with NumPy's conventions.

The signal is first cut or filled up with zeros to `n`, or to the lengths `s`. `norm` says which
direction divides by the length: "backward", "forward", or with "ortho" both by its root.
"""

# mypy: disable-error-code="no-any-return"

from __future__ import annotations

from typing import Any

from jitloom._engine.ops.fft import fftn as fourier
from jitloom._jittor.arguments import Dims, ints
from jitloom._jittor.complex_number import ComplexNumber, parts_of
from jitloom._jittor.var import Var, as_var, record_all

__all__ = ["fft", "fft2", "fftn", "ifft", "ifft2", "ifftn"]
__all__ += ["irfft", "irfft2", "irfftn", "rfft", "rfft2", "rfftn"]


def _transform(
    x: Any, s: Dims, dim: Dims, norm: str | None, inverse: bool, half: str | None = None
) -> Any:
    lengths, axes = (None if each is None else ints("fft", each) for each in (s, dim))
    parts = [None if part is None else as_var(part) for part in parts_of(x)]
    real, imag = record_all(
        fourier, *parts, axes=axes, lengths=lengths, inverse=inverse, norm=norm, half=half
    )
    return real if imag is None else ComplexNumber(real, imag)


def fftn(x: Any, s: Dims = None, dim: Dims = None, norm: str | None = None) -> ComplexNumber:
    """The transform over the axes `dim`; by default over the last `len(s)`, or all."""
    return _transform(x, s, dim, norm, inverse=False)


def ifftn(x: Any, s: Dims = None, dim: Dims = None, norm: str | None = None) -> ComplexNumber:
    """The inverse of `fftn`."""
    return _transform(x, s, dim, norm, inverse=True)


def rfftn(x: Any, s: Dims = None, dim: Dims = None, norm: str | None = None) -> ComplexNumber:
    """`fftn` of a real signal, without the negative frequencies of the last of the axes."""
    return _transform(x, s, dim, norm, inverse=False, half="output")


def irfftn(x: Any, s: Dims = None, dim: Dims = None, norm: str | None = None) -> Var:
    """The inverse of `rfftn`. Without `s`, the last length is taken to be even."""
    return _transform(x, s, dim, norm, inverse=True, half="input")


def fft(x: Any, n: int | None = None, dim: int = -1, norm: str | None = None) -> ComplexNumber:
    """`fftn` over one axis."""
    return fftn(x, n, dim, norm)


def ifft(x: Any, n: int | None = None, dim: int = -1, norm: str | None = None) -> ComplexNumber:
    """`ifftn` over one axis."""
    return ifftn(x, n, dim, norm)


def rfft(x: Any, n: int | None = None, dim: int = -1, norm: str | None = None) -> ComplexNumber:
    """`rfftn` over one axis."""
    return rfftn(x, n, dim, norm)


def irfft(x: Any, n: int | None = None, dim: int = -1, norm: str | None = None) -> Var:
    """`irfftn` over one axis."""
    return irfftn(x, n, dim, norm)


def fft2(x: Any, s: Dims = None, dim: Dims = (-2, -1), norm: str | None = None) -> ComplexNumber:
    """`fftn` over the last two axes."""
    return fftn(x, s, dim, norm)


def ifft2(x: Any, s: Dims = None, dim: Dims = (-2, -1), norm: str | None = None) -> ComplexNumber:
    """`ifftn` over the last two axes."""
    return ifftn(x, s, dim, norm)


def rfft2(x: Any, s: Dims = None, dim: Dims = (-2, -1), norm: str | None = None) -> ComplexNumber:
    """`rfftn` over the last two axes."""
    return rfftn(x, s, dim, norm)


def irfft2(x: Any, s: Dims = None, dim: Dims = (-2, -1), norm: str | None = None) -> Var:
    """`irfftn` over the last two axes."""
    return irfftn(x, s, dim, norm)
