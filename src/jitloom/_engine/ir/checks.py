"""Checks of elements, and what it takes to make them on the host before any kernel runs."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jitloom._engine.ir.autodiff import WithGradient, value_inputs
from jitloom._engine.ir.dtypes import INT32
from jitloom._engine.ir.elementwise import (
    AND,
    CAST,
    EQ,
    LE,
    LT,
    OR,
    CheckIndex,
    Elementwise,
    check_index,
    constant,
    full_like,
    where,
)
from jitloom._engine.ir.external import External
from jitloom._engine.ir.loop import nested_nodes
from jitloom._engine.ir.node import Constant, Node, Parameter, topological
from jitloom._engine.ir.reindex import IndexValue, Reindex
from jitloom._engine.ir.sizes import compile_sizes

NO_SIZE = -1
"""As the size in a `CheckIndex`: it checks a value, and its `what` is the whole message."""
MAX_NODES = 64
_CHEAP = Elementwise, Reindex, IndexValue, Constant, Parameter, CheckIndex, WithGradient


def require(x: Node, condition: Node, message: str) -> Node:
    """`x`, broadcast with `condition`. If that is false anywhere, `DomainError` has `message`."""
    zeros = check_index(full_like(condition.cast(INT32), 0), condition, NO_SIZE, message)
    return where(zeros.eq(0), x, constant(0, x.dtype))


class Bound(NamedTuple):
    """`compare(element, limit(symbols))` for each element of an operand."""

    operand: int
    compare: Callable[[Any, Any], bool]
    limit: Callable[[Sequence[int]], Sequence[float]]


class HostCheck(NamedTuple):
    nodes: list[Node]
    """The check, after all that it depends on."""
    operands: tuple[int, ...]
    bounds: list[Bound] | None
    """If these hold it passes, which the operands' least and greatest elements show."""
    ignored: int | None
    """The operand whose value passes whatever the bounds are, as a loss's ignored label does."""


def host_checks(nodes: Sequence[Node]) -> tuple[HostCheck | None, ...]:
    """One for each check among `nodes`: None where the host would have real work to do."""
    kinds = CheckIndex, External  # a user's own code may throw
    checks = [node for node in nested_nodes(nodes) if isinstance(node.primitive, kinds)]
    outside_loops = set(nodes) if checks else ()
    return tuple([_host_check(check) if check in outside_loops else None for check in checks])


def _host_check(check: Node) -> HostCheck | None:
    nodes = topological([check], value_inputs)
    if len(nodes) > MAX_NODES or not all(isinstance(n.primitive, _CHEAP) for n in nodes):
        return None
    operands = tuple([n.primitive.position for n in nodes if isinstance(n.primitive, Parameter)])
    bounds = _sufficient_bounds(check.args[1])
    return HostCheck(nodes, operands, bounds, _ignored(_source(check.args[1]), bounds or []))


def _ignored(condition: Node, bounds: list[Bound]) -> int | None:
    """For `within the bounds | (x == number)`, the number's position."""
    if condition.primitive is not OR or (equality := condition.args[1]).primitive is not EQ:
        return None
    x, number = map(_source, equality.args)
    if not (isinstance(x.primitive, Parameter) and isinstance(number.primitive, Parameter)):
        return None
    is_about_x = all(bound.operand == x.primitive.position for bound in bounds)
    return number.primitive.position if is_about_x and number.type.weak else None


def _sufficient_bounds(condition: Node) -> list[Bound] | None:
    condition = _source(condition)
    if condition.primitive in (AND, OR):
        first, second = map(_sufficient_bounds, condition.args)
        return first or second if condition.primitive is OR else first and second and first + second
    if condition.primitive not in (LT, LE):
        return None
    left, right = map(_source, condition.args)
    tests = (operator.lt, operator.gt) if condition.primitive is LT else (operator.le, operator.ge)
    for x, other, compare in zip((left, right), (right, left), tests, strict=True):
        if isinstance(x.primitive, Parameter) and (limit := _limit(other)):
            return [Bound(x.primitive.position, compare, limit)]
    return None


def _source(node: Node) -> Node:
    """The node that this one only casts or moves the elements of."""
    primitive = node.primitive
    moves = isinstance(primitive, Reindex) and not primitive.map.mask
    return _source(node.args[0]) if moves or primitive is CAST else node


def _limit(node: Node) -> Callable[[Sequence[int]], Sequence[float]] | None:
    match node.primitive:
        case Constant(value=value):
            return lambda _: (value,)
        case IndexValue(expr=expr) if not node.extents and not node.args:
            return compile_sizes([expr])
    return None
