"""A graph of primitives in ONNX's ops. Any layer that ONNX does not know is exported so."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from jitloom._engine.ir.autodiff import WithGradient, value_inputs
from jitloom._engine.ir.dtypes import BOOL, INT32, INT64
from jitloom._engine.ir.elementwise import CAST, MUL, WHERE, CheckIndex, Elementwise
from jitloom._engine.ir.expr import Index, axes_of
from jitloom._engine.ir.loop import FinalCarry, Loop, Stacked, results_of_loops
from jitloom._engine.ir.node import Constant, Node, Primitive, Stored, topological
from jitloom._engine.ir.reindex import IndexValue, Reindex, ReindexReduce, Reshape, identity_of
from jitloom._engine.ir.row_ops import ArgSort, PrefixReduce
from jitloom._interop.onnx.elementwise import apply, computing_dtype, where
from jitloom._interop.onnx.graph import Scope, Size, UnsupportedError, Value
from jitloom._interop.onnx.reindex import BEFORE_THE_FIRST, Array, Indexer


class Primitives:
    def __init__(self, indexer: Indexer, inputs: Sequence[Node], values: Sequence[Value]) -> None:
        self.g, self.indexer = indexer.g, indexer
        self._arrays = {x: Array(value, x.extents) for x, value in zip(inputs, values, strict=True)}
        self._loops: dict[Node, dict[Primitive, Value]] = {}

    def evaluate(self, outputs: Sequence[Node]) -> list[Value]:
        nodes = topological(outputs, value_inputs)
        results = results_of_loops(nodes)
        for node in nodes:
            if isinstance(node.primitive, Loop):
                self._loops[node] = self._loop(node, node.primitive, results[node])
            elif node not in self._arrays:
                found = self._node(node)
                self._arrays[node] = (
                    Array(found, node.extents) if isinstance(found, Value) else found
                )
        return list(map(self._full, outputs))

    def _full(self, node: Node) -> Value:
        return self.indexer.full(self._arrays[node], node.extents)

    def _lookups(self, nodes: Sequence[Node]) -> list[Array]:
        return [Array(self._full(each), each.extents) for each in nodes]

    def _node(self, node: Node) -> Array | Value:
        g, indexer, args = self.g, self.indexer, node.args
        match node.primitive:
            case Constant(value=value):
                return Array(g.constant(value, node.dtype), ())
            case Stored() | WithGradient():
                return self._arrays[args[0]]
            case Elementwise() | CheckIndex():
                operands = [self._arrays[each] for each in args]
                result = self._elementwise(node, [each.value for each in operands])
                return Array(result, _joint_extents(operands))
            case IndexValue(expr=expr):
                found = indexer.over(expr, node.extents, self._lookups(args))
                return found._replace(value=g.cast(found.value, node.dtype))
            case Reindex(map=map) if not (map.mask or self._arrays[args[0]].extents):
                return self._arrays[args[0]]
            case Reshape():
                return g.reshape(self._full(args[0]), indexer.shape(node.extents))
            case Reindex(map=map):
                return indexer.gather(self._full(args[0]), map, self._lookups(args[1:]))
            case ReindexReduce() as reduction:
                return self._reduction(node, reduction)
            case PrefixReduce(op=op):
                x = g.cast(self._full(args[0]), computing_dtype(node.dtype))
                return g.cast(self._scan(op, x, node.extents), node.dtype)
            case ArgSort(descending=descending):
                return self._argsort(self._full(args[0]), node.extents[-1], descending)
            case FinalCarry() | Stacked():
                return self._loops[args[0]][node.primitive]
        raise UnsupportedError(f"ONNX has nothing for the primitive {node.primitive}")

    def _elementwise(self, node: Node, args: list[Value]) -> Value:
        g, primitive = self.g, node.primitive
        if isinstance(primitive, CheckIndex):
            failed = apply(g, "invert", args[1])
            what = (
                primitive.what if " " in primitive.what else f"an {primitive.what} is out of range"
            )
            return apply(g, "add", args[0], g.zero_unless(failed, f"{what}, in {g.origin}"))
        assert isinstance(primitive, Elementwise)
        if primitive is CAST:
            return g.cast(args[0], node.dtype)
        return where(g, *args) if primitive is WHERE else apply(g, primitive.name, *args)

    def _reduction(self, node: Node, reduction: ReindexReduce) -> Array | Value:
        indexer, op, map = self.indexer, reduction.op, reduction.map
        source, *others = node.args
        if 0 in map.space or -1 in map.mask:
            start = Array(self.g.constant(identity_of(op, node.dtype), node.dtype), ())
            return self._arrays[others[-1]] if reduction.onto else start
        onto = self._full(others.pop()) if reduction.onto else None
        used = axes_of(*map.index, *map.mask)
        # The last write wins, so "set" can reduce only the axes that have one position.
        kept = [a for a in map.axes if a in used or (op == "set" and a.extent != 1)]
        units = [n for n, axis in enumerate(map.axes) if axis.extent == 1]
        wide = [axis for axis in map.axes if axis.extent != 1]
        x = None
        if op == "add" and source.primitive is MUL and source.dtype.is_float:
            a, b = (self._arrays[each] for each in source.args)
            summed = {*wide} - {*kept}
            x = indexer.contracted(a, b, map.axes, summed)
        if x is None:
            x = self.g.over_axes("Squeeze", self._full(source), units)
            x = indexer.reduced(op, x, [n for n, axis in enumerate(wide) if axis not in kept])
        return indexer.placed(op, x, kept, map, self._lookups(others), onto)

    def _scan(self, op: str, x: Value, extents: tuple[Index, ...]) -> Value:
        g, last = self.g, len(extents) - 1
        if op == "add":
            return g.op("CumSum", x, g.constant(last))
        with g.subgraph() as body:
            step, _, total = self._open(body, [x])
            total = apply(g, op, total, g.op("Gather", x, step, axis=last))
        start = g.constant(identity_of(op, x.dtype), x.dtype)
        start = g.expand(start, self.indexer.shape(extents[:-1]))
        _, totals = self._close(body, self.indexer.size(extents[-1]), [start], [total, total])
        return g.transpose(totals, [*range(1, last + 1), 0])

    def _argsort(self, x: Value, length: Index, descending: bool) -> Value:
        """TopK is stable but has no order for NaN, so a second sort moves those to their end."""
        g = self.g

        def order(keys: Value) -> Value:
            inputs = keys, g.vector([self.indexer.size(length)])
            return g.ops("TopK", inputs, [keys.dtype, INT64], axis=-1, largest=int(descending))[1]

        if not x.dtype.is_float:
            return order(g.cast(x, computing_dtype(x.dtype)))
        is_nan = g.op("IsNaN", x, dtype=BOOL)
        first = order(where(g, is_nan, math.inf, x))
        second = order(g.op("GatherElements", g.cast(is_nan, INT32), first, axis=-1))
        return g.op("GatherElements", first, second, axis=-1)

    def _loop(self, node: Node, loop: Loop, results: list[Primitive]) -> dict[Primitive, Value]:
        g, count = self.g, self.indexer.size(loop.count)
        operands, moving = list(map(self._full, node.args)), loop.carries + loop.slices
        stacks = list(dict.fromkeys(each for each in results if isinstance(each, Stacked)))
        with g.subgraph() as body:
            step, _, *carries = self._open(body, operands[: loop.carries])
            step = (
                apply(g, "sub", self.indexer.size(loop.count - 1), step) if loop.reverse else step
            )
            slices = [g.op("Gather", each, step) for each in operands[loop.carries : moving]]
            inner = Primitives(
                self.indexer, loop.body.parameters, [*carries, *slices, *operands[moving:]]
            )
            outputs = inner.evaluate(
                [*loop.body.updates, *[loop.body.values[x.position] for x in stacks]]
            )
        found = self._close(body, count, operands[: loop.carries], outputs)
        if loop.reverse:
            found[loop.carries :] = [
                g.slice(x, 0, -1, BEFORE_THE_FIRST, -1) for x in found[loop.carries :]
            ]
        finals: list[Any] = [FinalCarry(n) for n in range(loop.carries)]
        return dict(zip([*finals, *stacks], found, strict=True))

    def _open(self, body: Scope, carries: Sequence[Value]) -> list[Value]:
        """The step, the condition and the carries."""
        body.inputs = [self.g.value(dtype) for dtype in (INT64, BOOL, *[x.dtype for x in carries])]
        return body.inputs

    def _close(
        self, body: Scope, count: Size, starts: list[Value], outputs: list[Value]
    ) -> list[Value]:
        for each in (body.inputs[1], *outputs):
            self.g.add_output(body, each)
        inputs = self.g.operand(count), self.g.constant(True, BOOL), *starts
        return self.g.ops("Loop", inputs, [each.dtype for each in outputs], body=body)


def _joint_extents(operands: Sequence[Array]) -> tuple[Index, ...]:
    shapes = [each.extents for each in operands if each.extents]
    return tuple([next((n for n in axis if n != 1), 1) for axis in zip(*shapes, strict=True)])
