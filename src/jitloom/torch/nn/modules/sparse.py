"""Embedding layers."""

from __future__ import annotations

from typing import Any, Self

from jitloom import torch
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.nn import functional, init
from jitloom.torch.nn.functional._embedding import padding_row
from jitloom.torch.nn.modules.module import Module
from jitloom.torch.nn.modules.utils import empty_parameter, non_default_repr
from jitloom.torch.nn.parameter import Parameter

__all__ = ["Embedding", "EmbeddingBag"]


class _EmbeddingBase(Module):
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim = shape = num_embeddings, embedding_dim
        self.padding_idx = padding_row(padding_idx, num_embeddings)
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        if _weight is None:
            self.weight = empty_parameter(shape, device, dtype).requires_grad_(not _freeze)
            self.reset_parameters()
        elif _weight.shape == shape:
            self.weight = Parameter(_weight, not _freeze)
        else:
            raise AssertionError(f"The weight has shape {list(_weight.shape)}, not {list(shape)}.")

    def reset_parameters(self) -> None:
        init.normal_(self.weight)
        if self.padding_idx is not None:
            with torch.no_grad():
                self.weight[self.padding_idx] = 0


def _table_shape(embeddings: Tensor) -> tuple[int, int]:
    if embeddings.ndim != 2:
        raise AssertionError(f"Embeddings are a matrix, but have shape {list(embeddings.shape)}.")
    return embeddings.shape[0], embeddings.shape[1]


class Embedding(_EmbeddingBase):
    def forward(self, input: Tensor) -> Tensor:
        limits = self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        return functional.embedding(input, self.weight, self.padding_idx, *limits)

    def extra_repr(self) -> str:
        limits = non_default_repr(self, padding_idx=None, max_norm=None, norm_type=2)
        options = non_default_repr(self, scale_grad_by_freq=False, sparse=False)
        return f"{self.num_embeddings}, {self.embedding_dim}{limits}{options}"

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Self:
        rows, width = _table_shape(embeddings)
        settings = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
        return cls(rows, width, *settings, _weight=embeddings, _freeze=freeze)


class EmbeddingBag(_EmbeddingBase):
    """The "sum", "mean" or "max" of the vectors of each bag of indices."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        settings = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
        super().__init__(num_embeddings, embedding_dim, *settings, _weight, False, device, dtype)
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        lookup = self.max_norm, self.norm_type, self.scale_grad_by_freq, self.mode, self.sparse
        bags = per_sample_weights, self.include_last_offset, self.padding_idx
        return functional.embedding_bag(input, self.weight, offsets, *lookup, *bags)

    def extra_repr(self) -> str:
        limits = non_default_repr(self, max_norm=None, norm_type=2, scale_grad_by_freq=False)
        settings = f"{limits}, mode={self.mode!r}{non_default_repr(self, padding_idx=None)}"
        return f"{self.num_embeddings}, {self.embedding_dim}{settings}"

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
    ) -> Self:
        rows, width = _table_shape(embeddings)
        settings = max_norm, norm_type, scale_grad_by_freq, mode, sparse
        bag = cls(rows, width, *settings, embeddings, include_last_offset, padding_idx)
        return bag.requires_grad_(not freeze)
