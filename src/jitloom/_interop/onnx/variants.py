"""The variants of a saved function, as few graphs as serve all sizes, and the tests that pick one.

Most variants are the first one at a size of 1. That is found by building both and comparing them,
so only a function that really works differently at some sizes needs an `If`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from jitloom._capture.serialize.graphs import RELATIONS, GraphReader
from jitloom._capture.serialize.stages import Function
from jitloom._engine.errors import JitloomError
from jitloom._engine.ir.autodiff import value_inputs
from jitloom._engine.ir.expr import Index, Symbol, as_index, atoms_in, evaluate
from jitloom._engine.ir.graph import GraphBuilder
from jitloom._engine.ir.node import Node, Parameter, topological
from jitloom._engine.ir.sizes import as_size, collect_guards

_MISFITS = ArithmeticError, JitloomError, LookupError, ValueError


class Test(NamedTuple):
    """`expr` compared with zero. Its symbols are the magnitudes of the sizes."""

    expr: Index
    relation: str

    def holds(self, sizes: Sequence[int]) -> bool:
        try:
            return bool(RELATIONS[self.relation](evaluate(self.expr, lambda x: sizes[x.slot]), 0))  # type: ignore[attr-defined]
        except ZeroDivisionError:
            return False


class Variant:
    def __init__(self, document: Any, derived: int) -> None:
        self.document, self.example = document, document["example"]
        self.signs = [-1 if size < 0 else 1 for size in self.example]
        symbols = [Symbol(n, max(abs(size), 2)) for n, size in enumerate(self.example)]
        free = [
            as_size(x) if abs(n) > 1 else abs(n) for x, n in zip(symbols, self.example, strict=True)
        ]
        with collect_guards():
            reader = GraphReader(free, adds_masks=False)
            self.sizes = [as_size(reader.index(each)) for each in document["sizes"]]
            self.inputs = [
                Node(Parameter(n), (), x) for n, x in enumerate(reader.input_types(document))
            ]
            self.outputs: list[Any] = reader.graph(document, self.inputs)
            tests = [Test(reader.index(x), relation) for x, relation in document["guards"]]
        for symbol, size in zip(symbols[: len(symbols) - derived], self.sizes, strict=False):
            is_free = as_index(size) is symbol
            tests.append(Test(symbol - 2, ">=") if is_free else Test(symbol - as_index(size), "=="))
        self.tests = list(dict.fromkeys(tests))

    def serves(self, other: Variant) -> bool:
        """Whether at the sizes of `other` it is the same graph."""
        if any(
            a != b and size
            for a, b, size in zip(self.signs, other.signs, other.example, strict=True)
        ):
            return False
        try:
            with collect_guards():
                reader = GraphReader(other.sizes, adds_masks=False)
                if reader.input_types(self.document) != [each.type for each in other.inputs]:
                    return False
                outputs: list[Any] = reader.graph(self.document, other.inputs)
        except _MISFITS:
            return False
        builder, merged = GraphBuilder(), dict[Node, Node]()
        for node in topological([*outputs, *other.outputs], value_inputs):
            args = tuple([merged[each] for each in value_inputs(node)])
            merged[node] = builder.add(node.primitive, args, node.type, -1)
        return all(merged[a] is merged[b] for a, b in zip(outputs, other.outputs, strict=True))

    def relaxed_tests(self, served: Sequence[Variant]) -> list[Test]:
        """Without those that fail for the variants that it serves."""
        examples = [list(map(abs, each.example)) for each in served]
        extents = [n for each in (*self.inputs, *self.outputs) for n in each.extents]
        in_shapes = {x.slot for n in extents for x in atoms_in(n) if isinstance(x, Symbol)}
        others = [as_index(x) for n, x in enumerate(self.sizes) if n not in in_shapes]
        signs = [Test(each, ">=") for each in others if isinstance(each, Symbol)]
        return [each for each in (*self.tests, *signs) if all(map(each.holds, examples))]


def grouped(function: Function) -> dict[Variant, list[Variant]]:
    """The variants that are needed, each with all that it serves."""
    groups: dict[Variant, list[Variant]] = {}
    for document in function.variants:
        variant = Variant(document, function.derived)
        leader = next((each for each in groups if each.serves(variant)), variant)
        groups.setdefault(leader, []).append(variant)
    return groups
