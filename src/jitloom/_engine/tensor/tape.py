"""The tape: a graph of autograd nodes, which tell how each differentiable result was computed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any, TypeAlias, TypeVar
from weakref import ref

from jitloom._engine.ir.call import Call
from jitloom._engine.ir.capture import CAPTURES, capturing, refuse_capture
from jitloom._engine.purity import intrinsic, opaque
from jitloom._engine.runtime.batched import TRANSFORMS, Batched, innermost
from jitloom._engine.runtime.value import Value, next_serial, type_only
from jitloom._engine.tensor.context import CONTEXT, PLACEMENT

Tracked: TypeAlias = "tuple[Value, GradNode]"
Rule: TypeAlias = "Callable[[list[Tracked | None]], Sequence[Tracked | None]]"
"""Python that takes the gradient of each output, and gives the gradient of each parent."""


def _nobody() -> None:
    return None


@opaque
@intrinsic
class GradNode:
    """An autograd node. `step` is a call or a Python rule, and None for a leaf.

    An op with several outputs has one node for itself, and one for each output, whose `step` is
    the output's position.
    """

    __slots__ = (
        "__weakref__",
        "hook",
        "inputs",
        "outputs",
        "owner",
        "parents",
        "serial",
        "step",
        "stopped",
        "storages",
    )

    def __init__(
        self,
        step: Call | Rule | int | None = None,
        parents: Sequence[GradNode] = (),
        inputs: Sequence[Any] | None = (),
        outputs: Sequence[Any] = (),
        storages: Any = (),
    ) -> None:
        self.step = step
        self.parents = parents
        self.inputs = inputs
        """None once a backward pass has freed them."""
        self.outputs = outputs
        self.serial = next_serial()
        self.stopped = False
        self.owner: Callable[[], Any] = _nobody
        """A weak reference to the only tensor that can name this node as a target."""
        self.hook: Callable[[Tracked], Tracked] | None = None
        """Sees, and may replace, the whole gradient that has accumulated here."""
        self.storages = storages
        """Where the inputs and then the outputs lay, for a front end that checks for writes."""

    def output(self, position: int) -> GradNode:
        """A new node for one of several outputs."""
        return GradNode(position, (self,))

    def cut(self) -> None:
        """Become a leaf."""
        self.step, self.parents, self.inputs, self.outputs, self.storages = None, (), (), (), ()


@intrinsic
class Leaf(GradNode):
    """A leaf that the program asked for, rather than one that is left where the tape was cut."""

    __slots__ = ()


@intrinsic
class BatchedNode(GradNode):
    """Of a batched value. Its twin `whole`, on the outer tape, is that of all slices together."""

    __slots__ = ("_hook", "level", "whole", "wholes")

    whole: GradNode
    wholes: Sequence[GradNode]
    """Of an op's own node: the twin for each output."""
    level: Callable[[], Any]
    """A weak reference."""

    def paired(self, level: Any, wholes: Sequence[GradNode]) -> list[GradNode]:
        """`output_nodes`, once the twins are known."""
        self.level, self.wholes = ref(level), wholes
        self.whole = wholes[0] if len(wholes) == 1 else STOPPED
        return output_nodes(self)

    def output(self, position: int) -> GradNode:
        node = BatchedNode(position, (self,))
        node.level, node.whole = self.level, self.wholes[position]
        return node

    @property
    def hook(self) -> Any:
        return self._hook

    @hook.setter
    def hook(self, hook: Any) -> None:
        self._hook = hook
        if hook is not None and not self.whole.stopped:
            self.whole.hook = self.level().mapped_hook(hook)

    def cut(self) -> None:
        super().cut()
        if self.stopped and not self.whole.stopped:
            self.whole.stopped = True
            self.whole.cut()


@opaque
@intrinsic
class ForwardOnly:
    """A step that was taken without grad mode: tangents pass it, and gradients do not."""

    who = "NoGrad"

    def __init__(self, step: Call | Rule, parents: int) -> None:
        self.step, self.parents = step, parents

    def __call__(self, seeds: object) -> list[Tracked | None]:
        return [None] * self.parents


NodeT = TypeVar("NodeT", bound=GradNode)

STOPPED = GradNode()
STOPPED.stopped = True

PACKING: list[Any] = []
"""The `saved_hooks` of all threads, which is quicker to test than one thread's context."""


@lru_cache(maxsize=4096)
def stand_ins(call: Call) -> tuple[Value | None, ...]:
    """For each operand that is an array of floats, a value that has only its type."""
    types: Any = [x if x and x.dtype.is_float and not x.weak else None for x in call.operands]
    return tuple([type and Value(None, (), type, PLACEMENT.device, None) for type in types])


def without_floats(call: Call, inputs: Sequence[Any]) -> Sequence[Any]:
    """What a linear call saves. Its gradient reads no array of floats, so those can be freed."""
    blanks = stand_ins(call)
    if None not in blanks:
        return blanks
    return [blanks[position] or value for position, value in enumerate(inputs)]


def taped(
    call: Call, parents: Sequence[GradNode], inputs: Any, outputs: Any, storages: Any = ()
) -> list[GradNode]:
    """A node for each output of `call`."""
    if TRANSFORMS:
        # A linear call keeps no value of its operands, and its gradient does not depend on them.
        pairs = zip(parents, inputs, strict=True)
        parents = [
            STOPPED if type(p) is BatchedNode and type(x) is not Batched else p for p, x in pairs
        ]
        if level := innermost(inputs):
            return level.taped(call, parents, inputs, outputs, storages)  # type: ignore[no-any-return]
        if CONTEXT.duals and not CONTEXT.grad_enabled:
            return output_nodes(step_node(GradNode, call, parents, inputs, outputs))
    saved = inputs
    if call.is_linear:
        saved, outputs = without_floats(call, inputs), [*map(type_only, outputs)]
    step = GradNode(call, parents, saved, outputs, storages)
    is_usual = not call.returns_tuple and outputs[0].type.dtype.is_float
    nodes = [step] if is_usual else output_nodes(step)
    if CAPTURES and (recorder := capturing()):
        recorder.taped(call, parents, inputs, nodes)
    if PACKING and CONTEXT.saved_hooks:
        CONTEXT.saved_hooks[-1]._pack_node(step, call)
    return nodes


@intrinsic
def rule_nodes(
    rule: Rule, parents: Sequence[GradNode], inputs: Any, outputs: Any
) -> list[GradNode]:
    """A node for each output of a gradient in Python. A level that batches any must batch all."""
    if TRANSFORMS and (level := innermost(outputs)):
        return level.rule_nodes(rule, parents, inputs, outputs)  # type: ignore[no-any-return]
    return output_nodes(step_node(GradNode, rule, parents, inputs, outputs))


def step_node(
    kind: type[NodeT],
    step: Call | Rule,
    parents: Sequence[GradNode],
    inputs: Any,
    outputs: Any,
    storages: Any = (),
) -> NodeT:
    """The node of a call or a rule, which saves what its derivatives read."""
    if not isinstance(step, Call):
        inputs = ()
    elif step.is_linear:
        inputs, outputs = without_floats(step, inputs), [*map(type_only, outputs)]
    if CONTEXT.grad_enabled or not CONTEXT.duals:
        return kind(step, parents, inputs, outputs, storages)
    refuse_capture("it takes a forward-mode derivative without grad mode")
    node = kind(ForwardOnly(step, len(parents)), parents, inputs, outputs)
    CONTEXT.duals[0].forward_only.append(node)
    return node


@intrinsic
def output_nodes(step: GradNode) -> list[GradNode]:
    """A node for each output of `step`: the step itself if it has only one."""
    if len(step.outputs) == 1:
        return [step if step.outputs[0].type.dtype.is_float else STOPPED]
    return [
        step.output(position) if value is not None and value.type.dtype.is_float else STOPPED
        for position, value in enumerate(step.outputs)
    ]


@intrinsic
def ancestry(roots: Iterable[GradNode], oldest: int = 0) -> list[GradNode]:
    """`roots` and their ancestors that are not stopped, back to serial `oldest`, in order."""
    seen = set(roots)
    found = list(seen)
    for node in found:
        for parent in node.parents:
            if parent not in seen and not parent.stopped and parent.serial >= oldest:
                seen.add(parent)
                found.append(parent)
    found.sort(key=attrgetter("serial"))
    return found


@intrinsic
def prune(roots: Iterable[GradNode]) -> int:
    """Cut the part of the tape that leads to no living tensor: no gradient can be asked of it.

    This keeps `total += loss` from growing without end. Returns how many nodes remain.
    """
    useful: set[GradNode] = set()
    for node in ancestry(roots):
        owner = node.owner()
        if not useful.isdisjoint(node.parents):
            useful.add(node)
            continue
        if node.inputs is None:
            node.parents = ()
        else:
            node.cut()
        if owner is not None and owner._grad_fn is node:
            useful.add(node)
    return len(useful)
