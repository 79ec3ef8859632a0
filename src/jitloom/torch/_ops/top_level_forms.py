"""The top level's own forms of functions in `linalg`, `special`, `signal` and `nn.functional`.

They are older, and differ in name or signature. This module is imported on first use.
"""

# ruff: noqa: N803 - PyTorch names matrices and extents in capitals

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, cast

from jitloom import torch
from jitloom._engine.errors import ShapeError
from jitloom._engine.ops.linalg import HOUSEHOLDER_QR
from jitloom.torch import linalg, return_types, special
from jitloom.torch._ops.autocast import CPU_FP32, CUDA_FP32, Policy, rounded_once
from jitloom.torch._ops.host_ops import call_host_op
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.nn import functional
from jitloom.torch.signal import windows

inverse, det, slogdet = linalg.inv, linalg.det, linalg.slogdet
matrix_power, matrix_exp = linalg.matrix_power, linalg.matrix_exp
lgamma, digamma, polygamma = special.gammaln, special.digamma, special.polygamma
igamma, igammac, mvlgamma = special.gammainc, special.gammaincc, special.multigammaln
i0, orgqr = special.i0, linalg.householder_product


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


@CPU_FP32
def geqrf(input: Tensor) -> Any:
    return return_types.geqrf(call_host_op(HOUSEHOLDER_QR, input))


@CPU_FP32
def ormqr(
    input: Tensor, input2: Tensor, input3: Tensor, left: bool = True, transpose: bool = False
) -> Tensor:
    """Multiply `input3` by the `Q` whose reflections `geqrf` gave, or by its adjoint."""
    vectors, weights = linalg._reflections("ormqr", input, input2)
    first, second = (weights.mH, vectors.mH) if transpose else (vectors, weights)
    return input3 - (first @ (second @ input3) if left else input3 @ first @ second)


def lu(A: Tensor, pivot: bool = True, get_infos: bool = False) -> Any:
    return tuple(linalg.lu_factor_ex(A, pivot=pivot))[: 3 if get_infos else 2]


def lu_solve(input: Tensor, LU_data: Tensor, LU_pivots: Tensor) -> Tensor:
    return linalg.lu_solve(LU_data, LU_pivots, input)


def lu_unpack(
    LU_data: Tensor, LU_pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True
) -> Any:
    permutation = lower = upper = LU_data.new_empty(0)
    if unpack_pivots:
        permutation = linalg._permutation(LU_data, LU_pivots)
    if unpack_data:
        rows, count = LU_data.shape[-2], min(LU_data.shape[-2:])
        lower = LU_data[..., :count].tril(-1) + torch.eye(rows, count, dtype=LU_data.dtype)
        upper = LU_data[..., :count, :].triu()
    return return_types.lu_unpack(permutation, lower, upper)


@CPU_FP32
def triangular_solve(
    input: Tensor,
    A: Tensor,
    upper: bool = True,
    transpose: bool = False,
    unitriangular: bool = False,
) -> Any:
    system = A.mT if transpose else A
    found = linalg.solve_triangular(
        system, input, upper=upper != transpose, unitriangular=unitriangular
    )
    return return_types.triangular_solve(found, A.expand(*found.shape[:-2], -1, -1).clone())


def svd_lowrank(
    A: Tensor, q: int | None = 6, niter: int | None = 2, M: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The leading `q` singular triples of `A - M`, by Halko et al.'s (2011) subspace iteration."""
    matrix = A if M is None else A - M
    count = min(6 if q is None else q, *matrix.shape[-2:])
    probes = torch.randn(matrix.shape[-1], count, dtype=matrix.dtype, device=matrix.device)
    basis = linalg.qr(matrix @ probes).Q
    for _ in range(2 if niter is None else niter):
        basis = linalg.qr(matrix @ linalg.qr(matrix.mH @ basis).Q).Q
    u, values, vh = linalg.svd(basis.mH @ matrix, full_matrices=False)
    return basis @ u, values, vh.mH


def pca_lowrank(
    A: Tensor, q: int | None = None, center: bool = True, niter: int = 2
) -> tuple[Tensor, Tensor, Tensor]:
    if not 0 <= (q or 0) <= min(A.shape[-2:]) or niter < 0:
        raise ValueError(f"pca_lowrank cannot take q={q} and niter={niter} for {list(A.shape)}.")
    return svd_lowrank(A, q, niter, A.mean(-2, keepdim=True) if center else None)


@Policy(cuda="lower")
def chain_matmul(*matrices: Tensor) -> Tensor:
    return matrices[0].clone() if len(matrices) == 1 else linalg.multi_dot(matrices)


@Policy(cuda="off")
def vander(x: Tensor, N: int | None = None, increasing: bool = False) -> Tensor:
    powers = linalg.vander(x, N)
    return powers if increasing else powers.flip(-1)


def dropout(input: Tensor, p: float = 0.5, train: bool = True) -> Tensor:
    return functional.dropout(input, p, train)


def selu_(input: Tensor) -> Tensor:
    return functional.selu(input, inplace=True)


def celu_(input: Tensor, alpha: float = 1.0) -> Tensor:
    return functional.celu(input, alpha, inplace=True)


def threshold_(input: Tensor, threshold: float, value: float) -> Tensor:
    return functional.threshold(input, threshold, value, inplace=True)


def _shape_as_tensor(input: Tensor) -> Tensor:
    return torch.tensor(input.shape, dtype=torch.int64)


def embedding(
    weight: Tensor,
    indices: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    padding = None if padding_idx < 0 else padding_idx
    return functional.embedding(indices, weight, padding, None, 2, scale_grad_by_freq, sparse)


def _older_window(make: Any, length: int, periodic: bool, options: dict[str, Any]) -> Tensor:
    """These take any float dtype."""
    dtype = options.pop("dtype", None) or torch.get_default_dtype()
    if length < 0 or not dtype.is_floating_point:
        raise ShapeError(f"A window has 0 or more floats, not {length} of {dtype}.")
    requires_grad = options.pop("requires_grad", False)
    window: Tensor = make(length, sym=not periodic, dtype=torch.float64, **options)
    return window.to(dtype).requires_grad_(requires_grad)


def bartlett_window(window_length: int, periodic: bool = True, **options: Any) -> Tensor:
    return _older_window(windows.bartlett, window_length, periodic, options)


def kaiser_window(
    window_length: int, periodic: bool = True, beta: float = 12.0, **options: Any
) -> Tensor:
    return _older_window(windows.kaiser, window_length, periodic, options | {"beta": abs(beta)})


def constant_pad_nd(input: Tensor, pad: Sequence[int], value: float = 0) -> Tensor:
    return functional.pad(input, pad, value=value)


def grid_sampler(
    input: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Tensor:
    mode = ("bilinear", "nearest", "bicubic")[interpolation_mode]
    padding = ("zeros", "border", "reflection")[padding_mode]
    return functional.grid_sample(input, grid, mode, padding, align_corners)


grid_sampler_2d = grid_sampler_3d = grid_sampler


def batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    operands = input, running_mean, running_var, weight, bias
    return functional.batch_norm(*operands, training, momentum, eps)


def _softmax_backward_data(
    grad_output: Tensor, output: Tensor, dim: int, input_dtype: Any
) -> Tensor:
    """The gradient of `softmax`, which a custom `autograd.Function` may call."""
    return _softmax_gradient(grad_output, output, dim, is_log=False).to(input_dtype)


def _log_softmax_backward_data(
    grad_output: Tensor, output: Tensor, dim: int, input_dtype: Any
) -> Tensor:
    return _softmax_gradient(grad_output, output, dim, is_log=True).to(input_dtype)


@rounded_once
def _softmax_gradient(grad: Tensor, output: Tensor, dim: int, *, is_log: bool) -> Tensor:
    if is_log:
        return grad - output.exp() * grad.sum(dim, keepdim=True)
    return output * (grad - (grad * output).sum(dim, keepdim=True))


def _statistics(x: Tensor, dims: Sequence[int], eps: float, keepdim: bool = False) -> list[Tensor]:
    """The mean and the reciprocal of the standard deviation."""
    variance, mean = torch.var_mean(x, dims, correction=0, keepdim=keepdim)
    return [mean, (variance + eps).rsqrt()]


def native_batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    y = batch_norm(input, weight, bias, running_mean, running_var, training, momentum, eps, False)
    if not training:
        return y, input.new_empty(0), input.new_empty(0)
    return y, *_statistics(input.detach(), [0, *range(2, input.ndim)], eps)


@CUDA_FP32
def native_layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> tuple[Tensor, ...]:
    y = functional.layer_norm(input, normalized_shape, weight, bias, eps)
    return y, *_statistics(input.detach(), range(-len(normalized_shape), 0), eps, keepdim=True)


def native_group_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    N: int,
    C: int,
    HxW: int,
    group: int,
    eps: float,
) -> tuple[Tensor, ...]:
    y = functional.group_norm(input, group, weight, bias, eps)
    return y, *_statistics(input.reshape(N, group, C // group * HxW), [2], eps)
