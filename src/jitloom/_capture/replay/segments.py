"""Graph segments: the ops between two points at which the host needs a value, each one plan.

A `SegmentRunner` launches a segment's `Executable` directly, without recording its ops.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter
from sys import getrefcount
from time import perf_counter
from typing import Any, TypeAlias

from jitloom._capture.program import instructions as ir
from jitloom._capture.program.instructions import Array, Block, Edge, Variable, reads, walk, writes
from jitloom._capture.program.numbers import (
    BindingTime,
    DynamicType,
    Number,
    call_at,
    replace_numbers,
    with_sizes,
)
from jitloom._engine.backends.base import CheckFailure, Device
from jitloom._engine.backends.settings import SETTINGS
from jitloom._engine.backends.signals import SIGNALS
from jitloom._engine.bounded import BoundedCache
from jitloom._engine.counters import COUNTERS
from jitloom._engine.ir.call import Call
from jitloom._engine.ir.composite import Composite
from jitloom._engine.ir.graph import Order
from jitloom._engine.ir.node import ArrayType, Node, concrete_type
from jitloom._engine.ir.sizes import SizeCache
from jitloom._engine.ops.manipulation import concat
from jitloom._engine.runtime.collectives import (
    ExpectedCollective,
    collective_outputs,
    expected_collective,
)
from jitloom._engine.runtime.executable import (
    BoundPlan,
    CallGraph,
    CallNode,
    Executable,
    Operand,
    OutputTypeError,
    Use,
    Zeros,
)
from jitloom._engine.runtime.flush import flush
from jitloom._engine.runtime.value import WEAK_TYPES, Value, from_numpy, move
from jitloom._engine.tensor.tape import GradNode

SizeOf: TypeAlias = Callable[[Number], int]


@dataclass(eq=False)
class Segment:
    ops: list[ir.Op]
    outputs: list[Array] = field(default_factory=list)
    dead: list[Array] = field(default_factory=list)
    """The inputs that nothing later reads."""

    def __post_init__(self) -> None:
        made = {each for op in self.ops for each in op.outputs}
        operands = dict.fromkeys(x for op in self.ops for x in ir.variables_in(*op.operands))
        self.arrays = [x for x in operands if type(x) is Array and x not in made]
        self.numbers = [x for x in operands if type(x) is Number]
        self.sizes = list(dict.fromkeys(size for op in self.ops for size in op.sizes()))
        self.size_positions = {size: n for n, size in enumerate(self.sizes)}
        self.collectives = [op for op in self.ops if op.call.start is not None]
        self.inputs: list[Variable] = [*self.arrays, *self.numbers]
        self.reads = [*self.inputs, *self.sizes]
        self.leaves: dict[Array | None, type[GradNode]] = {
            op.outputs[0]: type(op.grad_fns[0]) for op in self.ops if op.creates_leaf
        }
        """The class of the autograd node of each array that it makes a leaf."""
        self.composite = Composite(self._body, ("sizes",), "to_static")
        """The segment as one differentiable op of its `inputs`, with `sizes` as an attribute."""

    def set_live_out(self, live: set[Variable]) -> None:
        made = [array for op in self.ops for array in op.outputs]
        # Other ranks need each collective, and being outputs also keeps them in order.
        forced = [op for op in self.ops if op.is_always_run]
        wanted = live.union(*[op.outputs for op in (*self.collectives, *forced)])
        self.outputs = [array for array in made if array is not None and array in wanted]
        self.dead = [array for array in self.arrays if array not in live]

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
            if type(given) is ir.Unread:
                return Zeros(with_sizes(given.type, size_of))
            return uses[given] if type(given) is Number else given

        calls = {}
        for origin, op in enumerate(self.ops):
            attributes = replace_numbers(op.call.attributes, size_of)
            types = [None if x is None else with_sizes(x.type, size_of) for x in op.outputs]
            calls[origin] = CallNode(op.call.op, attributes, [*map(operand, op.operands)], types)
            uses |= {array: Use(origin, n) for n, array in enumerate(op.outputs)}
        return CallGraph(self.input_types(sizes), calls, [uses[each] for each in self.outputs])

    def _body(self, *inputs: Node, sizes: tuple[int, ...]) -> tuple[Node, ...]:
        return self.call_graph(sizes).apply(inputs)


def verified_call(op: ir.Op, size_of: SizeOf) -> Call:
    """The op's call at these sizes, where it must give the types that the capture expects."""
    call = call_at(op.call, size_of)
    if call.outputs != tuple([each and with_sizes(each, size_of) for each in op.call.outputs]):
        raise OutputTypeError(call.op)
    return call


def _is_on_host(instruction: Any) -> bool:
    """Whether it reads no array, and so can be hoisted above the ops of the open segment."""
    return all(
        type(each) in (ir.HostOp, ir.Assume, ir.If, ir.Loop, ir.Moves, ir.Warn)
        and not any(type(variable) is Array for variable in reads(each))
        for each in walk([instruction])
    )


def partition(block: Block, needed: set[Variable]) -> tuple[Block, dict[Any, list[Array]]]:
    """The block with its ops in segments; and for each `Moves`, the arrays that die there."""
    block = _grouped(block)
    dead: dict[Any, list[Array]] = {}
    _live_before(block, set(needed), dead)
    return block, dead


def _grouped(block: Block) -> Block:
    grouped: Block = []
    open_ops: list[ir.Op] = []
    for each in block:
        if type(each) is ir.Op:
            open_ops.append(each)
            continue
        if open_ops and not _is_on_host(each):
            grouped.append(Segment(open_ops))
            open_ops = []
        if type(each) is ir.If:
            each = ir.If(each.condition, _grouped(each.then), _grouped(each.otherwise))
        elif type(each) is ir.Loop:
            each = ir.Loop(_grouped(each.body), each.condition, _grouped(each.back_edge))
        grouped.append(each)
    return grouped + ([Segment(open_ops)] if open_ops else [])


def _live_before(block: Block, live: set[Variable], dead: dict[Any, list[Array]]) -> set[Variable]:
    """Liveness analysis. On the way it fills in `dead`, and the segments' outputs."""
    live = set(live)
    for each in reversed(block):
        if type(each) is ir.If:
            live = _live_before(each.then, live, dead) | _live_before(each.otherwise, live, dead)
        elif type(each) is ir.Loop:
            live = _live_at_head(each, live, dead)
            continue
        elif type(each) is Segment:
            each.set_live_out(live)
        elif type(each) is ir.Moves:
            dead[each] = [x for x in reads(each) if type(x) is Array and x not in live]
        live.difference_update(writes(each))
        live.update(reads(each))
    return live


def _live_at_head(
    loop: ir.Loop, after: set[Variable], dead: dict[Any, list[Array]]
) -> set[Variable]:
    head: set[Variable] = set()
    while True:
        end = after | {loop.condition} | _live_before(loop.back_edge, head, dead)
        if (found := _live_before(loop.body, end, dead)) <= head:
            return head
        head |= found


class ReplayAborted(Exception):  # noqa: N818
    """A replay cannot go on. It has changed nothing, so the function can run lazily instead."""


class LateGuardMiss(ReplayAborted):
    """A guard on sizes or numbers that are known at the call has failed: capture again."""


MAX_BINDINGS = 256
MAX_PLANS = 16

_REFS_IN_A_LIST = (lambda values: getrefcount(values[0]))([object()])


@dataclass
class Clock:
    seconds: float = 0.0


@dataclass(frozen=True, slots=True)
class Binding:
    """A segment's plan for certain sizes and layouts."""

    plan: BoundPlan
    layouts: list[tuple[int, ArrayType, Order]]
    """Of each output, with its position."""
    collectives: list[ExpectedCollective]
    donated: tuple[int, ...]


RunState: TypeAlias = list[Any]
"""Gets the `Binding` that is run, and then the outputs' memory as soon as that is committed."""


class SegmentRunner:
    """An input is donated if nothing else holds it, or only a storage that is about to be
    `overwritten`. If that is None, no input is donated.
    """

    def __init__(
        self, segment: Segment, device: Device, clock: Clock, overwritten: set[Array] | None
    ) -> None:
        self.segment, self.device, self.clock = segment, device, clock
        self._has_collectives = bool(segment.collectives)
        self._site = segment.ops[-1].site
        self._ops = segment.ops
        size_classes = {_size_class(array) for array in segment.outputs}
        self._donatable = [
            (n, _REFS_IN_A_LIST + (array in overwritten))
            for n, array in enumerate(segment.arrays)
            if overwritten is not None
            and array in segment.dead
            and _size_class(array) in size_classes
        ]
        """The inputs that might be donated, and the reference count of each that allows it."""
        self._executable = Executable(segment.call_graph, device, SizeCache(MAX_PLANS))
        self._fixed_extents: list[int] = []
        self._types = [
            (self._shape_getter(x.type.shape), x.type.dtype, x.type.weak) for x in segment.outputs
        ]
        self._bindings: BoundedCache[Any, Binding] = BoundedCache(MAX_BINDINGS)
        self._latest: tuple[object, Any] = None, None
        self._unsupported: BoundedCache[tuple[int, ...], str] = BoundedCache(MAX_BINDINGS)

    def _shape_getter(self, shape: Sequence[Any]) -> Callable[[list[int]], tuple[int, ...]]:
        """It picks from the segment's sizes, followed by `_fixed_extents`."""
        positions, sizes = [], self.segment.sizes
        for extent in shape:
            if type(extent) is Number:
                positions.append(self.segment.size_positions[extent])
            else:
                positions.append(len(sizes) + len(self._fixed_extents))
                self._fixed_extents.append(extent)
        if len(positions) > 1:
            return itemgetter(*positions)
        return lambda known: tuple([known[n] for n in positions])

    def run(
        self, values: list[Value], numbers: list[Any], sizes: tuple[int, ...], state: RunState
    ) -> list[Value]:
        """The outputs. Every replay passes through here, so it is written for speed."""
        if self._has_collectives:
            flush(collective_outputs())
        device, inputs = self.device, []
        key: list[Any] = [sizes, SETTINGS.plan_key, ()]  # becomes the arguments of `_bind`
        for value in values:
            if value.call is not None:
                flush(values)
            key.append(value.order)
            inputs.append(value.memory if value.device is device else move(value, device))
        if numbers:
            inputs += numbers
        if self._donatable:
            del value  # which would count as a holder
            for n, count in self._donatable:
                if getrefcount(values[n]) == count:
                    key[2] += (n,)
        latest, binding = self._latest
        if key != latest:  # which is quicker than hashing it
            if (binding := self._bindings.get(tuple(key))) is None:
                binding = self._bindings.put(tuple(key), SIGNALS.deferred(self._bind, *key))
            self._latest = key, binding
        state.append(binding)
        COUNTERS.flushes += 1
        try:
            binding.plan.launch(inputs, state.append, self._ops, binding.collectives)
        except CheckFailure as failure:
            raise ReplayAborted(f"a check has failed: {failure}") from None
        return self.outputs(state)

    def outputs(self, state: RunState) -> list[Value]:
        """Also those of a run that was interrupted after it had overwritten an input."""
        memories, outputs = state[1], []
        for position, type, order in state[0].layouts:
            value = Value(None, (), type, self.device, self._site)
            value.memory, value.order = memories[position], order
            outputs.append(value)
        return outputs

    @contextmanager
    def tracing_at(self, sizes: tuple[int, ...]) -> Iterator[None]:
        """Aborts the replay if the segment's ops cannot be traced as they were captured."""
        if sizes not in self._unsupported:
            try:
                yield
            except (ArithmeticError, IndexError, ValueError) as error:
                if not sizes:
                    raise
                self._unsupported.put(sizes, f"its sizes do not suit the capture: {error}")
            else:
                return
        is_known = all(size.binding_time is not BindingTime.VARYING for size in self.segment.sizes)
        raise (LateGuardMiss if is_known else ReplayAborted)(self._unsupported[sizes])

    def _bind(
        self, sizes: tuple[int, ...], _settings: object, donated: tuple[int, ...], *orders: Order
    ) -> Binding:
        start, segment = perf_counter(), self.segment
        with self.tracing_at(sizes):
            orders += ((),) * len(segment.numbers)
            bound = self._executable.plan(sizes, orders, donated, partial(self._upcoming, sizes))
        bound.load()
        collectives = [
            expected_collective(call_at(op.call, segment.size_of(sizes)), op.site, self.device)
            for op in segment.collectives
        ]
        known = [*sizes, *self._fixed_extents]
        types = [concrete_type(shape(known), dtype, weak) for shape, dtype, weak in self._types]
        layouts = list(zip(range(len(types)), types, bound.plan.orders, strict=True))
        self.clock.seconds += perf_counter() - start
        return Binding(bound, layouts, collectives, donated)

    def _upcoming(self, sizes: tuple[int, ...]) -> Iterator[list[int]]:
        """A segment that appends to an input will not see these sizes again."""
        growing = {x for x in self.segment.arrays if isinstance(x.type, DynamicType)}
        for op in self.segment.ops:
            is_kept = op.call.op is concat and op.outputs[0] in self.segment.outputs
            if is_kept and type(op.operands[0]) is Edge and op.operands[0].array in growing:
                yield [size + (size > 1) for size in sizes]
                return


def refresh_racing_readers(
    binding: Binding, values: list[Value], successors: tuple[Any, ...]
) -> None:
    """Another thread may have taken a tensor's old value while it was being overwritten.

    That thread then gets a copy of the new one, as if it had come a moment later.
    """
    for n in binding.donated:
        if getrefcount(values[n]) > _REFS_IN_A_LIST and successors[n] is not None:
            old = values[n]
            copy = from_numpy(successors[n]._read(), old.type.dtype, old.device)
            old.memory, old.order = copy.memory, copy.order


def _size_class(array: Array) -> tuple[int, object]:
    """Equal for arrays that may take the same bytes."""
    type = array.type
    return type.dtype.itemsize, None if isinstance(type, DynamicType) else type.size
