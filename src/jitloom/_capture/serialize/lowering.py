"""A segment as graphs of primitives: one for each class of sizes that its ops tell apart."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from jitloom._capture.program.instructions import Op
from jitloom._capture.replay.stages import Segment, verified_call
from jitloom._capture.serialize.graphs import classes_of
from jitloom._capture.serialize.schema import (
    ELEMENTWISE_OPS,
    INDEX_FUNCTIONS,
    REDUCTIONS,
    stored_name,
)
from jitloom._engine.ir.autodiff import WithGradient, value_inputs
from jitloom._engine.ir.capture import Uncapturable
from jitloom._engine.ir.elementwise import CheckIndex, Elementwise
from jitloom._engine.ir.expr import Atom, Axis, Function, Index, Lookup, Symbol, terms_of
from jitloom._engine.ir.node import Constant, Node, Parameter, Stored, topological
from jitloom._engine.ir.reindex import IndexMap, IndexValue, Reindex, ReindexReduce, Reshape
from jitloom._engine.ir.row_ops import ArgSort, PrefixReduce
from jitloom._engine.ir.sizes import collect_guards, matcher, traced_with_symbols

MAX_VARIANTS = 24
RULE_DEPTH = 2
"""Declared gradients are written out to this order. Beyond it, the one of the body is taken."""

Json = Any


def scalar(value: Any) -> Json:
    return {"float": value.hex()} if isinstance(value, float) else value


def _expression(index: Index) -> Json:
    terms = []
    for atoms, factor in terms_of(index):
        factors = [*map(_atom, atoms)] if factor == 1 and atoms else [factor, *map(_atom, atoms)]
        terms.append(factors[0] if len(factors) == 1 else ["*", *factors])
    return terms[0] if len(terms) == 1 else ["+", *terms]


def _atom(atom: Atom) -> Json:
    if isinstance(atom, Symbol):
        return ["size", atom.slot]
    if isinstance(atom, Axis):
        return ["axis", int(atom.name[1:])]
    args = list(map(_expression, atom.args))
    if isinstance(atom, Lookup):
        return ["lookup", atom.operand, *args]
    assert isinstance(atom, Function)
    return [stored_name(INDEX_FUNCTIONS, atom.name), *args]


def _expressions(indices: Iterable[Index]) -> Json:
    return list(map(_expression, indices))


def _map(map: IndexMap) -> dict[str, Json]:
    return {"index": _expressions(map.index), "mask": _expressions(map.mask)}


def _graph(inputs: Sequence[Node], outputs: Sequence[Node | None], depth: int) -> Json:
    def needed(node: Node) -> Sequence[Node]:
        return node.args if depth < RULE_DEPTH else value_inputs(node)

    numbers = {node: n for n, node in enumerate(inputs)}
    nodes: list[Json] = []
    for node in topological([each for each in outputs if each is not None], needed):
        if node in numbers:
            continue
        if depth == RULE_DEPTH and getattr(node.primitive, "rule", None):
            numbers[node] = numbers[node.args[0]]
        else:
            numbers[node] = len(inputs) + len(nodes)
            nodes.append(_node(node, depth) | {"args": [numbers[arg] for arg in node.args]})
    return {"nodes": nodes, "outputs": [None if x is None else numbers[x] for x in outputs]}


def _node(node: Node, depth: int) -> dict[str, Json]:
    shape, dtype = _expressions(node.extents), node.dtype.name
    match node.primitive:
        case Constant(value=value):
            return {"op": "constant", "value": scalar(value), "dtype": dtype, "shape": shape}
        case Elementwise() as primitive:
            name = stored_name(ELEMENTWISE_OPS, primitive)
            return {"op": name} | ({"dtype": dtype} if name == "cast" else {})
        case Reshape():
            return {"op": "reshape", "shape": shape}
        case Reindex(map=map):
            return {"op": "reindex", "shape": shape, **_map(map)}
        case ReindexReduce(op=op, map=map, onto=onto):
            by = stored_name(REDUCTIONS, op)
            return {"op": "reindex_reduce", "by": by, "onto": onto, "shape": shape, **_map(map)}
        case IndexValue(expr=expr):
            return {"op": "index", "value": _expression(expr), "dtype": dtype, "shape": shape}
        case CheckIndex(what=what):
            return {"op": "check", "what": what}
        case Stored(order=order):
            return {"op": "stored", "order": order}
        case PrefixReduce(op=op):
            return {"op": "scan", "by": stored_name(REDUCTIONS, op)}
        case ArgSort(descending=descending):
            return {"op": "argsort", "descending": descending}
        case WithGradient(rule=None):
            return {"op": "detach"}
        case WithGradient(rule=rule) if rule is not None:
            like = node, node, *node.args[1:]
            inputs = [Node(Parameter(n), (), each.type) for n, each in enumerate(like)]
            return {"op": "with_gradient", "rule": _graph(inputs, rule(*inputs), depth + 1)}
    raise Uncapturable(f"the format has no primitive for {node.primitive}")


class _Variant(NamedTuple):
    document: Json
    matches: Callable[[list[int]], bool]
    """Whether its guards hold for these magnitudes."""

    def covers(self, sizes: Sequence[int]) -> bool:
        is_of_class = classes_of(sizes) == self.document["classes"]
        return is_of_class and self.matches(list(map(abs, sizes)))


def variants(segment: Segment, samples: Iterable[tuple[int, ...]]) -> list[Json]:
    """Enough to cover each of the `samples` of its sizes at which the segment can run at all."""
    found: list[_Variant] = []
    ops = [op for op in segment.ops if op.sizes()]
    for sizes in samples:
        if len(found) == MAX_VARIANTS:
            break
        if not any(each.covers(sizes) for each in found) and _can_run(segment, ops, sizes):
            found.append(_variant(segment, sizes))
    return [each.document for each in found]


def _can_run(segment: Segment, ops: list[Op], sizes: tuple[int, ...]) -> bool:
    size_of = segment.size_of(sizes)
    for n, op in enumerate(ops):
        try:
            verified_call(op, size_of)
        except (ArithmeticError, IndexError, ValueError):
            ops.insert(0, ops.pop(n))  # it will probably refuse the next sample too
            return False
    return True


def _variant(segment: Segment, sizes: tuple[int, ...]) -> _Variant:
    def trace(symbolic: list[int]) -> tuple[list[Node], Any]:
        types = segment.input_types(symbolic)
        inputs = [Node(Parameter(n), (), each) for n, each in enumerate(types)]
        return inputs, segment.composite(*inputs, sizes=tuple(symbolic))

    slots: list[Index] = [Symbol(n, abs(x)) if abs(x) > 1 else abs(x) for n, x in enumerate(sizes)]
    (inputs, outputs), slots, guards = traced_with_symbols(trace, sizes, slots)
    with collect_guards() as of_gradients:
        graph = _graph(inputs, outputs, 0)
    guards = guards | of_gradients
    document = {
        "classes": classes_of(sizes),
        "sizes": _expressions(slots),
        "guards": [[_expression(each.expr), each.relation] for each in guards],
        "inputs": [{"dtype": x.dtype.name, "shape": _expressions(x.extents)} for x in inputs],
        "example": sizes,
        **graph,
    }
    return _Variant(document, matcher(slots, guards))
