"""Python numbers that a replay computes on the host, and the types and calls that they size.

They are sizes, counters, rates and conditions. The guards that a composite's body leaves on them
are dropped: a replay traces the body again at its own sizes, and verifies the output types.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import partial, reduce
from typing import Any, TypeAlias

from jitloom._engine.ir.call import Call, call_for, erase_shape, operand_kinds, start_in
from jitloom._engine.ir.capture import SymbolicNumber, capturing
from jitloom._engine.ir.checks import host_checks
from jitloom._engine.ir.composite import Attributes, Composite, OperandTypes
from jitloom._engine.ir.dtypes import DType, Scalar
from jitloom._engine.ir.expr import Atom, Function, Index, Symbol, terms_of
from jitloom._engine.ir.node import ArrayType
from jitloom._engine.ir.sizes import as_size, collect_guards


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
_MATHS = "floor ceil trunc sqrt exp log log2 log10 log1p sin cos tan tanh isnan isinf isfinite fabs"
MATHS = tuple(_MATHS.split())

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
        return bool(capturing().guard_bool(self))

    def __index__(self) -> int:
        return operator.index(capturing().specialize(self))

    def __float__(self) -> float:
        return float(capturing().specialize(self))

    __hash__ = object.__hash__
    __add__, __radd__ = _method("add"), _method("add", reflected=True)
    __sub__, __rsub__ = _method("sub"), _method("sub", reflected=True)
    __mul__, __rmul__ = _method("mul"), _method("mul", reflected=True)
    __floordiv__, __mod__, __neg__ = _method("floordiv"), _method("mod"), _method("neg")
    __rfloordiv__, __rmod__ = _method("floordiv", reflected=True), _method("mod", reflected=True)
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


_HOST_NAMES = {"floordiv": "floordiv", "mod": "mod", "minimum": "min", "maximum": "max"}


class DynamicType(ArrayType):
    __slots__ = ()

    @property
    def size(self) -> Any:  # type: ignore[override]
        return math.prod(self.shape)


def array_type(shape: Sequence[Any], dtype: DType, weak: bool = False) -> ArrayType:
    if not numbers_in(tuple(shape)):
        return ArrayType(shape, dtype, weak)
    type = object.__new__(DynamicType)
    type.extents = type.shape = tuple(shape)
    type.dtype, type.weak = dtype, weak
    type.erased = len(shape), dtype, weak
    return type


def with_sizes(type: ArrayType, size_of: Callable[[Number], Any]) -> ArrayType:
    if not isinstance(type, DynamicType):
        return type
    return ArrayType(replace_numbers(type.shape, size_of), type.dtype, type.weak)


def call_at(call: Call, size_of: Callable[[Number], Any]) -> Call:
    if not isinstance(call, DynamicCall):
        return call
    types = tuple([each and with_sizes(each, size_of) for each in call.operands])
    return call_for(call.op, types, replace_numbers(call.attributes, size_of))


class _Symbols:
    """Between `Number`s and the symbols that the engine traces with."""

    def __init__(self, numbers: list[Number], calculate: Callable[..., Any]) -> None:
        self._numbers = list(dict.fromkeys(numbers))
        self._slots = {number: slot for slot, number in enumerate(self._numbers)}
        self._calculate = calculate

    def size_of(self, number: Number) -> int:
        hint = int(number.hint)
        if abs(hint) < 2:  # the engine has no symbols for these
            return hint
        symbol = Symbol(self._slots[number], abs(hint))
        return as_size(symbol if hint > 0 else -symbol)

    def on_host(self, type: ArrayType) -> ArrayType:
        return array_type(list(map(self._polynomial, type.extents)), type.dtype, type.weak)

    def _polynomial(self, size: Index) -> Any:
        add, multiply = partial(self._calculate, "add"), partial(self._calculate, "mul")
        terms = [
            reduce(multiply, map(self._atom, atoms), factor) for atoms, factor in terms_of(size)
        ]
        return reduce(add, terms)

    def _atom(self, atom: Atom) -> Any:
        if isinstance(atom, Function):
            return self._calculate(_HOST_NAMES[atom.name], *map(self._polynomial, atom.args))
        assert isinstance(atom, Symbol)
        number = self._numbers[atom.slot]
        return number if number.hint > 0 else self._calculate("neg", number)


class DynamicCall(Call):
    """It is not interned, since its numbers belong to one capture."""

    __slots__ = ()

    def __init__(
        self,
        op: Composite[..., Any],
        operands: OperandTypes,
        attributes: Attributes,
        calculate: Callable[..., Any],
    ) -> None:
        shapes = [each.shape for each in operands if each]
        symbols = _Symbols(numbers_in((attributes, *shapes)), calculate)
        with collect_guards():
            types = tuple([each and with_sizes(each, symbols.size_of) for each in operands])
            body = op.trace(types, replace_numbers(attributes, symbols.size_of))
        self.op, self.operands, self.attributes = op, operands, attributes
        self.outputs = tuple([None if x is None else symbols.on_host(x.type) for x in body.outputs])
        self.has_0d_output = any(each and not each.shape for each in self.outputs)
        self.returns_tuple = body.returns_tuple
        # What is skipped or passed on at these sizes need not be at others.
        self.used = tuple([n for n, each in enumerate(operands) if each is not None])
        self.uses = [each is not None for each in operands]
        self.uses_all = len(self.used) == len(operands)
        self.forwarded = None if any(self.outputs) else (None,) * len(self.outputs)
        self.partly_forwarded = self.moves = None
        self.kind, self.is_linear, self.is_scatter = "other", False, False
        self.has_floats, self.has_indices = operand_kinds(map(erase_shape, operands))
        self.start, self.checks = start_in(body), host_checks(body.nodes)

    def derivative(self, wanted: tuple[bool, ...], seeded: tuple[bool, ...]) -> Call:
        seeds = [each for each, is_seeded in zip(self.outputs, seeded, strict=True) if is_seeded]
        operands = (*self.operands, *self.outputs, *seeds)
        return call_for(self.op.derivative(wanted, seeded), operands, self.attributes)
