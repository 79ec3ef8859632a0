"""Run a user's compiled code on values, and make values of what it wrote."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from jitloom._engine.backends.base import Device
from jitloom._engine.ir.graph import row_major
from jitloom._engine.ir.node import ArrayType
from jitloom._engine.runtime.lock import LOCK
from jitloom._engine.runtime.value import Value, computed
from jitloom._engine.tensor.external import Output, dense
from jitloom._jittor.custom.code import Code, HostRunner
from jitloom._jittor.custom.cuda import gpu_runner
from jitloom._jittor.custom.frame import Array
from jitloom._jittor.custom.op_class import OpClass


def _arrays(values: Sequence[Value], device: Device) -> list[Array]:
    return [Array(v.memory, v.type.shape, v.type.dtype) for v in dense(values, device)]


def _value(array: Array, device: Device) -> Value:
    type = ArrayType(array.shape, array.dtype)
    return computed(array.memory, type, row_major(type), device)


def run_code(
    code: Code,
    inputs: Sequence[Value],
    outputs: Sequence[Output],
    data: Mapping[str, float],
    *,
    on_gpu: bool,
) -> list[Value]:
    runner = gpu_runner() if on_gpu else HostRunner()
    with LOCK:
        device = runner.device
        arrays = _arrays([*inputs, *(each.start for each in outputs if each.start)], device)
        operands, starts = arrays[: len(inputs)], iter(arrays[len(inputs) :])
        results = []
        for each in outputs:
            start = next(starts) if each.start else None
            results.append(runner.allocate(each.shape, each.dtype, start))
            for position in each.overwrites:
                operands[position] = results[-1]
        shapes = runner.run(code, operands, results, data)
    return [_value(a._replace(shape=s), device) for a, s in zip(results, shapes, strict=True)]


def run_op(op: OpClass, inputs: Sequence[Value], arguments: Mapping[str, Any]) -> list[Value]:
    device = HostRunner().device
    with LOCK:
        return [_value(array, device) for array in op(_arrays(inputs, device), arguments)]
