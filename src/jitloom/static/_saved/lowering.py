"""A stage as graphs of primitives: one for each class of sizes that its ops tell apart."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jitloom._engine.ir.autodiff import WithGradient, value_inputs
from jitloom._engine.ir.capture import Uncapturable
from jitloom._engine.ir.elementwise import CheckIndex, Elementwise
from jitloom._engine.ir.expr import Atom, Axis, Function, Index, Lookup, Symbol, terms_of
from jitloom._engine.ir.index_map import IndexMap
from jitloom._engine.ir.node import Constant, Node, Parameter, Stored, topological
from jitloom._engine.ir.ordered import ArgSort, Scan
from jitloom._engine.ir.reindex import IndexValue, Reindex, ReindexReduce, Reshape
from jitloom._engine.ir.sizes import collect_guards
from jitloom._engine.ir.specialize import matcher, traced_with_symbols
from jitloom.static._program.instructions import Step
from jitloom.static._replay.expanding import call_like_captured, input_types
from jitloom.static._replay.stages import Stage

MAX_VARIANTS = 24
RULE_DEPTH = 2
"""Declared gradients are written out to this order. Beyond it, the one of the body is taken."""

Json = Any


def scalar(value: Any) -> Json:
    return {"float": value.hex()} if isinstance(value, float) else value


def _expression(index: Index) -> Json:
    terms = []
    for atoms, factor in terms_of(index):
        factors = [factor] * (factor != 1 or not atoms) + list(map(_atom, atoms))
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
    return [atom.name, *args]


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
        if node not in numbers:
            is_dropped = depth == RULE_DEPTH and getattr(node.primitive, "rule", None)
            if is_dropped:
                numbers[node] = numbers[node.args[0]]
                continue
            numbers[node] = len(inputs) + len(nodes)
            nodes.append(_node(node, depth) | {"args": [numbers[arg] for arg in node.args]})
    return {"nodes": nodes, "outputs": [None if x is None else numbers[x] for x in outputs]}


def _node(node: Node, depth: int) -> dict[str, Json]:
    shape, dtype = _expressions(node.extents), node.dtype.name
    match node.primitive:
        case Constant(value=value):
            return {"op": "constant", "value": scalar(value), "dtype": dtype, "shape": shape}
        case Elementwise(name=name):
            return {"op": name} | ({"dtype": dtype} if name == "cast" else {})
        case Reshape():
            return {"op": "reshape", "shape": shape}
        case Reindex(map=map):
            return {"op": "reindex", "shape": shape, **_map(map)}
        case ReindexReduce(op=op, map=map, onto=onto):
            return {"op": "reindex_reduce", "by": op, "onto": onto, "shape": shape, **_map(map)}
        case IndexValue(expr=expr):
            return {"op": "index", "value": _expression(expr), "dtype": dtype, "shape": shape}
        case CheckIndex(what=what):
            return {"op": "check", "what": what}
        case Stored(order=order):
            return {"op": "stored", "order": order}
        case Scan(op=op):
            return {"op": "scan", "by": op}
        case ArgSort(descending=descending):
            return {"op": "argsort", "descending": descending}
        case WithGradient(rule=None):
            return {"op": "detach"}
        case WithGradient(rule=rule) if rule is not None:
            like = node, node, *node.args[1:]
            inputs = [Node(Parameter(n), (), each.type) for n, each in enumerate(like)]
            return {"op": "with_gradient", "rule": _graph(inputs, rule(*inputs), depth + 1)}
    raise Uncapturable(f"the format has no primitive for {node.primitive}")


def variants(stage: Stage, samples: Iterable[tuple[int, ...]]) -> list[Json]:
    """Enough to cover each of the `samples` of its sizes at which the stage can run at all."""
    found: list[Json] = []
    covers: list[Callable[[Sequence[int]], bool]] = []
    steps = [step for step in stage.steps if step.sizes()]
    for sizes in samples:
        if len(found) == MAX_VARIANTS:
            break
        if not any(each(sizes) for each in covers) and _can_run(stage, steps, sizes):
            variant, test = _variant(stage, sizes)
            found.append(variant)
            covers.append(test)
    return found


def _can_run(stage: Stage, steps: list[Step], sizes: tuple[int, ...]) -> bool:
    size_of = stage.size_of(sizes)
    for n, step in enumerate(steps):
        try:
            call_like_captured(step, size_of)
        except (ArithmeticError, IndexError, ValueError):
            steps.insert(0, steps.pop(n))  # it will probably refuse the next sample too
            return False
    return True


def _variant(stage: Stage, sizes: tuple[int, ...]) -> tuple[Json, Callable[..., bool]]:
    def trace(symbolic: list[int]) -> tuple[list[Node], Any]:
        types = input_types(stage, stage.size_of(symbolic))
        inputs = [Node(Parameter(n), (), each) for n, each in enumerate(types)]
        return inputs, stage.op(*inputs, sizes=tuple(symbolic))

    slots: list[Index] = [Symbol(n, abs(x)) if abs(x) > 1 else abs(x) for n, x in enumerate(sizes)]
    (inputs, outputs), slots, guards = traced_with_symbols(trace, sizes, slots)
    with collect_guards() as of_gradients:
        graph = _graph(inputs, outputs, 0)
    classes = [max(min(size, 2), -2) for size in sizes]
    matches = matcher(slots, guards | of_gradients)
    variant = {
        "classes": classes,
        "sizes": _expressions(slots),
        "guards": [[_expression(each.expr), each.relation] for each in guards | of_gradients],
        "inputs": [{"dtype": x.dtype.name, "shape": _expressions(x.extents)} for x in inputs],
        "example": sizes,
        **graph,
    }
    return (
        variant,
        lambda other: (
            [max(min(size, 2), -2) for size in other] == classes and matches(list(map(abs, other)))
        ),
    )
