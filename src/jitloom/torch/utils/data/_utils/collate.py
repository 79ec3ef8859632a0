"""Joining samples into a batch."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from jitloom import torch
from jitloom._engine.errors import ShapeError
from jitloom._engine.tensor.flushing import compute
from jitloom.torch._tensor.exchange import peek_elements
from jitloom.torch._tensor.tensor import Tensor

np_str_obj_array_pattern = re.compile("[OSU]")
"""Finds, in a dtype's `str`, the kinds that no tensor has."""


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


def collate_tensor_fn(batch: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    first = batch[0]
    is_plain = type(first) is Tensor and not first.is_complex()
    if not is_plain or any(x.requires_grad or x.dtype != first.dtype for x in batch):
        return torch.stack(list(batch))
    compute([x._base._stored for x in batch[:1] if x._base is not None])
    # On the host: a recorded stack would need a plan for each batch size.
    return _stacked([*map(peek_elements, batch)])


def collate_numpy_array_fn(batch: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    if not _is_numeric(batch[0]):
        raise _cannot_join(f"NumPy array of {batch[0].dtype}")
    return _stacked(batch)


def collate_float_fn(batch: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    return torch.tensor(batch, dtype=torch.float64)


def collate_int_fn(batch: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    return torch.tensor(batch)


def collate_str_fn(batch: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    return batch


default_collate_fn_map: dict[Any, Callable[..., Any]] = {
    Tensor: collate_tensor_fn,
    np.ndarray: collate_numpy_array_fn,
    (np.bool_, np.number): collate_numpy_array_fn,
    float: collate_float_fn,
    int: collate_int_fn,
    str: collate_str_fn,
    bytes: collate_str_fn,
}
"""What joins the samples of each type. A program may add its own."""


def _cannot_join(what: str) -> TypeError:
    return TypeError(
        "default_collate joins tensors, arrays, numbers, strings, dicts and lists, "
        f"but a sample holds a {what}."
    )


def collate(batch: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    """Join each place of the samples by the function for its type, or else for a base of it."""
    first, joins = batch[0], collate_fn_map or {}
    inherited = (join for kind, join in joins.items() if isinstance(first, kind))
    if join := joins.get(type(first)) or next(inherited, None):
        return join(batch, collate_fn_map=collate_fn_map)
    inner = partial(collate, collate_fn_map=collate_fn_map)
    if isinstance(first, Mapping):
        return _like_mapping(first, {k: inner([x[k] for x in batch]) for k in first})
    if not isinstance(first, Sequence):
        raise _cannot_join(type(first).__name__)
    if any(len(sample) != len(first) for sample in batch):
        raise ShapeError("The samples of a batch must be of equal size, but their lengths differ.")
    return _like_sequence(first, [inner(place) for place in zip(*batch, strict=True)])


def default_collate(batch: Sequence[Any]) -> Any:
    """Stack the tensors, arrays and numbers in each place of the samples. Strings stay apart."""
    return collate(batch, collate_fn_map=default_collate_fn_map)


def default_convert(data: Any) -> Any:
    """Make tensors of the arrays in one sample."""
    if _is_numeric(data):
        return torch.as_tensor(data)
    if isinstance(data, Mapping):
        return _like_mapping(data, {key: default_convert(data[key]) for key in data})
    if isinstance(data, list | tuple):
        return _like_sequence(data, [*map(default_convert, data)])
    return data
