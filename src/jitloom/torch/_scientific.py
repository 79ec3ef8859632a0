"""The top level's names for what `linalg`, `special` and `fft` do. It is imported when needed."""

from __future__ import annotations

import math
import operator
from typing import Any

from jitloom._engine.ops import products, statistics
from jitloom._engine.ops.checks import checked
from jitloom.torch import linalg, return_types, special
from jitloom.torch._autocast import (
    CPU_FP32,
    Policy,
)
from jitloom.torch._products import tensordot_cast
from jitloom.torch._recording import ints, record, tensors_in
from jitloom.torch._short_time import istft, stft
from jitloom.torch._tensor import Tensor

__all__ = ["istft", "stft"]

inverse, det, slogdet = linalg.inv, linalg.det, linalg.slogdet
matrix_power, matrix_exp = linalg.matrix_power, linalg.matrix_exp
lgamma, digamma, polygamma = special.gammaln, special.digamma, special.polygamma
igamma, igammac, mvlgamma = special.gammainc, special.gammaincc, special.multigammaln


def logdet(input: Tensor) -> Tensor:
    sign, size = slogdet(input)
    return size + sign.log() if sign.is_complex() else size.masked_fill(sign < 0, math.nan)


@CPU_FP32
def pinverse(input: Tensor, rcond: float = 1e-15) -> Tensor:
    return linalg.pinv(input, rcond)


@CPU_FP32
def svd(input: Tensor, some: bool = True, compute_uv: bool = True) -> Any:
    u, values, vh = linalg.svd(input, full_matrices=not (some and compute_uv))
    u, v = (x if compute_uv else x.new_zeros(x.shape) for x in (u, vh.mH))
    return return_types.svd(u, values, v)


@CPU_FP32
def cholesky_solve(input: Tensor, input2: Tensor, upper: bool = False) -> Tensor:
    lower = input2.mH if upper else input2
    halfway = linalg.solve_triangular(lower, input, upper=False)
    return linalg.solve_triangular(lower.mH, halfway, upper=True)


@CPU_FP32
def cholesky(input: Tensor, upper: bool = False) -> Tensor:
    return linalg.cholesky(input, upper=upper)


@CPU_FP32
def cholesky_inverse(input: Tensor, upper: bool = False) -> Tensor:
    return cholesky_solve(input.new_ones(input.shape[:-1]).diag_embed(), input, upper)


@CPU_FP32
def qr(input: Tensor, some: bool = True) -> Any:
    return linalg.qr(input, "reduced" if some else "complete")


@Policy(cuda="off")
def vander(x: Tensor, N: int | None = None, increasing: bool = False) -> Tensor:  # noqa: N803
    powers = linalg.vander(x, N)
    return powers if increasing else powers.flip(-1)


def kron(input: Tensor, other: Tensor) -> Tensor:
    return record(products.kron, *tensors_in("kron", (input, other)))


@Policy(tensordot_cast, "promote")
def tensordot(a: Tensor, b: Tensor, dims: Any = 2) -> Tensor:
    dims = dims.tolist() if isinstance(dims, Tensor) else dims
    is_listed = isinstance(dims, list | tuple) and len(dims) == 2
    axes = tuple(ints("tensordot", each) for each in dims) if is_listed else operator.index(dims)
    return record(products.tensordot, *tensors_in("tensordot", (a, b)), axes=axes)


def histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    limits = statistics.histogram_range(min, max)
    if min == max:
        input = record(checked, input.detach(), what="histc's own range", domain="finite")
    counts = record(statistics.histogram, input.detach(), *limits, bins=operator.index(bins))
    return counts.to(input.dtype)
