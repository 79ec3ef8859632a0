"""What a program's variables are called in the source of its replay."""

from __future__ import annotations

from jitloom._capture.program.instructions import Array, Edge, Variable
from jitloom._capture.program.numbers import Number
from jitloom._capture.replay import support
from jitloom._capture.replay.source import ReplaySource
from jitloom._capture.replay.tape import Activity
from jitloom._engine.tensor.records import STOPPED


class Names:
    """What a program's variables are called in the source of its replay."""

    def __init__(self, source: ReplaySource, activity: Activity) -> None:
        self._source, self._activity = source, activity

    def value(self, operand: object) -> str:
        """Of a variable, an edge or a constant."""
        if type(operand) is Edge:
            operand = operand.array
        if type(operand) is Number:
            return operand.name
        if type(operand) is Array:
            is_constant = operand.constant is not None
            return self._source.constant(operand.constant) if is_constant else operand.name
        return self._source.constant(operand)

    def has_grad_fn(self, variable: Variable) -> bool:
        return type(variable) is Array and variable in self._activity.arrays

    def grad_fn(self, edge: Edge) -> str:
        if not edge.requires_grad:
            return self._source.constant(STOPPED)
        if self.has_grad_fn(edge.array):
            return edge.array.grad_fn_name
        is_freed = edge.array in self._activity.freed
        return self._source.call(support.freed if is_freed else type(edge.grad_fn))

    def tracked(self, edge: Edge) -> str:
        return f"({self.value(edge)}, {self.grad_fn(edge)})"

    def targets(self, arrays: list[Array]) -> list[str]:
        """For a call that gives the values of `arrays`, and then their autograd nodes."""
        grad_fns = [each.grad_fn_name if self.has_grad_fn(each) else "_" for each in arrays]
        return [each.name for each in arrays] + grad_fns
