"""Splitting a loop axis in two, which turns its division and modulo into plain coordinates."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from jitloom._engine.ir.algebra import divide_exactly, substitute
from jitloom._engine.ir.expr import Axis, Function, Index, atoms_in, hint, stride_along


def split_axes(
    axes: Sequence[Axis], exprs: Iterable[Index]
) -> tuple[tuple[Axis, ...], dict[Axis, Index]]:
    """Finer axes over the same points, in the same order, and the old ones in terms of them."""
    current = list(axes)
    values: dict[Axis, Index] = {}
    pending = [expr for expr in exprs if _divides(expr)]
    while found := _first_split(current, pending):
        axis, base, count = found
        high, low = Axis(f"{axis.name}h", count), Axis(f"{axis.name}l", base)
        position = current.index(axis)
        current[position : position + 1] = high, low
        step = {axis: high * base + low}
        values = step | {old: substitute(value, step) for old, value in values.items()}
        pending = [new for expr in pending if _divides(new := substitute(expr, step))]
    return tuple(current), values


def _divides(expr: Index) -> bool:
    return any(_is_division(atom) for atom in atoms_in(expr))


def _is_division(atom: object) -> bool:
    return isinstance(atom, Function) and atom.name in ("floordiv", "mod") and not atom.is_size


def _first_split(axes: list[Axis], exprs: list[Index]) -> tuple[Axis, Index, Index] | None:
    for atom in (atom for expr in exprs for atom in atoms_in(expr) if _is_division(atom)):
        dividend, divisor = atom.args
        for axis in axes:
            stride = stride_along(dividend, axis)
            base = divide_exactly(divisor, stride) if stride else None
            count = divide_exactly(axis.extent, base) if base and hint(base) > 1 else None
            if base and count and count != 1:
                return axis, base, count
    return None
