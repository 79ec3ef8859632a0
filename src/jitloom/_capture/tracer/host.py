"""The block that is being written, and the work on numbers that goes into it."""

from __future__ import annotations

from bisect import bisect_right
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

from jitloom._capture.program.instructions import Assume, Block, HostOp, Instruction
from jitloom._capture.program.numbers import (
    FUNCTIONS,
    BindingTime,
    Condition,
    Host,
    Number,
    hint_of,
    is_same,
)
from jitloom._capture.tracer.policy import Policy
from jitloom._engine.ir.capture import Uncapturable
from jitloom._engine.ir.dtypes import Scalar
from jitloom._engine.runtime.value import next_serial

_NEUTRAL = {"add": 0, "mul": 1}
_FALLIBLE = frozenset(
    (
        "truediv",
        "floordiv",
        "mod",
        "pow",
        "int",
        "round",
        "floor",
        "ceil",
        "trunc",
        "sqrt",
        "exp",
        "log",
        "log2",
        "log10",
        "log1p",
    )
)
_OF_EQUAL_INTS = {"eq": True, "le": True, "ge": True, "ne": False, "lt": False, "gt": False}


class HostWriter:
    def __init__(self, where: Callable[[], str], policy: Policy) -> None:
        self.is_for_saving, self.guess = policy.is_for_saving, policy.guess
        self.block: Block = []
        self.where = where
        self.next_index = count().__next__
        self.has_numbers = False
        self._known: ChainMap[Any, Any] = ChainMap()
        """Calculations by their operands, and the outcomes of conditions, in the open blocks."""
        self._definitions: dict[Number, HostOp] = {}
        self._switches: list[tuple[int, Block]] = [(-1, self.block)]
        """Each block that writing has gone on in, with the serial at which it did."""

    def emit(self, instruction: Instruction) -> None:
        self.block.append(instruction)

    @contextmanager
    def writing(self, block: Block) -> Iterator[None]:
        outer, known = self.block, self._known
        self._switch(block)
        self._known = known.new_child()
        try:
            yield
        finally:
            self._switch(outer)
            self._known = known

    def _switch(self, block: Block) -> None:
        self.block = block
        self._switches.append((next_serial(), block))

    def block_at(self, serial: int) -> Block:
        """The block that was being written when the engine gave out this serial."""
        return self._switches[bisect_right(self._switches, serial, key=lambda s: s[0]) - 1][1]

    def inline(self, block: Block) -> None:
        self.block += block
        self._switches = [(n, self.block if b is block else b) for n, b in self._switches]

    def number(self, hint: Scalar, binding_time: BindingTime) -> Number:
        self.has_numbers = True
        return Number(self.next_index(), hint, binding_time)

    def calculate(self, name: str, *operands: Any) -> Any:
        """One of `FUNCTIONS`: its result, or a `Number` if only a replay will know that."""
        function = FUNCTIONS[name]
        numbers = [each for each in operands if type(each) is Number]
        if not numbers:
            return function(*operands)
        if (simpler := _simplified(name, operands)) is not None:
            return simpler
        key = name, *[id(each) if type(each) is Number else repr(each) for each in operands]
        if key in self._known:
            return self._known[key]
        binding_time = max(each.binding_time for each in numbers)
        try:
            hint = function(*map(hint_of, operands))
        except (ArithmeticError, ValueError):
            if binding_time is BindingTime.GUARDED:  # the hints are true, and so is the error
                return function(*map(self.pin, operands))
            hint = function(*[x.__class__(1) if type(x) is Number else x for x in operands])
        if type(hint) not in (bool, int, float):
            raise Uncapturable(f"a calculation gives a {type(hint).__name__}")
        if name == "pow" and all(isinstance(each, int) for each in operands):
            self.assume_as_hinted(self.calculate("ge", operands[1], 0))  # or it gives a float
        if (
            binding_time is BindingTime.VARYING
            and type(hint) is int
            and isinstance(operands[0], float)
        ):
            hint = max(hint, self.guess)  # it may well be a size, which 1 would fix
        result = self.number(hint, binding_time)
        self._definitions[result] = HostOp(result, name, operands)
        self.emit(self._definitions[result])
        if name != "choose":  # which is also applied, before a loop, to what the loop changes
            self._known[key] = result
        return result

    def keep_for_its_error(self, result: Any) -> None:
        """A calculation that raises must do so even if its result is not used."""
        definition = self._definitions.get(result) if type(result) is Number else None
        if definition is not None and definition.function in _FALLIBLE:
            definition.may_raise = True

    def _negated(self, condition: Number) -> Number | None:
        """`x`, if the condition is `not x`."""
        definition = self._definitions.get(condition)
        if definition is None or definition.function != "not":
            return None
        (operand,) = definition.operands
        return operand if type(operand) is Number else None

    def learn(self, condition: Number, outcome: bool) -> None:
        self._known[id(condition)] = outcome
        if (opposite := self._negated(condition)) is not None:
            self.learn(opposite, not outcome)

    def known(self, condition: Number) -> bool | None:
        outcome: bool | None = self._known.get(id(condition))
        if outcome is None and (opposite := self._negated(condition)) is not None:
            found = self.known(opposite)
            return None if found is None else not found
        return outcome

    def decide(self, value: Host) -> Condition:
        """The truth of `value`: a bool if it is known or can be guarded."""
        condition = self.calculate("bool", value)
        if type(condition) is not Number:
            return bool(condition)
        if (outcome := self.known(condition)) is not None:
            return outcome
        return (
            self.assume_as_hinted(condition)
            if condition.binding_time is BindingTime.GUARDED
            else condition
        )

    def assume_as_hinted(self, value: Host) -> bool:
        """The truth of `value` in this call, which a replay is then held to."""
        condition = self.calculate("bool", value)
        if type(condition) is not Number:
            return bool(condition)
        if self.known(condition) is None:
            reason = f"a size or a number that is used at {self.where()} has changed"
            self.assume(Assume(condition, bool(condition.hint), reason))
        return bool(self.known(condition))

    def assume(self, assumption: Assume) -> None:
        self.emit(assumption)
        self.learn(assumption.condition, assumption.expected)

    def pin(self, value: Any) -> Any:
        """The constant that a number is held to from now on."""
        if type(value) is not Number:
            return value
        if value.binding_time is BindingTime.VARYING:
            raise Uncapturable("Python needs the value of a number that depends on data")
        if self.is_for_saving:
            raise Uncapturable("Python needs the value of an extent that may vary")
        test = "same" if type(value.hint) is float else "eq"
        self.assume_as_hinted(self.calculate(test, value, value.hint))
        return value.hint


def _simplified(name: str, operands: tuple[Any, ...]) -> Any:
    """The result, if it takes no calculation. Otherwise None."""
    first, last = operands[0], operands[-1]
    if len(operands) == 1 and name == first.__class__.__name__:
        return first
    if len(operands) == 2 and first.__class__ is int and last.__class__ is int:
        if first is last and name in _OF_EQUAL_INTS:
            return _OF_EQUAL_INTS[name]
        if name in _NEUTRAL and any(is_same(each, _NEUTRAL[name]) for each in operands):
            return next(each for each in operands if type(each) is Number)
    return None
