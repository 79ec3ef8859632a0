"""The primitives of a stage, at sizes that may be the engine's symbols.

Each step is traced on its own, with a parameter for each operand, as a flush does it. A derivative
needs that: of `x * x` it must give each operand's share, and not follow one operand into another.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from jitloom._capture.program.instructions import Edge, Step, Unread
from jitloom._capture.program.numbers import Number, replace_numbers
from jitloom._capture.program.shapes import call_at, with_sizes
from jitloom._engine.counters import COUNTERS
from jitloom._engine.ir.autodiff import detach
from jitloom._engine.ir.call import Call
from jitloom._engine.ir.composite import Body
from jitloom._engine.ir.elementwise import constant
from jitloom._engine.ir.expr import as_index
from jitloom._engine.ir.graph import Graph, GraphBuilder, Input, Order
from jitloom._engine.ir.node import ArrayType, Node, Parameter, topological
from jitloom._engine.ir.reindex import broadcast_to
from jitloom._engine.runtime.value import WEAK_TYPES

if TYPE_CHECKING:
    from jitloom._capture.replay.stages import Stage

SizeOf: TypeAlias = Callable[[Number], int]
_Operands: TypeAlias = dict[int, Node]
"""By their positions, those operands of a step that are variables."""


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


def differentiable(stage: Stage, *inputs: Node, sizes: tuple[int, ...]) -> tuple[Node, ...]:
    """The body of the stage as a composite, with the gradients that the capture had."""
    nodes: dict[Any, Any] = dict(zip(stage.inputs, inputs, strict=True))
    size_of = stage.size_of(sizes)
    for step in stage.steps:
        operands = _operands(step, nodes)
        results = _substituted(_traced(step, operands, size_of), operands)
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
        operands = _operands(step, nodes)
        signature = _signature(step, operands, size_of)
        if signature not in bodies:
            COUNTERS.traces += 1
            bodies[signature] = Body.of(_traced(step, operands, size_of))
        results = builder.inline(bodies[signature], operands, origin)
        _check(step, results, size_of)
        nodes.update(zip(step.outputs, results, strict=True))
    orders = [*orders, *[()] * len(stage.numbers)]
    inputs = [Input(node, orders[n], n in free) for n, node in enumerate(given)]
    return builder.finish(tuple(inputs), tuple([nodes[each] for each in stage.outputs]))


def _operands(step: Step, nodes: dict[Any, Node]) -> _Operands:
    return {
        position: nodes[each.array if type(each) is Edge else each]
        for position, each in enumerate(step.operands)
        if type(each) in (Edge, Number)
    }


def _signature(step: Step, operands: _Operands, size_of: SizeOf) -> Hashable:
    """Equal for steps whose values have the same body."""

    def described(position: int, operand: Any) -> Hashable:
        if position in operands:
            return operands[position].type
        if type(operand) is Unread:
            return Unread(with_sizes(operand.type, size_of))
        return repr(operand)

    attributes = replace_numbers(step.attributes, lambda size: as_index(size_of(size)))
    return step.call.op, attributes, *[described(*each) for each in enumerate(step.operands)]


def _traced(step: Step, operands: _Operands, size_of: SizeOf) -> tuple[Node | None, ...]:
    def argument(position: int, operand: Any) -> Any:
        if position in operands:
            node = Node(Parameter(position), (), operands[position].type)
            return detach(node) if _is_cut(operand) else node
        return zeros(type=with_sizes(operand.type, size_of)) if type(operand) is Unread else operand

    op = partial(step.call.op, **dict(replace_numbers(step.attributes, size_of)))
    result = op(*[argument(*each) for each in enumerate(step.operands)])
    return result if step.call.returns_tuple else (result,)


def _is_cut(operand: Any) -> bool:
    return type(operand) is Edge and operand.array.type.dtype.is_float and not operand.flows


def _substituted(outputs: Sequence[Node | None], operands: _Operands) -> list[Node | None]:
    """Unlike inlining, this keeps the declared gradients."""
    copies: dict[Node, Node] = {}
    for node in topological(each for each in outputs if each is not None):
        if isinstance(node.primitive, Parameter):
            copies[node] = operands[node.primitive.position]
        else:
            copies[node] = Node(node.primitive, tuple([copies[x] for x in node.args]), node.type)
    return [None if each is None else copies[each] for each in outputs]


def _check(step: Step, results: Sequence[Node | None], size_of: SizeOf) -> None:
    for array, node in zip(step.outputs, results, strict=True):
        if array is not None:
            wanted = array.type.dtype, replace_numbers(array.type.shape, size_of)
            if node is None or (node.dtype, node.shape) != wanted:
                raise ShapeSurpriseError(step)
