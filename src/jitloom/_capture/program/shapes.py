"""Types and calls whose sizes are `Number`s.

The guards that a body leaves are dropped here. A replay traces the body again at its own sizes,
and checks that the shapes come out as they did in the capture.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

from jitloom._capture.program.numbers import Number, numbers_in, replace_numbers
from jitloom._engine.ir.call import Call, call_for, start_in
from jitloom._engine.ir.checks import host_checks
from jitloom._engine.ir.composite import Attributes, Composite, OperandTypes
from jitloom._engine.ir.dtypes import DType
from jitloom._engine.ir.expr import Atom, Function, Index, Symbol, terms_of
from jitloom._engine.ir.node import ArrayType
from jitloom._engine.ir.sizes import as_size, collect_guards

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
        self.kind, self.is_linear = "other", False
        self.start, self.checks = start_in(body), host_checks(body.nodes)

    def derivative(self, wanted: tuple[bool, ...], seeded: tuple[bool, ...]) -> Call:
        seeds = [each for each, is_seeded in zip(self.outputs, seeded, strict=True) if is_seeded]
        operands = (*self.operands, *self.outputs, *seeds)
        return call_for(self.op.derivative(wanted, seeded), operands, self.attributes)
