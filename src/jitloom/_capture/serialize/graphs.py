"""An op in a file: one graph of primitives for each class of sizes that it tells apart.

A loaded graph's nodes are built by the constructors that every op uses, from the types of the real
operands. Those check each dtype and shape, and mask each index that they cannot prove to be in
range. Index expressions are rebuilt so that none can overflow or divide by zero.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from jitloom._capture.replay.segments import Segment, verified_call
from jitloom._capture.serialize.file_format import (
    BINARY_OPS,
    ELEMENTWISE_OPS,
    INDEX_FUNCTIONS,
    REDUCTIONS,
    UNARY_OPS,
    encode_scalar,
    integer,
    named,
    number,
    of_type,
    one_of,
    position,
    stored_name,
    validating,
)
from jitloom._engine.ir import algebra, elementwise, reindex, row_ops
from jitloom._engine.ir.autodiff import WithGradient, detach, value_inputs
from jitloom._engine.ir.capture import GraphBreak
from jitloom._engine.ir.dtypes import BOOL, INT64, dtype_named
from jitloom._engine.ir.elementwise import CheckIndex, Elementwise
from jitloom._engine.ir.expr import (
    Atom,
    Axis,
    Function,
    Index,
    Lookup,
    Symbol,
    as_index,
    extents_of,
    hint,
    is_size,
    product,
    terms_of,
    total,
)
from jitloom._engine.ir.fourier import Fourier
from jitloom._engine.ir.index_parser import allowing_for_overflow
from jitloom._engine.ir.loop import FinalCarry, Loop, Stacked, loop, results_of_loops
from jitloom._engine.ir.node import (
    ArrayType,
    Constant,
    Node,
    Parameter,
    Primitive,
    Stored,
    stored,
    topological,
)
from jitloom._engine.ir.reindex import IndexMap, IndexValue, Reindex, ReindexReduce, Reshape
from jitloom._engine.ir.row_ops import ArgSort, PrefixReduce
from jitloom._engine.ir.sizes import as_size, collect_guards, matcher, traced_with_symbols

MAX_VARIANTS = 24
RULE_DEPTH = 2
"""Declared gradients are written out to this order. Beyond it, the one of the body is taken."""

Json = Any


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
        if isinstance(node.primitive, Fourier):  # saved in the meta-operators
            return node.args[:1]
        return node.args if depth < RULE_DEPTH else value_inputs(node)

    numbers = {node: n for n, node in enumerate(inputs)}
    nodes: list[Json] = []
    order = topological([each for each in outputs if each is not None], needed)
    results = results_of_loops(order)
    for node in order:
        if node in numbers:
            continue
        drops_rule = (
            depth == RULE_DEPTH and isinstance(node.primitive, WithGradient) and node.primitive.rule
        )
        if drops_rule or isinstance(node.primitive, Fourier):
            numbers[node] = numbers[node.args[0]]
        else:
            numbers[node] = len(inputs) + len(nodes)
            nodes.append(
                _node(node, depth, results) | {"args": [numbers[arg] for arg in node.args]}
            )
    return {"nodes": nodes, "outputs": [None if x is None else numbers[x] for x in outputs]}


def _stacked(results: list[Primitive]) -> list[int]:
    return sorted({each.position for each in results if isinstance(each, Stacked)})


def _node(node: Node, depth: int, results: dict[Node, list[Primitive]]) -> dict[str, Json]:
    """`results` has those that the graph takes from each of its loops."""
    shape, dtype = _expressions(node.extents), node.dtype.name
    match node.primitive:
        case Constant(value=value):
            return {"op": "constant", "value": encode_scalar(value), "dtype": dtype, "shape": shape}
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
        case Loop(count=count, reverse=reverse, carries=carries, slices=slices, body=body):
            outputs = [*body.updates, *(body.values[n] for n in _stacked(results[node]))]
            rounds = {"count": _expression(count), "reverse": reverse}
            operands = {"carries": carries, "slices": slices}
            return {
                "op": "loop",
                **rounds,
                **operands,
                "body": _graph(body.parameters, outputs, depth),
            }
        case FinalCarry(position=n):
            return {"op": "final_carry", "position": n}
        case Stacked(position=n):
            return {"op": "stacked", "position": _stacked(results[node.args[0]]).index(n)}
        case WithGradient(rule=None):
            return {"op": "detach"}
        case WithGradient(rule=rule) if rule is not None:
            like = node, node, *node.args[1:]
            inputs = [Node(Parameter(n), (), each.type) for n, each in enumerate(like)]
            return {"op": "with_gradient", "rule": _graph(inputs, rule(*inputs), depth + 1)}
    raise GraphBreak(f"the format has no primitive for {node.primitive}")


class _Variant(NamedTuple):
    document: Json
    matches: Callable[[list[int]], bool]
    """Whether its guards hold for these magnitudes."""

    def covers(self, sizes: Sequence[int]) -> bool:
        is_of_class = size_classes(sizes) == self.document["classes"]
        return is_of_class and self.matches(list(map(abs, sizes)))


class Variants:
    """Those of a segment, which grow as they are asked to cover more sizes."""

    def __init__(self, segment: Segment, *, has_gradients: bool) -> None:
        self.documents: list[Json] = []
        self._segment, self._depth = segment, 0 if has_gradients else RULE_DEPTH
        self._found: list[_Variant] = []
        self._answers: dict[tuple[int, ...], bool] = {}

    def cover(self, sizes: tuple[int, ...]) -> bool:
        """False if the segment cannot run at these sizes, or has too many variants."""
        if sizes not in self._answers:
            is_covered = any(each.covers(sizes) for each in self._found)
            self._answers[sizes] = is_covered or self._add(sizes)
        return self._answers[sizes]

    def _add(self, sizes: tuple[int, ...]) -> bool:
        if len(self._found) == MAX_VARIANTS:
            return False
        try:
            for op in self._segment.ops if sizes else ():
                verified_call(op, self._segment.size_of(sizes))
        except (ArithmeticError, IndexError, ValueError):
            return False
        self._found.append(_variant(self._segment, sizes, self._depth))
        self.documents.append(self._found[-1].document)
        return True


def _variant(segment: Segment, sizes: tuple[int, ...], depth: int) -> _Variant:
    def trace(symbolic: list[int]) -> tuple[list[Node], Any]:
        types = segment.input_types(symbolic)
        inputs = [Node(Parameter(n), (), each) for n, each in enumerate(types)]
        return inputs, segment.composite(*inputs, sizes=tuple(symbolic))

    slots: list[Index] = [Symbol(n, abs(x)) if abs(x) > 1 else abs(x) for n, x in enumerate(sizes)]
    (inputs, outputs), slots, guards = traced_with_symbols(trace, sizes, slots)
    with collect_guards() as of_gradients:
        graph = _graph(inputs, outputs, depth)
    guards = guards | of_gradients
    document = {
        "classes": size_classes(sizes),
        "sizes": _expressions(slots),
        "guards": [[_expression(each.expr), each.relation] for each in guards],
        "inputs": [{"dtype": x.dtype.name, "shape": _expressions(x.extents)} for x in inputs],
        "example": sizes,
        **graph,
    }
    return _Variant(document, matcher(slots, guards))


RELATIONS = {">=": operator.ge, "==": operator.eq, "!=": operator.ne}


def size_classes(sizes: Sequence[int]) -> list[int]:
    """The engine has no symbols for -1, 0 and 1, and one symbol is of one sign."""
    return [
        2 if size >= 2 else -2 if size <= -2 else size for size in sizes
    ]  # no guard on a symbol


def validate_variant(variant: Any) -> None:
    """Build a graph at the sizes that it was made for."""
    sizes = [abs(integer(each)) for each in variant["example"]]
    reader = GraphReader(sizes)
    types = reader.input_types(variant)
    reader.graph(variant, [Node(Parameter(n), (), each) for n, each in enumerate(types)])


MAX_TERMS = 1024
MAX_MAGNITUDE = 1 << 62
"""Range analysis reasons about true integers, so no part of an index may overflow."""

MAX_RANK = 64


class GraphReader:
    def __init__(self, sizes: Sequence[int], *, adds_masks: bool = True) -> None:
        """Without `adds_masks`, a graph is as it was written, and is not safe to run."""
        self.sizes = sizes
        """The magnitudes of the function's sizes."""
        self._in_bounds = not adds_masks

    def input_types(self, variant: Any) -> list[ArrayType]:
        return [
            ArrayType(self.shape(x["shape"]), dtype_named(x["dtype"])) for x in variant["inputs"]
        ]

    def shape(self, given: Any) -> tuple[int, ...]:
        shape = tuple([as_size(self.index(each)) for each in of_type(list, given)])
        if len(shape) > MAX_RANK or any(extent < 0 for extent in shape):
            raise ValueError("a shape is impossible")
        _checked(product(as_index(extent) + 1 for extent in shape) * 8)  # as bytes
        return shape

    def index(self, given: Any, axes: Sequence[Axis] = (), lookups: Sequence[Node] = ()) -> Index:
        if type(given) is not list:
            return _checked(integer(given))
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

    def covers(self, variant: Any, signed: Sequence[int]) -> bool:
        if size_classes(signed) != variant["classes"]:
            return False
        # In order, since an early guard may keep a later one from dividing by zero.
        for expression, relation in variant["guards"]:
            if not RELATIONS[relation](as_size(self.index(expression)), 0):
                return False
        return tuple([as_size(self.index(each)) for each in variant["sizes"]]) == tuple(self.sizes)

    def fits(self, variant: Any, signed: Sequence[int], operands: Sequence[Node]) -> bool:
        return self.covers(variant, signed) and all(
            node.dtype.name == wanted["dtype"] and node.shape == self.shape(wanted["shape"])
            for node, wanted in zip(operands, variant["inputs"], strict=True)
        )

    def graph(self, graph: Any, inputs: Sequence[Node]) -> list[Node | None]:
        nodes = list(inputs)
        for each in of_type(list, graph["nodes"]):
            nodes.append(self._node(each, [nodes[position(n, len(nodes))] for n in each["args"]]))
        return [n if n is None else nodes[position(n, len(nodes))] for n in graph["outputs"]]

    def _node(self, given: Any, args: list[Any]) -> Any:
        """A loop gives its final carries and its stacks, from which later nodes choose."""
        match given["op"], args:
            case "constant", []:
                value = elementwise.constant(number(given["value"]), dtype_named(given["dtype"]))
                return reindex.broadcast_to(value, self.shape(given["shape"]))
            case "cast", [x]:
                return x.cast(dtype_named(given["dtype"]))
            case "where", [condition, a, b]:
                return elementwise.where(condition, a, b)
            case "reshape", [x]:
                return reindex.reshape(x, self.shape(given["shape"]))
            case "reindex", [x, *lookups]:
                axes = reindex.axes_over(*self.shape(given["shape"]))
                at, mask = self._map(given, axes, lookups, x.ndim)
                return reindex.reindex(
                    x, axes, at, where=mask, lookups=lookups, in_bounds=self._in_bounds
                )
            case "reindex_reduce", [x, *lookups]:
                return self._reduction(given, x, lookups)
            case "index", lookups:
                axes = reindex.axes_over(*self.shape(given["shape"]))
                expr, dtype = (
                    self.index(given["value"], axes, lookups),
                    dtype_named(given["dtype"]),
                )
                if isinstance(expr, int):  # as an op would have it at these sizes
                    return reindex.broadcast_to(elementwise.constant(expr, dtype), extents_of(axes))
                return reindex.index(axes, expr, dtype, lookups=lookups)
            case "check", [x, valid, size] if x.dtype.is_integer:
                what = "label" if given["what"] == "label" else "index"
                together = [x, valid.cast(BOOL), size.cast(INT64)]
                checked = elementwise.broadcast_together(what, together)
                return Node(elementwise.CheckIndex(what), checked, checked[0].type)
            case "stored", [x]:
                order = list(map(integer, given["order"] or ()))
                return stored(x, order if order and sorted(order) == [*range(x.ndim)] else None)
            case "scan", [x] if x.ndim and x.dtype is not BOOL:
                by = one_of(("add", "mul", "maximum", "minimum"), given["by"])
                return row_ops.prefix_reduce(REDUCTIONS[by], x)
            case "argsort", [x] if x.ndim:
                return row_ops.argsort(x, descending=of_type(bool, given["descending"]))
            case "loop", _:
                return self._loop(given, [of_type(Node, each) for each in args])
            case "final_carry" | "stacked" as kind, [(finals, stacks)]:
                results = stacks if kind == "stacked" else finals
                return results[position(given["position"], len(results))]
            case "detach", [x]:
                return detach(x)
            case "with_gradient", [x, *_]:
                rule = partial(self._gradient, given["rule"])
                return Node(WithGradient(rule), tuple(args), x.type)
            case str(name), [x] if name in UNARY_OPS:
                return UNARY_OPS[name](x)
            case str(name), [a, b] if name in BINARY_OPS:
                return BINARY_OPS[name](a, b)
        raise ValueError(f"{given['op']!r} cannot take these {len(args)} arguments")

    def _loop(self, given: Any, args: list[Node]) -> tuple[list[Node], list[Node]]:
        carries = position(given["carries"], len(args) + 1)
        moving = carries + position(given["slices"], len(args) - carries + 1)
        (count,), reverse = self.shape([given["count"]]), of_type(bool, given["reverse"])

        def step(state: list[Node], slices: list[Node]) -> tuple[list[Node], list[Node]]:
            outputs = self.graph(given["body"], [*state, *slices, *args[moving:]])
            nodes = [of_type(Node, each) for each in outputs]
            for each in nodes:
                _checked((as_index(count) + 1) * each.type.size * 8)
            return nodes[:carries], nodes[carries:]

        return loop(step, args[:carries], args[carries:moving], count, reverse=reverse)

    def _map(
        self, given: Any, axes: Sequence[Axis], lookups: list[Node], rank: int
    ) -> list[list[Index]]:
        if len(given["index"]) != rank:
            raise ValueError("an index has the wrong number of axes")
        return [[self.index(x, axes, lookups) for x in given[key]] for key in ("index", "mask")]

    def _reduction(self, given: Any, x: Node, others: list[Node]) -> Node:
        shape, op = self.shape(given["shape"]), named(REDUCTIONS, given["by"])
        onto = others.pop() if of_type(bool, given["onto"]) else None
        if onto is not None and (onto.shape != shape or onto.dtype is not x.dtype):
            raise ValueError("a reduction starts from an array of another type")
        at, mask = self._map(given, algebra.indices(*x.extents), others, len(shape))
        shape = shape if onto is None else onto.shape
        return reindex.reindex_reduce(
            op, x, shape, at, onto=onto, where=mask, lookups=others, in_bounds=self._in_bounds
        )

    def _gradient(self, rule: Any, *inputs: Node) -> list[Node | None]:
        with validating("a gradient"):
            grads = self.graph(rule, inputs)
            for grad, operand in zip(grads, inputs[2:], strict=False):
                if grad is not None and grad.shape != operand.shape:
                    raise ValueError("its shape is not that of its operand")
            return grads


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
