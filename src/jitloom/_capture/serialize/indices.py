"""The index expressions of a file, rebuilt so that none can overflow or divide by zero."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jitloom._capture.serialize.schema import INDEX_FUNCTIONS, named, of_type, position, whole
from jitloom._engine.ir import algebra
from jitloom._engine.ir.expr import (
    Axis,
    Index,
    Lookup,
    as_index,
    hint,
    is_size,
    product,
    terms_of,
    total,
)
from jitloom._engine.ir.index_parser import allowing_for_overflow
from jitloom._engine.ir.node import Node
from jitloom._engine.ir.sizes import as_size

MAX_TERMS = 1024
MAX_MAGNITUDE = 1 << 62
"""Range analysis reasons about true integers, so no part of an index may overflow."""

MAX_RANK = 64


class IndexReader:
    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = sizes
        """The magnitudes of the segment's sizes."""

    def shape(self, given: Any) -> tuple[int, ...]:
        shape = tuple([as_size(self.index(each)) for each in of_type(list, given)])
        if len(shape) > MAX_RANK or any(extent < 0 for extent in shape):
            raise ValueError("a shape is impossible")
        _checked(product(as_index(extent) + 1 for extent in shape) * 8)  # as bytes
        return shape

    def index(self, given: Any, axes: Sequence[Axis] = (), lookups: Sequence[Node] = ()) -> Index:
        if type(given) is not list:
            return _checked(whole(given))
        name, *rest = given
        if name == "size":
            return as_index(self.sizes[position(rest[0], len(self.sizes))])
        if name == "axis":
            return algebra.coordinates(axes)[position(rest[0], len(axes))]
        if name == "lookup":
            operand = position(rest[0], len(lookups))
            at = [self.index(each, axes, lookups) for each in rest[1:]]
            return _clamped_lookup(operand, lookups[operand], at)
        return _applied(name, [self.index(each, axes, lookups) for each in rest])


def _clamped_lookup(operand: int, table: Node, at: list[Index]) -> Index:
    if 0 in table.extents:
        return 0
    limits = zip(at, table.extents, strict=True)
    return Lookup(operand, *[algebra.maximum(algebra.minimum(i, n - 1), 0) for i, n in limits])


def _applied(name: Any, args: list[Index]) -> Index:
    if name == "+":
        return allowing_for_overflow(_checked(total(args)))
    if name == "*":
        result: Index = 1
        for each in args:
            result = allowing_for_overflow(_checked(result * each))
        return result
    function = named(INDEX_FUNCTIONS, name)
    if len(args) != (1 if name == "nonnegative" else 2):
        raise TypeError(f"{name} has {len(args)} arguments")
    if name in ("floordiv", "mod") and not (is_size(args[1]) and as_size(args[1]) > 0):
        raise ValueError("a divisor is not positive")
    return algebra.function(function, *args)


def _checked(index: Index) -> Index:
    terms = terms_of(index)
    if len(terms) > MAX_TERMS or _magnitude(index) >= MAX_MAGNITUDE:
        raise ValueError("an index is too large")
    return index


def _magnitude(index: Index) -> int:
    found = 0
    for atoms, factor in terms_of(index):
        for atom in atoms:
            if isinstance(atom, Axis):
                factor *= max(hint(atom.extent), 1)
            elif not isinstance(atom, Lookup):  # which is never taken to be in range
                factor *= max([1, *map(_magnitude, atom.args)]) if atom.args else hint(atom)
        found += abs(factor)
    return found
