"""Python's operators, each of which stands for a function."""

from __future__ import annotations

import operator as python
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from jitloom._engine.backends.base import META
from jitloom._engine.tensor.aliasing import ComplexOperandError
from jitloom._engine.tensor.base import TensorBase
from jitloom._engine.tensor.context import CONTEXT
from jitloom.torch._ops import indexing, products  # noqa: F401 - they register functions
from jitloom.torch._ops.autocast import policy_of
from jitloom.torch._ops.dispatch import MODES_IN_USE, PLAIN, dispatch, is_overridden, try_handlers
from jitloom.torch._ops.pointwise import pointwise
from jitloom.torch._ops.registry import FUNCTIONS, MEMBERS, add_member, method
from jitloom.torch._tensor.exchange import ONE_INTEGER, fold_integers
from jitloom.torch._tensor.tensor import Tensor

Operator: TypeAlias = Callable[[Any, Any], Tensor]

_OPERANDS = TensorBase, int, float, complex, np.ndarray, np.generic
_UNARY = {"neg": "neg", "pos": "positive", "abs": "abs"}
_ARITHMETIC = {
    **{name: name for name in ("add", "sub", "mul", "pow")},
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
    **{f"{side[0]}shift": f"bitwise_{side}_shift" for side in ("left", "right")},
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
}
_ON_HOST = {"add": python.add, "sub": python.sub, "mul": python.mul}
_DISPATCH_AS_METHODS = (
    "add radd iadd sub isub mul rmul imul truediv itruediv ifloordiv mod imod rand ror rxor matmul "
    "ne lt le gt ge"
)
"""For these PyTorch passes `__torch_function__` the method, such as `Tensor.add` for `+`."""


def _define(symbol: str, name: str, *, reflected: bool = False) -> None:
    public: Operator = FUNCTIONS[name]
    plain: Operator = getattr(public, "__wrapped__", public)
    on_host = _ON_HOST.get(name)
    operands = Tensor if name == "matmul" else _OPERANDS
    policy, op = policy_of(public), getattr(plain, "pointwise", None)
    dispatched_as = getattr(Tensor, name) if symbol in _DISPATCH_AS_METHODS.split() else None

    def operator(self: Tensor, other: Any) -> Tensor:
        may_dispatch = MODES_IN_USE or type(self) not in PLAIN or type(other) not in PLAIN
        if may_dispatch and is_overridden((self, other)):
            return _overridden(dispatched_as or operator, self, other)
        if not isinstance(other, operands):
            return NotImplemented  # type: ignore[no-any-return]
        left, right = (other, self) if reflected else (self, other)
        if policy and CONTEXT.autocast_regions:
            return public(left, right)
        if on_host is not None and self._storage.stored.type is ONE_INTEGER:
            result = fold_integers(on_host, left, right)
            if result is not None:
                return result
        try:
            return plain(left, right) if op is None else pointwise(op, left, right)
        except ComplexOperandError:
            return public(left, right)

    operator.__name__, operator.__qualname__ = f"__{symbol}__", f"Tensor.__{symbol}__"
    add_member(operator.__name__, operator)


def _overridden(func: Operator, *operands: Any) -> Tensor:
    """An operand that the method refuses may still define the reflected operator."""
    try:
        return try_handlers(func, operands, operands, {})  # type: ignore[no-any-return]
    except TypeError:
        if isinstance(operands[1], _OPERANDS):
            raise
        return NotImplemented  # type: ignore[no-any-return]


def __getitem__(self: Tensor, subscript: Any) -> Tensor:  # noqa: N807
    """As the registered method, but quicker to see that a tuple holds nothing special."""
    may_dispatch = MODES_IN_USE or type(self) not in PLAIN
    for each in subscript if type(subscript) is tuple else (subscript,):
        if type(each) not in PLAIN:
            may_dispatch = True
    if may_dispatch and is_overridden((self, subscript)):
        return dispatch(__getitem__, (self, subscript), {})  # type: ignore[no-any-return]
    if META.is_in_use:
        return _registered_getitem(self, subscript)
    try:
        return indexing.__getitem__(self, subscript)
    except ComplexOperandError:
        return _registered_getitem(self, subscript)


_registered_getitem: Operator = MEMBERS["__getitem__"]
add_member("__getitem__", __getitem__)
__getitem__.__module__, __getitem__.__qualname__ = "jitloom.torch", "Tensor.__getitem__"
_define("matmul", "matmul")
_define("rmatmul", "matmul", reflected=True)
for _symbol, _name in _ARITHMETIC.items():
    _define(_symbol, _name)
    _define(f"r{_symbol}", _name, reflected=True)
    _define(f"i{_symbol}", f"{_name}_")
for _symbol, _name in (("div", "truediv"), ("rdiv", "rtruediv"), ("idiv", "itruediv")):
    add_member(f"__{_symbol}__", MEMBERS[f"__{_name}__"])
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _define(_name, _name)
for _symbol, _name in _UNARY.items():
    add_member(f"__{_symbol}__", MEMBERS[_name])


@method(name="__invert__")
def _invert(input: Tensor) -> Tensor:
    return input.bitwise_not()
