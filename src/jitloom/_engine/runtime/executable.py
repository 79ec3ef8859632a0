"""From calls of composites to a run on a device: expand, plan, bind and launch.

A lazy flush and a replay's segment each describe their work as a `CallGraph` at given sizes, and
decide which inputs they donate and what a failed check means. A saved graph's segment is a
composite, and comes here through either of them. Profilers and debuggers attach to `OBSERVERS`.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias

from jitloom._engine.backends.base import LOCK, Commit, Device, Plan, Run
from jitloom._engine.backends.settings import SETTINGS
from jitloom._engine.backends.world import WORLD
from jitloom._engine.counters import COUNTERS
from jitloom._engine.ir.autodiff import detach
from jitloom._engine.ir.call import Call
from jitloom._engine.ir.composite import Attributes, Body, Composite
from jitloom._engine.ir.dtypes import UINT8, Scalar
from jitloom._engine.ir.elementwise import constant
from jitloom._engine.ir.graph import Graph, GraphBuilder, Input, Order
from jitloom._engine.ir.node import ArrayType, Node, Parameter, topological
from jitloom._engine.ir.reindex import broadcast_to
from jitloom._engine.ir.sizes import SizeCache, SymbolicSize
from jitloom._engine.runtime.call_sites import Site
from jitloom._engine.runtime.collectives import ExpectedCollective
from jitloom._engine.runtime.collector import young_collections_only


class Use(NamedTuple):
    """Output `position` of the call `source`, or the input `~source`."""

    source: int
    position: int = 0
    is_detached: bool = False


class Zeros(NamedTuple):
    type: ArrayType


Operand: TypeAlias = "Use | Zeros | ArrayType | Scalar | None"
"""A bare type stands for an array that is never read. A number becomes a constant of the kernel."""


def zeros(*, type: ArrayType) -> Node:
    return broadcast_to(constant(0, type.dtype), type.shape)


class OutputTypeError(ValueError):
    """At these sizes, an op gives other types than the graph was built with."""

    def __init__(self, op: Composite[..., Any]) -> None:
        super().__init__(f"{op} gives a shape of another form")


class CallNode(NamedTuple):
    op: Composite[..., Any]
    attributes: Attributes
    operands: Sequence[Operand]
    output_types: Sequence[ArrayType | None] = ()
    """Verified where they are given."""

    def trace(self, args: Mapping[int, Node]) -> Body:
        """With a parameter of its own for each use, so that `x * x` has two partial derivatives."""

        def argument(position: int, operand: Any) -> Any:
            if type(operand) is Zeros:
                return zeros(type=operand.type)
            operand = args[position].type if position in args else operand
            return Node(Parameter(position), (), operand) if type(operand) is ArrayType else operand

        operands = [argument(*each) for each in enumerate(self.operands)]
        return Body.of(self.op(*operands, **dict(self.attributes)))

    def signature(self, args: Mapping[int, Node], attributes: Hashable) -> Hashable:
        """Equal for calls that have the same body. `attributes` stands for the call's own."""
        key: list[Any] = [self.op, attributes]
        for n, x in enumerate(self.operands):
            key.append(args[n].type if n in args else repr(x) if isinstance(x, int | float) else x)
        return tuple(key)

    def verify(self, outputs: Iterable[Node | None]) -> None:
        for wanted, node in zip(self.output_types, outputs, strict=True):
            found = None if node is None else (node.dtype, node.shape)
            if wanted is not None and found != (wanted.dtype, wanted.shape):
                raise OutputTypeError(self.op)


def _unguarded(items: tuple[Any, ...]) -> tuple[Any, ...]:
    """Symbolic sizes as their expressions, which can be hashed and compared without a guard."""
    return tuple(
        [
            x.expr if type(x) is SymbolicSize else _unguarded(x) if type(x) is tuple else x
            for x in items
        ]
    )


class CallGraph(NamedTuple):
    """Calls of composites, at sizes that may be symbolic."""

    inputs: Sequence[ArrayType]
    calls: Mapping[int, CallNode]
    """In execution order. The key becomes the origin of the call's primitives."""
    outputs: Sequence[Use]

    def expand(self, orders: Sequence[Order], donated: Iterable[int]) -> Graph:
        """The primitives that compute the outputs. Calls with one signature are traced once."""
        builder, bodies, is_donated = GraphBuilder(), dict[Hashable, Body](), set(donated)
        unguarded: dict[int, Hashable] = {}  # by identity: repeated calls share their attributes

        def inline(origin: int, call: CallNode, args: dict[int, Node]) -> list[Node | None]:
            if (attributes := unguarded.get(id(call.attributes))) is None:
                attributes = unguarded[id(call.attributes)] = _unguarded(call.attributes)
            if (body := bodies.get(signature := call.signature(args, attributes))) is None:
                COUNTERS.traces += 1
                body = bodies[signature] = call.trace(args)
            return builder.inline(body, args, origin)

        nodes = [builder.add(Parameter(n), (), type, -1) for n, type in enumerate(self.inputs)]
        inputs = [Input(node, orders[n], n in is_donated) for n, node in enumerate(nodes)]
        return builder.finish(tuple(inputs), self._evaluate(nodes, inline))

    def apply(self, inputs: Sequence[Node]) -> tuple[Node, ...]:
        """The graph as the body of a composite. Unlike `expand`, this keeps declared gradients."""

        def substitute(_: int, call: CallNode, args: dict[int, Node]) -> list[Node | None]:
            outputs, new = call.trace(args).outputs, dict[Node, Node]()
            for node in topological(each for each in outputs if each is not None):
                if isinstance(node.primitive, Parameter):
                    use: Any = call.operands[position := node.primitive.position]
                    new[node] = detach(args[position]) if use.is_detached else args[position]
                else:
                    new[node] = Node(node.primitive, tuple([new[x] for x in node.args]), node.type)
            return [None if each is None else new[each] for each in outputs]

        return self._evaluate(inputs, substitute)

    def _evaluate(
        self,
        inputs: Sequence[Node],
        evaluate: Callable[[int, CallNode, dict[int, Node]], list[Node | None]],
    ) -> tuple[Node, ...]:
        results: dict[int, list[Any]] = {~n: [node] for n, node in enumerate(inputs)}
        for origin, call in self.calls.items():
            operands = enumerate(call.operands)
            args = {n: results[x.source][x.position] for n, x in operands if type(x) is Use}
            results[origin] = evaluate(origin, call, args)
            if call.output_types:
                call.verify(results[origin])
        return tuple([results[use.source][use.position] for use in self.outputs])


@dataclass(frozen=True)
class Executable:
    """A call graph for any sizes, which is planned for each layout and class of sizes it meets."""

    graph_at: Callable[[list[int]], CallGraph]
    device: Device
    plans: SizeCache[Plan]
    structure: Hashable = None
    """Where executables share `plans`: equal for those whose graphs differ only in sizes."""

    def plan(
        self,
        sizes: Sequence[int],
        orders: tuple[Order, ...],
        donated: tuple[int, ...],
        upcoming: Callable[[], Iterable[Sequence[int]]] = tuple,
    ) -> BoundPlan:
        """`orders` has each input's layout. Outputs may overwrite the `donated` inputs.

        A first plan also suits the `upcoming` sizes.
        """
        key = self.structure, self.device, SETTINGS.plan_key, orders, donated
        with young_collections_only():
            plan, symbols = self.plans.lookup(
                key,
                sizes,
                lambda sizes: self.graph_at(sizes).expand(orders, donated),
                self.device.plan,
                upcoming,
            )
        return BoundPlan(self.device, plan, symbols, donated)


class RecordedCall(Protocol):
    @property
    def call(self) -> object: ...
    @property
    def site(self) -> Site | None: ...


class BoundPlan:
    """A plan at exact sizes. It can be inspected anywhere, but needs its device to be loaded."""

    __slots__ = ("_run", "device", "donated", "is_loaded", "plan", "sizes")

    _run: Run

    def __init__(
        self, device: Device, plan: Plan, sizes: list[int], donated: Sequence[int]
    ) -> None:
        self.device, self.plan, self.sizes, self.donated = device, plan, sizes, donated
        self.is_loaded = False

    def load(self) -> None:
        """Compile or load its kernels. A graph without outputs is only there to verify types."""
        has_outputs = bool(self.plan.orders)
        self._run = self.plan.bind(self.sizes) if has_outputs else lambda _, commit: commit([])
        self.is_loaded = True

    def describe(self, calls: Iterable[RecordedCall]) -> PlanRun:
        return PlanRun(self.device, self.plan, self.sizes, [(x.call, x.site) for x in calls])

    def launch(
        self,
        inputs: list[Any],
        commit: Commit,
        calls: Sequence[RecordedCall],
        collectives: Sequence[ExpectedCollective],
    ) -> None:
        """Run it, as `Run` describes. `calls` are by origin, for observers.

        No collective that was recorded before its own `collectives` may still be pending.
        """
        if not (collectives or OBSERVERS.of_runs):
            return self._run(inputs, commit)
        with ExitStack() as scopes:
            if collectives:
                WORLD.sequence_number += len(collectives)
                scopes.enter_context(WORLD.communicating(collectives))
            if observers := OBSERVERS.of_runs[:]:
                description = self.describe(calls)
                for observer in observers:
                    scopes.enter_context(observer(description))
            if not collectives:  # the other ranks would not repeat theirs
                self._repeat(inputs)
            self._run(inputs, commit)
        return None

    def _repeat(self, inputs: list[Any]) -> None:
        """The profiler's extra runs, each on copies of the inputs that it may overwrite."""
        device, observer, (warmups, reruns) = self.device, SETTINGS.observer, OBSERVERS.repeats
        try:
            for number in range(warmups + reruns):
                own = inputs.copy()
                for n in self.donated:
                    own[n] = device.upload(device.read(own[n], UINT8, own[n].block.capacity), UINT8)
                SETTINGS.observer = None if number < warmups else observer
                self._run(own, lambda _: None)
        finally:
            SETTINGS.observer = observer


Origin: TypeAlias = "tuple[object, Site | None]"
"""What was recorded, which is a `Call` if it does any work, and where."""


class PlanRun(NamedTuple):
    device: Device
    plan: Plan
    sizes: Sequence[int]
    origins: Sequence[Origin]
    """Indexed by the origins of the plan's kernels. One plan serves many call sites."""


OpObserver: TypeAlias = Callable[[Call, Sequence[Any], Sequence[Any]], None]


@dataclass(slots=True)
class Observers:
    of_ops: OpObserver | None = None
    """Gets each call with the values that it reads and its outputs, and may compute them."""
    of_runs: list[Callable[[PlanRun], AbstractContextManager[None]]] = field(default_factory=list)
    """Each is entered before a plan runs, and left after its outputs are committed."""
    repeats: tuple[int, int] = 0, 0
    """How often an observed plan first runs in vain: untimed, and then timed."""
    _op_observers: list[OpObserver] = field(default_factory=list)

    def observe_ops(self, observer: OpObserver, wanted: bool) -> None:
        """Each time that it is added, it must be removed. `of_ops` calls it once."""
        with LOCK:
            (self._op_observers.append if wanted else self._op_observers.remove)(observer)
            self.of_ops = self._tell_op_observers if self._op_observers else None

    def _tell_op_observers(self, *details: Any) -> None:
        for observer in dict.fromkeys(self._op_observers):
            observer(*details)


OBSERVERS = Observers()
