"""The wrapper that tensors once needed in order to require grad."""

from __future__ import annotations

import warnings
from typing import Any

from jitloom.torch._tensor.tensor import Tensor

__all__ = ["Variable"]


class _EveryTensor(type):
    def __instancecheck__(cls, x: Any) -> bool:
        return isinstance(x, Tensor)


class Variable(metaclass=_EveryTensor):
    def __new__(cls, data: Tensor, requires_grad: bool = False, volatile: bool = False) -> Any:
        if volatile:
            warnings.warn("volatile has no effect. Use torch.no_grad().", stacklevel=2)
        return Tensor._make_subclass(Tensor, data, requires_grad)
