"""Run a stage whose outputs may be differentiated later."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import repeat
from typing import Any

from jitloom._capture.replay.direct import MAX_BINDINGS, SegmentRunner
from jitloom._capture.replay.scripts import OpByOp, flowing_operands
from jitloom._capture.replay.tape import Activity
from jitloom._engine.bounded import BoundedCache
from jitloom._engine.ir.call import Call, call_for
from jitloom._engine.ir.composite import Composite
from jitloom._engine.ops.shapes import identity
from jitloom._engine.runtime.flush import flush
from jitloom._engine.runtime.value import Value, is_virtual, number
from jitloom._engine.tensor.records import STOPPED, GradNode, taped


@dataclass(slots=True)
class _Trials:
    left: int | None
    """How many more calls run op by op to see whether a backward pass comes. None is all."""


class _Sensor(Composite[..., Any]):
    """The same as `op`, but it makes the trials endless once a backward pass crosses it."""

    def __init__(self, op: Composite[..., Any], trials: _Trials) -> None:
        super().__init__(op.function, tuple(op.sizes), op.name)
        self._trials = trials

    def derivative(self, wanted: tuple[bool, ...], seeded: tuple[bool, ...]) -> Composite[..., Any]:
        self._trials.left = None
        return super().derivative(wanted, seeded)


class AutogradRunner:
    """Op by op, a backward pass shares its flush and its activations with the forward pass. As
    long as no backward pass comes, the stage runs at once instead, and leaves a record from which
    a gradient would compute it again.
    """

    def __init__(
        self, direct: SegmentRunner, tape: Activity, trials: int | None, is_read: bool
    ) -> None:
        self.direct, self.tape, self.is_read = direct, tape, is_read
        self.stage = stage = direct.stage
        made = {array for step in stage.steps for array in step.outputs}
        flowing = {edge.array for step in stage.steps for edge in flowing_operands(step, tape)}
        # One record for the stage would hide an inner target or a stop, and repeat collectives.
        may_stop = any(each.may_be_stopped for each in stage.outputs)
        needs_every_op = stage.collectives or may_stop or flowing & made & tape.visible
        self._trials = _Trials(None if needs_every_op else trials)
        self._identity = _Sensor(identity, self._trials)
        self._whole = _Sensor(stage.op, self._trials)
        self._calls: BoundedCache[tuple[int, ...], Call] = BoundedCache(MAX_BINDINGS)
        self._scripts: BoundedCache[tuple[int, ...], OpByOp] = BoundedCache(MAX_BINDINGS)
        self._leaves = [
            None if array in tape.results else stage.leaves.get(array, GradNode)
            for array in stage.outputs
        ]
        """For each output that starts a history of its own, the kind of its record."""

    def run(
        self,
        histories: list[GradNode],
        values: list[Value],
        numbers: list[Any],
        sizes: tuple[int, ...],
    ) -> list[Any]:
        """The outputs' values, and then their records."""
        if self._trials.left != 0:
            return self._op_by_op(histories, values, numbers, sizes)
        outputs = self.direct.run(values, numbers, sizes, [])
        if numbers:
            values += map(number, numbers, repeat(self.direct.device))
            histories += [STOPPED] * len(numbers)
        call = self._calls.get(sizes) or self._whole_call(sizes)
        if len(outputs) == 1:
            return [outputs[0], GradNode(call, histories, values, outputs)]
        found: list[Any] = outputs.copy()
        for position, leaf in enumerate(self._leaves):
            # Each output has a step of its own, so that freeing one leaves the others whole.
            step = leaf() if leaf else GradNode(call, histories, values, outputs)
            found.append(step if leaf else GradNode(position, (step,)))
        return found

    def _whole_call(self, sizes: tuple[int, ...]) -> Call:
        types = tuple(self.stage.input_types(sizes))
        return self._calls.put(sizes, call_for(self._whole, types, (("sizes", sizes),)))

    def _op_by_op(
        self,
        histories: list[GradNode],
        values: list[Value],
        numbers: list[Any],
        sizes: tuple[int, ...],
    ) -> list[Any]:
        if (script := self._scripts.get(sizes)) is None:
            with self.direct.tracing_at(sizes):
                script = OpByOp(self.stage, self.tape, self.direct.device, sizes)
            self._scripts.put(sizes, script)
        outputs, records = script.run(histories, values, numbers)
        if self.is_read:  # all at once, or each later read would compute the stage again
            flush([value for value in outputs if not is_virtual(value)])
        if self._trials.left is not None:
            self._trials.left -= 1
            for n, leaf in enumerate(self._leaves):
                records[n] = records[n] if leaf else self._sensed(outputs[n], records[n])
        return [*outputs, *records]

    def _sensed(self, value: Value, history: GradNode) -> GradNode:
        return taped(call_for(self._identity, (value.type,), ()), [history], [value], [value])[0]
