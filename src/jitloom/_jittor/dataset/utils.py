"""Turning a list of samples into a batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.errors import ShapeError
from jitloom._jittor.arguments import check_fits, engine_dtype
from jitloom._jittor.var import Var

__all__ = ["collate_batch"]


def collate_batch(batch: Sequence[Any]) -> Any:
    """Stack each field of the samples along a new first axis.

    Integers become int32 and Python's floats float32. Strings, and whatever else is no array or
    container, stay a list.
    """
    first = batch[0]
    if isinstance(first, Var):
        stacked = _stacked(batch)
        return Var(stacked, stacked.dtype.name)
    if isinstance(first, Real | np.bool_):
        return _numbers(batch)
    if isinstance(first, str | bytes):
        return list(batch)
    if isinstance(first, Mapping):
        _check_alike("keys", [set(sample) for sample in batch])
        return {key: collate_batch([sample[key] for sample in batch]) for key in first}
    if isinstance(first, Sequence):
        _check_alike("lengths", [len(sample) for sample in batch])
        fields = [collate_batch(field) for field in zip(*batch, strict=True)]
        return tuple(fields) if isinstance(first, tuple) else fields
    if hasattr(type(first), "__array_interface__") or hasattr(first, "__array__"):
        return _stacked(batch)
    return list(batch)


def _numbers(batch: Sequence[Any]) -> NDArray[Any]:
    """All of the field decides, so that a 0 at its head does not truncate the 0.5 behind it."""
    if all(isinstance(each, Integral) for each in batch):
        check_fits("A batch", int(min(batch)), int(max(batch)), engine_dtype("int32"))
        return np.array(batch, np.int32)
    for each in batch:
        if not isinstance(each, Real | np.bool_) and getattr(each, "shape", None) != ():
            raise TypeError(f"A field of the batch mixes numbers with {each!r}.")
    return np.array(batch, None if isinstance(batch[0], np.generic) else np.float32)


def _stacked(batch: Sequence[Any]) -> NDArray[Any]:
    arrays = [np.asarray(each) for each in batch]
    _check_alike("shapes", [list(array.shape) for array in arrays])
    stacked = np.empty((len(arrays), *arrays[0].shape), np.result_type(*{a.dtype for a in arrays}))
    return np.stack(arrays, out=stacked)


def _check_alike(what: str, found: list[Any]) -> None:
    for number, each in enumerate(found):
        if each != found[0]:
            raise ShapeError(
                f"Samples 0 and {number} of a batch have different {what}: {found[0]} and {each}.",
                hint="Make them alike, or override collate_batch.",
            )
