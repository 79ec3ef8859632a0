"""Activation functions, and dropout of elements and of channels."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from jitloom import torch
from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.capture import warn
from jitloom._engine.ops import activations, random
from jitloom._engine.ops.checks import check_choice, check_probability
from jitloom.torch._compat.absent import publish_module
from jitloom.torch._ops.autocast import CUDA_FP32, LOWER
from jitloom.torch._ops.pointwise import check_no_wrap
from jitloom.torch._ops.random import stream
from jitloom.torch._tensor.memory_formats import laid_out_by
from jitloom.torch._tensor.recording import axes_in, record
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.nn.functional._common import is_batched, maybe_in_place, variant

_SELU = 1.6732632423543772, 1.0507009873554805


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    return maybe_in_place(input, record(activations.relu, input), inplace)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    return maybe_in_place(input, record(activations.relu6, input), inplace)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    return maybe_in_place(input, record(activations.leaky_relu, input, negative_slope), inplace)


@LOWER
def prelu(input: Tensor, weight: Tensor) -> Tensor:
    if weight.ndim > 1:
        raise ShapeError(f"prelu takes one slope or a vector, but got {list(weight.shape)}.")
    return laid_out_by(record(activations.prelu, input, weight), input)


def rrelu(
    input: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    inplace: bool = False,
) -> Tensor:
    """The slope is random in training, and otherwise the mean of its bounds."""
    if lower > upper:
        raise RuntimeError(f"rrelu got lower={lower}, which is above upper={upper}.")
    slope = torch.empty_like(input).uniform_(lower, upper) if training else (lower + upper) / 2
    return maybe_in_place(input, record(activations.leaky_relu, input, slope), inplace)


def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    check_no_wrap(input, threshold, value)
    return maybe_in_place(input, record(activations.threshold, input, threshold, value), inplace)


def hardtanh(
    input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    if min_val > max_val:
        raise ValueError(f"hardtanh got min_val={min_val}, which is above max_val={max_val}.")
    if input._stored.type.dtype.is_integer:  # float bounds would promote it
        min_val, max_val = int(min_val), int(max_val)
        if min_val < 0 <= input._stored.type.dtype.limits[0]:
            raise RuntimeError(f"hardtanh cannot limit {input.dtype} to a negative min_val.")
        check_no_wrap(input, min_val, max_val)
    return maybe_in_place(input, record(activations.hardtanh, input, min_val, max_val), inplace)


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    return maybe_in_place(input, record(activations.elu, input, alpha), inplace)


def selu(input: Tensor, inplace: bool = False) -> Tensor:
    return maybe_in_place(input, record(activations.scaled_elu, input, *_SELU, 1.0), inplace)


def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    if alpha == 0:
        raise RuntimeError("celu divides by alpha, so that cannot be 0.")
    return maybe_in_place(
        input, record(activations.scaled_elu, input, alpha, 1.0, 1 / alpha), inplace
    )


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    check_choice("gelu", "approximate", approximate, ("none", "tanh"))
    return laid_out_by(record(activations.gelu, input, approximate=approximate == "tanh"), input)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    result = record(activations.silu, input) if input._parts is None else input * input.sigmoid()
    return maybe_in_place(input, result, inplace)


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    return maybe_in_place(input, record(activations.mish, input), inplace)


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    return maybe_in_place(input, record(activations.hard_sigmoid, input), inplace)


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    return maybe_in_place(input, record(activations.hard_swish, input), inplace)


def sigmoid(input: Tensor) -> Tensor:
    return laid_out_by(record(activations.sigmoid, input), input)


def logsigmoid(input: Tensor) -> Tensor:
    return laid_out_by(record(activations.log_sigmoid, input), input)


def tanh(input: Tensor) -> Tensor:
    return torch.tanh(input)


def tanhshrink(input: Tensor) -> Tensor:
    if input._parts is not None:
        return input - input.tanh()
    return laid_out_by(record(activations.tanh_shrink, input), input)


def softsign(input: Tensor) -> Tensor:
    if input._parts is not None:
        return input / (1 + abs(input))
    return laid_out_by(record(activations.softsign, input), input)


@CUDA_FP32
def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    return laid_out_by(record(activations.softplus, input, beta, threshold), input)


def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    return laid_out_by(record(activations.shrink, input, lambd, soft=False), input)


def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    if lambd < 0:
        raise RuntimeError(f"softshrink got lambd={lambd}, which cannot be negative.")
    return laid_out_by(record(activations.shrink, input, lambd, soft=True), input)


def glu(input: Tensor, dim: int = -1) -> Tensor:
    return laid_out_by(record(activations.glu, input, axis=dim), input)


def _implicit_axis(who: str, x: Tensor, stacklevel: int) -> int:
    axis = 0 if x.ndim in (0, 1, 3) else 1
    warn(f"{who} got no dim, and guesses dim={axis}.", stacklevel=stacklevel + 1)
    return axis


@CUDA_FP32
def softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None
) -> Tensor:
    axis = _implicit_axis("softmax", input, _stacklevel) if dim is None else dim
    return input.softmax(axis, dtype=dtype)


@CUDA_FP32
def softmin(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None
) -> Tensor:
    return softmax(-input, dim, _stacklevel + 1, dtype)


@CUDA_FP32
def log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None
) -> Tensor:
    axis = _implicit_axis("log_softmax", input, _stacklevel) if dim is None else dim
    return input.log_softmax(axis, dtype=dtype)


@CUDA_FP32
def gumbel_softmax(
    logits: Tensor, tau: float = 1, hard: bool = False, eps: float = 1e-10, dim: int = -1
) -> Tensor:
    """A Gumbel-softmax sample. If `hard` it is one-hot, with a straight-through gradient."""
    if eps != 1e-10:
        warn("gumbel_softmax has no use for eps.", stacklevel=3)
    axes, drawn = axes_in("gumbel_softmax", logits, dim), stream(logits.numel())
    return record(random.gumbel_softmax, *drawn, logits, tau, axes=axes, hard=bool(hard))


def _in_place(function: Any) -> Callable[..., Any]:
    def in_place(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        return function(input, *args, **kwargs, inplace=True)

    return variant(in_place, function, "_")


relu_, leaky_relu_, rrelu_, threshold_ = map(_in_place, (relu, leaky_relu, rrelu, threshold))
hardtanh_, elu_, selu_, celu_ = map(_in_place, (hardtanh, elu, selu, celu))


def _dropout(
    op: Any, x: Tensor, p: float, training: bool, inplace: bool, independent: int | None = None
) -> Tensor:
    check_probability("dropout", p)
    if not training or p == 0:
        return x
    shape = x._stored.type.shape[:independent]
    result = record(op, x, *stream(math.prod(shape)), float(p), independent=len(shape))
    return maybe_in_place(x, result, inplace)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zero each element with probability `p`, and divide the others by 1 - p."""
    return _dropout(random.dropout, input, p, training, inplace)


def dropout1d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    independent = 1 + is_batched("dropout1d", input, 1)
    return _dropout(random.dropout, input, p, training, inplace, independent)


def dropout2d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """The first two axes are always the batch and the channels."""
    if input.ndim < 2:
        raise ShapeError(f"dropout2d needs a batch and channels, not shape {list(input.shape)}.")
    return _dropout(random.dropout, input, p, training, inplace, 2)


def dropout3d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    return _dropout(random.dropout, input, p, training, inplace, 1 + (input.ndim == 5))


def alpha_dropout(
    input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False
) -> Tensor:
    """Keeps the mean and the variance that SELU gives."""
    return _dropout(random.alpha_dropout, input, p, training, inplace)


def feature_alpha_dropout(
    input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False
) -> Tensor:
    return _dropout(random.alpha_dropout, input, p, training, inplace, 2)


publish_module(globals())
