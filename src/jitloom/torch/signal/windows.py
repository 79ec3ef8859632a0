"""Windows of `M` points. Without `sym`, each is the first `M` of a symmetric one of `M + 1`."""

# ruff: noqa: N803 - PyTorch names the length in capitals

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

from jitloom import torch
from jitloom.torch import special
from jitloom.torch._compat.absent import publish_module
from jitloom.torch._ops.creation import cosine_window, with_options
from jitloom.torch._ops.registry import public
from jitloom.torch._tensor.tensor import Tensor


def _checked_dtype(length: int, dtype: Any) -> Any:
    dtype = dtype or torch.get_default_dtype()
    if length < 0 or dtype not in (torch.float32, torch.float64):
        raise ValueError(f"A window has 0 or more float32 or float64, not {length} of {dtype}.")
    return dtype


def _sampled(
    profile: Callable[[Tensor, float], Tensor],
    length: int,
    sym: bool,
    *,
    dtype: Any = None,
    **options: Any,
) -> Tensor:
    """`profile` takes each point's offset from the middle, and the middle's own position."""
    dtype, middle = _checked_dtype(length, dtype), (length - (sym or length == 1)) / 2
    offsets = torch.arange(length, dtype=torch.float64) - middle
    return with_options(profile(offsets, middle).to(dtype), **options)


@public()
def general_cosine(
    M: int, *, a: Iterable[float], sym: bool = True, dtype: Any = None, **options: Any
) -> Tensor:
    """A sum of cosines, whose coefficients `a` are about the window's middle."""
    coefficients = [each * (-1.0) ** k for k, each in enumerate(a)]
    if not coefficients:
        raise ValueError("general_cosine needs at least one coefficient.")
    dtype = _checked_dtype(M, dtype)
    return cosine_window(M, not sym, *coefficients, 0.0, dtype=dtype, **options)


@public()
def general_hamming(M: int, *, alpha: float = 0.54, **options: Any) -> Tensor:
    """A cosine that is raised by `alpha`."""
    return general_cosine(M, a=[alpha, 1 - alpha], **options)


@public()
def hamming(M: int, **options: Any) -> Tensor:
    """The raised cosine whose nearest side lobe is low."""
    return general_hamming(M, alpha=0.54, **options)


@public()
def hann(M: int, **options: Any) -> Tensor:
    """The raised cosine whose ends are 0."""
    return general_hamming(M, alpha=0.5, **options)


@public()
def blackman(M: int, **options: Any) -> Tensor:
    """Blackman's sum of three cosines."""
    return general_cosine(M, a=[0.42, 0.5, 0.08], **options)


@public()
def nuttall(M: int, **options: Any) -> Tensor:
    """Nuttall's sum of four cosines with the lowest side lobes."""
    return general_cosine(M, a=[0.3635819, 0.4891775, 0.1365995, 0.0106411], **options)


@public()
def bartlett(M: int, *, sym: bool = True, **options: Any) -> Tensor:
    """A triangle whose ends are 0."""
    return _sampled(lambda x, middle: 1 - x.abs() / (middle or 1), M, sym, **options)


@public()
def cosine(M: int, *, sym: bool = True, **options: Any) -> Tensor:
    """Half a wave, which is 0 half a step beyond each end."""
    return _sampled(lambda x, middle: (x * math.pi / (2 * middle + 1)).cos(), M, sym, **options)


@public()
def exponential(
    M: int, *, center: float | None = None, tau: float = 1.0, sym: bool = True, **options: Any
) -> Tensor:
    """It falls by a factor of e in each `tau` steps from `center`."""
    if tau <= 0 or (sym and center is not None):
        raise ValueError(
            f"exponential needs a positive tau, and sym=False for a center, not {tau} and {center}."
        )

    def profile(x: Tensor, middle: float) -> Tensor:
        return ((x if center is None else x + middle - center).abs() / -tau).exp()

    return _sampled(profile, M, sym, **options)


@public()
def gaussian(M: int, *, std: float = 1.0, sym: bool = True, **options: Any) -> Tensor:
    """A bell whose standard deviation is `std` steps."""
    if std <= 0:
        raise ValueError(f"gaussian needs a positive std, but got {std}.")
    return _sampled(lambda x, _: ((x / std).square() / -2).exp(), M, sym, **options)


@public()
def kaiser(M: int, *, beta: float = 12.0, sym: bool = True, **options: Any) -> Tensor:
    """A greater `beta` gives lower side lobes, and a wider main one."""
    if beta < 0:
        raise ValueError(f"kaiser needs a beta of at least 0, but got {beta}.")

    def profile(x: Tensor, middle: float) -> Tensor:
        heights = (1 - (x / (middle or 1)).square()).sqrt() * beta
        return special.i0e(heights) / special.i0e(x.new_tensor(beta)) * (heights - beta).exp()

    return _sampled(profile, M, sym, **options)


publish_module(globals())
