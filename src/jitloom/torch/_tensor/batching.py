"""Batched tensors, with which `vmap` runs its function's Python once.

A batched tensor holds one tensor for each slice. A `__torch_function__` mode applies each op that
meets one to all of its slices. Nested maps are nested modes, whose slices are batched in turn.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any, NoReturn

import numpy as np

from jitloom._engine.errors import JitloomError
from jitloom._engine.layers.trees import sequence_like
from jitloom._engine.tensor.storage import Storage, placeholder_value
from jitloom._engine.tensor.tape import STOPPED
from jitloom._engine.tensor.vmap import SliceLoop, unmapped_write
from jitloom.torch._ops.dispatch import MODES_IN_USE, STATE, F, handle_torch_function
from jitloom.torch._tensor.tensor import Tensor


class _Slices:
    """The backing of a batched tensor, which has no value of its own."""

    def __init__(self, level: Batching, tensors: Sequence[Tensor]) -> None:
        self.level, self.tensors = level, tensors

    def read(self, *_: object) -> NoReturn:
        raise JitloomError(
            "A tensor that vmap maps over was used outside its function, or by code that vmap "
            "cannot map.",
            hint="Return it from the function, or loop over the slices yourself.",
        )

    write = read


def _storages_under(x: Tensor) -> Iterator[Storage]:
    if type(backing := x._storage.backing) is _Slices:
        for each in backing.tensors:
            yield from _storages_under(each)
    else:
        yield from [base._storage for base in x._bases()]


class Batching:
    """The mode of one call of a mapped function."""

    def __init__(self, count: int, randomness: str, mapped: Sequence[Tensor]) -> None:
        self.count, self._randomness = count, randomness
        self._mapped = {storage for x in mapped for storage in _storages_under(x)}

    def slices_of(self, x: Any) -> Sequence[Any] | None:
        """What each slice has for a tensor, list or tuple, or None if that is not batched."""
        if isinstance(x, Tensor):
            backing = x._storage.backing
            return backing.tensors if type(backing) is _Slices and backing.level is self else None
        found = [*map(self.slices_of, x)] if isinstance(x, list | tuple) else []
        if not any(found):
            return None
        columns = [each or repeat(item) for each, item in zip(found, x, strict=True)]
        return [sequence_like(x, row) for row in zip(*columns, strict=False)]

    def batched(self, who: str, slices: Sequence[Any]) -> Any:
        """The inverse of `slices_of`."""
        first = slices[0]
        if isinstance(first, list | tuple):
            return sequence_like(first, [self.batched(who, x) for x in zip(*slices, strict=True)])
        if isinstance(first, str) and len(set(slices)) > 1:
            return f"BatchedTensor({', '.join(slices)})"
        if isinstance(first, Tensor) and all(x._stored.type is first._stored.type for x in slices):
            result = object.__new__(Tensor)
            result._storage = Storage(placeholder_value(first._stored.type), _Slices(self, slices))
            result._grad_fn = STOPPED
            return result
        is_number = isinstance(first, int | float | complex)
        if isinstance(first, Tensor | np.ndarray) or (is_number and len(set(slices)) > 1):
            raise JitloomError(
                f"vmap cannot map {who}, since each slice gives another value or shape.",
                hint="Use torch.where for control flow and masks, or loop over the slices.",
            )
        return first

    def __torch_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        given = args, (*kwargs.values(),)
        calls, own = self.slices_of(given), args and self.slices_of(args[0])
        if calls and not own and func.__name__ == "__set__":
            raise unmapped_write()
        results, loop = [], SliceLoop(self._randomness, self._mapped)
        for positional, values in calls or repeat(given, self.count):
            with loop.next_slice():
                results.append(func(*positional, **dict(zip(kwargs, values, strict=True))))
            if not (calls or loop.draws_differ):
                return results[0]
        return args[0] if own and results[0] is own[0] else self.batched(func.__name__, results)


def is_batching() -> bool:
    return bool(MODES_IN_USE) and any(type(mode) is Batching for mode in STATE.modes)


def per_slice(function: F) -> F:
    """For a function that looks at the tape, where each slice has its own nodes."""

    @functools.wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        if is_batching():
            return handle_torch_function(call, (), *args, **keywords)
        return function(*args, **keywords)

    return call  # type: ignore[return-value]
