"""The primitives of a stage, at sizes that may be the engine's symbols."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from jitloom._engine.counters import COUNTERS
from jitloom._engine.ir.autodiff import detach, value_inputs
from jitloom._engine.ir.call import Call
from jitloom._engine.ir.composite import Body
from jitloom._engine.ir.elementwise import constant
from jitloom._engine.ir.expr import as_index
from jitloom._engine.ir.graph import Graph, GraphBuilder, Input, Order
from jitloom._engine.ir.node import ArrayType, Node, Parameter, topological
from jitloom._engine.ir.reindex import broadcast_to
from jitloom._engine.runtime.value import WEAK_TYPES
from jitloom.static._program.instructions import Edge, Step, Unread, Variable, variables_in
from jitloom.static._program.numbers import Number, replace_numbers
from jitloom.static._program.shapes import call_at, with_sizes

if TYPE_CHECKING:
    from jitloom.static._replay.stages import Stage

SizeOf: TypeAlias = Callable[[Number], int]


class ShapeSurpriseError(ValueError):
    """At these sizes an op gives another shape than the capture has taken it to."""

    def __init__(self, step: Step) -> None:
        super().__init__(f"{step.call.op} gives a shape of another form")


def zeros(*, type: ArrayType) -> Node:
    return broadcast_to(constant(0, type.dtype), type.shape)


def call_like_captured(step: Step, size_of: SizeOf) -> Call:
    """The step's call at these sizes, where it must give the shapes that the capture expects."""
    call = call_at(step.call, size_of)
    if call.outputs != tuple([each and with_sizes(each, size_of) for each in step.call.outputs]):
        raise ShapeSurpriseError(step)
    return call


def input_types(stage: Stage, size_of: SizeOf) -> list[ArrayType]:
    types = [with_sizes(array.type, size_of) for array in stage.arrays]
    return types + [WEAK_TYPES[type(number.hint)] for number in stage.numbers]


def differentiable(stage: Stage, *operands: Node, sizes: tuple[int, ...]) -> tuple[Node, ...]:
    """The body of the stage as a composite, with the gradients that the capture had."""
    nodes: dict[Any, Any] = dict(zip(stage.inputs, operands, strict=True))
    size_of = stage.size_of(sizes)
    for step in stage.steps:
        results = _applied(step, nodes.__getitem__, size_of)
        _check(step, results, size_of)
        nodes.update(zip(step.outputs, results, strict=True))
    return tuple([nodes[each] for each in stage.outputs])


def graph_of(stage: Stage, orders: Sequence[Order], free: Sequence[int], sizes: list[int]) -> Graph:
    """Each node's origin is the position of its step. Steps that are alike are traced once."""
    builder, size_of = GraphBuilder(), stage.size_of(sizes)
    types = input_types(stage, size_of)
    given = [builder.add(Parameter(n), (), each, -1) for n, each in enumerate(types)]
    nodes: dict[Any, Any] = dict(zip(stage.inputs, given, strict=True))
    bodies: dict[Hashable, Body] = {}
    for origin, step in enumerate(stage.steps):
        variables = list(dict.fromkeys(variables_in(*step.operands)))
        operands = [nodes[each] for each in variables]
        signature = _signature(step, variables, size_of), *[each.type for each in operands]
        if signature not in bodies:
            bodies[signature] = _traced(step, dict(zip(variables, operands, strict=True)), size_of)
        results = builder.inline(bodies[signature], dict(enumerate(operands)), origin)
        _check(step, results, size_of)
        nodes.update(zip(step.outputs, results, strict=True))
    orders = [*orders, *[()] * len(stage.numbers)]
    inputs = [
        Input(x, order, n in free) for n, (x, order) in enumerate(zip(given, orders, strict=True))
    ]
    return builder.finish(tuple(inputs), tuple([nodes[each] for each in stage.outputs]))


def _traced(step: Step, operands: dict[Variable, Node], size_of: SizeOf) -> Body:
    COUNTERS.traces += 1
    parameters = {
        variable: Node(Parameter(position), (), node.type)
        for position, (variable, node) in enumerate(operands.items())
    }
    outputs = _applied(step, parameters.__getitem__, size_of)
    present = [each for each in outputs if each is not None]
    return Body(topological(present, value_inputs), outputs, returns_tuple=True)


def _signature(step: Step, variables: list[Variable], size_of: SizeOf) -> Hashable:
    """With the types of `variables`, equal for steps that have the same body."""
    positions = {variable: n for n, variable in enumerate(variables)}

    def described(operand: Any) -> Hashable:
        if type(operand) is Unread:
            return with_sizes(operand.type, size_of)
        if type(operand) is Edge:
            return positions[operand.array]
        return positions[operand] if type(operand) is Number else repr(operand)

    attributes = replace_numbers(step.attributes, lambda size: as_index(size_of(size)))
    return step.call.op, attributes, *map(described, step.operands)


def _applied(step: Step, node_of: Callable[[Any], Node], size_of: SizeOf) -> tuple[Any, ...]:
    def operand(given: Any) -> Any:
        if type(given) is Edge:
            node = node_of(given.array)
            return detach(node) if node.dtype.is_float and not given.flows else node
        if type(given) is Unread:
            return zeros(type=with_sizes(given.type, size_of))
        return node_of(given) if type(given) is Number else given

    op = partial(step.call.op, **dict(replace_numbers(step.attributes, size_of)))
    result = op(*map(operand, step.operands))
    return result if step.call.returns_tuple else (result,)


def _check(step: Step, results: Sequence[Node | None], size_of: SizeOf) -> None:
    for array, node in zip(step.outputs, results, strict=True):
        if array is not None:
            wanted = array.type.dtype, replace_numbers(array.type.shape, size_of)
            if node is None or (node.dtype, node.shape) != wanted:
                raise ShapeSurpriseError(step)
