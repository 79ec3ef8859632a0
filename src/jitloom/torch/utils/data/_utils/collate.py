"""Joining samples into a batch."""

from __future__ import annotations

import copy
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from jitloom import torch
from jitloom._engine.errors import ShapeError
from jitloom._engine.tensor.flushing import compute
from jitloom.torch._tensor.exchange import peek_elements
from jitloom.torch._tensor.tensor import Tensor


def _like_mapping(model: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    if not isinstance(model, MutableMapping):
        return items
    rebuilt = copy.copy(model)
    rebuilt.update(items)
    return rebuilt


def _like_sequence(model: Sequence[Any], items: list[Any]) -> Any:
    return type(model)(*items) if hasattr(model, "_fields") else items


def _is_numeric(x: Any) -> bool:
    return isinstance(x, np.ndarray | np.generic) and x.dtype.kind not in "OSU"


def _stacked(arrays: Sequence[Any]) -> Any:
    shapes = list(dict.fromkeys(np.shape(array) for array in arrays))
    if len(shapes) > 1:
        raise ShapeError(
            f"The samples of a batch must be of equal size, but have shapes {shapes}.",
            hint="Pad them in a collate_fn.",
        )
    return torch.tensor(np.stack(arrays))


def default_collate(batch: Sequence[Any]) -> Any:
    """Stack the tensors, arrays and numbers in each place of the samples. Strings stay apart."""
    first = batch[0]
    if isinstance(first, Tensor):
        if any(x.requires_grad or x.dtype != first.dtype or x.is_complex() for x in batch):
            return torch.stack(list(batch))
        compute([x._base._stored for x in batch[:1] if x._base is not None])
        # On the host: a recorded stack would need a plan for each batch size.
        return _stacked([*map(peek_elements, batch)])
    if _is_numeric(first):
        return _stacked(batch)
    if isinstance(first, int | float):
        return torch.tensor(batch, dtype=torch.float64 if isinstance(first, float) else None)
    if isinstance(first, str | bytes):
        return batch
    if isinstance(first, Mapping):
        return _like_mapping(first, {k: default_collate([x[k] for x in batch]) for k in first})
    if not isinstance(first, Sequence):
        raise TypeError(
            "default_collate joins tensors, arrays, numbers, strings, dicts and lists, "
            f"but a sample holds a {type(first).__name__}."
        )
    if any(len(sample) != len(first) for sample in batch):
        raise ShapeError("The samples of a batch must be of equal size, but their lengths differ.")
    return _like_sequence(first, [default_collate(place) for place in zip(*batch, strict=True)])


def default_convert(data: Any) -> Any:
    """Make tensors of the arrays in one sample."""
    if _is_numeric(data):
        return torch.as_tensor(data)
    if isinstance(data, Mapping):
        return _like_mapping(data, {key: default_convert(data[key]) for key in data})
    if isinstance(data, list | tuple):
        return _like_sequence(data, [*map(default_convert, data)])
    return data
