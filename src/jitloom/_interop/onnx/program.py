"""A program's instructions in ONNX: calls, numbers, checks, `If` and `Loop`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from jitloom._capture.function import ConversionError
from jitloom._capture.serialize.stages import Call, Stage
from jitloom._engine.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64, dtype_named
from jitloom._engine.ir.node import Node
from jitloom._interop.exported_model import ExportedModel, Operand, walk
from jitloom._interop.onnx import host
from jitloom._interop.onnx.elementwise import apply
from jitloom._interop.onnx.graph import Dims, Graph, Size, UnsupportedError, Value
from jitloom._interop.onnx.layers import Layers
from jitloom._interop.onnx.primitives import Primitives
from jitloom._interop.onnx.reindex import Indexer
from jitloom._interop.onnx.variants import Test, Variant, grouped

CHECKS = -1
"""The variable that sums the zeros of all checks. An output depends on it, so none is pruned."""
_HOST_RELATIONS = {">=": "ge", "==": "eq", "!=": "ne"}

Variables = dict[int, Any]


def build(model: ExportedModel, opset: int) -> Graph:
    g = Graph(opset, model.names)
    translator = _Translator(g, model)
    try:
        translator.translate()
    except UnsupportedError as error:
        where = f", in {g.origin}" if g.origin else ""
        raise ConversionError(f"{model.name} cannot be exported, because {error}{where}.") from None
    return g


class _Translator:
    def __init__(self, g: Graph, model: ExportedModel) -> None:
        self.g, self.model, self.layers = g, model, Layers(g)
        self.variables: Variables = {CHECKS: 0}
        self._labels: dict[Value, str] = {}
        """The names of the inputs' dynamic extents."""
        self._reads = Counter(
            [CHECKS, *_variables(x.operand for x in model.outputs), *_reads(model.block)]
        )
        self._grouped = cache(grouped)

    def translate(self) -> None:
        g, variables = self.g, self.variables
        variables |= {
            each.variable: g.initializer(each.array, each.name) for each in self.model.weights
        }
        self._inputs()
        if self.model.random:
            key = g.ops("RandomUniform", [], [FLOAT32], shape=[2], high=float(1 << 24))[0]
            drawn = [g.op("Gather", g.cast(key, INT64), g.constant(n)) for n in range(2)]
            variables |= zip(self.model.random, drawn, strict=True)
        self._block(self.model.block)
        g.origin = ""
        for name, operand in self.model.outputs:
            number = self._operand(operand)
            x = g.operand(number, host.dtype_of(number))
            if isinstance(zero := variables.pop(CHECKS, 0), Value):
                shape, dims = apply(g, "add", g.op("Shape", x, dtype=INT64), zero), x.dims
                (x := g.op("Expand", x, shape)).dims = dims
            g.add_output(g.main, x, name)

    def _inputs(self) -> None:
        g, variables = self.g, self.variables
        for name, spec, variable, extents in self.model.inputs:
            dims = tuple(
                [f"{name}_{n}" if x is None else x for n, x in enumerate(spec.named_shape)]
            )
            g.main.inputs.append(x := Value(name, dtype_named(spec.dtype), dims))
            if variable is not None:
                variables[variable] = x
            for axis, target in enumerate(extents):
                if target is not None:
                    first = variables.setdefault(target, extent := g.extent(x, axis))
                    self._labels[extent] = str(dims[axis])
                    if first is not extent:
                        self._require(
                            apply(g, "eq", first, extent), f"inputs differ in {dims[axis]}"
                        )

    def _operand(self, operand: Operand) -> Any:
        how, content = operand
        return content if how == "value" else self.variables.get(content)

    def _number(self, variable: int) -> Any:
        """One that is unset is only met on a path that is never taken."""
        return 0 if (found := self.variables.get(variable)) is None else found

    def _require(self, test: host.Number, message: str) -> None:
        g = self.g
        if isinstance(test, Value) or not test:
            zero = g.zero_unless(g.negated(g.operand(test, BOOL)), message)
            self.variables[CHECKS] = host.calculate(g, "add", self.variables[CHECKS], zero)

    def _block(self, block: Sequence[Any]) -> None:
        g = self.g
        for instruction in block:
            match instruction:
                case "stage", *_, stage:
                    self._stage(stage)
                case "calculate", name, operands, target:
                    args = [x if how == "value" else self._number(x) for how, x in operands]
                    try:
                        self.variables[target] = host.calculate(g, name, *args)
                    except (ArithmeticError, ValueError) as error:
                        self.variables[target] = 0
                        self._require(False, str(error))
                case "read", source, target:
                    x = g.reshape(self.variables[source], [])
                    self.variables[target] = g.cast(x, (BOOL, INT64, FLOAT64)[x.dtype.category])
                case "require", test, expected, _, message:
                    self._require(
                        host.calculate(g, "bool" if expected else "not", self._number(test)),
                        message,
                    )
                case "move", moves:
                    self.variables |= {target: self._operand(source) for target, source in moves}
                case "if", test, then, otherwise:
                    arms = partial(self._block, then), partial(self._block, otherwise)
                    self._branch(test, arms, self._kept([instruction]))
                case "loop", test, body, back_edge:
                    self._loop(test, body, back_edge, self._kept([instruction]))

    # Control flow

    def _kept(self, block: Sequence[Any]) -> list[int]:
        """The variables that it may change, and that something else reads or a loop carries."""
        outside = self._reads - Counter(_reads(block))
        written = dict.fromkeys(_writes(block))
        return [CHECKS, *[each for each, is_phi in written if is_phi or each in outside]]

    def _branch(self, test: int, arms: Sequence[Callable[[], None]], kept: list[int]) -> None:
        before, condition = self.variables, self._number(test)

        def arm(outcome: bool) -> list[Any]:
            self.variables = dict(before)
            if isinstance(condition, Value) and condition.dtype is BOOL:
                self.variables[test] = outcome
            arms[not outcome]()
            return [self.variables.get(each) for each in kept]

        merged = self._if(condition, partial(arm, True), partial(arm, False))
        self.variables = before | dict(zip(kept, merged, strict=True))

    def _if(
        self, test: host.Number, then: Callable[[], list[Any]], otherwise: Callable[[], list[Any]]
    ) -> list[Any]:
        g = self.g
        if not isinstance(test, Value):
            return then() if test else otherwise()
        with g.subgraph() as first:
            a = then()
        with g.subgraph() as second:
            b = otherwise()
        differing = [n for n, (x, y) in enumerate(zip(a, b, strict=True)) if not _is_same(x, y)]
        is_computed = bool(first.operations or second.operations)
        if not is_computed and not any(
            getattr(x[n], "dims", ()) for x in (a, b) for n in differing
        ):
            for n in differing:
                given = [each for each in (a[n], b[n]) if each is not None]
                a[n] = host.choose(g, test, given[0], given[-1])
            return a
        for n in differing:
            like = self._joined(a[n], b[n])
            for scope, x in ((first, a[n]), (second, b[n])):
                with g.subgraph() as more:
                    g.add_output(more, self._as(x, like))
                scope.operations += more.operations
                scope.outputs += more.outputs
            a[n] = like
        if differing:
            dtypes = [a[n].dtype for n in differing]
            results = g.ops(
                "If", [g.cast(test, BOOL)], dtypes, then_branch=first, else_branch=second
            )
            for n, result in zip(differing, results, strict=True):
                result.dims, a[n] = a[n].dims, result
        return a

    def _loop(
        self, test: int, body: Sequence[Any], back_edge: Sequence[Any], kept: list[int]
    ) -> None:
        """A first translation only finds the types of what the loop carries."""
        g, before = self.g, self.variables
        likes = {each: before.get(each) for each in kept}
        for _ in range(2):
            with g.subgraph() as scope:
                carried = {n: self._joined(x, x) for n, x in likes.items() if x is not None}
                scope.inputs = [g.value(INT64), g.value(BOOL), *carried.values()]
                self.variables = before | carried
                self._block(body)
                again = g.operand(self._number(test), BOOL)
                arms = partial(self._block, back_edge), lambda: None
                self._branch(test, arms, self._kept(back_edge))
                ends = {n: self.variables.get(n) for n in kept}
                for each in (again, *[self._as(ends[n], like) for n, like in carried.items()]):
                    g.add_output(scope, each)
            likes = {
                n: x if ends[n] is None else self._joined(x, ends[n]) for n, x in likes.items()
            }
        starts = [self._as(before.get(n), like) for n, like in carried.items()]
        inputs = None, g.constant(True, BOOL), *starts
        results = g.ops("Loop", inputs, [each.dtype for each in starts], body=scope)
        for result, like in zip(results, carried.values(), strict=True):
            result.dims = like.dims
        self.variables = before | dict(zip(carried, results, strict=True))

    def _joined(self, a: Any, b: Any) -> Value:
        """A new value that can stand for either. None is unset."""
        given = [each for each in (a, b) if each is not None]
        arrays = [each for each in given if isinstance(each, Value) and each.dims]
        if arrays and len({(len(x.dims), x.dtype) for x in arrays}) + len(given) > 1 + len(arrays):
            raise UnsupportedError("the rank or the dtype of a result depends on data")
        return self.g.value(host.dtype_of(*given), (None,) * (len(arrays[0].dims) if arrays else 0))

    def _as(self, x: Any, like: Value) -> Value:
        if x is None:
            return self.g.constant(np.zeros((1,) * len(like.dims)), like.dtype)
        return self.g.operand(x, like.dtype)

    # Calls

    def _stage(self, stage: Stage) -> None:
        results: dict[int, list[Any]] = {
            ~n: [self.variables.get(each)] for n, each in enumerate(stage.inputs)
        }
        for origin, call in enumerate(stage.calls):
            self.g.origin = f"{call.function.name}, at {call.line}"
            operands = [results[each.source][each.position] for each in call.operands]
            results[origin] = self._call(
                call, operands, [self._number(stage.sizes[n]) for n in call.sizes]
            )
        pairs = zip(stage.outputs, stage.results, strict=True)
        self.variables |= {target: results[use.source][use.position] for target, use in pairs}

    def _call(self, call: Call, operands: list[Any], sizes: list[Size]) -> list[Value]:
        g, function = self.g, call.function
        if not function.variants:
            raise UnsupportedError("it has no graph for any sizes")
        general = Variant(function.variants[0], function.derived)
        indexer = self._indexer(general, sizes)
        inputs = [
            self._input(x, node, indexer) for x, node in zip(operands, general.inputs, strict=True)
        ]
        outputs = None
        if function.layer is not None and general.inputs and general.outputs:
            first = general.outputs[0]
            shapes = [indexer.shape(each.extents) for each in (*general.inputs[:1], first)]
            outputs = self.layers.emit(function.layer, inputs, first.dtype, shapes)
        if outputs is None:
            outputs = self._by_primitives(self._grouped(function), inputs, sizes)
        for output, node in zip(outputs, general.outputs, strict=True):
            if output.array is None and output not in inputs:
                output.dims = self._dims(node, indexer)
                if g.is_in_main:
                    g.declared[output] = output.dims
        return outputs

    def _input(self, x: Any, node: Node, indexer: Indexer) -> Value:
        if x is None:
            return self._as(None, Value("", node.dtype, (None,) * node.ndim))
        value = self.g.operand(x, node.dtype)
        if value.array is None and None in value.dims:
            value.dims = tuple([n if isinstance(n, int) else None for n in node.extents])
        return value

    def _dims(self, node: Node, indexer: Indexer) -> Dims:
        sizes = indexer.shape(node.extents)
        return tuple([x if isinstance(x, int) else self._labels.get(x, x.name) for x in sizes])

    def _indexer(self, variant: Variant, sizes: list[Size]) -> Indexer:
        pairs = zip(sizes, variant.signs, strict=True)
        return Indexer(self.g, [host.calculate(self.g, "mul", size, sign) for size, sign in pairs])

    def _by_primitives(
        self, groups: dict[Variant, list[Variant]], inputs: list[Value], sizes: list[Size]
    ) -> list[Value]:
        g = self.g

        def hold(variant: Variant, tests: list[Test]) -> host.Number:
            size = self._indexer(variant, sizes).size
            return host.all_of(
                g, [host.calculate(g, _HOST_RELATIONS[r], size(x), 0) for x, r in tests]
            )

        def graph(variant: Variant) -> list[Any]:
            primitives = Primitives(self._indexer(variant, sizes), variant.inputs, inputs)
            outputs = primitives.evaluate(variant.outputs)
            for output, node in zip(outputs, variant.outputs, strict=True):
                output.dims = output.dims or (None,) * node.ndim
            return outputs

        general, *special = groups
        fits = [host.any_of(g, [hold(x, x.tests) for x in groups[each]]) for each in special]
        is_covered = host.any_of(g, [hold(general, general.relaxed_tests(groups[general])), *fits])
        self._require(is_covered, f"the sizes do not suit {g.origin}")
        chosen: Callable[[], list[Any]] = partial(graph, general)
        for variant, test in zip(special, fits, strict=True):
            chosen = partial(self._if, test, partial(graph, variant), chosen)
        return chosen()


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (not isinstance(a, Value) and type(a) is type(b) and repr(a) == repr(b))


def _variables(operands: Any) -> list[int]:
    return [content for how, content in operands if how != "value"]


def _reads(block: Sequence[Any]) -> Iterator[int]:
    for each in walk(block):
        match each:
            case "stage", *_, stage:
                yield from (*stage.inputs, *stage.sizes)
            case "calculate", _, operands, _:
                yield from _variables(operands)
            case "move", moves:
                yield from _variables(source for _, source in moves)
            case _:
                yield each[1]


def _writes(block: Sequence[Any]) -> Iterator[tuple[int, bool]]:
    """Each with whether it is a phi."""
    for each in walk(block):
        match each:
            case "stage", *_, stage:
                yield from ((target, False) for target in stage.outputs)
            case "calculate" | "read", *_, target:
                yield target, False
            case "move", moves:
                yield from ((target, True) for target, _ in moves)
