"""A segment in a file: calls of functions, of which each is one op with its variants.

Ops that differ only in their arrays, as the layers of a model do, share a function. Loading makes
a stage one composite again, which a flush or a replay expands and runs like any other.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from jitloom._capture.program.instructions import Edge, Op, Unread, Variable, variables_in
from jitloom._capture.program.numbers import Number, numbers_in, replace_numbers
from jitloom._capture.replay.segments import Segment
from jitloom._capture.serialize import graphs
from jitloom._capture.serialize.file_format import integer, of_type, position, validating
from jitloom._capture.serialize.graphs import Json, Variants
from jitloom._capture.serialize.layers import Layer, encode_layer, read_layer
from jitloom._capture.tracer.values import Immutable
from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.capture import GraphBreak
from jitloom._engine.ir.composite import Composite
from jitloom._engine.ir.node import ArrayType, Node
from jitloom._engine.runtime.call_sites import describe
from jitloom._engine.runtime.executable import CallGraph, CallNode, Use
from jitloom.checkpoint._errors import brief

MAX_SAMPLES = 128


class StageWriter:
    def __init__(self, *, has_gradients: bool) -> None:
        self.functions: list[Json] = []
        self._has_gradients = has_gradients
        self._known: dict[Hashable, tuple[int, Variants]] = {}

    def stage(self, segment: Segment, samples: Sequence[tuple[int, ...]]) -> dict[str, Json]:
        live: set[Variable] = set(segment.outputs)
        live.update(x for op in segment.ops for x in variables_in(*op.operands))
        values = {each: n for n, each in enumerate(segment.inputs)}
        slots = {each: n for n, each in enumerate(segment.sizes)}
        calls, needs = [], dict[tuple[Variants, tuple[int, ...]], Op]()
        for op in segment.ops:
            (alone := Segment([op])).set_live_out(live)
            number, variants = self._function(op, alone)
            args, sizes = [values[x] for x in alone.inputs], tuple([slots[x] for x in alone.sizes])
            line = Path(describe(op.site)).name  # a file does not tell of its author's folders
            calls.append({"function": number, "args": args, "sizes": sizes, "line": line})
            needs.setdefault((variants, sizes), op)
            values |= {each: n for n, each in enumerate(alone.outputs, len(values))}
        covered = []
        for sample in samples:  # an op may meet these sizes even where another one cannot
            fits = [_cover(op, x, tuple([sample[n] for n in at])) for (x, at), op in needs.items()]
            covered += [sample] * all(fits)
        for (variants, at), op in needs.items():
            if not variants.documents:  # on a path that no sample has taken
                _cover(op, variants, tuple([int(segment.sizes[n].hint) for n in at]))
        results = [values[each] for each in segment.outputs]
        return {"calls": calls, "results": results, "samples": covered[:MAX_SAMPLES]}

    def _function(self, op: Op, alone: Segment) -> tuple[int, Variants]:
        if (key := _signature(op, alone)) not in self._known:
            variants = Variants(alone, has_gradients=self._has_gradients)
            shapes = [each.shape for each in op.call.operands if each]
            given = set(numbers_in((op.call.attributes, *shapes)))
            layer = encode_layer(op, alone)
            self._known[key] = len(self.functions), variants
            self.functions.append(
                {
                    "name": op.call.op.name,
                    "inputs": len(alone.inputs),
                    "outputs": len(alone.outputs),
                    "derived": len(alone.sizes) - len(given),
                    "variants": variants.documents,
                    **({} if layer is None else {"layer": layer}),
                }
            )
        return self._known[key]


def _cover(op: Op, variants: Variants, sizes: tuple[int, ...]) -> bool:
    try:
        return variants.cover(sizes)
    except GraphBreak as error:
        refusal = GraphBreak(f"{op.call.op} cannot be written: {error}")
        refusal.where = describe(op.site)
        raise refusal from None


def _signature(op: Op, alone: Segment) -> Hashable:
    """Equal for ops that have the same variants."""
    slots = {each: ("size", n, each.hint > 0) for n, each in enumerate(alone.sizes)}
    inputs = {each: n for n, each in enumerate(alone.inputs)}

    def erased(value: Any) -> Any:
        return replace_numbers(value, slots.__getitem__)

    def type_of(type: ArrayType) -> Hashable:
        return erased(type.shape), type.dtype, type.weak

    def operand(given: Any) -> Any:
        if type(given) is Edge:
            return inputs[given.array], type_of(given.array.type), given.is_detached
        if type(given) is Number:
            return inputs[given], type(given.hint)
        return type_of(given.type) if type(given) is Unread else repr(given)

    outputs = [each and (type_of(each.type), each in alone.outputs) for each in op.outputs]
    return op.call.op, erased(op.call.attributes), *map(operand, op.operands), tuple(outputs)


@dataclass(frozen=True, eq=False)
class Function:
    name: str
    """For messages only."""
    inputs: int
    outputs: int
    derived: int
    """How many of its last sizes are only those of its outputs."""
    variants: list[Json]
    layer: Layer | None

    @classmethod
    def read(cls, given: Any) -> Function:
        counts = [integer(given[key]) for key in ("inputs", "outputs", "derived")]
        variants = of_type(list, given["variants"])
        if any([len(x["inputs"]), len(x["outputs"])] != counts[:2] for x in variants):
            raise ValueError("a graph has other inputs or outputs than its function")
        for variant in variants[:1]:
            graphs.validate_variant(variant)
        layer = read_layer(given["layer"], counts[0]) if "layer" in given else None
        return cls(brief(given["name"]), counts[0], counts[1], counts[2], variants, layer)

    @cached_property
    def composite(self) -> Composite[..., Any]:
        """Its inputs are operands, and its sizes the attribute `sizes`."""
        return Composite(self._body, ("sizes",), self.name)

    def _body(self, *operands: Node, sizes: tuple[int, ...]) -> tuple[Node, ...]:
        with validating("a graph"):
            for variant in self.variants:
                reader = graphs.GraphReader([abs(size) for size in sizes])
                if reader.fits(variant, sizes, operands):
                    return tuple([of_type(Node, x) for x in reader.graph(variant, operands)])
        shapes = ", ".join(str(each.type) for each in operands if not each.type.weak)
        raise ShapeError(f"The saved function cannot work on arrays of {shapes} in {self.name}.")


class Call(NamedTuple):
    function: Function
    operands: tuple[Use, ...]
    sizes: tuple[int, ...]
    """Positions among the stage's sizes."""
    line: str


@dataclass(frozen=True, eq=False)
class Stage(Immutable):
    """Calls with no read between them. Its `inputs`, `sizes` and `outputs` are variables."""

    inputs: tuple[int, ...]
    sizes: tuple[int, ...]
    outputs: tuple[int, ...]
    is_number: tuple[bool, ...]
    """For each input, whether it is a Python number, which has a weak 0-d type."""
    calls: tuple[Call, ...]
    results: tuple[Use, ...]
    samples: tuple[tuple[int, ...], ...]
    """Values of its sizes at which it can run, the most general first."""

    @classmethod
    def read(
        cls,
        given: Any,
        variables: Sequence[tuple[int, ...]],
        functions: Sequence[Function],
        numbers: Collection[int],
    ) -> Stage:
        inputs, sizes, outputs = variables
        if "variants" in given:
            given, functions = _as_one_call(given, len(inputs), len(sizes), len(outputs))
        values, calls = [Use(~n) for n in range(len(inputs))], list[Call]()
        for each in of_type(list, given["calls"]):
            function = functions[position(each["function"], len(functions))]
            operands = tuple([values[position(n, len(values))] for n in each["args"]])
            slots = tuple([position(n, len(sizes)) for n in each["sizes"]])
            if len(operands) != function.inputs:
                raise ValueError("a call has the wrong number of arguments")
            values += [Use(len(calls), n) for n in range(position(function.outputs, 1 << 20))]
            calls.append(Call(function, operands, slots, brief(each["line"])))
        results = tuple([values[position(n, len(values))] for n in given["results"]])
        samples = tuple([tuple(map(integer, each)) for each in given["samples"]])
        if len(results) != len(outputs) or any(len(each) != len(sizes) for each in samples):
            raise ValueError("a stage has the wrong number of results or sizes")
        is_number = tuple([each in numbers for each in inputs])
        return cls(inputs, sizes, outputs, is_number, tuple(calls), results, samples)

    @cached_property
    def composite(self) -> Composite[..., Any]:
        def body(*operands: Node, sizes: tuple[int, ...]) -> tuple[Node, ...]:
            with validating("a graph"):
                types = [of_type(Node, each).type for each in operands]
            return self._call_graph(sizes, types).apply(operands)

        return Composite(body, ("sizes",), "saved")

    def call_graph(self, sizes: Sequence[int]) -> CallGraph:
        """At `sizes`, which may be the engine's symbols. A call's origin is its position."""
        types: dict[int, ArrayType] = {}
        for function, operands, slots, _ in self.calls:
            if new := [(n, ~x.source) for n, x in enumerate(operands) if x.source < 0]:
                if not function.variants:
                    raise ShapeError(f"The saved function has no sizes for {function.name}.")
                reader = graphs.GraphReader([abs(sizes[n]) for n in slots])
                fitting = (
                    x for x in function.variants if reader.covers(x, [sizes[n] for n in slots])
                )
                declared = reader.input_types(next(fitting, function.variants[0]))
                types = {at: declared[n] for n, at in new} | types
        inputs = [
            ArrayType(types[n].extents, types[n].dtype, is_number)
            for n, is_number in enumerate(self.is_number)
        ]
        return self._call_graph(sizes, inputs)

    def _call_graph(self, sizes: Sequence[int], inputs: Sequence[ArrayType]) -> CallGraph:
        calls = {
            origin: CallNode(function.composite, (("sizes", tuple([sizes[n] for n in at])),), uses)
            for origin, (function, uses, at, _) in enumerate(self.calls)
        }
        return CallGraph(inputs, calls, self.results)


def _as_one_call(given: Any, inputs: int, sizes: int, outputs: int) -> tuple[Json, list[Function]]:
    """In version 1, a stage has variants of its own."""
    counts = {"inputs": inputs, "outputs": outputs, "derived": 0}
    function = Function.read({"name": "its graph", "variants": given["variants"], **counts})
    call = {"function": 0, "args": range(inputs), "sizes": range(sizes), "line": "an unknown line"}
    samples = [each["example"] for each in function.variants]
    stage = {"calls": [call], "results": range(inputs, inputs + outputs), "samples": samples}
    return stage, [function]
