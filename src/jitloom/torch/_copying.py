"""Copying and pickling tensors by the standard library."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.errors import GradientError
from jitloom.torch import _creation
from jitloom.torch._conversion import clone
from jitloom.torch._exchange import elements
from jitloom.torch._publishing import method
from jitloom.torch._tensor import Tensor

_ENGINE_STATE = frozenset((
    "_view", "_family", "_layout", "_parts", "_pairs", "_leaf", "_grad", "_retains_grad",
    "_counts_writes",
))  # fmt: skip


def _own_attributes(x: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(x).items() if name not in _ENGINE_STATE}


@method()
def __deepcopy__(input: Tensor, memo: dict[int, Any]) -> Tensor:  # noqa: N807
    if not input.is_leaf:
        raise GradientError("Only leaves can be deep-copied.", hint="Use detach() or clone().")
    made: Tensor = Tensor._make_subclass(type(input), clone(input.detach()), input.requires_grad)
    memo[id(input)] = made
    made.grad = None if input.grad is None else clone(input.grad.detach())
    vars(made).update(copy.deepcopy(_own_attributes(input), memo))
    return made


@method()
def __copy__(input: Tensor) -> Tensor:  # noqa: N807
    made: Tensor = Tensor._make_subclass(type(input), input, input.requires_grad)
    vars(made).update(_own_attributes(input))
    return made


@method()
def __reduce_ex__(input: Tensor, protocol: int) -> tuple[Any, ...]:  # noqa: N807
    arguments = type(input), np.array(elements(input)), input.requires_grad
    return Tensor._unpickled, arguments, _own_attributes(input) or None


def _unpickled(kind: type[Tensor], array: NDArray[Any], requires_grad: bool) -> Any:
    return Tensor._make_subclass(kind, _creation.tensor(array), requires_grad)


# Pickles name it by this path, which must therefore stay.
_unpickled.__module__, _unpickled.__qualname__ = "jitloom.torch", "Tensor._unpickled"
Tensor._unpickled = staticmethod(_unpickled)
