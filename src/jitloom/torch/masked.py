"""Reductions and normalisations that see only the elements where a `mask` is true."""

from __future__ import annotations

import math
from collections.abc import Callable
from inspect import signature
from typing import Any

from jitloom import torch
from jitloom.torch import linalg
from jitloom.torch._compat.absent import publish_module
from jitloom.torch._ops.registry import named, public
from jitloom.torch._tensor.recording import Dims, as_floats
from jitloom.torch._tensor.tensor import Tensor


def _input_mask(input: Tensor, *args: Any, mask: Tensor | None = None, **keywords: Any) -> Tensor:
    """Which elements count, in a call with these arguments."""
    return (
        torch.ones_like(input, dtype=torch.bool) if mask is None else mask.bool().expand_as(input)
    )


def _output_mask(op: Callable[..., Tensor], input: Tensor, *args: Any, **keywords: Any) -> Tensor:
    """Which elements of `op(input, *args, **keywords)` are defined. PyTorch exports both."""
    given, mask = signature(op).bind(input, *args, **keywords), _input_mask(input, **keywords)
    given.apply_defaults()
    if "keepdim" not in given.arguments:
        return mask
    return mask.any(_axes(given.arguments["dim"]), given.arguments["keepdim"])


def _filled(x: Tensor, mask: Tensor | None, identity: float) -> Tensor:
    """An infinite `identity` stands for the least or the greatest integer too."""
    if mask is None:
        return x
    if math.isinf(identity) and not (x.is_floating_point() or x.is_complex()):
        identity = torch.iinfo(x.dtype).max if identity > 0 else torch.iinfo(x.dtype).min
    return x.masked_fill(~_input_mask(x, mask=mask), identity)


def _axes(dim: Dims) -> Dims:
    return None if dim in ((), []) else dim


def _count(x: Tensor, dim: Dims, keepdim: bool, mask: Tensor | None) -> Tensor:
    return sum(torch.ones_like(x, dtype=torch.int64), dim, keepdim=keepdim, mask=mask)


def _reduction(name: str, identity: float) -> Callable[..., Tensor]:
    def reduction(
        input: Tensor,
        dim: Dims = None,
        *,
        keepdim: bool = False,
        dtype: Any = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        """As in PyTorch, all but sums and products have the dtype of `input`, positions too."""
        reduce = getattr(_filled(input, mask, identity), name)
        if name in ("sum", "prod"):
            result: Tensor = reduce(_axes(dim), keepdim, dtype=dtype)
        else:
            result = reduce(_axes(dim), keepdim).to(dtype or input.dtype)
        return result

    return public()(named(name, reduction))


def _along_one_axis(name: str, identity: float) -> Callable[..., Tensor]:
    def along(input: Tensor, dim: int, *, dtype: Any = None, mask: Tensor | None = None) -> Tensor:
        """Along `dim`, to which the masked elements contribute nothing."""
        function = getattr(torch.nn.functional if "soft" in name else torch, name)
        result: Tensor = function(_filled(input, mask, identity), dim, dtype=dtype or input.dtype)
        return result

    return public()(named(name, along))


sum, prod = _reduction("sum", 0), _reduction("prod", 1)
amax, argmax = _reduction("amax", -math.inf), _reduction("argmax", -math.inf)
amin, argmin = _reduction("amin", math.inf), _reduction("argmin", math.inf)
logsumexp = _reduction("logsumexp", -math.inf)
cumsum, cumprod = _along_one_axis("cumsum", 0), _along_one_axis("cumprod", 1)
softmax, softmin = _along_one_axis("softmax", -math.inf), _along_one_axis("softmin", math.inf)
log_softmax = _along_one_axis("log_softmax", -math.inf)


@public()
def mean(
    input: Tensor,
    dim: Dims = None,
    *,
    keepdim: bool = False,
    dtype: Any = None,
    mask: Tensor | None = None,
) -> Tensor:
    """NaN where all is masked."""
    dtype = dtype or input.dtype
    if not (dtype.is_floating_point or dtype.is_complex):
        raise ValueError(f"masked.mean needs floats, but got {dtype}.")
    wide = torch.promote_types(dtype, torch.float32)
    total = sum(input, dim, keepdim=keepdim, dtype=wide, mask=mask)
    return (total / _count(input, dim, keepdim, mask)).to(dtype)


@public()
def median(
    input: Tensor,
    dim: int = -1,
    *,
    keepdim: bool = False,
    dtype: Any = None,
    mask: Tensor | None = None,
) -> Tensor:
    """NaN where all is masked, which for integers is an error."""
    x = input if input.is_floating_point() else input.double()
    found: Tensor = _filled(x, mask, math.nan).nanmedian(dim, keepdim).values
    if x is not input and found.isnan().any():
        raise ValueError("masked.median of integers needs an element in each row.")
    return found.to(dtype or input.dtype)


def _dispersion(name: str) -> Callable[..., Tensor]:
    def dispersion(
        input: Tensor,
        dim: Dims = None,
        unbiased: bool | None = None,
        *,
        correction: float | None = None,
        keepdim: bool = False,
        dtype: Any = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        """The count of the elements that are not masked, less `correction`, divides the squares."""
        if correction is None:
            correction = 1 if unbiased is None else int(unbiased)
        elif unbiased is not None:
            raise TypeError(f"masked.{name} takes unbiased or correction, but not both.")
        given = input if input.is_complex() else as_floats(input)
        x = given.to(torch.promote_types(dtype or given.dtype, torch.float32))
        gaps = _filled(x - mean(x, dim, keepdim=True, mask=mask), mask, 0)
        freedom = (_count(x, dim, keepdim, mask).to(x.real.dtype) - correction).clamp(0)
        variance = sum(gaps * gaps.conj(), dim, keepdim=keepdim) / freedom
        return (variance.sqrt() if name == "std" else variance).to(dtype or given.dtype)

    return public()(named(name, dispersion))


var, std = _dispersion("var"), _dispersion("std")


@public()
def norm(
    input: Tensor,
    ord: float = 2.0,
    dim: Dims = None,
    *,
    keepdim: bool = False,
    dtype: Any = None,
    mask: Tensor | None = None,
) -> Tensor:
    """`linalg.vector_norm`. As in PyTorch, masked elements are zeros unless `ord` is -inf."""
    x = _filled(input, mask, math.inf if ord == -math.inf else 0)
    return linalg.vector_norm(x, ord, _axes(dim), keepdim, dtype=dtype)


@public()
def normalize(
    input: Tensor,
    ord: float,
    dim: int,
    *,
    eps: float = 1e-12,
    dtype: Any = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Divided by the `norm`, which counts as no less than `eps`. Masked elements become 0."""
    return _filled(input, mask, 0) / norm(
        input, ord, dim, keepdim=True, dtype=dtype, mask=mask
    ).clamp(eps)


@public()
def logaddexp(
    input: Tensor,
    other: Tensor,
    *,
    dtype: Any = None,
    input_mask: Tensor | None = None,
    other_mask: Tensor | None = None,
) -> Tensor:
    """A masked element adds nothing."""
    total = _filled(input, input_mask, -math.inf).logaddexp(_filled(other, other_mask, -math.inf))
    return total.to(dtype or input.dtype)


publish_module(globals())
