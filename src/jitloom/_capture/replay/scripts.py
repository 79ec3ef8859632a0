"""Record a stage op by op, which makes the very tape that lazy execution would."""

from __future__ import annotations

from typing import Any, NamedTuple

from jitloom._capture.program.instructions import Edge, Op, Unread
from jitloom._capture.program.numbers import Number
from jitloom._capture.program.shapes import with_sizes
from jitloom._capture.replay.stages import Segment, verified_call
from jitloom._capture.replay.support import zeros
from jitloom._capture.replay.tape import Activity
from jitloom._engine.backends.base import Device
from jitloom._engine.ir.call import Call
from jitloom._engine.runtime.sites import Site
from jitloom._engine.runtime.value import Value, number, record
from jitloom._engine.tensor.records import STOPPED, GradNode, taped


class _Line(NamedTuple):
    """Operands and parents are slots in one list of values, which each line adds to."""

    call: Call
    site: Site | None
    operands: list[int]
    parents: list[int | None] | None
    """None if the outputs are not taped."""
    leaf: type[GradNode] | None
    may_be_stopped: bool = False


def flowing_operands(step: Op, tape: Activity) -> list[Edge]:
    if tape.results.isdisjoint(step.outputs):
        return []
    edges = [each for each in step.operands if type(each) is Edge]
    return [edge for edge in edges if edge.flows and edge.array in tape.arrays]


class OpByOp:
    """A stage at certain sizes. Its slots hold the inputs, the constants, and each op's outputs."""

    def __init__(
        self, stage: Segment, tape: Activity, device: Device, sizes: tuple[int, ...]
    ) -> None:
        self._stage, self._tape, self._device = stage, tape, device
        self._size_of = stage.size_of(sizes)
        self._slots: dict[Any, int] = {each: n for n, each in enumerate(stage.inputs)}
        """By variable or, for a constant, by its step and its position among the operands."""
        self._constants: list[Value | None] = []
        for step in stage.steps:
            for position, operand in enumerate(step.operands):
                if type(operand) not in (Edge, Number):
                    self._slots[step, position] = len(self._slots)
                    self._constants.append(self._constant(operand))
        self._lines = []
        count = len(self._slots)
        for step in stage.steps:
            self._lines.append(self._line(step))
            self._slots |= {array: slot for slot, array in enumerate(step.outputs, count)}
            count += len(step.outputs)
        self._outputs = [self._slots[array] for array in stage.outputs]

    def _constant(self, operand: Any) -> Value | None:
        if type(operand) is Unread:
            return zeros(with_sizes(operand.type, self._size_of), self._device)
        return None if operand is None else number(operand, self._device)

    def _slot(self, step: Op, position: int) -> int:
        operand = step.operands[position]
        if type(operand) is Edge:
            return self._slots[operand.array]
        return self._slots[operand if type(operand) is Number else (step, position)]

    def _line(self, step: Op) -> _Line:
        call, flowing = verified_call(step, self._size_of), flowing_operands(step, self._tape)
        slots = [self._slot(step, position) for position in range(len(step.operands))]
        if not flowing and self._tape.arrays.isdisjoint(step.outputs):
            return _Line(call, step.site, slots, None, None)
        if not flowing and len(step.outputs) == 1:
            leaf = self._stage.leaves.get(step.outputs[0], GradNode)
            return _Line(call, step.site, slots, None, leaf)
        pairs = zip(slots, step.operands, strict=True)
        parents = [slot if type(x) is Edge and x in flowing else None for slot, x in pairs]
        return _Line(call, step.site, slots, parents, None, step.may_be_stopped)

    def run(
        self, histories: list[GradNode], values: list[Any], numbers: list[Any]
    ) -> tuple[list[Value], list[GradNode]]:
        """The outputs. It empties `values`, so that a flush finds no holder of the rest."""
        device = self._device
        values += [*[number(each, device) for each in numbers], *self._constants]
        histories += [STOPPED] * (len(values) - len(histories))
        for call, site, operands, parents, leaf, may_be_stopped in self._lines:
            inputs = [values[n] for n in operands]
            values += (made := record(call, inputs, device, site))
            if parents is None:
                histories += [leaf()] if leaf else [STOPPED] * len(made)
            else:
                behind = [STOPPED if n is None else histories[n] for n in parents]
                if may_be_stopped and all(each.stopped for each in behind):
                    histories += [STOPPED] * len(made)
                else:
                    histories += taped(call, behind, inputs, made)
        outputs = [values[n] for n in self._outputs]
        values.clear()
        return outputs, [histories[n] for n in self._outputs]
