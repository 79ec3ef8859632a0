"""Sizes that stand for many values while a body is traced.

A `SymbolicSize` passes for an int. Arithmetic on it stays symbolic. A comparison is answered from
the sizes first seen, and leaves a guard: the trace is reused only where the answer is the same.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, cast

from jitloom._engine.ir.algebra import floordiv, mod
from jitloom._engine.ir.expr import (
    FUNCTIONS,
    Atom,
    Expr,
    Function,
    Index,
    Symbol,
    as_index,
    hint,
    spell,
)
from jitloom._engine.ir.ranges import is_nonnegative


@dataclass(frozen=True)
class Guard:
    """`expr` compared with zero."""

    expr: Expr
    relation: str


_guards: ContextVar[dict[Guard, None]] = ContextVar("guards")


@contextmanager
def collect_guards() -> Iterator[dict[Guard, None]]:
    guards: dict[Guard, None] = {}
    token = _guards.set(guards)
    try:
        yield guards
    finally:
        _guards.reset(token)


def _at_least_zero(index: Index) -> bool:
    holds = hint(index) >= 0
    claim = index if holds else -index - 1
    if isinstance(claim, Expr) and not is_nonnegative(claim):
        _guards.get()[Guard(claim, ">=")] = None
    return holds


def _is_zero(index: Index) -> bool:
    holds = hint(index) == 0
    if isinstance(index, Expr) and not (is_nonnegative(index - 1) or is_nonnegative(-index - 1)):
        _guards.get()[Guard(index, "==" if holds else "!=")] = None
    return holds


def as_size(index: Index) -> int:
    return cast("int", SymbolicSize(index)) if isinstance(index, Expr) else index


def _arithmetic(operation: Callable[[Index, Index], Index]) -> Callable[[Any, Any], Any]:
    def method(self: SymbolicSize, other: Any) -> Any:
        if not isinstance(other, int | SymbolicSize):
            return NotImplemented
        return as_size(operation(self.expr, as_index(other)))

    return method


def _comparison(test: Callable[[Index], bool]) -> Callable[[Any, Any], bool]:
    def method(self: SymbolicSize, other: Any) -> Any:
        if not isinstance(other, int | SymbolicSize):
            return NotImplemented
        return test(self.expr - as_index(other))

    return method


def _signed_floordiv(a: Index, b: Index) -> Index:
    if _is_zero(b):
        raise ZeroDivisionError("division of a size by zero")
    return floordiv(a, b) if _at_least_zero(b) else floordiv(-a, -b)


def _signed_mod(a: Index, b: Index) -> Index:
    return mod(a, b) if _at_least_zero(b - 1) else a - _signed_floordiv(a, b) * b


class SymbolicSize:
    __slots__ = ("expr",)

    def __init__(self, expr: Expr) -> None:
        self.expr = expr

    __add__ = __radd__ = _arithmetic(lambda a, b: a + b)
    __mul__ = __rmul__ = _arithmetic(lambda a, b: a * b)
    __sub__ = _arithmetic(lambda a, b: a - b)
    __rsub__ = _arithmetic(lambda a, b: b - a)
    __floordiv__ = _arithmetic(_signed_floordiv)
    __rfloordiv__ = _arithmetic(lambda a, b: _signed_floordiv(b, a))
    __mod__ = _arithmetic(_signed_mod)
    __rmod__ = _arithmetic(lambda a, b: _signed_mod(b, a))

    __eq__ = _comparison(_is_zero)
    __ne__ = _comparison(lambda difference: not _is_zero(difference))
    __ge__ = _comparison(_at_least_zero)
    __gt__ = _comparison(lambda difference: _at_least_zero(difference - 1))
    __le__ = _comparison(lambda difference: _at_least_zero(-difference))
    __lt__ = _comparison(lambda difference: _at_least_zero(-difference - 1))

    def __neg__(self) -> int:
        return as_size(-self.expr)

    def __abs__(self) -> int:
        return as_size(self.expr if _at_least_zero(self.expr) else -self.expr)

    def __bool__(self) -> bool:
        return not _is_zero(self.expr)

    def __index__(self) -> int:
        """Whoever needs the number itself pins the trace to it."""
        value = hint(self.expr)
        _is_zero(self.expr - value)
        return value

    def __hash__(self) -> int:
        return hash(self.__index__())

    def __repr__(self) -> str:
        return str(hint(self.expr))


def settle_extent(extent: Index) -> Index:
    """Pin an extent of 0 or 1, so that every symbolic extent is at least 2."""
    if isinstance(extent, Expr) and not _at_least_zero(extent - 2):
        return SymbolicSize(extent).__index__()
    return extent


def python_source(size: Index) -> str:
    """Python text for `size`, which reads its symbols from a vector `s`."""
    return spell(size, _python_atom)


def _python_atom(atom: Atom) -> str:
    if isinstance(atom, Symbol):
        return f"s[{atom.slot}]"
    assert isinstance(atom, Function)
    args = [python_source(arg) for arg in atom.args]
    if atom.name in ("floordiv", "mod"):
        return f"(({args[0]}) {'%' if atom.name == 'mod' else '//'} ({args[1]}))"
    return f"int({atom.name}({', '.join(args)}))"


def compile_python(source: str) -> Callable[[Sequence[int]], Any]:
    """Sizes are worked out for every new shape, and one flat lambda is the quickest way."""
    function: Callable[[Sequence[int]], Any] = eval(f"lambda s: {source}", dict(FUNCTIONS))
    return function


def compile_sizes(sizes: Sequence[Index]) -> Callable[[Sequence[int]], list[int]]:
    """A function from a side vector to the values of `sizes`."""
    fixed = [size for size in sizes if isinstance(size, int)]
    if len(fixed) == len(sizes):
        return lambda _: list(fixed)
    return compile_python(f"[{', '.join(map(python_source, sizes))}]")
