"""Sizes that vary, while a segment is recorded and when it is bound to their values.

Ops get a capture's `Number`s, which here stand for the engine's symbolic sizes. So each test that
an op makes of one leaves a guard, and a recording serves all sizes that pass its guards.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from jitloom._capture.program.numbers import (
    FUNCTIONS,
    BindingTime,
    Number,
    array_type,
    numbers_in,
    replace_numbers,
    with_sizes,
)
from jitloom._engine.ir.call import Call, call_for
from jitloom._engine.ir.capture import GraphBreak
from jitloom._engine.ir.composite import Attributes, Composite, OperandTypes
from jitloom._engine.ir.dtypes import DType
from jitloom._engine.ir.expr import Expr, hint
from jitloom._engine.ir.node import ArrayType
from jitloom._engine.ir.sizes import SymbolicSize, compile_sizes

Binding = Callable[[Any], Any]
"""Puts values in place of the `Number`s in nested tuples."""


def another_size(size: int) -> int:
    """One that a `SizeCache` gives the same symbol."""
    return 2 * size if abs(size) > 1 else size


class Symbols:
    """Equal sizes are one `Number`, and equal types and calls one object, as concrete ones are."""

    def __init__(self) -> None:
        self._sizes: list[SymbolicSize] = []
        self._numbers: dict[Expr, Number] = {}
        self._types: dict[ArrayType, ArrayType] = {}
        self._calls: dict[Hashable, Call] = {}
        self._evaluate: Any = None

    def number(self, size: Any) -> Any:
        """A `Number` for a symbolic size. Anything else passes."""
        if type(size) is not SymbolicSize:
            return size
        if size.expr not in self._numbers:
            self._numbers[size.expr] = Number(
                len(self._sizes), hint(size.expr), BindingTime.GUARDED
            )
            self._sizes.append(size)
            self._evaluate = None
        return self._numbers[size.expr]

    def float_input(self, position: int, value: float) -> Number:
        """It lies at `~position` in a binding's vector. Ops can only pass it on to kernels."""
        return Number(~position, value, BindingTime.GUARDED)

    def size(self, number: Any) -> Any:
        if type(number) is not Number:
            return number
        if number.index < 0:
            raise GraphBreak("it needs the exact value of a float that varies")
        return self._sizes[number.index]

    def array_type(self, shape: Sequence[Any], dtype: DType, weak: bool = False) -> ArrayType:
        own = ArrayType(map(self.size, shape), dtype, weak)
        if own not in self._types:
            self._types[own] = array_type([*map(self.number, own.shape)], dtype, weak)
        return self._types[own]

    def binding(self, vector: Sequence[Any]) -> Binding:
        """For the `Number`s so far."""
        self._evaluate = self._evaluate or compile_sizes([x.expr for x in self._sizes])
        values = self._evaluate(vector)

        def bound(x: Any) -> Any:
            if type(x) is Number:
                return (vector if x.index < 0 else values)[x.index]
            return tuple(map(bound, x)) if type(x) is tuple else x

        return bound

    # Called by `Number`s and by the engine

    def calculate(self, name: str, *operands: Any) -> Any:
        sizes = [*map(self.size, operands)]
        if name == "mod" and type(sizes[0]) is int and -sizes[1] <= sizes[0] < sizes[1]:
            return self.number(sizes[0] + sizes[1]) if sizes[0] < 0 else sizes[0]  # a position
        if any(isinstance(each, float) for each in sizes):
            sizes = [x.__index__() if type(x) is SymbolicSize else x for x in sizes]
        return self.number(FUNCTIONS[name](*sizes))

    def guard_bool(self, number: Number) -> bool:
        return bool(self.size(number))

    def specialize(self, number: Number) -> int:
        return operator.index(self.size(number))

    def symbolic_call(
        self, op: Composite[..., Any], operands: OperandTypes, attributes: Attributes
    ) -> Call | None:
        if not numbers_in((attributes, *[each.shape for each in operands if each])):
            return None
        if (found := self._calls.get(key := (op, attributes, *operands))) is not None:
            return found
        own = tuple(
            (k, v if k in op.sizes else replace_numbers(v, self.specialize)) for k, v in attributes
        )
        if not numbers_in((own, *[each.shape for each in operands if each])):
            return call_for(op, operands, own)
        types = tuple([each and with_sizes(each, self.size) for each in operands])
        body = op.trace(types, replace_numbers(own, self.size))
        outputs = [
            None if x is None else self.array_type(x.shape, x.dtype, x.type.weak)
            for x in body.outputs
        ]
        self._calls[key] = call = Call.of_body(op, operands, own, body, outputs)
        return call
