"""The CPU device: what it tells the compiler, and which code runs each kernel."""

from __future__ import annotations

from jitloom._engine.backends.base import HostDevice, Plan
from jitloom._engine.backends.cpu import contractions
from jitloom._engine.backends.cpu.collectives import CollectiveSteps, collective_launch
from jitloom._engine.backends.cpu.host import instruction_set
from jitloom._engine.backends.cpu.launch import CpuLibraryCall, Launch
from jitloom._engine.backends.cpu.plan import CpuPlan, stored_or_planned
from jitloom._engine.backends.cpu.prepack import forget_forms
from jitloom._engine.backends.cpu.regrouping import regroup
from jitloom._engine.backends.cpu.row_ops import PartialSort, row_op_launch
from jitloom._engine.backends.cpu.runner import Runner
from jitloom._engine.compiler.codegen.simd import epilogue_launch, nest_launch
from jitloom._engine.compiler.nest import Kernel
from jitloom._engine.compiler.pipeline import compile_graph
from jitloom._engine.compiler.target import ReductionShape, Target
from jitloom._engine.ir.collective import Start, Wait
from jitloom._engine.ir.expr import hint
from jitloom._engine.ir.graph import Graph
from jitloom._engine.ir.row_ops import PrefixReduce

CACHED_ELEMENTS = 1 << 15
"""Of each of two or three arrays, in a core's own cache."""


class CpuDevice(HostDevice):
    name = "cpu"

    def __init__(self) -> None:
        self.target = Target(
            lanes=instruction_set().lanes,
            recompute_limit=16,
            claim=contractions.claim,
            reduction_parts=_reduction_parts,
            regroup=regroup,
        )
        self.runner = Runner(self.pool)
        self._collectives = CollectiveSteps(self.runner)

    def plan(self, graph: Graph) -> Plan:
        return stored_or_planned(graph, self.runner, self._planned)

    def _planned(self, graph: Graph) -> CpuPlan:
        program = compile_graph(graph, self.target)
        return CpuPlan(self.runner, graph, program, [_launch(k) for k in program.kernels])

    def release_cache(self) -> None:
        forget_forms()
        self.runner.arena.drop()
        super().release_cache()


def _reduction_parts(reduction: ReductionShape) -> int:
    """Cut a reduction to give threads work, or so that a part's strided rows stay in cache."""
    rows, length, along_memory, footprint = reduction
    if along_memory:
        if hint(rows) >= 8:
            return 1
        return min(max(hint(length) >> 14, 1), 64) if isinstance(length, int) else 16
    is_wide = hint(rows) >= 512
    if hint(length) < (128 if hint(rows) >= 2048 else 512):
        return 1
    if is_wide and not reduction.streams:
        # Rows that read one large array again and again, as a depthwise filter's gradient does.
        wanted = max(footprint // CACHED_ELEMENTS, -(-hint(length) // 512))
        return max(min(wanted, footprint // (4 * hint(rows)), 256), 1)
    return min(hint(length) // (16 if is_wide else 128), 256)


def _launch(kernel: Kernel) -> Launch:
    stage = kernel.extern
    if stage is None:
        assert kernel.nest is not None
        return nest_launch(kernel.nest)
    match stage.primitive:
        case CpuLibraryCall() as routine:
            epilogue = epilogue_launch(kernel.nest, stage.buffer) if kernel.nest else None
            return routine.launch(stage.reads, stage.buffer, epilogue)
        case PrefixReduce() | PartialSort() as primitive:
            return row_op_launch(stage, primitive)
        case Start() | Wait() as primitive:
            return collective_launch(stage, primitive)
    raise NotImplementedError(f"The cpu device cannot run {stage.node}.")
