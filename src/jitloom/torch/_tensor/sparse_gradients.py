"""Which entries a sparse gradient would have. Gradients are dense, so a zero does not tell.

Only `SparseAdam` depends on it, so only its parameters are followed.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

from jitloom._engine.ir.capture import refuse_capture
from jitloom.torch._tensor.tensor import Tensor


class _Entries:
    """Masks that broadcast to a parameter, on their way from its lookups into its `grad`."""

    def __init__(self, parameter: Tensor) -> None:
        self._parameter = weakref.ref(parameter)
        self._is_hooked = False
        self._crossed: list[Tensor] = []
        self._arriving: list[Tensor] = []
        self._mask: Tensor | None = None
        self._serial = -1
        """Of the value of `grad` that `_mask` describes."""

    def watch(self, parameter: Tensor, result: Tensor, mask: Tensor) -> None:
        if not self._is_hooked:
            parameter.register_hook(self._arrive)
            parameter.register_post_accumulate_grad_hook(self._accumulate)
            self._is_hooked = True
        result.register_hook(lambda grad: self._crossed.append(mask))

    def _arrive(self, grad: Tensor) -> None:
        """`autograd.grad` gets this far, but does not accumulate."""
        earlier = self.mask()
        self._arriving, self._crossed = self._crossed + ([] if earlier is None else [earlier]), []

    def _accumulate(self, parameter: Any) -> None:
        self._mask = reduce(operator.or_, self._arriving) if self._arriving else None
        self._arriving, self._serial = [], parameter.grad._stored.serial

    def mask(self) -> Tensor | None:
        """A gradient that has since been scaled keeps its entries, and a zeroed one has none."""
        grad = getattr(self._parameter(), "grad", None)
        if grad is None or self._mask is None:
            return None
        return self._mask if grad._stored.serial == self._serial else self._mask & grad.any()


_FOLLOWED: dict[int, _Entries] = {}


def follow_lookups(parameters: Iterable[Tensor]) -> None:
    for each in parameters:
        if id(each) not in _FOLLOWED:
            _FOLLOWED[id(each)] = _Entries(each)
            weakref.finalize(each, _FOLLOWED.pop, id(each))


def note_lookup(parameter: Tensor, result: Tensor, make_mask: Callable[[], Tensor]) -> None:
    """`result` was read from `parameter` where the mask is true."""
    if result.requires_grad and (entries := _FOLLOWED.get(id(parameter))):
        refuse_capture("it looks up rows for SparseAdam")
        entries.watch(parameter, result, make_mask())


def looked_up(parameter: Tensor) -> Tensor | None:
    entries = _FOLLOWED.get(id(parameter))
    return None if entries is None else entries.mask()
