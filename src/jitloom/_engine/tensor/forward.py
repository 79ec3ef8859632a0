"""Forward mode: tangents are pushed along the tape, oldest node first.

A call gives its tangents by one more call, which reads what the tape has saved. So `detach`, views
and writes act on tangents exactly as on gradients.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jitloom._engine.errors import GradientError
from jitloom._engine.ir.call import Call, call_for
from jitloom._engine.ir.capture import capturing, refuse_capture
from jitloom._engine.ir.node import topological
from jitloom._engine.ir.transforms import tangent_op
from jitloom._engine.purity import intrinsic, opaque
from jitloom._engine.runtime.batched import TRANSFORMS
from jitloom._engine.runtime.value import next_serial
from jitloom._engine.tensor.backward import TapePass, freed_error, ones_for, propagate
from jitloom._engine.tensor.base import TensorBase
from jitloom._engine.tensor.context import CONTEXT
from jitloom._engine.tensor.flushing import LIVE_TENSORS
from jitloom._engine.tensor.tape import ForwardOnly, GradNode, Tracked, ancestry
from jitloom._engine.tensor.vmap import read_slices


@opaque
@intrinsic
class Tangents:
    """The tangents of some nodes, and of those that follow from them as they are asked for."""

    def __init__(self, seeds: Iterable[tuple[GradNode, Tracked]] = ()) -> None:
        self._known: dict[GradNode, Any] = dict(seeds)
        """A tangent or None; or a list of those, for an op with several outputs."""
        self._oldest = min([node.serial for node in self._known], default=next_serial())

    def seed(self, node: GradNode, tangent: Tracked | None) -> None:
        self._known[node] = tangent

    def of(self, nodes: Sequence[GradNode], *, differentiable: bool) -> list[Tracked | None]:
        known, recorder = self._known, capturing()
        if recorder and not recorder.phis.keys().isdisjoint(ancestry(nodes, self._oldest)):
            refuse_capture("it takes a forward-mode derivative through a branch or a loop")
        call_back = recorder.call_back if recorder else operator.call
        tape = TapePass(set(), differentiable, call_back)
        order = sorted(topological(nodes, self._unvisited), key=operator.attrgetter("serial"))
        enabled = CONTEXT.grad_enabled
        try:
            CONTEXT.grad_enabled = enabled and differentiable  # for the Python that runs on the way
            for node in order:
                if node not in known:
                    given = [known.get(parent) for parent in self._unvisited(node)]
                    known[node] = _cross(tape, node, given) if any(given) else None
        finally:
            CONTEXT.grad_enabled = enabled
        LIVE_TENSORS.postpone()
        return [known[node] for node in nodes]

    def _unvisited(self, node: GradNode) -> Sequence[GradNode]:
        is_done = node.stopped or node.serial < self._oldest or node in self._known
        return () if is_done else node.parents


def _cross(tape: TapePass, node: GradNode, given: list[Any]) -> Any:
    if node.inputs is None:
        raise freed_error()
    step: Any = node.step.step if type(node.step) is ForwardOnly else node.step
    if isinstance(step, int):
        return given[0][step]
    if isinstance(step, Call):
        op = tangent_op(step.op, tuple(map(bool, given)))
        types = (*step.operands, *step.outputs, *[each[0].type for each in given if each])
        found = tape.derive(node, call_for(op, types, step.attributes), given)
    else:
        found = (
            tape.call_back(step.tangents, given) if hasattr(step, "tangents") else NotImplemented
        )
        found = _transposed(tape, node, step, given) if found is NotImplemented else found
    return found[0] if len(found) == 1 else list(found)


def _transposed(tape: TapePass, node: GradNode, rule: Any, given: list[Any]) -> list[Any]:
    """A gradient in Python is linear in its seeds, so its own gradient gives the tangents."""
    probes = [
        TensorBase._of(ones_for(x)[0], GradNode()) if x and x.type.dtype.is_float else None
        for x in node.outputs
    ]
    wanted, enabled = {x._grad_fn: None for x in probes if x is not None}, CONTEXT.grad_enabled
    try:
        CONTEXT.grad_enabled = True
        grads = tape.call_back(rule, [x and x._tracked() for x in probes])
        CONTEXT.grad_enabled = enabled
        seeds = []
        for grad, tangent in zip(grads, given, strict=True):
            if grad and tangent and _leads_to(grad[1], wanted):
                seeds.append((grad[1], tangent))
            elif grad and tangent and read_slices(grad[0]).any():
                raise GradientError(
                    f"Forward mode cannot pass {getattr(rule, 'who', 'a gradient in Python')}, "
                    "which is not written in differentiable operations.",
                    hint="Use reverse mode, or define jvp on an autograd.Function.",
                )
        found, _ = propagate(seeds, wanted, differentiable=tape.differentiable)
    finally:
        CONTEXT.grad_enabled = enabled
    return [x and found.get(x._grad_fn) for x in probes]


def _leads_to(node: GradNode, targets: dict[GradNode, None]) -> bool:
    oldest = min(each.serial for each in targets)
    return not node.stopped and not targets.keys().isdisjoint(ancestry([node], oldest))


@opaque
@intrinsic
class DualLevel(Tangents):
    """While it is entered, what depends on its seeds is taped even without grad mode."""

    def __init__(self) -> None:
        TRANSFORMS.append(None)
        super().__init__()
        self.start = self._oldest
        self.forward_only: list[GradNode] = []
        """The nodes that exist for tangents alone."""
        self._carries: dict[GradNode, bool] = {}

    def __del__(self, release: Callable[[], None] = TRANSFORMS.pop) -> None:
        release()

    def __enter__(self) -> DualLevel:
        CONTEXT.duals = (*CONTEXT.duals, self)
        return self

    def __exit__(self, *error: object) -> None:
        CONTEXT.duals = tuple([level for level in CONTEXT.duals if level is not self])

    def seed(self, node: GradNode, tangent: Tracked | None) -> None:
        super().seed(node, tangent)
        self._carries[node] = tangent is not None

    def carry(self, tensors: Sequence[Any]) -> None:
        """Say that these will have tangents, which are given later to other `Tangents`."""
        for x in tensors:
            for part in x._parts or (x,):
                self._carries[part._grad_node()] = True

    def carries(self, root: GradNode) -> bool:
        """Whether a tangent reaches it."""
        known = self._carries

        def parents(node: GradNode) -> Sequence[GradNode]:
            return () if node.stopped or node.serial < self.start or node in known else node.parents

        for node in topological([root], parents):
            if node not in known:
                known[node] = any(known[parent] for parent in parents(node))
        return known[root]


@intrinsic
def reaching_back(
    nodes: Sequence[GradNode], start: int, *, or_to: type | None = None
) -> list[bool]:
    """For each, whether a derivative leads from it to a node from before `start`, or of a class.

    Those that do not were taped for one transform alone, and can be detached.
    """
    reaches: dict[GradNode, bool] = {}
    for node in ancestry(nodes, start):
        if node.stopped or (type(node.step) is ForwardOnly and not CONTEXT.duals):
            reaches[node] = False
        else:
            reaches[node] = (node.serial < start or type(node) is or_to) or any(
                reaches.get(parent, not parent.stopped) for parent in node.parents
            )
    return [reaches[node] for node in nodes]
