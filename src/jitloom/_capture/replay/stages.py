"""Graph segments: the ops between two points at which the host needs a value, each one plan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from jitloom._capture.program.instructions import (
    Array,
    Assume,
    Block,
    Edge,
    HostOp,
    If,
    Loop,
    Moves,
    Op,
    Unread,
    Variable,
    Warn,
    reads,
    variables_in,
    walk,
    writes,
)
from jitloom._capture.program.numbers import Number, replace_numbers
from jitloom._capture.program.shapes import call_at, with_sizes
from jitloom._engine.ir.call import Call
from jitloom._engine.ir.composite import Composite
from jitloom._engine.ir.node import ArrayType, Node
from jitloom._engine.runtime.executable import (
    CallGraph,
    CallNode,
    Operand,
    OutputTypeError,
    Use,
    Zeros,
)
from jitloom._engine.runtime.value import WEAK_TYPES
from jitloom._engine.tensor.records import GradNode

SizeOf: TypeAlias = Callable[[Number], int]


@dataclass(eq=False)
class Segment:
    steps: list[Op]
    outputs: list[Array] = field(default_factory=list)
    spent: list[Array] = field(default_factory=list)
    """The inputs that nothing later reads."""

    def __post_init__(self) -> None:
        made = {each for step in self.steps for each in step.outputs}
        operands = dict.fromkeys(x for step in self.steps for x in variables_in(*step.operands))
        self.arrays = [x for x in operands if type(x) is Array and x not in made]
        self.numbers = [x for x in operands if type(x) is Number]
        self.sizes = list(dict.fromkeys(size for step in self.steps for size in step.sizes()))
        self.collectives = [step for step in self.steps if step.call.start is not None]
        self.inputs: list[Variable] = [*self.arrays, *self.numbers]
        self.reads = [*self.inputs, *self.sizes]
        self.leaves: dict[Array | None, type[GradNode]] = {
            step.outputs[0]: type(step.grad_fns[0]) for step in self.steps if step.creates_leaf
        }
        """The class of the autograd node of each array that it makes a leaf."""
        self.op = Composite(self._body, ("sizes",), "to_static")
        """The segment as one differentiable op of its `inputs`, with `sizes` as an attribute."""

    def set_live_out(self, live: set[Variable]) -> None:
        made = [array for step in self.steps for array in step.outputs]
        # Other ranks need each collective, and being outputs also keeps them in order.
        forced = [step for step in self.steps if step.is_always_run]
        wanted = live.union(*[step.outputs for step in (*self.collectives, *forced)])
        self.outputs = [array for array in made if array is not None and array in wanted]
        self.spent = [array for array in self.arrays if array not in live]

    def size_of(self, sizes: Sequence[int]) -> SizeOf:
        return dict(zip(self.sizes, sizes, strict=True)).__getitem__

    def input_types(self, sizes: Sequence[int]) -> list[ArrayType]:
        size_of = self.size_of(sizes)
        types = [with_sizes(array.type, size_of) for array in self.arrays]
        return types + [WEAK_TYPES[type(number.hint)] for number in self.numbers]

    def call_graph(self, sizes: Sequence[int]) -> CallGraph:
        """At `sizes`, which may be the engine's symbols. A call's origin is its op's position."""
        size_of = self.size_of(sizes)
        uses: dict[Any, Use] = {each: Use(~n) for n, each in enumerate(self.inputs)}

        def operand(given: Any) -> Operand:
            if type(given) is Edge:
                return uses[given.array]._replace(is_detached=given.is_detached)
            if type(given) is Unread:
                return Zeros(with_sizes(given.type, size_of))
            return uses[given] if type(given) is Number else given

        calls = {}
        for origin, step in enumerate(self.steps):
            attributes = replace_numbers(step.attributes, size_of)
            types = [array and with_sizes(array.type, size_of) for array in step.outputs]
            calls[origin] = CallNode(
                step.call.op, attributes, [*map(operand, step.operands)], types
            )
            uses |= {array: Use(origin, n) for n, array in enumerate(step.outputs)}
        return CallGraph(self.input_types(sizes), calls, [uses[each] for each in self.outputs])

    def _body(self, *inputs: Node, sizes: tuple[int, ...]) -> tuple[Node, ...]:
        return self.call_graph(sizes).apply(inputs)


def verified_call(step: Op, size_of: SizeOf) -> Call:
    """The op's call at these sizes, where it must give the types that the capture expects."""
    call = call_at(step.call, size_of)
    if call.outputs != tuple([each and with_sizes(each, size_of) for each in step.call.outputs]):
        raise OutputTypeError(call.op)
    return call


def _is_on_host(instruction: Any) -> bool:
    """Whether it reads no array, and so can be hoisted above the ops of the open segment."""
    return all(
        type(each) in (HostOp, Assume, If, Loop, Moves, Warn)
        and not any(type(variable) is Array for variable in reads(each))
        for each in walk([instruction])
    )


def partition(block: Block, needed: set[Variable]) -> tuple[Block, dict[Any, list[Array]]]:
    """The block with its ops in segments; and for each `Moves`, the arrays that die there."""
    block = _grouped(block)
    spent: dict[Any, list[Array]] = {}
    _live_before(block, set(needed), spent)
    return block, spent


def _grouped(block: Block) -> Block:
    grouped: Block = []
    waiting: list[Op] = []
    for each in block:
        if type(each) is Op:
            waiting.append(each)
            continue
        if waiting and not _is_on_host(each):
            grouped.append(Segment(waiting))
            waiting = []
        if type(each) is If:
            each = If(each.condition, _grouped(each.then), _grouped(each.otherwise))
        elif type(each) is Loop:
            each = Loop(_grouped(each.body), each.again, _grouped(each.carry))
        grouped.append(each)
    return grouped + ([Segment(waiting)] if waiting else [])


def _live_before(block: Block, live: set[Variable], spent: dict[Any, list[Array]]) -> set[Variable]:
    """Liveness analysis. On the way it fills in `spent`, and the segments' outputs."""
    live = set(live)
    for each in reversed(block):
        if type(each) is If:
            live = _live_before(each.then, live, spent) | _live_before(each.otherwise, live, spent)
        elif type(each) is Loop:
            live = _live_at_head(each, live, spent)
            continue
        elif type(each) is Segment:
            each.set_live_out(live)
        elif type(each) is Moves:
            spent[each] = [x for x in reads(each) if type(x) is Array and x not in live]
        live.difference_update(writes(each))
        live.update(reads(each))
    return live


def _live_at_head(loop: Loop, after: set[Variable], spent: dict[Any, list[Array]]) -> set[Variable]:
    head: set[Variable] = set()
    while True:
        end = after | {loop.again} | _live_before(loop.carry, head, spent)
        if (found := _live_before(loop.body, end, spent)) <= head:
            return head
        head |= found
