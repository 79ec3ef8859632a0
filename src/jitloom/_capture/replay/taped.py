"""Run a segment whose outputs may be differentiated later."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import repeat
from typing import Any

from jitloom._capture.replay.direct import MAX_BINDINGS, SegmentRunner
from jitloom._capture.replay.scripts import OpByOp, active_operands
from jitloom._capture.replay.tape import Activity
from jitloom._engine.bounded import BoundedCache
from jitloom._engine.ir.call import Call, call_for
from jitloom._engine.ir.composite import Composite
from jitloom._engine.ops.shapes import identity
from jitloom._engine.runtime.flush import flush
from jitloom._engine.runtime.value import Value, is_virtual, number
from jitloom._engine.tensor.records import STOPPED, GradNode, taped


@dataclass(slots=True)
class _ProbeCalls:
    left: int | None
    """How many more calls run op by op to see whether a backward pass comes. None is all."""


class _BackwardProbe(Composite[..., Any]):
    """The same as `op`, but it switches to op by op for good once a backward pass crosses it."""

    def __init__(self, op: Composite[..., Any], probes: _ProbeCalls) -> None:
        super().__init__(op.function, tuple(op.sizes), op.name)
        self._probes = probes

    def derivative(self, wanted: tuple[bool, ...], seeded: tuple[bool, ...]) -> Composite[..., Any]:
        self._probes.left = None
        return super().derivative(wanted, seeded)


class AutogradRunner:
    """Runs a segment whose outputs may be differentiated later.

    Op by op, a backward pass shares its flush and its activations with the forward pass. As long
    as no backward pass comes, the segment runs as one plan instead, and leaves one autograd node
    whose gradient would recompute it.
    """

    def __init__(
        self, runner: SegmentRunner, activity: Activity, probes: int | None, is_read: bool
    ) -> None:
        self.runner, self.activity, self.is_read = runner, activity, is_read
        self.segment = segment = runner.segment
        made = {array for op in segment.ops for array in op.outputs}
        active = {edge.array for op in segment.ops for edge in active_operands(op, activity)}
        # One node for the segment would hide an inner target or a stop, and repeat collectives.
        may_stop = any(each.may_be_stopped for each in segment.outputs)
        needs_every_op = segment.collectives or may_stop or active & made & activity.visible
        self._probes = _ProbeCalls(None if needs_every_op else probes)
        self._identity = _BackwardProbe(identity, self._probes)
        self._whole = _BackwardProbe(segment.composite, self._probes)
        self._calls: BoundedCache[tuple[int, ...], Call] = BoundedCache(MAX_BINDINGS)
        self._recorders: BoundedCache[tuple[int, ...], OpByOp] = BoundedCache(MAX_BINDINGS)
        self._leaves = [
            None if array in activity.results else segment.leaves.get(array, GradNode)
            for array in segment.outputs
        ]
        """For each output that is a leaf, the class of its autograd node."""

    def run(
        self,
        nodes: list[GradNode],
        values: list[Value],
        numbers: list[Any],
        sizes: tuple[int, ...],
    ) -> list[Any]:
        """The outputs' values, and then their autograd nodes."""
        if self._probes.left != 0:
            return self._op_by_op(nodes, values, numbers, sizes)
        outputs = self.runner.run(values, numbers, sizes, [])
        if numbers:
            values += map(number, numbers, repeat(self.runner.device))
            nodes += [STOPPED] * len(numbers)
        call = self._calls.get(sizes) or self._whole_call(sizes)
        if len(outputs) == 1:
            return [outputs[0], GradNode(call, nodes, values, outputs)]
        found: list[Any] = outputs.copy()
        for position, leaf in enumerate(self._leaves):
            # Each output has a node of its own, so that freeing one leaves the others whole.
            node = leaf() if leaf else GradNode(call, nodes, values, outputs)
            found.append(node if leaf else GradNode(position, (node,)))
        return found

    def _whole_call(self, sizes: tuple[int, ...]) -> Call:
        types = tuple(self.segment.input_types(sizes))
        return self._calls.put(sizes, call_for(self._whole, types, (("sizes", sizes),)))

    def _op_by_op(
        self,
        nodes: list[GradNode],
        values: list[Value],
        numbers: list[Any],
        sizes: tuple[int, ...],
    ) -> list[Any]:
        if (recorder := self._recorders.get(sizes)) is None:
            with self.runner.tracing_at(sizes):
                recorder = OpByOp(self.segment, self.activity, self.runner.device, sizes)
            self._recorders.put(sizes, recorder)
        outputs, grad_fns = recorder.run(nodes, values, numbers)
        if self.is_read:  # all at once, or each later read would compute the segment again
            flush([value for value in outputs if not is_virtual(value)])
        if self._probes.left is not None:
            self._probes.left -= 1
            for n, leaf in enumerate(self._leaves):
                grad_fns[n] = grad_fns[n] if leaf else self._probed(outputs[n], grad_fns[n])
        return [*outputs, *grad_fns]

    def _probed(self, value: Value, grad_fn: GradNode) -> GradNode:
        return taped(call_for(self._identity, (value.type,), ()), [grad_fn], [value], [value])[0]
