"""Interval analysis of a graph's integers, which shows before a run that no check will fail.

The host then need not wait for the checks. An array's ranges are noted as it is uploaded, and
follow from those of the inputs when a plan computes it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

from jitloom._engine.ir.algebra import bounds
from jitloom._engine.ir.dtypes import BOOL, DType
from jitloom._engine.ir.elementwise import WHERE, CheckIndex, Elementwise
from jitloom._engine.ir.graph import Graph
from jitloom._engine.ir.loop import nested_nodes
from jitloom._engine.ir.node import Constant, Node, Parameter, Stored, topological
from jitloom._engine.ir.reindex import IndexValue, Reindex, ReindexReduce
from jitloom._engine.ir.row_ops import ArgSort
from jitloom._engine.ir.sizes import compile_sizes

Interval: TypeAlias = tuple[Any, Any]
"""Both ends are included. For booleans, they say "always" and "sometimes"."""
Ranges: TypeAlias = tuple[Interval, ...]
"""Each element is in one of them. A loss's ignored label needs one to itself."""

MAX_RANGES = 4
MAX_NODES = 1024
MAX_MEASURED_ELEMENTS = 1 << 20
"""Measuring more would cost the host more than the wait does."""


def ranges_of(array: NDArray[Any], dtype: DType) -> Ranges:
    """The least element, the greatest, and those between. Bytes are mostly pixels or weights."""
    if not (dtype.is_integer and dtype.itemsize > 1 and 0 < array.size <= MAX_MEASURED_ELEMENTS):
        return ()
    array = array.astype(dtype.numpy, copy=False)
    low, high = array.min().item(), array.max().item()
    between = array[(array != low) & (array != high)]
    middle = [(between.min().item(), between.max().item())] if between.size else []
    return (low, low), *middle, (high, high)


def _at_corners(op: Callable[..., Any], a: Interval, b: Interval) -> Interval:
    """For an op that is monotonic in each argument."""
    corners = [op(x, y) for x in a for y in b]
    return min(corners), max(corners)


def _equal(a: Interval, b: Interval) -> Interval:
    return a[0] == a[1] == b[0] == b[1], a[0] <= b[1] and b[0] <= a[1]


def _negated(a: Interval) -> Interval:
    return not a[1], not a[0]


_RULES: dict[str, Callable[..., Interval | None]] = {
    **{n: partial(_at_corners, getattr(operator, n)) for n in ("add", "sub", "mul", "lt", "le")},
    "maximum": partial(_at_corners, max),
    "minimum": partial(_at_corners, min),
    "floordiv": lambda a, b: _at_corners(operator.floordiv, a, b) if b[0] > 0 else None,
    "mod": lambda _, b: (0, b[1] - 1) if b[0] > 0 else None,
    "neg": lambda a: (-a[1], -a[0]),
    "eq": _equal,
    "ne": lambda a, b: _negated(_equal(a, b)),
    "cast": lambda a: a,
    "where": lambda condition, a, b: a if condition[0] else b,  # where the condition is decided
}
_BOOLEAN_RULES = _RULES | {"and": _RULES["minimum"], "or": _RULES["maximum"], "invert": _negated}


def _rule(node: Node) -> Callable[..., Interval | None] | None:
    if not isinstance(node.primitive, Elementwise) or any(x.dtype.is_float for x in node.args):
        return None
    return (_BOOLEAN_RULES if node.dtype is BOOL else _RULES).get(node.primitive.name)


def _operands(node: Node) -> Sequence[Node]:
    """Those from which its ranges follow."""
    if isinstance(node.primitive, Reindex | Stored | CheckIndex):
        return node.args[:1]
    if isinstance(write := node.primitive, ReindexReduce) and write.op == "set" and write.onto:
        return node.args[0], node.args[-1]
    return node.args if _rule(node) else ()


def _converted(interval: Interval | None, dtype: DType) -> Interval:
    """What overflows may wrap to anything."""
    if interval is None:
        return dtype.limits
    if dtype is BOOL:
        return _negated(_equal(interval, (0, 0)))
    least, greatest = dtype.limits
    return interval if least <= interval[0] and interval[1] <= greatest else dtype.limits


class _Cases(NamedTuple):
    """At each position, the element is in the n-th range if that of `source` is in its n-th."""

    source: Node
    ranges: Ranges

    def within(self, source: Node, number: int) -> Interval:
        return self.ranges[number] if source is self.source else _hull(self.ranges)


def _hull(ranges: Sequence[Interval]) -> Interval:
    return min([low for low, _ in ranges]), max([high for _, high in ranges])


def _union(intervals: Iterable[Interval]) -> Ranges:
    """The nearest are joined, until few are left."""
    ranges = sorted(set(intervals))
    while len(ranges) > MAX_RANGES:
        gaps = [b[0] - a[1] for a, b in pairwise(ranges)]
        n = gaps.index(min(gaps))
        ranges[n : n + 2] = [_hull(ranges[n : n + 2])]
    return tuple(ranges)


def _derived(node: Node, args: list[_Cases]) -> _Cases:
    if isinstance(node.primitive, Reindex):
        return _Cases(node, _union([*args[0].ranges, *[(0, 0)] * bool(node.primitive.map.mask)]))
    if isinstance(node.primitive, ReindexReduce):
        return _Cases(node, _union(args[0].ranges + args[1].ranges))
    if (rule := _rule(node)) is None:
        return args[0]
    source, ranges = max(args, key=lambda arg: len(arg.ranges))
    cases = [[arg.within(source, n) for arg in args] for n in range(len(ranges))]
    if node.primitive is WHERE and any(always != sometimes for (always, sometimes), *_ in cases):
        return _Cases(node, _union(args[1].ranges + args[2].ranges))
    return _Cases(source, tuple([_converted(rule(*case), node.dtype) for case in cases]))


class Verdict(NamedTuple):
    checks_pass: bool
    outputs: dict[int, Ranges]
    """By position, for those of integers."""


class IntervalAnalysis:
    """Of the nodes that the checks and the integer outputs of a graph depend on."""

    def __init__(self, graph: Graph) -> None:
        checks = [x for x in nested_nodes(graph.nodes) if isinstance(x.primitive, CheckIndex)]
        self._is_complete = set(checks) <= set(graph.nodes)
        self._conditions = [check.args[1] for check in checks if self._is_complete]
        self._outputs = {n: x for n, x in enumerate(graph.outputs) if x.dtype.is_integer}
        self._nodes = topological([*self._conditions, *self._outputs.values()], _operands)
        if len(self._nodes) > MAX_NODES:
            self._is_complete, self._nodes, self._conditions, self._outputs = False, [], [], {}
        self._parameters = [x for x in self._nodes if isinstance(x.primitive, Parameter)]
        position = {each.node: n for n, each in enumerate(graph.inputs)}
        self.inputs = [position[node] for node in self._parameters]
        """The positions of those whose ranges it needs."""

    def bind(self, sizes: Sequence[int]) -> Callable[..., Verdict]:
        """The function takes the ranges of each of the `inputs`: none, if they are unknown."""
        leaves = [x for x in self._nodes if not _operands(x)]
        fixed = {x: _Cases(x, (_converted(_interval(x, sizes), x.dtype),)) for x in leaves}
        return lru_cache(maxsize=8)(partial(self._evaluate, fixed))

    def _evaluate(self, fixed: dict[Node, _Cases], *given: Ranges) -> Verdict:
        pairs = zip(self._parameters, given, strict=True)
        known = fixed | {node: _Cases(node, ranges) for node, ranges in pairs if ranges}
        for node in self._nodes:
            if node not in known:
                known[node] = _derived(node, [known[arg] for arg in _operands(node)])
        holds = all(always for x in self._conditions for always, _ in known[x].ranges)
        outputs = {n: _union(known[node].ranges) for n, node in self._outputs.items()}
        return Verdict(self._is_complete and holds, outputs)


def _interval(leaf: Node, sizes: Sequence[int]) -> Interval | None:
    match leaf.primitive:
        case Constant(value=value):
            return value, value
        case IndexValue(expr=expr):
            low, high = bounds(expr)
        case ArgSort():
            low, high = 0, leaf.extents[-1] - 1
        case _:
            return None
    if low is None or high is None or leaf.type.size == 0:
        return None
    least, greatest = compile_sizes([low, high])(sizes)
    return least, greatest
