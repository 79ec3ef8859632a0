"""Run a user's compiled code on values, and make values of what it wrote.

Jittor lets C++ write to its inputs, but here other Vars and pending work may share a value. So an
input is either `const` to the compiler, or a private copy that is compared with it afterwards.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from jitloom._engine.backends.base import LOCK
from jitloom._engine.errors import CompileError, DeviceError, GradientError
from jitloom._engine.ir.graph import row_major
from jitloom._engine.ir.node import ArrayType
from jitloom._engine.runtime.value import Value, computed
from jitloom._engine.tensor.base import TensorBase
from jitloom._engine.tensor.context import PLACEMENT
from jitloom._engine.tensor.function import dense
from jitloom._engine.tensor.tape import Tracked
from jitloom._jittor.custom.code import Code, HostRunner, const_inputs, signature_of
from jitloom._jittor.custom.cuda import GpuRunner, gpu_runner
from jitloom._jittor.custom.frame import Array, OutputType
from jitloom._jittor.custom.op_class import OpClass
from jitloom._jittor.flags import is_gpu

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
            self.copies[owner] = self.runner.new_array(original.shape, original.dtype, original)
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


@dataclass(frozen=True)
class Sources:
    """The text for each device: "cpu" and "cuda"."""

    bodies: dict[str, str]
    headers: dict[str, str]
    options: tuple[str, ...]
    data: dict[str, float]
    label: str = "src"

    def run(
        self,
        inputs: Sequence[Operand],
        new_outputs: Sequence[OutputType],
        given_outputs: Sequence[Operand] = (),
        aliases: Mapping[str, str] | None = None,
    ) -> Results:
        """New outputs start as zeros, and given ones with their elements."""
        kind = "cuda" if is_gpu(PLACEMENT.device) and self.bodies["cuda"] else "cpu"
        if not self.bodies[kind]:
            raise DeviceError(
                f"code has only cuda_{self.label}, but the device is {PLACEMENT.device.name}.",
                hint=f"Set flags.use_cuda = 1 on a machine with a GPU, or give cpu_{self.label}.",
            )
        texts = self.bodies[kind], f"{kind}_{self.label}", self.headers[kind], f"{kind}_header"
        code = Code(*texts, self.options, tuple((aliases or {}).items()))
        with LOCK:
            runner = gpu_runner() if kind == "cuda" else HostRunner()
            arrays = _Arrays(runner, [*inputs, *given_outputs])
            outputs = [runner.new_array(*each) for each in new_outputs]
            outputs += [arrays.writable(owner) for owner, _ in given_outputs]
            originals = [arrays.originals[owner] for owner, _ in inputs]
            const = const_inputs(code, signature_of(originals, outputs))
            for number, (owner, _) in enumerate(inputs):
                if f"in{number}" not in const:
                    arrays.writable(owner)
            operands = [arrays.copies.get(owner) or arrays.originals[owner] for owner, _ in inputs]
            code = replace(code, const=frozenset(const))
            try:
                outputs = runner.run(code, operands, outputs, self.data)
            except CompileError:
                if not const:
                    raise
                const.clear()  # it may write to one of them
            else:
                return arrays.results(outputs)
            return self.run(inputs, new_outputs, given_outputs, aliases)

    def gradient(
        self, position: int, inputs: list[Value], outputs: list[Value], number: int, seed: Value
    ) -> Value:
        aliases = {f"pout{n}": f"in{len(inputs) + 1 + n}" for n in range(len(outputs))}
        aliases |= {"dout": f"in{len(inputs)}", "pout": aliases[f"pout{number}"]}
        wanted, operands = inputs[position].type, list(enumerate([*inputs, seed, *outputs]))
        results = self.run(operands, [(wanted.shape, wanted.dtype)], (), aliases)
        if results.written.keys() - {len(inputs)}:  # `dout` may serve as scratch memory
            raise GradientError(
                f"code's {self.label} wrote to an input or an output of the forward pass.",
                hint="A gradient source may write only to `out` and `dout`.",
            )
        return results.outputs[0]


def run_code(
    sources: Sources,
    inputs: Sequence[TensorBase],
    new_outputs: Sequence[OutputType],
    given_outputs: Sequence[TensorBase],
) -> tuple[list[Tracked], list[Value]]:
    """The inputs as they are afterwards, and the outputs."""
    with LOCK:
        results = sources.run(_operands(inputs), new_outputs, _operands(given_outputs))
        return _after_writes(inputs, results), results.outputs


def run_op(
    op: OpClass, inputs: Sequence[TensorBase], arguments: Mapping[str, Any]
) -> tuple[list[Tracked], list[Value]]:
    """An op class reaches its inputs only through `Var*`, so none of them can be `const`."""
    with LOCK:
        arrays = _Arrays(HostRunner(), _operands(inputs))
        results = arrays.results(op([arrays.writable(id(each)) for each in inputs], arguments))
        return _after_writes(inputs, results), results.outputs


def _operands(given: Sequence[TensorBase]) -> list[Operand]:
    return [(id(each), each._storage.value) for each in given]


def _after_writes(inputs: Sequence[TensorBase], results: Results) -> list[Tracked]:
    """Give each input what the code wrote to it. As in Jittor, autograd does not notice."""
    for each in inputs:
        if id(each) in results.written:
            each._rebind(results.written.pop(id(each)), each._grad_fn)
    return [each._tracked() for each in inputs]
