"""The verifier names the pass that broke the IR. All other tests show that it accepts good IR."""

from dataclasses import replace

import pytest

import jitloom as jt
from jitloom import nn
from jitloom._engine.compiler import pipeline, terms
from jitloom._engine.compiler.nest import MemoryPlan
from jitloom._engine.ir.dtypes import FLOAT64
from jitloom._engine.ir.elementwise import ADD, EXP
from jitloom._engine.ir.expr import Axis
from jitloom._engine.ir.node import ArrayType, Node
from jitloom._engine.ir.reindex import Reindex
from jitloom._engine.ir.verify import InvalidIRError
from jitloom._engine.runtime.flush import clear_plans


def on_nodes(change):
    return lambda graph: graph.rewritten(lambda node, _: change(node))


def retyped(extents, dtype=None):
    @on_nodes
    def change(node):
        if node.primitive is EXP:
            return Node(EXP, node.args, ArrayType(extents, dtype or node.dtype))
        return node

    return change


@on_nodes
def mixed_dtypes(node):
    if node.primitive is EXP:
        return Node(ADD, (node, node.cast(FLOAT64)), node.type)
    return node


def reindexed(first_index):
    @on_nodes
    def change(node):
        if isinstance(node.primitive, Reindex) and node.args[0].extents == (6, 20):
            map = node.primitive.map
            moved = replace(map, index=(first_index(map.index[0]), map.index[1]))
            return Node(Reindex(moved), node.args, node.type)
        return node

    return change


def on_last_nest(change):
    def changed(program):
        *others, last = program.kernels
        return program._replace(kernels=[*others, replace(last, nest=change(last.nest))])

    return changed


def on_store(change):
    return on_last_nest(lambda nest: replace(nest, stores=(change(nest.stores[-1]),)))


def without_loops(ir):
    return ir._replace(stages=[*ir.stages[:-1], replace(ir.stages[-1], axes=())])


def all_in_one_place(program):
    places = program.memory.places
    return program._replace(memory=MemoryPlan(dict.fromkeys(places, places[program.inputs[0]]), 0))


BREAKAGES = {
    "merge_sums": [
        (lambda graph: replace(graph, nodes=graph.nodes[::-1]), "comes before its arguments"),
        (lambda graph: replace(graph, nodes=graph.nodes[:-1]), "output is not among the nodes"),
        (lambda graph: replace(graph, inputs=()), "is no input"),
        (retyped((6, 21)), r"should be a float32\[6, 20\]"),
        (retyped((6, 20), FLOAT64), r"should be a float32\[6, 20\]"),
        (mixed_dtypes, "mixes dtypes"),
        (reindexed(lambda i: i + 1), "out of range"),
        (reindexed(lambda i: Axis("j", 6)), "unbound axis"),
    ],
    "lower": [
        (lambda ir: ir._replace(stages=ir.stages[::-1]), "used before its store"),
        (without_loops, "no loop binds"),
    ],
    "canonicalize": [
        (lambda ir: ir._replace(kernels=ir.kernels[1:]), "used before its store"),
        (lambda ir: ir._replace(kernels=ir.kernels * 2), "defined twice"),
        (on_last_nest(lambda nest: replace(nest, outer=(), vector=None)), "no loop binds"),
        (on_last_nest(lambda nest: replace(nest, outer=nest.outer * 2)), "share a name"),
        (on_store(lambda store: replace(store, offset=store.offset + 1)), "leaves a buffer"),
        (on_store(lambda s: replace(s, value=terms.cast(s.value, FLOAT64))), "changes the dtype"),
    ],
    "plan_memory": [(all_in_one_place, "overwrites a buffer that is still live")],
}


@pytest.mark.parametrize(
    ("after", "breakage", "problem"),
    [(after, *each) for after, cases in BREAKAGES.items() for each in cases],
)
def test_broken_ir_is_caught(after, breakage, problem, monkeypatch):
    x = jt.ones(6, 20).sync()
    passes = list(pipeline.PASSES)
    position = [each.name for each in passes].index(after) + 1
    passes.insert(position, pipeline.Pass("faulty", lambda ir, target: breakage(ir)))
    monkeypatch.setattr(pipeline, "PASSES", passes)
    clear_plans()
    y = nn.softmax(x.exp().stop_fuse().transpose(), 1)
    with pytest.raises(InvalidIRError, match=f"after 'faulty' is invalid: .*{problem}"):
        jt.explain(y)


def test_the_tests_run_with_the_verifier():
    assert "verify" in jt.flags.debug_passes
