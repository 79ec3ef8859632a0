"""The oracle: each primitive run by NumPy as written, with no pass in between."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.backends.base import (
    CheckFailure,
    Commit,
    HostDevice,
    KernelText,
    Plan,
    Run,
    run_external,
)
from jitloom._engine.backends.world import start_on_host
from jitloom._engine.counters import COUNTERS
from jitloom._engine.ir.algebra import indices
from jitloom._engine.ir.autodiff import Projection, WithGradient
from jitloom._engine.ir.collective import Start, Wait
from jitloom._engine.ir.elementwise import OPS, CheckIndex, Elementwise
from jitloom._engine.ir.expr import Atom, Index, Lookup, Symbol, evaluate
from jitloom._engine.ir.external import External, extents_of
from jitloom._engine.ir.fourier import Fourier
from jitloom._engine.ir.graph import Graph, logical_view, row_major
from jitloom._engine.ir.loop import Loop, Stacked, results_of_loops, round_graph
from jitloom._engine.ir.node import Constant, Node, Parameter, Primitive, Stored
from jitloom._engine.ir.reindex import IndexMap, IndexValue, Reindex, ReindexReduce, identity_of
from jitloom._engine.ir.row_ops import ArgSort, PrefixReduce

Array = NDArray[Any]


class ReferenceDevice(HostDevice):
    name = "reference"

    def plan(self, graph: Graph) -> Plan:
        COUNTERS.plans += 1
        return _ReferencePlan(self, graph)


class _ReferencePlan(Plan):
    def __init__(self, device: ReferenceDevice, graph: Graph) -> None:
        self.device = device
        self.graph = graph
        self.orders = [row_major(output.type) for output in graph.outputs]

    @property
    def kernels(self) -> list[KernelText]:
        steps = (node for node in self.graph.nodes if not isinstance(node.primitive, Parameter))
        return [KernelText(repr(node), frozenset([node.origin])) for node in steps]

    def temporary_bytes(self, sizes: Sequence[int]) -> int:
        size = _Interpreter(sizes).size
        return sum(size(node.type.size) * node.dtype.itemsize for node in self.graph.nodes)

    def bind(self, sizes: Sequence[int]) -> Run:
        device, graph, interpreter = self.device, self.graph, _Interpreter(sizes)

        def run(inputs: list[Any], commit: Commit) -> None:
            arrays: dict[Node, Array] = {}
            for input, given in zip(graph.inputs, inputs, strict=True):
                node, shape = input.node, interpreter.shape(input.node.extents)
                if node.type.weak:
                    arrays[node] = np.array(given, node.dtype.numpy)
                else:
                    flat = device.read(given, node.dtype, math.prod(shape))
                    arrays[node] = logical_view(flat, shape, input.order)
            interpreter.evaluate(graph.nodes, arrays)
            commit([device.upload(arrays[node], node.dtype) for node in graph.outputs])

        return run


def evaluate_nodes(nodes: list[Node], operands: Mapping[int, Array], sizes: Sequence[int]) -> Array:
    """The last of some nodes of a composite's body. Raises `CheckFailure` if a check fails."""
    arrays = {
        node: operands[node.primitive.position].astype(node.dtype.numpy, copy=False)
        for node in nodes
        if isinstance(node.primitive, Parameter)
    }
    _Interpreter(sizes).evaluate(nodes, arrays)
    return arrays[nodes[-1]]


class _Interpreter:
    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = sizes

    def evaluate(self, nodes: list[Node], arrays: dict[Node, Array]) -> None:
        """Add to `arrays` the nodes that it lacks."""
        results: dict[Node, dict[Primitive, Array]] = {}
        with np.errstate(all="ignore"):
            for node in nodes:
                if isinstance(node.primitive, Loop):
                    results[node] = self.loop(node, results_of_loops(nodes)[node], arrays)
                elif isinstance(node.primitive, External):
                    results[node] = self.external(node, node.primitive, arrays)
                elif node.args and node.args[0] in results:
                    arrays[node] = results[node.args[0]][node.primitive]
                elif node not in arrays:
                    result = np.asarray(self.run(node, [arrays[arg] for arg in node.args]))
                    if node.dtype.is_integer and result.dtype.kind == "V":
                        result = result.astype(np.float32)  # bfloat16's own casts do not wrap
                    arrays[node] = result.astype(node.dtype.numpy, copy=False)

    def loop(
        self, node: Node, results: list[Primitive], arrays: Mapping[Node, Array]
    ) -> dict[Primitive, Array]:
        assert isinstance(node.primitive, Loop)
        count, reverse = self.size(node.primitive.count), node.primitive.reverse
        graph, operands, carries, slices, outputs = round_graph(
            node, results, lambda x: row_major(x.type)
        )
        given = [arrays[each] for each in operands]
        state, xs, invariants = given[:carries], given[carries:][:slices], given[carries + slices :]
        stacks = {each: list[Array]() for each in results if isinstance(each, Stacked)}
        for t in reversed(range(count)) if reverse else range(count):
            inputs = [*state, *(x[t, ...] for x in xs), *invariants]
            values = {each.node: x for each, x in zip(graph.inputs, inputs, strict=True)}
            self.evaluate(graph.nodes, values)
            state = [values[each] for each in graph.outputs[:carries]]
            for result, parts in stacks.items():
                parts.append(values[graph.outputs[outputs[result]]])
        return {
            each: np.stack(stacks[each][:: -1 if reverse else 1]) if each in stacks else state[n]
            for each, n in outputs.items()
        }

    def external(
        self, node: Node, call: External, arrays: Mapping[Node, Array]
    ) -> dict[Primitive, Array]:
        operands = [np.ascontiguousarray(arrays[arg]) for arg in node.args]
        results = [np.empty(self.shape(each.extents), each.dtype.numpy) for each in call.extras]
        addresses = [each.ctypes.data for each in (*operands, *results)]
        run_external(call.key, node.origin, addresses, self.shape(extents_of(node)), on_gpu=False)
        return {Projection(n): result for n, result in enumerate(results)}

    def size(self, size: Index) -> int:
        return size if type(size) is int else int(self.over((), size, ()))

    def shape(self, extents: Sequence[Index]) -> tuple[int, ...]:
        return tuple(map(self.size, extents))

    def over(self, space: Sequence[Index], expr: Index, lookups: Sequence[Array]) -> Array:
        """`expr` at every point of `space`."""
        shape = self.shape(space)
        grids: dict[Atom, Array] = dict(
            zip(indices(*space), np.indices(shape, sparse=True), strict=True)
        )

        def leaf(atom: Atom) -> Any:
            if isinstance(atom, Symbol):
                return self.sizes[atom.slot]
            if isinstance(atom, Lookup):
                at = tuple(evaluate(arg, leaf) for arg in atom.args)
                return lookups[atom.operand][at].astype(np.int64)
            return grids[atom]

        return np.broadcast_to(evaluate(expr, leaf) if all(shape) else 0, shape)

    def positions(self, map: IndexMap, lookups: Sequence[Array]) -> tuple[Array, Array]:
        """Where the mask holds, and the flat position in the target for each such point."""
        valid = np.ones(self.shape(map.space), bool)
        for condition in map.mask:
            valid &= self.over(map.space, condition, lookups) >= 0
        flat = np.zeros(valid.sum(), np.int64)
        for index, extent in zip(map.index, self.shape(map.target), strict=True):
            coordinate = self.over(map.space, index, lookups)[valid]
            assert ((coordinate >= 0) & (coordinate < extent)).all(), f"{map} leaves its target"
            flat = flat * extent + coordinate
        return valid, flat

    def run(self, node: Node, args: list[Array]) -> Any:
        shape, dtype = self.shape(node.extents), node.dtype.numpy
        match node.primitive:
            case Constant(value=value):
                return np.full(shape, value, dtype)
            case Stored() | Wait() | WithGradient() | Fourier():
                return args[0]
            case Elementwise() as op:
                return op.evaluate(*args)
            case IndexValue(expr=expr):
                return self.over(node.extents, expr, args)
            case Reindex(map=map) if not map.index and not map.mask:  # far quicker
                return np.broadcast_to(args[0], shape)
            case Reindex(map=map):
                valid, flat = self.positions(map, args[1:])
                result = np.zeros(shape, dtype)
                result[valid] = args[0].reshape(-1)[flat]
                return result
            case ReindexReduce(op=op, map=map, onto=onto):
                valid, flat = self.positions(map, args[1:])
                start = args[-1] if onto else np.full(shape, identity_of(op, node.dtype), dtype)
                result = start.astype(np.float64 if node.dtype.is_float else dtype).reshape(-1)
                if op == "set":
                    result[flat] = args[0][valid]
                else:
                    OPS[op].evaluate.at(result, flat, args[0][valid].astype(result.dtype))  # type: ignore[attr-defined]
                return result.reshape(shape)
            case CheckIndex(what=what):
                values, valid, size = args
                if not valid.all():
                    raise CheckFailure(node.origin, what, int(values[~valid][0]), int(size.flat[0]))
                return values
            case PrefixReduce(op=op):
                wide = args[0].astype(np.float64) if node.dtype.is_float else args[0]
                return OPS[op].evaluate.accumulate(wide, axis=-1)  # type: ignore[attr-defined]
            case ArgSort(descending=False):
                return np.argsort(args[0], axis=-1, kind="stable")
            case ArgSort(descending=True):
                backward = np.argsort(args[0][..., ::-1], axis=-1, kind="stable")
                return shape[-1] - 1 - backward[..., ::-1]
            case Start(parts=parts):
                result = np.empty(shape, dtype)
                sent = [np.ravel(part).view(np.uint8) for part in args[:parts]]
                wait = start_on_host(sent, result.view(np.uint8))
                wait()
                return result
        raise NotImplementedError(f"The reference device cannot run {node}.")
