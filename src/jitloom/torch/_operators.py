"""Python's operators, each of which stands for a function."""

from __future__ import annotations

import operator as python
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from jitloom._engine.handles.handle import Handle
from jitloom.torch import _pointwise, _products  # noqa: F401 - they publish the functions
from jitloom.torch._at_hand import ONE_INTEGER, worked_out
from jitloom.torch._publishing import FUNCTIONS
from jitloom.torch._tensor import ComplexOperandError, Tensor

Operator: TypeAlias = Callable[[Tensor, Any], Any]

_OPERANDS = Handle, int, float, complex, np.ndarray, np.generic
_UNARY = {"neg": "neg", "pos": "positive", "abs": "abs", "invert": "bitwise_not"}
_ARITHMETIC = {
    "add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "floordiv": "floor_divide",
    "mod": "remainder", "pow": "pow", "and": "bitwise_and", "or": "bitwise_or",
    "xor": "bitwise_xor", "lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift",
}  # fmt: skip
_ON_POSITIONS = {"add": python.add, "sub": python.sub, "mul": python.mul}


def _operator(name: str, *, reflected: bool = False) -> Operator:
    public = FUNCTIONS[name]
    plain, on_positions = getattr(public, "__wrapped__", public), _ON_POSITIONS.get(name)

    def operator(self: Tensor, other: Any) -> Any:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        left, right = (other, self) if reflected else (self, other)
        if on_positions is not None and self._stored.type is ONE_INTEGER:
            result = worked_out(on_positions, left, right)
            if result is not None:
                return result
        try:
            return plain(left, right)
        except ComplexOperandError:
            return public(left, right)

    return operator


def _matrix_product(self: Tensor, other: Any) -> Any:
    return FUNCTIONS["matmul"](self, other) if isinstance(other, Tensor) else NotImplemented


Tensor.__matmul__ = _matrix_product
for _symbol, _name in _ARITHMETIC.items():
    setattr(Tensor, f"__{_symbol}__", _operator(_name))
    setattr(Tensor, f"__r{_symbol}__", _operator(_name, reflected=True))
    setattr(Tensor, f"__i{_symbol}__", _operator(f"{_name}_"))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Tensor, f"__{_name}__", _operator(_name))
for _symbol, _name in _UNARY.items():
    setattr(Tensor, f"__{_symbol}__", FUNCTIONS[_name])
