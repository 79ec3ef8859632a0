"""The CPU device: what it tells the compiler, and which code runs each kernel."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from jitloom._engine.backends.base import HostDevice, HostKernel, Plan
from jitloom._engine.backends.cpu import callbacks, thin_contractions
from jitloom._engine.backends.cpu.append import append_in_place
from jitloom._engine.backends.cpu.attention import FusedAttention, fuse_attention
from jitloom._engine.backends.cpu.collectives import CollectiveCommands, collective_launch
from jitloom._engine.backends.cpu.fft import claim_fourier
from jitloom._engine.backends.cpu.gemm import merge_gemms
from jitloom._engine.backends.cpu.host import instruction_set
from jitloom._engine.backends.cpu.launch import TILE_M, CpuLibraryCall, Launch, nest_launch
from jitloom._engine.backends.cpu.matrices import matrix_kernel
from jitloom._engine.backends.cpu.matvec import batch_matvecs
from jitloom._engine.backends.cpu.plan import CpuPlan
from jitloom._engine.backends.cpu.plan_cache import stored_or_planned
from jitloom._engine.backends.cpu.prepack import clear_prepack_cache, prepack
from jitloom._engine.backends.cpu.quantized_gemm import claim_quantized
from jitloom._engine.backends.cpu.rounds import FORK, marker_launch, with_forks
from jitloom._engine.backends.cpu.row_ops import claim_scan, partial_sort, sort_launch
from jitloom._engine.backends.cpu.runner import Runner
from jitloom._engine.backends.memory import CACHE_LINE
from jitloom._engine.backends.settings import SETTINGS
from jitloom._engine.compiler.graph_passes.layout import Layouts
from jitloom._engine.compiler.loop_passes.rounds import LoopMarker
from jitloom._engine.compiler.nest import Kernel
from jitloom._engine.compiler.pipeline import compile_graph
from jitloom._engine.compiler.target import ReductionShape, SimdTarget
from jitloom._engine.ir.collective import Start, Wait
from jitloom._engine.ir.expr import hint
from jitloom._engine.ir.external import External
from jitloom._engine.ir.fourier import Fourier
from jitloom._engine.ir.graph import Graph, Order
from jitloom._engine.ir.node import ArrayType, Node
from jitloom._engine.ir.row_ops import ArgSort, PrefixReduce

CACHED_ELEMENTS = 1 << 15
"""Of each of two or three arrays, in a core's own cache."""


class CpuDevice(HostDevice):
    name = "cpu"
    fuses_attention = True

    def __init__(self) -> None:
        self.target = SimdTarget(
            lanes=instruction_set().lanes,
            recompute_limit=16,
            claim=thin_contractions.claim,
            claim_quantized=claim_quantized,
            claim_row_op=_claim_row_op,
            reduction_splits=_reduction_splits,
            graph_passes={
                each.__name__: each
                for each in (
                    append_in_place,
                    fuse_attention,
                    batch_matvecs,
                    merge_gemms,
                    prepack,
                    partial_sort,
                )
            },
            cache_line=CACHE_LINE,
            gemm_tile_rows=TILE_M,
        )
        self.runner = Runner(self.pool)
        self.runner.builder.provided[FORK] = 0
        self._collectives = CollectiveCommands(self.runner)
        callbacks.provide(self.runner, callbacks.EXTERNAL, callbacks.external_command)

    def plan(self, graph: Graph) -> Plan:
        return stored_or_planned(graph, self.runner, self._planned)

    def _planned(self, graph: Graph) -> CpuPlan:
        program = compile_graph(graph, self.target, SETTINGS.debug_passes)
        return CpuPlan(self.runner, graph, program, with_forks(program, _launch))

    def compile(self, plans: Iterable[Any]) -> None:
        self.runner.link([kernel for plan in plans for kernel in plan.template.kernels])

    def host_kernel(
        self,
        name: str,
        layouts: Sequence[tuple[ArrayType, Order]],
        settings: dict[str, Any],
        by_columns: bool,
    ) -> HostKernel | None:
        return matrix_kernel(self.runner, name, layouts, settings, by_columns)

    def release_cache(self) -> None:
        clear_prepack_cache()
        self.runner.arena.drop()
        super().release_cache()


def _claim_row_op(node: Node, layouts: Layouts) -> Node | None:
    match node.primitive:
        case PrefixReduce(op=op):
            return claim_scan(node.args[0], op, layouts)
        case Fourier() as transform:
            return claim_fourier(node, transform, layouts)
    return None


def _reduction_splits(reduction: ReductionShape) -> int:
    """Split a reduction to give threads work, or so that a split's strided rows stay in cache."""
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
        # More, if their results fit, where that keeps each sum short enough for float32.
        room = footprint // hint(rows)
        return max(min(wanted, max(room // 4, min(room, -(-hint(length) // 1024))), 256), 1)
    return min(hint(length) // (16 if is_wide else 128), 256)


def _launch(kernel: Kernel) -> Launch:
    extern, loops = kernel.extern, nest_launch(kernel) if kernel.nest else None
    if extern is None:
        assert loops is not None
        return loops
    match extern.primitive:
        case CpuLibraryCall() as call:
            return call.launch(extern.reads, extern.buffer, epilogue=loops)
        case FusedAttention() as attention:
            return attention.launch(extern)
        case ArgSort() as primitive:
            return sort_launch(extern, primitive)
        case Start() | Wait() as primitive:
            return collective_launch(extern, primitive)
        case External() as external:
            return callbacks.external_launch(extern, external)
        case LoopMarker() as marker:
            return marker_launch(marker, extern.buffer)
    raise NotImplementedError(f"The cpu device cannot run {extern.node}.")
