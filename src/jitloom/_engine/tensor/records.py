"""Gradient records: how each differentiable result came about."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any, TypeAlias

from jitloom._engine.ir.call import Call
from jitloom._engine.ir.capture import CAPTURES, capturing
from jitloom._engine.purity import intrinsic, opaque
from jitloom._engine.runtime.value import Value, next_serial, type_only

Tracked: TypeAlias = "tuple[Value, GradNode]"
Rule: TypeAlias = "Callable[[list[Tracked | None]], Sequence[Tracked | None]]"
"""Python that takes the gradient of each output, and gives the gradient of each parent."""


def _nobody() -> None:
    return None


@opaque
@intrinsic
class GradNode:
    """A leaf has no `step`. For one output of a step with several, `step` is its position."""

    __slots__ = (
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
        """A weak reference to the only handle that can name this record as a target."""
        self.hook: Callable[[Tracked], Tracked] | None = None
        """Sees, and may replace, the whole gradient that has gathered here."""
        self.storages = storages
        """Where the inputs and then the outputs lay, for a front end that checks for writes."""

    def cut(self) -> None:
        """Become a leaf."""
        self.step, self.parents, self.inputs, self.outputs, self.storages = None, (), (), (), ()


@intrinsic
class Leaf(GradNode):
    """A leaf that the program asked for, rather than one that is left where history was cut."""

    __slots__ = ()


STOPPED = GradNode()
STOPPED.stopped = True


def taped(
    call: Call,
    parents: Sequence[GradNode],
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    storages: Any = (),
) -> list[GradNode]:
    """A record for each output of `call`."""
    saved = inputs
    if call.is_linear:
        saved, outputs = [*map(type_only, inputs)], [*map(type_only, outputs)]
    step = GradNode(call, parents, saved, outputs, storages)
    is_usual = not call.returns_tuple and outputs[0].type.dtype.is_float
    records = [step] if is_usual else output_nodes(step)
    if CAPTURES and (recorder := capturing()):
        recorder.taped(call, parents, inputs, records)
    return records


@intrinsic
def output_nodes(step: GradNode) -> list[GradNode]:
    """A record for each output of `step`: the step itself if it has only one."""
    if len(step.outputs) == 1:
        return [step if step.outputs[0].type.dtype.is_float else STOPPED]
    return [
        GradNode(position, (step,)) if value is not None and value.type.dtype.is_float else STOPPED
        for position, value in enumerate(step.outputs)
    ]


@intrinsic
def ancestry(roots: Iterable[GradNode], oldest: int = 0) -> list[GradNode]:
    """`roots` and the unstopped records behind them back to serial `oldest`, oldest first."""
    seen = set(roots)
    found = list(seen)
    for record in found:
        for parent in record.parents:
            if parent not in seen and not parent.stopped and parent.serial >= oldest:
                seen.add(parent)
                found.append(parent)
    found.sort(key=attrgetter("serial"))
    return found


@intrinsic
def prune(roots: Iterable[GradNode]) -> int:
    """Cut the history that leads to no living handle, since no gradient can be asked of it.

    This keeps `total += loss` from growing without end. Returns how many records remain.
    """
    useful: set[GradNode] = set()
    for record in ancestry(roots):
        owner = record.owner()
        if not useful.isdisjoint(record.parents):
            useful.add(record)
            continue
        if record.inputs is None:
            record.parents = ()
        else:
            record.cut()
        if owner is not None and owner._grad_fn is record:
            useful.add(record)
    return len(useful)
