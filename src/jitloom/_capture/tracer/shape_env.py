"""Symbolic reasoning about extents, which keeps a saved program free of needless branches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jitloom._capture.program.numbers import BindingTime, Number
from jitloom._engine.ir.algebra import divide_exactly
from jitloom._engine.ir.expr import Atom, Index, Symbol, terms_of

_DIFFERENCES: dict[str, Callable[[Index, Index], Index]] = {
    "ge": lambda a, b: a - b,
    "gt": lambda a, b: a - b - 1,
    "le": lambda a, b: b - a,
    "lt": lambda a, b: b - a - 1,
}
"""What is at least zero where each comparison holds."""


class ShapeEnv:
    """Each int that is known at the call, as a polynomial in the extents and in opaque results."""

    def __init__(self) -> None:
        self._polynomials: dict[Number, Index] = {}
        self._nonnegative: set[Index] = set()

    def of(self, number: Number) -> Index:
        return self._polynomials.get(number, Symbol(number.index, 2))

    def add_extent(self, number: Number) -> None:
        self._nonnegative.add(self.of(number))

    def operands(self, given: Sequence[Any]) -> list[Any] | None:
        """None unless all are such ints, or the absent bounds of a slice."""
        for each in given:
            is_varying = type(each) is Number and each.binding_time is BindingTime.VARYING
            if is_varying or (each is not None and each.__class__ is not int):
                return None
        return [self.of(each) if type(each) is Number else each for each in given]

    def define(self, result: Number, name: str, operands: list[Any], value: Index | None) -> None:
        """`value` is what `evaluate` has given."""
        signs = [each is not None and self._is_nonnegative(each) for each in operands]
        if value is not None:
            self._polynomials[result] = value
        elif (
            (name in ("floordiv", "mod", "min") and all(signs))
            or (name == "max" and any(signs))
            or (name in ("slice_start", "slice_stop") and signs[-1])
            or name == "range_length"
        ):
            self._nonnegative.add(self.of(result))

    def evaluate(self, name: str, operands: list[Any]) -> Index | bool | None:
        """The result of a host op, or None if it is neither a polynomial nor a proven truth."""
        match name, operands:
            case "add", [a, b]:
                return a + b  # type: ignore[no-any-return]
            case "sub", [a, b]:
                return a - b  # type: ignore[no-any-return]
            case "mul", [a, b]:
                return a * b  # type: ignore[no-any-return]
            case "neg", [a]:
                return -a  # type: ignore[no-any-return]
            case "floordiv" | "mod", [a, b] if b != 0:
                quotient = divide_exactly(a, b)
                return 0 if quotient is not None and name == "mod" else quotient
            case "min" | "max", [a, b]:
                return self._extreme(name, a, b)
            case "slice_stop", [extent, _, stop, 1] if stop is not None and self._is_nonnegative(
                stop
            ):
                return self._extreme("min", extent, stop)
            case "slice_start", [extent, start, _, 1] if start is not None and self._is_nonnegative(
                start
            ):
                return self._extreme("min", extent, start)
            case "range_length", ([a] | [0, a] | [0, a, 1]) if self._is_nonnegative(a):
                return a  # type: ignore[no-any-return]
            case "isfinite" | "isnan" | "isinf", _:
                return name == "isfinite"
            case "bool", [a]:
                return self.evaluate("ne", [a, 0])
            case "eq" | "ne", [a, b]:
                differ = self._is_nonnegative(a - b - 1) or self._is_nonnegative(b - a - 1)
                return (name == "ne") == differ if differ or a == b else None
            case _, [a, b] if name in _DIFFERENCES:
                holds = self._is_nonnegative(difference := _DIFFERENCES[name](a, b))
                return holds if holds or self._is_nonnegative(-difference - 1) else None
        return None

    def _extreme(self, name: str, a: Index, b: Index) -> Index | None:
        for low, high in ((a, b), (b, a)):
            if self._is_nonnegative(high - low):
                return low if name == "min" else high
        return None

    def _is_nonnegative(self, value: Index) -> bool:
        def is_product_of_sizes(atoms: tuple[Atom, ...]) -> bool:
            return self._nonnegative.issuperset(atoms)

        return all(factor >= 0 and is_product_of_sizes(atoms) for atoms, factor in terms_of(value))
