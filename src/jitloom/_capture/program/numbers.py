"""Python numbers that a replay computes on the host: sizes, counters, rates and conditions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from enum import IntEnum
from typing import Any, TypeAlias

from jitloom._engine.ir.capture import SymbolicNumber, capturing
from jitloom._engine.ir.dtypes import Scalar


class BindingTime(IntEnum):
    """When a number becomes known, and so how a test of it is captured. Results get the latest."""

    GUARDED = 0
    """Known at the call. A test of it is a guard, so another outcome is another trace."""
    BRANCHED = 1
    """Known at the call. A test of it is a branch, and only its exact value needs a guard."""
    VARYING = 2
    """It depends on data or on a loop's progress, so its exact value cannot be had."""


def _choose(position: int | None, *table: int) -> int:
    return table[position or 0]  # None on a path that never looks at the result


def _slice_part(part: int) -> Callable[..., int]:
    return lambda extent, *bounds: slice(*bounds).indices(extent)[part]


OPERATORS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "truediv": "/",
    "floordiv": "//",
    "mod": "%",
    "pow": "**",
    "lshift": "<<",
    "rshift": ">>",
    "and": "&",
    "or": "|",
    "xor": "^",
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
    "eq": "==",
    "ne": "!=",
}
MATHS = (
    "floor",
    "ceil",
    "trunc",
    "sqrt",
    "exp",
    "log",
    "log2",
    "log10",
    "log1p",
    "sin",
    "cos",
    "tan",
    "tanh",
    "isnan",
    "isinf",
    "isfinite",
    "fabs",
)

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, f"__{name}__") for name in (*OPERATORS, "neg", "invert", "not")},
    **{name: getattr(math, name) for name in MATHS},
    **{each.__name__: each for each in (abs, bool, int, float, round, min, max)},
    "both": lambda a, b: bool(a and b),
    "choose": _choose,
    "same": lambda a, b: repr(a) == repr(b),  # which tells -0.0 from 0.0, and not NaN from NaN
    "range_length": lambda *bounds: len(range(*bounds)),
    "slice_start": _slice_part(0),
    "slice_stop": _slice_part(1),
}
"""All host ops. The keys are stored in saved graphs, so none may ever change its meaning."""


def _method(name: str, *, reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        if not all(isinstance(each, int | float) for each in operands):
            return NotImplemented
        return capturing().calculate(name, *(operands[::-1] if reflected else operands))

    return method


class Number(SymbolicNumber):
    """A variable of the program. `hint` is what it was, or might be, in the captured call.

    It passes for an int, a float or a bool in `isinstance`, and is hashed by identity.
    """

    __slots__ = ("binding_time", "hint", "index")

    def __init__(self, index: int, hint: Scalar, binding_time: BindingTime) -> None:
        self.index = index
        self.hint = hint
        self.binding_time = binding_time

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.hint)

    @property
    def name(self) -> str:
        """In a listing, and in the source of a replay."""
        return f"n{self.index}"

    def __repr__(self) -> str:
        return str(self.hint)

    def __bool__(self) -> bool:
        return bool(capturing().assume_as_hinted(self))

    def __index__(self) -> int:
        return operator.index(capturing().pin(self))

    def __float__(self) -> float:
        return float(capturing().pin(self))

    __hash__ = object.__hash__
    __add__, __radd__ = _method("add"), _method("add", reflected=True)
    __sub__, __rsub__ = _method("sub"), _method("sub", reflected=True)
    __mul__, __rmul__ = _method("mul"), _method("mul", reflected=True)
    __floordiv__, __mod__, __neg__ = _method("floordiv"), _method("mod"), _method("neg")
    __lt__, __le__, __gt__, __ge__ = map(_method, ("lt", "le", "gt", "ge"))
    __eq__, __ne__ = _method("eq"), _method("ne")


Host: TypeAlias = "Number | Scalar"
Condition: TypeAlias = "Number | bool"


def hint_of(value: Any) -> Any:
    return value.hint if type(value) is Number else value


def is_number(value: object) -> bool:
    return type(value) in (Number, bool, int, float)


def is_same(a: object, b: object) -> bool:
    """Whether they are one object, or equal constants that no program can tell apart."""
    if a is b:
        return True
    return type(a) is type(b) and type(a) in (int, float, str, bytes) and repr(a) == repr(b)


def numbers_in(value: Any) -> list[Number]:
    """Those in nested tuples, such as a shape or an op's attributes."""
    if type(value) is Number:
        return [value]
    return [n for item in value for n in numbers_in(item)] if isinstance(value, tuple) else []


def replace_numbers(value: Any, replacement: Callable[[Number], Any]) -> Any:
    if type(value) is Number:
        return replacement(value)
    if isinstance(value, tuple) and numbers_in(value):
        return tuple([replace_numbers(item, replacement) for item in value])
    return value
