"""Embedding lookups and one-hot encoding."""

from __future__ import annotations

import math
import operator

from jitloom import torch
from jitloom._engine.errors import DTypeError, ShapeError
from jitloom._engine.ir.dtypes import INT64
from jitloom._engine.ops import embedding as embedding_ops
from jitloom._engine.ops.checks import check_choice
from jitloom._engine.tensor.saved import saving
from jitloom.torch._tensor.recording import record
from jitloom.torch._tensor.sparse_gradients import note_lookup
from jitloom.torch._tensor.tensor import Tensor

__all__ = ["embedding", "embedding_bag", "one_hot"]


def _check_indices(who: str, indices: Tensor) -> None:
    if not isinstance(indices, Tensor):
        raise TypeError(f"{who} takes a Tensor of integers, but got a {type(indices).__name__}.")
    if not indices._stored.type.dtype.is_integer:
        raise DTypeError(f"{who} takes integers, but got {indices.dtype}.", hint="Call .long().")


def padding_row(padding_idx: int | None, rows: int) -> int | None:
    if padding_idx is not None and not -rows <= padding_idx < rows:
        raise AssertionError(f"padding_idx={padding_idx} is not among the {rows} rows.")
    return None if padding_idx is None else operator.index(padding_idx) % rows


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """Row `padding_idx` gets no gradient. `max_norm` shrinks the looked-up rows of `weight` itself.

    The gradient is dense, whatever `sparse` allows.
    """
    _check_indices("embedding", input)
    if max_norm is not None:
        table, power = weight.detach(), None if norm_type == math.inf else float(norm_type)
        table._write(record(embedding_ops.embedding_renorm, table, input, float(max_norm), power))
    if weight._parts is not None:
        options = padding_idx, None, norm_type, scale_grad_by_freq, sparse
        return Tensor._from_parts(*[embedding(input, part, *options) for part in weight._parts])
    if padding_idx is None and not scale_grad_by_freq:
        rows = record(embedding_ops.embedding, input, weight, wrap=False)
    else:
        operands = input, weight, padding_row(padding_idx, len(weight))
        op = embedding_ops.embedding_with_gradient_rules
        rows = record(op, *operands, by_frequency=bool(scale_grad_by_freq))
    if sparse:
        note_lookup(weight, rows, lambda: _rows_looked_up(input, weight, padding_idx))
    return rows


def _rows_looked_up(indices: Tensor, weight: Tensor, padding_idx: int | None) -> Tensor:
    padding = padding_row(padding_idx, len(weight))
    return record(embedding_ops.named_rows, indices, padding, rows=len(weight))


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """Pools each bag: a row of a matrix of indices, or a run that `offsets` starts."""
    check_choice("embedding_bag", "mode", mode, ("sum", "mean", "max"))
    if mode == "max" and scale_grad_by_freq:
        raise ValueError("embedding_bag in mode 'max' cannot scale the gradient by frequency.")
    if input.ndim != (2 if offsets is None else 1):
        raise ShapeError(
            "embedding_bag takes a matrix of indices, or a vector and offsets, "
            f"but the indices have shape {list(input.shape)}."
        )
    if offsets is not None:
        _check_indices("embedding_bag", offsets)
        if offsets.ndim != 1:
            raise ShapeError(f"embedding_bag takes a vector of offsets, not {list(offsets.shape)}.")
    indices, closed = input.flatten(), bool(include_last_offset) and offsets is not None
    rows = embedding(indices, weight, None, max_norm, norm_type, scale_grad_by_freq)
    if sparse:
        note_lookup(weight, rows, lambda: _rows_looked_up(indices, weight, padding_idx))
    factors = None
    if per_sample_weights is not None:
        if mode != "sum":
            raise NotImplementedError("embedding_bag takes per_sample_weights in mode 'sum' only.")
        if per_sample_weights.shape != input.shape:
            raise ShapeError("embedding_bag needs one of per_sample_weights for each index.")
        factors = saving("embedding_bag", per_sample_weights.reshape(-1, 1), weight)
    if offsets is None and padding_idx is None and mode != "max":
        return record(embedding_ops.equal_bags, rows, factors, shape=tuple(input.shape), op=mode)
    starts = torch.arange(len(input)) * input.shape[1] if offsets is None else offsets
    counted = None if padding_idx is None else indices != padding_row(padding_idx, len(weight))
    return record(
        embedding_ops.embedding_bag, rows, starts, counted, factors, op=mode, closed=closed
    )


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """By default there are as many classes as the greatest label needs."""
    _check_indices("one_hot", tensor)
    if num_classes < -1:
        raise ShapeError(f"one_hot got num_classes={num_classes}; give a count, or -1.")
    classes = int(tensor.max()) + 1 if num_classes == -1 else operator.index(num_classes)
    return record(embedding_ops.one_hot, tensor, classes=classes, dtype=INT64)
