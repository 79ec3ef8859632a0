"""Dropout of elements and of channels."""

from __future__ import annotations

import math
from typing import Any

from jitloom._engine.errors import ShapeError
from jitloom._engine.ops import random as maths
from jitloom._engine.ops.checks import check_probability
from jitloom.torch._ops.random import stream
from jitloom.torch._recording import record
from jitloom.torch._tensor import Tensor
from jitloom.torch.nn.functional._common import is_batched, maybe_in_place

__all__ = [
    "alpha_dropout",
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "feature_alpha_dropout",
]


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
    return _dropout(maths.dropout, input, p, training, inplace)


def dropout1d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    return _dropout(
        maths.dropout, input, p, training, inplace, 1 + is_batched("dropout1d", input, 1)
    )


def dropout2d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """The first two axes are always the batch and the channels."""
    if input.ndim < 2:
        raise ShapeError(f"dropout2d needs a batch and channels, not shape {list(input.shape)}.")
    return _dropout(maths.dropout, input, p, training, inplace, 2)


def dropout3d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    return _dropout(maths.dropout, input, p, training, inplace, 1 + (input.ndim == 5))


def alpha_dropout(
    input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False
) -> Tensor:
    """Keeps the mean and the variance that SELU gives."""
    return _dropout(maths.alpha_dropout, input, p, training, inplace)


def feature_alpha_dropout(
    input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False
) -> Tensor:
    return _dropout(maths.alpha_dropout, input, p, training, inplace, 2)
