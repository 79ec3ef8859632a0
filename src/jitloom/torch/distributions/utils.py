"""What programs import to write distributions of their own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jitloom import torch
from jitloom._engine.errors import ShapeError
from jitloom.torch._compat.absent import publish_module
from jitloom.torch._tensor.tensor import Tensor


class lazy_property:  # noqa: N801
    """An attribute that is computed when it is first read, with gradients, unless it was set."""

    def __init__(self, wrapped: Callable[[Any], Any]) -> None:
        self.wrapped, self.__name__, self.__doc__ = wrapped, wrapped.__name__, wrapped.__doc__

    def __set_name__(self, owner: type, name: str) -> None:
        self.__name__ = name

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        with torch.enable_grad():
            value = self.wrapped(instance)
        setattr(instance, self.__name__, value)
        return value


def _as_tensor(x: Any, dtype: Any) -> Any:
    return x if isinstance(x, Tensor) else torch.tensor(x, dtype=dtype)


def broadcast_all(*values: Any) -> tuple[Any, ...]:
    """Tensors of one shape. Numbers take the dtype of the first tensor."""
    dtype = next((x.dtype for x in values if isinstance(x, Tensor)), torch.get_default_dtype())
    tensors = [_as_tensor(x, dtype) for x in values]
    if len({x.shape for x in tensors}) > 1:
        return tuple(torch.broadcast_tensors(*tensors))
    return tuple(tensors)


def _sum_rightmost(value: Any, dim: int) -> Any:
    return value.sum(list(range(-dim, 0))) if dim else value


def _standard_normal(shape: Sequence[int], dtype: Any, device: Any) -> Any:
    return torch.randn(shape, dtype=dtype, device=device)


def clamp_probs(probs: Any) -> Any:
    """Keep `probs` off 0 and 1, so that their logits are finite."""
    margin = torch.finfo(probs.dtype).eps
    return probs.clamp(margin, 1 - margin)


def logits_to_probs(logits: Any, is_binary: bool = False) -> Any:
    """From log-odds if `is_binary`, and otherwise from scores on the last axis."""
    return logits.sigmoid() if is_binary else logits.softmax(-1)


def probs_to_logits(probs: Any, is_binary: bool = False) -> Any:
    """The inverse of `logits_to_probs`, after `clamp_probs`."""
    return clamp_probs(probs).logit() if is_binary else clamp_probs(probs).log()


def tril_matrix_to_vec(mat: Any, diag: int = 0) -> Any:
    """The elements on and below the diagonal `diag`, row by row."""
    side = mat.shape[-1]
    if not -side <= diag < side:
        raise ValueError(f"A matrix of side {side} has no diagonal {diag}.")
    rows, columns = torch.tril_indices(side, side, diag)
    return mat[..., rows, columns]


def _side_of_triangle(count: int, diag: int) -> int:
    """Of the square matrix that has `count` elements on and below its diagonal `diag`."""
    side, held = max(0, -diag), 0
    while held < count:
        side += 1
        held += min(side, side + diag) + min(max(diag, 0), side - 1)
    if held != count:
        raise ShapeError(f"No square matrix has {count} elements up to its diagonal {diag}.")
    return side


def vec_to_tril_matrix(vec: Any, diag: int = 0) -> Any:
    """The inverse of `tril_matrix_to_vec`, with zeros elsewhere."""
    side = _side_of_triangle(vec.shape[-1], diag)
    rows, columns = torch.tril_indices(side, side, diag)
    matrix = vec.new_zeros(*vec.shape[:-1], side, side)
    matrix[..., rows, columns] = vec
    return matrix


publish_module(globals())
