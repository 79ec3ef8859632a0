"""Recording a loop: its function runs once, on variables, and its calls become the loop's body."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

from jitloom._engine.backends.base import LOCK
from jitloom._engine.errors import GradientError, JitloomError
from jitloom._engine.ir.call import Call, call_for, erase_shape
from jitloom._engine.ir.capture import GraphBreak, capturing, reporting_to
from jitloom._engine.ir.node import Shape
from jitloom._engine.ops.loops import Round, RoundCall, Unread, round_variable, scan_op
from jitloom._engine.purity import intrinsic
from jitloom._engine.runtime.batched import TRANSFORMS, Batched
from jitloom._engine.runtime.call_sites import user_site
from jitloom._engine.runtime.checks import FAILED
from jitloom._engine.runtime.executable import Use
from jitloom._engine.runtime.value import Value, next_serial
from jitloom._engine.tensor.base import TensorBase, TensorT, apply, fresh_leaf, new_tensor
from jitloom._engine.tensor.context import CONTEXT
from jitloom._engine.tensor.flushing import LIVE_TENSORS
from jitloom._engine.tensor.generator import Generator
from jitloom._engine.tensor.storage import Storage
from jitloom._engine.tensor.tape import STOPPED, GradNode, Tracked, ancestry


@intrinsic
def record_loop(
    kind: type[TensorT],
    step: Callable[[list[TensorT], list[TensorT]], Sequence[TensorT]],
    init: Sequence[TensorT],
    xs: Sequence[TensorT],
    length: int | None,
    reverse: bool,
) -> tuple[TensorT, ...]:
    """`step` gives the next carries and then the outputs, and so does this, with those stacked."""
    if CONTEXT.duals and not CONTEXT.grad_enabled:
        raise GradientError("scan cannot pass on the tangents of dual tensors without grad mode.")
    recorder = _RoundRecorder(capturing())
    with LOCK:  # no other thread may flush, which would forget which tensors are new
        recorder.first_new_tensor = len(LIVE_TENSORS.recent)
        carries = [recorder.variable(kind, x, x._stored.type.shape) for x in init]
        slices = [recorder.variable(kind, x, x._stored.type.shape[1:]) for x in xs]
        levels = [level for level in CONTEXT.maps if not level.awaits_loop]
        try:
            for level in levels:
                level.awaits_loop = True
            with reporting_to(recorder):
                results = [each._tracked() for each in step(carries, slices)]
        except GraphBreak as refusal:
            if recorder.outer is not None:
                raise
            raise JitloomError(
                f"scan cannot record its function, because {refusal}.",
                hint="It runs once, for all rounds. Choose by `where`, or write a Python loop.",
            ).with_traceback(refusal.__traceback__) from None
        finally:
            for level in levels:
                level.awaits_loop = False
        for generator, count in recorder.drawn.items():
            rounds = xs[0]._stored.type.shape[0] if length is None else length
            generator.take(count * (rounds - 1))
    round, sizes, invariants = recorder.finish(len(init), len(xs), results)
    operands = [*init, *xs, *(_operand(kind, *each) for each in invariants)]
    operands += [recorder.drawn[recorder.keys[x]] for x, _ in invariants if x in recorder.keys]
    attributes = ("sizes", sizes), ("length", length), ("reverse", reverse)
    return apply(kind, scan_op(round), operands, attributes) if results else ()


def _operand(kind: type[TensorBase], value: Value, node: GradNode) -> Any:
    """A number, or a tensor that leaves the value its holder and the node its owner."""
    if value.type.weak and value.call is None and hasattr(value, "memory"):
        return value.memory
    x = object.__new__(kind)
    x._storage, x._grad_fn = Storage(value), node
    return x


@dataclass
class _RecordedCall:
    call: Call
    operands: Sequence[Any]
    parents: Sequence[GradNode] = ()
    """If it is on the tape."""


@intrinsic
class _RoundRecorder:
    """Stands where a capture's recorder does. A call that no round changes is an ordinary one too,
    and `outer`, which is an enclosing loop's or capture's recorder, gets it as well."""

    def __init__(self, outer: Any) -> None:
        self.outer = outer
        self.first_new_tensor = 0
        self.drawn: dict[Generator, Any] = {}
        """How many numbers a round takes."""
        self.keys: dict[Value, Generator] = {}
        """The operands that are a stream's key."""
        self.phis = outer.phis if outer else {}
        self.call_back = outer.call_back if outer else operator.call
        self._start, self._variables = next_serial(), 0
        self._calls: list[_RecordedCall] = []
        self._values: dict[Value, Use] = {}
        self._nodes: dict[GradNode, Use] = {}
        self._steps: dict[GradNode, int] = {}
        """For the own node of each op with several outputs, its call."""
        self._varying: set[Value | GradNode] = set()
        self._streams: list[tuple[Any, Generator]] = []

    def __getattr__(self, name: str) -> Any:
        """Symbolic numbers are a capture's."""
        return getattr(self.outer, name)

    def variable(self, kind: type[TensorT], like: TensorBase, shape: Shape) -> TensorT:
        source = like._stored
        attributes = ("shape", tuple(shape)), ("dtype", source.type.dtype)
        call: Any = call_for(round_variable, (), attributes)
        value = Value(call, (), call.outputs[0], source.device, user_site())
        value.status, node = FAILED, fresh_leaf(source.type.dtype)
        self._define(Use(~self._variables), value, node, is_varying=True)
        self._variables += 1
        return new_tensor(kind, value, node)  # type: ignore[no-any-return]

    def _define(self, use: Use, value: Value | None, node: GradNode, *, is_varying: bool) -> None:
        if value is not None:
            self._values[value] = use
        if node is not STOPPED:
            self._nodes[node] = use
        if is_varying:
            self._varying.update(each for each in (value, node) if each not in (None, STOPPED))

    # Called by the engine

    def recorded(self, call: Call, operands: Sequence[Any], outputs: Sequence[Any]) -> None:
        if call.start is not None:
            raise GraphBreak("it has a collective")
        self._note_slices(operands)
        for value in operands if self._streams else ():
            number = getattr(value, "memory", None) if value and value.type.weak else None
            for key, generator in self._streams:
                if number is key:
                    self.keys[value] = generator
                    self._varying.add(value)
        is_varying = not self._varying.isdisjoint(compress(operands, call.uses))
        for position, value in enumerate(outputs):
            self._define(Use(len(self._calls), position), value, STOPPED, is_varying=is_varying)
            if value is not None and is_varying:
                value.status = FAILED  # so that no flush takes it for pending work
        self._calls.append(_RecordedCall(call, operands))
        if self.outer is not None and not is_varying:
            self.outer.recorded(call, self._outside(operands), outputs)

    def _note_slices(self, values: Sequence[Any]) -> None:
        """What is made of an enclosing `vmap`'s slices exists only inside the loop."""
        if TRANSFORMS:
            self._varying.update(each for each in values if type(each) is Batched)

    def _outside(self, operands: Sequence[Any]) -> list[Any]:
        """An unread operand may vary, and is then known to `outer` by its type alone."""
        return [
            Value(None, (), x.type, x.device, None) if x in self._varying else x for x in operands
        ]

    def taped(
        self, call: Call, parents: Sequence[GradNode], inputs: Sequence[Any], nodes: list[GradNode]
    ) -> None:
        last = self._calls[-1] if self._calls else None
        if last is None or last.call is not call or last.parents or call.forwarded is not None:
            self._calls.append(last := _RecordedCall(call, inputs))
        last.parents = tuple(parents)
        self._note_slices(inputs)
        is_varying = not self._varying.isdisjoint((*inputs, *parents))
        for position, node in enumerate(nodes):
            self._define(Use(len(self._calls) - 1, position), None, node, is_varying=is_varying)
            if type(node.step) is int:
                self._steps[node.parents[0]] = len(self._calls) - 1
        if self.outer is not None and not is_varying:
            self.outer.taped(call, parents, inputs, nodes)

    def rebinding(self, tensor: TensorBase, value: Value) -> None:
        """A write to a tensor from outside would happen once, and not in each round."""
        old = tensor._stored
        if (
            value is old
            or old in self._values
            or (old.serial > self._start and hasattr(old, "memory"))
        ):
            return
        # A capture makes its tensors when they are first used, so it cannot tell which are new.
        made = LIVE_TENSORS.recent[self.first_new_tensor :]
        if self.is_in_capture or not any(each() is tensor for each in made):
            raise GraphBreak(
                "it writes to an array from outside, which the carry would have to hold"
            )

    @property
    def is_in_capture(self) -> bool:
        return self.outer is not None and getattr(self.outer, "is_in_capture", True)

    def knows(self, value: Value) -> bool:
        return value in self._values or (self.outer is not None and self.outer.knows(value))

    def draw(self, generator: Generator, count: Any) -> tuple[Any, Any]:
        with reporting_to(self.outer):
            key, offset = generator.take(count)
        self.drawn[generator] = self.drawn.get(generator, 0) + count
        self._streams.append((key, generator))
        return key, offset

    def symbolic_call(self, *args: Any) -> Call | None:
        return self.outer and self.outer.symbolic_call(*args)  # type: ignore[no-any-return]

    def propagate(self, *args: Any, **keywords: Any) -> None:
        """The engine walks the tape, so a gradient inside a round is more of its calls."""

    def saved(self, *args: Any) -> None:
        """A loop keeps its own residuals."""

    def warn(self, message: str) -> None:
        if self.outer is None:
            warnings.warn(message, stacklevel=4)
        else:
            self.outer.warn(message)

    # The round

    def finish(
        self, carries: int, slices: int, results: Sequence[Tracked]
    ) -> tuple[Round, tuple[Any, ...], list[Tracked]]:
        """The round, its sizes and its invariants. Only now is it known which nodes are stopped."""
        if any(node.hook is not None for node in self._nodes):
            raise GradientError("scan cannot call a hook on the gradients inside its function.")
        invariants: dict[Tracked, Use] = {}
        sizes: list[Any] = []

        def use_of(value: Value, node: GradNode) -> Use:
            node = STOPPED if node.stopped else node
            if node in self._nodes:
                return self._nodes[node]
            if type(node.step) is int and node.parents[0] in self._steps:  # made by a derivative
                return Use(self._steps[node.parents[0]], node.step)
            is_new_leaf = node.step is None and value in self._values
            if value in self._values and (node is STOPPED or is_new_leaf):
                return self._values[value]._replace(is_detached=True)
            if node.serial > self._start and not self._varying.isdisjoint(
                ancestry([node], self._start)
            ):
                raise GradientError(
                    "scan cannot differentiate through a gradient that is written in Python.",
                    hint="Write it in array operations and `detach`, or use a Python loop.",
                )
            return invariants.setdefault((value, node), Use(~(self._variables + len(invariants))))

        def operand(value: Value | None, node: GradNode, is_read: bool) -> Use | Unread | None:
            if value is None:
                return None
            if is_read or node in self._nodes or self._has_elements(value):
                return use_of(value, node)
            sizes.extend(value.type.shape)
            return Unread(erase_shape(value.type))

        calls = []
        for each in self._calls:
            call, parents = each.call, each.parents or [STOPPED] * len(each.operands)
            attributes, own = call.op.erase_sizes(call.attributes)
            sizes += own
            operands = tuple(map(operand, each.operands, parents, call.uses))
            calls.append(RoundCall(call.op, attributes, operands))
        outputs = tuple([use_of(*each) for each in results])
        keys = tuple([~use.source for (value, _), use in invariants.items() if value in self.keys])
        return Round(tuple(calls), carries, slices, outputs, keys), tuple(sizes), list(invariants)

    def _has_elements(self, value: Value) -> bool:
        """Of a linear op's operands, the tape keeps only the types."""
        is_plain = type(value) is Value and value.call is None and not hasattr(value, "memory")
        return not is_plain or self.knows(value)
