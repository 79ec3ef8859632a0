"""The top level's forms of two layers, whose signatures differ from `nn.functional`'s."""

from __future__ import annotations

from jitloom.torch._tensor import Tensor
from jitloom.torch.nn import functional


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
