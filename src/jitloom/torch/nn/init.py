"""Initial values. Each function refills the tensor that it is given, unrecorded, and returns it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from jitloom import torch
from jitloom._engine.ir.dtypes import FLOAT64
from jitloom._engine.ops.init import calculate_gain as calculate_gain
from jitloom._engine.ops.init import fan, is_in_a_tail, kaiming_std, truncated_normal, xavier_std
from jitloom.torch._compat.absent import publish_module, unsupported
from jitloom.torch._ops.dispatch import overridable
from jitloom.torch._ops.random import stream
from jitloom.torch._tensor.recording import record
from jitloom.torch._tensor.tensor import Tensor

_F = TypeVar("_F", bound=Callable[..., Any])


def _overridable(plain: _F) -> _F:
    """Only four are overridable. For the others, `__torch_function__` sees the methods called."""
    return overridable(plain, all_by_keyword=True)


def _refill(tensor: Tensor, fill: Callable[..., Any], *settings: Any, **options: Any) -> Tensor:
    with torch.no_grad():
        fill(*settings, **options)
    return tensor


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, int]:
    return fan(tensor.shape, "fan_in"), fan(tensor.shape, "fan_out")


def _calculate_correct_fan(tensor: Tensor, mode: str) -> int:
    return fan(tensor.shape, mode.lower())


@_overridable
def constant_(tensor: Tensor, val: float) -> Tensor:
    return _refill(tensor, tensor.fill_, val)


def zeros_(tensor: Tensor) -> Tensor:
    return _refill(tensor, tensor.zero_)


def ones_(tensor: Tensor) -> Tensor:
    return _refill(tensor, tensor.fill_, 1.0)


def eye_(tensor: Tensor) -> Tensor:
    if tensor.ndim != 2:
        raise ValueError(f"eye_ fills a matrix, but the shape is {list(tensor.shape)}.")
    return _refill(tensor, tensor.copy_, torch.eye(*tensor.shape, device=tensor.device))


def dirac_(tensor: Tensor, groups: int = 1) -> Tensor:
    """A convolution's weight that passes on as many channels as it can."""
    if tensor.ndim not in (3, 4, 5) or tensor.shape[0] % groups:
        raise ValueError(f"dirac_ cannot fill shape {list(tensor.shape)} in {groups} groups.")
    filters, channels, *kernel = tensor.shape
    centre = (slice(None), slice(None), *(taps // 2 for taps in kernel))
    passing = torch.eye(filters // groups, channels, device=tensor.device).repeat(groups, 1)
    return _refill(zeros_(tensor), tensor.__setitem__, centre, passing)


@_overridable
def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Any = None) -> Tensor:
    return _refill(tensor, tensor.uniform_, a, b, generator=generator)


@_overridable
def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Any = None) -> Tensor:
    return _refill(tensor, tensor.normal_, mean, std, generator=generator)


def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Any = None,
) -> Tensor:
    """Normal, given that it lies from `a` to `b`: these are values, not multiples of `std`."""
    if tensor.is_meta:
        return tensor
    dtype = FLOAT64 if is_in_a_tail(mean, std, a, b) else tensor.dtype._engine
    operands = *stream(tensor.numel(), generator), *map(float, (mean, std, a, b))
    draws = record(truncated_normal, *operands, shape=tuple(tensor.shape), dtype=dtype)
    return _refill(tensor, tensor.copy_, draws)


def _uniform_with_std(tensor: Tensor, std: float, generator: Any) -> Tensor:
    bound = math.sqrt(3) * std
    return _refill(tensor, tensor.uniform_, -bound, bound, generator=generator)


def xavier_uniform_(tensor: Tensor, gain: float = 1.0, generator: Any = None) -> Tensor:
    return _uniform_with_std(tensor, xavier_std(tensor.shape, gain), generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Any = None) -> Tensor:
    return _refill(tensor, tensor.normal_, 0.0, xavier_std(tensor.shape, gain), generator=generator)


@_overridable
def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Any = None,
) -> Tensor:
    """`a` is the slope of a "leaky_relu"."""
    std = kaiming_std(tensor.shape, mode.lower(), nonlinearity, a)
    return _uniform_with_std(tensor, std, generator)


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Any = None,
) -> Tensor:
    """`a` is the slope of a "leaky_relu"."""
    std = kaiming_std(tensor.shape, mode.lower(), nonlinearity, a)
    return _refill(tensor, tensor.normal_, 0.0, std, generator=generator)


def orthogonal_(tensor: Tensor, gain: float = 1, generator: Any = None) -> Tensor:
    """Orthonormal rows or columns, whichever are fewer. The axes after the first count as one."""
    if tensor.ndim < 2:
        raise ValueError(f"orthogonal_ needs two axes, but the shape is {list(tensor.shape)}.")
    if tensor.is_complex():
        raise unsupported("orthogonal_ for complex tensors")
    if tensor.numel() == 0 or tensor.is_meta:
        return tensor
    sides = tensor.shape[0], tensor.numel() // tensor.shape[0]
    tall = tensor.new_empty(max(sides), min(sides), dtype=torch.float64).normal_(
        generator=generator
    )
    q, r = (each._read() for each in torch.linalg.qr(tall))
    q *= np.sign(r.diagonal()) * gain  # the signs make every such matrix equally likely
    matrix = q.T if sides[0] < sides[1] else q
    return _refill(tensor, tensor.copy_, tensor.new_tensor(matrix.reshape(tensor.shape)))


def sparse_(tensor: Tensor, sparsity: float, std: float = 0.01, generator: Any = None) -> Tensor:
    """Normal, with the fraction `sparsity` of each column set to zero."""
    if tensor.ndim != 2:
        raise ValueError(f"sparse_ fills a matrix, but the shape is {list(tensor.shape)}.")
    ranks = torch.rand(tensor.shape, generator=generator, device=tensor.device).argsort(0)
    dropped = ranks < math.ceil(sparsity * tensor.shape[0])
    return _refill(normal_(tensor, 0.0, std, generator), tensor.masked_fill_, dropped, 0.0)


constant, dirac, eye, normal, uniform = constant_, dirac_, eye_, normal_, uniform_
kaiming_normal, kaiming_uniform, orthogonal = kaiming_normal_, kaiming_uniform_, orthogonal_
xavier_normal, xavier_uniform, sparse = xavier_normal_, xavier_uniform_, sparse_

publish_module(globals(), "calculate_gain")
