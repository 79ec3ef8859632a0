"""Run a user's compiled code on values, and make values of what it wrote.

Jittor lets C++ write to its inputs, but here other Vars and pending work may share a value. So an
input is either `const` to the compiler, or a private copy that is compared with it afterwards.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from jitloom._engine.errors import CompileError
from jitloom._engine.ir.graph import row_major
from jitloom._engine.ir.node import ArrayType
from jitloom._engine.runtime.value import LOCK, Value, computed
from jitloom._engine.tensor.function import dense
from jitloom._jittor.custom.code import Code, HostRunner, const_inputs, signature_of
from jitloom._jittor.custom.cuda import GpuRunner, gpu_runner
from jitloom._jittor.custom.frame import Array, OutputType
from jitloom._jittor.custom.op_class import OpClass

Operand: TypeAlias = tuple[Hashable, Value]
"""A value and its owner. The code sees one array for all the operands of one owner."""


class Results(NamedTuple):
    outputs: list[Value]
    written: dict[Hashable, Value]
    """The new value of each input that the code changed, by its owner."""


class _Arrays:
    """The memory of one call."""

    def __init__(self, runner: HostRunner | GpuRunner, operands: Sequence[Operand]) -> None:
        self.runner, values = runner, dict(operands)
        self.originals = {
            owner: Array(value.memory, value.type.shape, value.type.dtype)
            for owner, value in zip(values, dense([*values.values()], runner.device), strict=True)
        }
        self.copies: dict[Hashable, Array] = {}

    def writable(self, owner: Hashable) -> Array:
        if owner not in self.copies:
            original = self.originals[owner]
            self.copies[owner] = self.runner.allocate(original.shape, original.dtype, original)
        return self.copies[owner]

    def results(self, outputs: Sequence[Array]) -> Results:
        written = {
            owner: self._value(copy)
            for owner, copy in self.copies.items()
            if not any(copy.memory is each.memory for each in outputs)
            and self.runner.differs(copy, self.originals[owner])
        }
        return Results([self._value(each) for each in outputs], written)

    def _value(self, array: Array) -> Value:
        type = ArrayType(array.shape, array.dtype)
        return computed(array.memory, type, row_major(type), self.runner.device)


def run_code(
    code: Code,
    inputs: Sequence[Operand],
    new_outputs: Sequence[OutputType],
    given_outputs: Sequence[Operand],
    data: Mapping[str, float],
    on_gpu: bool,
) -> Results:
    """New outputs start as zeros, and given ones with their elements."""
    runner = gpu_runner() if on_gpu else HostRunner()
    with LOCK:
        arrays = _Arrays(runner, [*inputs, *given_outputs])
        outputs = [runner.allocate(*each) for each in new_outputs]
        outputs += [arrays.writable(owner) for owner, _ in given_outputs]
        originals = [arrays.originals[owner] for owner, _ in inputs]
        const = const_inputs(code, signature_of(originals, outputs))
        for number, (owner, _) in enumerate(inputs):
            if f"in{number}" not in const:
                arrays.writable(owner)
        operands = [arrays.copies.get(owner) or arrays.originals[owner] for owner, _ in inputs]
        try:
            shapes = runner.run(replace(code, const=frozenset(const)), operands, outputs, data)
        except CompileError:
            if not const:
                raise
            const.clear()  # it may write to one of them
        else:
            return arrays.results(
                [a._replace(shape=shape) for a, shape in zip(outputs, shapes, strict=True)]
            )
        return run_code(code, inputs, new_outputs, given_outputs, data, on_gpu)


def run_op(op: OpClass, inputs: Sequence[Operand], arguments: Mapping[str, Any]) -> Results:
    """An op class reaches its inputs only through `Var*`, so none of them can be `const`."""
    with LOCK:
        arrays = _Arrays(HostRunner(), inputs)
        return arrays.results(op([arrays.writable(owner) for owner, _ in inputs], arguments))
