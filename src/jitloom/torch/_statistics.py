"""Variances, covariances and norms."""

from __future__ import annotations

import math
import operator
from typing import Any

from jitloom import torch
from jitloom._engine.errors import DTypeError, JitloomError, ShapeError
from jitloom._engine.ops import reductions, statistics
from jitloom._engine.ops.checks import checked
from jitloom.torch._absent import lacks
from jitloom.torch._autocast import (
    CUDA_FP32,
)
from jitloom.torch._precision import rounded_once
from jitloom.torch._publishing import function, operation
from jitloom.torch._recording import (
    Dims,
    Op,
    as_floats,
    axes_in,
    axis_in,
    record,
    record_complex,
)
from jitloom.torch._reductions import amax, amin, floats_for, mean, reduced
from jitloom.torch._tensor import Tensor


def _register_dispersion(name: str, op: Op) -> None:
    """Register `var` and `var_mean`, or those of `std`."""

    def dispersion(
        input: Tensor,
        dim: Any = None,
        unbiased: bool | None = None,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> Tensor:
        dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
        if correction is None:
            correction = 1 if unbiased is None else unbiased
        elif unbiased is not None:
            raise TypeError(f"{name} takes unbiased or correction, but not both.")
        if correction != int(correction):
            raise lacks(f"a fractional correction in {name}")
        return reduced(name, op, floats_for(name, input), dim, keepdim, correction=int(correction))

    def with_mean(
        input: Tensor, dim: Any = None, unbiased: Any = None, keepdim: bool = False, **options: Any
    ) -> tuple[Tensor, Tensor]:
        average = mean(input, None if isinstance(dim, bool) else dim, keepdim)
        return dispersion(input, dim, unbiased, keepdim, **options), average

    operation(name=name)(dispersion)
    function(name=f"{name}_mean")(with_mean)


_register_dispersion("var", reductions.variance)
_register_dispersion("std", reductions.standard_deviation)


@operation()
def cov(
    input: Tensor,
    *,
    correction: int = 1,
    fweights: Tensor | None = None,
    aweights: Tensor | None = None,
) -> Tensor:
    """Of the rows. Weights are checked eagerly."""
    if fweights is not None and fweights.is_floating_point():
        raise DTypeError(f"cov takes fweights as integers, but got {fweights.dtype}.")
    if any(weights is not None and (weights < 0).any() for weights in (fweights, aweights)):
        raise JitloomError("cov cannot take a negative weight.")
    given = [weights for weights in (fweights, aweights) if weights is not None]
    if given and not (given[0] * given[-1]).any():
        raise JitloomError("cov cannot take weights that sum to zero.")
    if aweights is not None:
        input = input.to(torch.promote_types(input.dtype, aweights.dtype))
    return record_complex(statistics.covariance, as_floats(input), fweights, aweights, correction)


@operation()
def histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    limits = statistics.histogram_range(min, max)
    if min == max:
        input = record(checked, input.detach(), what="histc's own range", domain="finite")
    counts = record(statistics.histogram, input.detach(), *limits, bins=operator.index(bins))
    return counts.to(input.dtype)


@operation()
def corrcoef(input: Tensor) -> Tensor:
    return record_complex(statistics.correlation, as_floats(input))


@operation(autocast=CUDA_FP32)
def norm(
    input: Tensor, p: Any = "fro", dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    x, power = floats_for("norm", input, dtype), 2 if p in ("fro", None) else p
    if isinstance(power, str):
        from jitloom.torch._norms import matrix_norm  # noqa: PLC0415 - it brings in LAPACK's rules

        return matrix_norm(x, power, (-2, -1) if dim is None else dim, keepdim)
    if math.isinf(power):  # by these, so that ties share the gradient
        return (amax if power > 0 else amin)(x.abs(), dim, keepdim)
    (order, operand), axes = reductions.norm_order(power), axes_in("norm", x, dim)
    return record(reductions.norm, x, operand, None, order=order, axes=axes, keepdims=bool(keepdim))


@operation(autocast=CUDA_FP32)
def dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    return _distance(input, other, p)


@rounded_once
def _distance(a: Tensor, b: Tensor, p: float) -> Tensor:
    return (a - b).norm(p)


@operation(in_place=True, autocast=CUDA_FP32)
def renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    axis = axis_in("renorm", input, dim)
    if input.ndim < 2 or p <= 0 or maxnorm < 0:
        raise ShapeError(
            "renorm needs at least 2 axes, a positive p and a maxnorm of at least 0, but got "
            f"shape {list(input.shape)}, {p} and {maxnorm}."
        )
    order, power = reductions.norm_order(p)
    others = tuple([n for n in range(input.ndim) if n != axis])
    x = floats_for("renorm", input)
    return record(reductions.renorm, x, power, maxnorm, order=order, axes=others)
