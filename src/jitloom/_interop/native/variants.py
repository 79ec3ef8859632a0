"""A stage's plans: one for each class of sizes that its ops or the compiler tell apart."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

from jitloom._capture.serialize.graphs import GraphReader, size_classes
from jitloom._capture.serialize.stages import Function, Stage
from jitloom._engine.backends import device_named
from jitloom._engine.backends.cpu.plan import CommandTemplate
from jitloom._engine.ir.expr import Index, Symbol
from jitloom._engine.ir.graph import Graph, GraphBuilder, row_major
from jitloom._engine.ir.node import ArrayType, Stored
from jitloom._engine.ir.sizes import Guard, collect_guards, matcher, traced_with_symbols
from jitloom._engine.runtime.collector import young_collections_only


class Variant(NamedTuple):
    classes: list[int]
    """The `size_classes` of the stage's sizes. Its symbols stand for their magnitudes."""
    sizes: list[Index]
    guards: list[Guard]
    inputs: list[ArrayType]
    outputs: list[ArrayType]
    template: CommandTemplate


def variants_of(
    stage: Stage, exact: Iterable[tuple[int, ...]], samples: Iterable[tuple[int, ...]]
) -> list[Variant]:
    """In the order to try them in. Each is tuned for the first of `samples` that it serves."""
    is_covered = cache(_is_covered)
    uses = dict.fromkeys((call.function, call.sizes) for call in stage.calls)

    def can_run(sizes: tuple[int, ...]) -> bool:
        return all(is_covered(f, tuple([sizes[n] for n in at])) for f, at in uses)

    variants = [_planned(stage, x, list(map(abs, x))) for x in exact if x and can_run(x)]
    tests: list[tuple[list[int], Callable[[Sequence[int]], bool]]] = []
    for sizes in (*samples, *stage.samples):
        classes, magnitudes = size_classes(sizes), list(map(abs, sizes))
        if not any(a == classes and holds(magnitudes) for a, holds in tests) and can_run(sizes):
            symbols = [Symbol(n, x) if x > 1 else x for n, x in enumerate(magnitudes)]
            variants.append(new := _planned(stage, sizes, symbols))
            tests.append((classes, matcher(new.sizes, new.guards)))
    return variants


def _is_covered(function: Function, sizes: tuple[int, ...]) -> bool:
    reader = GraphReader(list(map(abs, sizes)))
    return any(reader.covers(each, sizes) for each in function.variants)


def _planned(stage: Stage, example: tuple[int, ...], slots: Sequence[Index]) -> Variant:
    def trace(sizes: list[int]) -> Graph:
        calls = stage.call_graph(sizes)
        return _with_row_major_outputs(calls.expand(list(map(row_major, calls.inputs)), ()))

    with young_collections_only():
        graph, sizes, guards = traced_with_symbols(trace, example, list(slots))
        with collect_guards() as later:
            plan: Any = device_named("cpu").plan(graph)
            template = plan.template
    inputs, outputs = [x.node.type for x in graph.inputs], [x.type for x in graph.outputs]
    assert list(plan.orders) == list(map(row_major, outputs))
    return Variant(size_classes(example), sizes, [*(guards | later)], inputs, outputs, template)


def _with_row_major_outputs(graph: Graph) -> Graph:
    builder = GraphBuilder()
    for node in graph.nodes:
        builder.add(node.primitive, node.args, node.type, node)
    outputs = [
        builder.add(Stored(row_major(x.type)), (x,), x.type, x.origin) for x in graph.outputs
    ]
    return builder.finish(graph.inputs, tuple(outputs))
