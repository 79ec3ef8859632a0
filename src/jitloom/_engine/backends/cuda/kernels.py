"""The launches of jitloom's own CUDA kernels: loop nests, and the ops of row_ops.cuh."""

from __future__ import annotations

from jitloom._engine.backends.cuda.steps import KernelStep, prelude
from jitloom._engine.backends.kernel_cache import NAME, KernelSource
from jitloom._engine.compiler.codegen.simt import combiner, signature, write_cuda
from jitloom._engine.compiler.codegen.writer import short_name
from jitloom._engine.compiler.loop_passes.simt_schedule import SimtSchedule
from jitloom._engine.compiler.nest import ExternCall
from jitloom._engine.ir.algebra import ceildiv
from jitloom._engine.ir.dtypes import FLOAT64
from jitloom._engine.ir.expr import hint, product
from jitloom._engine.ir.row_ops import ArgSort, PrefixReduce


def nest_step(schedule: SimtSchedule) -> KernelStep:
    text, arguments = write_cuda(schedule, NAME)
    blocks = ceildiv(schedule.rows, schedule.rows_per_block)
    return KernelStep(KernelSource(text, prelude()), arguments, blocks, schedule.threads)


def row_op_step(extern: ExternCall, primitive: PrefixReduce | ArgSort) -> KernelStep:
    (source,), (*rows, length) = extern.reads, extern.node.extents
    element, result = (f"{short_name(buffer.dtype)}_t" for buffer in (source, extern.buffer))
    threads = 64 if hint(length) <= 256 else 256 if hint(length) <= 4096 else 1024
    row = "from + blockIdx.x * length, to + blockIdx.x * length, length"
    if isinstance(primitive, PrefixReduce):
        dtype = FLOAT64 if source.dtype.is_float else source.dtype
        kind, op = short_name(dtype), combiner(primitive.op, dtype)
        call = f"prefix_reduce_row<{threads}, {kind}>({row}, {int(primitive.op == 'mul')}, {op})"
    else:
        call = f"sort_row<{threads}, {str(primitive.descending).lower()}>({row})"
    opening = signature(NAME, threads, f"const {element} *from, {result} *to, i64 length")
    code = KernelSource(f"{opening} {{\n    {call};\n}}\n", prelude("cuda/row_ops.cuh"))
    return KernelStep(code, [source, extern.buffer, length], product(rows), threads)
