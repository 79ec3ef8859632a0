"""Types and calls whose sizes are `Number`s.

The guards that a body leaves are dropped here. A replay traces the body again at its own sizes,
and checks that the shapes come out as they did in the capture.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from jitloom._engine.ir.call import Call, call_for, start_in
from jitloom._engine.ir.composite import Attributes, Composite, OperandTypes
from jitloom._engine.ir.dtypes import DType
from jitloom._engine.ir.expr import Atom, Function, Index, Symbol, terms_of
from jitloom._engine.ir.node import ArrayType
from jitloom._engine.ir.sizes import as_size, collect_guards
from jitloom.static._program.numbers import Number, numbers_in, replace_numbers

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


class DynamicCall(Call):
    __slots__ = ()

    def __init__(
        self,
        op: Composite[..., Any],
        operands: OperandTypes,
        attributes: Attributes,
        calculate: Callable[..., Any],
    ) -> None:
        numbers = list(dict.fromkeys(numbers_in((attributes, *[t.shape for t in operands if t]))))
        slots = {number: slot for slot, number in enumerate(numbers)}

        def size_of(number: Number) -> int:
            hint = int(number.hint)
            if abs(hint) < 2:  # the engine has no symbols for these
                return hint
            symbol = Symbol(slots[number], abs(hint))
            return as_size(symbol if hint > 0 else -symbol)

        def atom_on_host(atom: Atom) -> Any:
            if isinstance(atom, Function):
                return calculate(_HOST_NAMES[atom.name], *map(on_host, atom.args))
            assert isinstance(atom, Symbol)
            number = numbers[atom.slot]
            return number if number.hint > 0 else calculate("neg", number)

        def on_host(size: Index) -> Any:
            terms = [
                reduce(lambda a, b: calculate("mul", a, b), map(atom_on_host, atoms), factor)
                for atoms, factor in terms_of(size)
            ]
            return reduce(lambda a, b: calculate("add", a, b), terms)

        with collect_guards():
            types = tuple([each and with_sizes(each, size_of) for each in operands])
            body = op.trace(types, replace_numbers(attributes, size_of))
        self.op, self.operands, self.attributes = op, operands, attributes
        self.outputs = tuple(
            [
                None if x is None else array_type([*map(on_host, x.extents)], x.dtype, x.type.weak)
                for x in body.outputs
            ]
        )
        self.has_0d_output = any(each and not each.shape for each in self.outputs)
        self.returns_tuple = body.returns_tuple
        # What is skipped or passed on at these sizes need not be at others.
        self.used = tuple([n for n, each in enumerate(operands) if each is not None])
        self.uses_all = len(self.used) == len(operands)
        self.forwarded = None if any(self.outputs) else (None,) * len(self.outputs)
        self.kind, self.is_linear = "other", False
        self.start = start_in(body)

    def derivative(self, wanted: tuple[bool, ...], seeded: tuple[bool, ...]) -> Call:
        seeds = [each for each, is_seeded in zip(self.outputs, seeded, strict=True) if is_seeded]
        operands = (*self.operands, *self.outputs, *seeds)
        return call_for(self.op.derivative(wanted, seeded), operands, self.attributes)
