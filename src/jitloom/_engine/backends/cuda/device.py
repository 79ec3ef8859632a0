"""The CUDA device: what it tells the compiler, and which step runs each kernel."""

from __future__ import annotations

from typing import Any

from numpy.typing import NDArray

from jitloom._engine.backends.base import Device, Download, Plan
from jitloom._engine.backends.cuda import cublas
from jitloom._engine.backends.cuda.driver import driver
from jitloom._engine.backends.cuda.kernels import row_op_step
from jitloom._engine.backends.cuda.nccl import collective_step
from jitloom._engine.backends.cuda.plan import CudaPlan, Runner, overwrites_input
from jitloom._engine.backends.cuda.steps import CudaLibraryCall, KernelStep, LibraryStep
from jitloom._engine.backends.memory import Memory
from jitloom._engine.compiler.codegen.simt import nest_step
from jitloom._engine.compiler.loop_passes import simt_schedule
from jitloom._engine.compiler.nest import Kernel
from jitloom._engine.compiler.pipeline import LoopProgram, compile_graph
from jitloom._engine.compiler.target import Target
from jitloom._engine.ir.collective import Start, Wait
from jitloom._engine.ir.dtypes import DType
from jitloom._engine.ir.graph import Graph
from jitloom._engine.ir.row_ops import ArgSort, PrefixReduce

TARGET = Target(
    lanes=8,  # one sector of memory, the least that an access fetches
    recompute_limit=48,
    claim=cublas.claim,
    reduction_parts=simt_schedule.reduction_splits,
)


class CudaDevice(Device):
    """It plans without a GPU, so that `explain` works anywhere."""

    name = "cuda"

    def __init__(self) -> None:
        self.runner = Runner()
        self.pool = self.runner.pool

    def check_available(self) -> None:
        self.count = driver().count

    def plan(self, graph: Graph) -> Plan:
        program = compile_graph(graph, TARGET)
        has_checks = any(kernel.nest and kernel.nest.checks for kernel in program.kernels)
        steps = [_step(kernel, program, has_checks) for kernel in program.kernels]
        return CudaPlan(self.runner, graph, program, steps)

    def upload(self, array: NDArray[Any], dtype: DType) -> Memory:
        memory = self.pool.allocate(array.size * dtype.itemsize)
        self.runner.transfers.upload(memory, array, dtype)
        return memory

    def read(self, memory: Memory, dtype: DType, count: int) -> NDArray[Any]:
        return self.read_async(memory, dtype, count).result()

    def read_async(self, memory: Memory, dtype: DType, count: int) -> Download:
        return self.runner.transfers.download(memory.address, dtype, count)

    def synchronize(self) -> None:
        driver().synchronize()

    def release_cache(self) -> None:
        self.runner.arena.drop()
        super().release_cache()


def _step(kernel: Kernel, program: LoopProgram, has_checks: bool) -> KernelStep | LibraryStep:
    stage, places = kernel.extern, program.memory.places
    if stage is None:
        assert kernel.nest is not None
        in_place = not {places[b] for b in kernel.reads}.isdisjoint(
            places[b] for b in kernel.writes
        )
        after_checks = has_checks and overwrites_input(kernel, program)
        return nest_step(kernel.nest, in_place=in_place, after_checks=after_checks)
    match stage.primitive:
        case CudaLibraryCall() as routine:
            return LibraryStep(routine, routine.addresses(stage.reads, stage.buffer))
        case PrefixReduce() | ArgSort() as primitive:
            return row_op_step(stage, primitive)
        case Start() | Wait() as primitive:
            return collective_step(stage, primitive)
    raise NotImplementedError(f"The cuda device cannot run {stage.node}.")
