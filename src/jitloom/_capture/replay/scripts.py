"""Record a segment op by op, which makes the very activity that lazy execution would."""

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


class _TapeOp(NamedTuple):
    """Operands and parents are slots in one list of values, to which each op appends."""

    call: Call
    site: Site | None
    operands: list[int]
    parents: list[int | None] | None
    """None if the outputs are not taped."""
    leaf: type[GradNode] | None
    may_be_stopped: bool = False


def active_operands(op: Op, activity: Activity) -> list[Edge]:
    if activity.results.isdisjoint(op.outputs):
        return []
    edges = [each for each in op.operands if type(each) is Edge]
    return [edge for edge in edges if edge.requires_grad and edge.array in activity.arrays]


class OpByOp:
    """Records a segment at certain sizes, and so makes the tape that lazy execution would.

    Its slots hold the inputs, the constants, and each op's outputs.
    """

    def __init__(
        self, segment: Segment, activity: Activity, device: Device, sizes: tuple[int, ...]
    ) -> None:
        self._segment, self._activity, self._device = segment, activity, device
        self._size_of = segment.size_of(sizes)
        self._slots: dict[Any, int] = {each: n for n, each in enumerate(segment.inputs)}
        """By variable or, for a constant, by its op and its position among the operands."""
        self._constants: list[Value | None] = []
        for op in segment.ops:
            for position, operand in enumerate(op.operands):
                if type(operand) not in (Edge, Number):
                    self._slots[op, position] = len(self._slots)
                    self._constants.append(self._constant(operand))
        self._tape_ops = []
        count = len(self._slots)
        for op in segment.ops:
            self._tape_ops.append(self._tape_op(op))
            self._slots |= {array: slot for slot, array in enumerate(op.outputs, count)}
            count += len(op.outputs)
        self._outputs = [self._slots[array] for array in segment.outputs]

    def _constant(self, operand: Any) -> Value | None:
        if type(operand) is Unread:
            return zeros(with_sizes(operand.type, self._size_of), self._device)
        return None if operand is None else number(operand, self._device)

    def _slot(self, op: Op, position: int) -> int:
        operand = op.operands[position]
        if type(operand) is Edge:
            return self._slots[operand.array]
        return self._slots[operand if type(operand) is Number else (op, position)]

    def _tape_op(self, op: Op) -> _TapeOp:
        call, active = verified_call(op, self._size_of), active_operands(op, self._activity)
        slots = [self._slot(op, position) for position in range(len(op.operands))]
        if not active and self._activity.arrays.isdisjoint(op.outputs):
            return _TapeOp(call, op.site, slots, None, None)
        if not active and len(op.outputs) == 1:
            leaf = self._segment.leaves.get(op.outputs[0], GradNode)
            return _TapeOp(call, op.site, slots, None, leaf)
        pairs = zip(slots, op.operands, strict=True)
        parents = [slot if type(x) is Edge and x in active else None for slot, x in pairs]
        return _TapeOp(call, op.site, slots, parents, None, op.may_be_stopped)

    def run(
        self, nodes: list[GradNode], values: list[Any], numbers: list[Any]
    ) -> tuple[list[Value], list[GradNode]]:
        """The outputs. It empties `values`, so that a flush finds no holder of the rest."""
        device = self._device
        values += [*[number(each, device) for each in numbers], *self._constants]
        nodes += [STOPPED] * (len(values) - len(nodes))
        for call, site, operands, parents, leaf, may_be_stopped in self._tape_ops:
            inputs = [values[n] for n in operands]
            values += (made := record(call, inputs, device, site))
            if parents is None:
                nodes += [leaf()] if leaf else [STOPPED] * len(made)
            else:
                parent_nodes = [STOPPED if n is None else nodes[n] for n in parents]
                if may_be_stopped and all(each.stopped for each in parent_nodes):
                    nodes += [STOPPED] * len(made)
                else:
                    nodes += taped(call, parent_nodes, inputs, made)
        outputs = [values[n] for n in self._outputs]
        values.clear()
        return outputs, [nodes[n] for n in self._outputs]
