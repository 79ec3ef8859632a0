"""Launches of the scans and sorts in row_ops.cuh."""

from __future__ import annotations

from jitloom._engine.backends.cuda.steps import KernelStep, prelude
from jitloom._engine.backends.kernel_cache import NAME, KernelSource
from jitloom._engine.compiler.codegen.simt import combiner
from jitloom._engine.compiler.codegen.writer import short_name
from jitloom._engine.compiler.loop_passes.lowering import ExternCall
from jitloom._engine.ir.dtypes import FLOAT64
from jitloom._engine.ir.expr import hint, product
from jitloom._engine.ir.row_ops import ArgSort, PrefixReduce


def row_op_step(stage: ExternCall, primitive: PrefixReduce | ArgSort) -> KernelStep:
    (source,), (*rows, length) = stage.reads, stage.node.extents
    element, result = (f"{short_name(buffer.dtype)}_t" for buffer in (source, stage.buffer))
    threads = 64 if hint(length) <= 256 else 256 if hint(length) <= 4096 else 1024
    row = "from + blockIdx.x * length, to + blockIdx.x * length, length"
    if isinstance(primitive, PrefixReduce):
        dtype = FLOAT64 if source.dtype.is_float else source.dtype
        kind, op = short_name(dtype), combiner(primitive.op, dtype)
        call = f"prefix_reduce_row<{threads}, {kind}>({row}, {int(primitive.op == 'mul')}, {op})"
    else:
        call = f"sort_row<{threads}, {str(primitive.descending).lower()}>({row})"
    text = (
        f'extern "C" __global__ void __launch_bounds__({threads}) {NAME}(\n'
        f"        const {element} *from, {result} *to, i64 length) {{\n    {call};\n}}\n"
    )
    code = KernelSource(text, prelude("cuda/row_ops.cuh"))
    return KernelStep(code, [source, stage.buffer, length], product(rows), threads)
