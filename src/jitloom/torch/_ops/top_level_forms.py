"""The top level's own forms of functions in `linalg`, `special` and `nn.functional`.

They are older, and differ in name or signature. This module is imported on first use.
"""

from __future__ import annotations

import math
from typing import Any, cast

from jitloom.torch import linalg, return_types, special
from jitloom.torch._ops.autocast import CPU_FP32, Policy
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.nn import functional

inverse, det, slogdet = linalg.inv, linalg.det, linalg.slogdet
matrix_power, matrix_exp = linalg.matrix_power, linalg.matrix_exp
lgamma, digamma, polygamma = special.gammaln, special.digamma, special.polygamma
igamma, igammac, mvlgamma = special.gammainc, special.gammaincc, special.multigammaln


def logdet(input: Tensor) -> Tensor:
    sign, size = cast(tuple[Tensor, Tensor], slogdet(input))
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


def dropout(input: Tensor, p: float = 0.5, train: bool = True) -> Tensor:
    return functional.dropout(input, p, train)


def embedding(
    weight: Tensor,
    indices: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    padding = None if padding_idx < 0 else padding_idx
    return functional.embedding(indices, weight, padding, None, 2, scale_grad_by_freq, sparse)
