"""The CUDA device: what it tells the compiler, and which step runs each kernel."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, cast

from numpy.typing import NDArray

from jitloom._engine.backends.base import Device, Download, Plan
from jitloom._engine.backends.cuda import cublas
from jitloom._engine.backends.cuda.driver import driver
from jitloom._engine.backends.cuda.kernels import nest_step, row_op_step
from jitloom._engine.backends.cuda.nccl import collective_step
from jitloom._engine.backends.cuda.plan import CudaPlan, Runner
from jitloom._engine.backends.cuda.steps import CudaLibraryCall, KernelStep, LibraryStep
from jitloom._engine.backends.memory import Memory
from jitloom._engine.backends.settings import SETTINGS
from jitloom._engine.compiler.loop_passes import simt_schedule
from jitloom._engine.compiler.nest import Kernel
from jitloom._engine.compiler.pipeline import compile_graph
from jitloom._engine.compiler.target import SimtTarget
from jitloom._engine.ir.collective import Start, Wait
from jitloom._engine.ir.dtypes import DType
from jitloom._engine.ir.graph import Graph
from jitloom._engine.ir.row_ops import ArgSort, PrefixReduce

TARGET = SimtTarget(
    lanes=8,  # one sector of memory, the least that an access fetches
    recompute_limit=48,
    claim=cublas.claim,
    reduction_splits=simt_schedule.reduction_splits,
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
        target = replace(TARGET, deterministic=SETTINGS.deterministic)
        program = compile_graph(graph, target, SETTINGS.debug_passes)
        return CudaPlan(self.runner, graph, program, list(map(_step, program.kernels)))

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


def _step(kernel: Kernel) -> KernelStep | LibraryStep:
    if (extern := kernel.extern) is None:
        return nest_step(cast("simt_schedule.SimtSchedule", kernel.schedule))
    match extern.primitive:
        case CudaLibraryCall() as call:
            return LibraryStep(call, call.addresses(extern.reads, extern.buffer))
        case PrefixReduce() | ArgSort() as primitive:
            return row_op_step(extern, primitive)
        case Start() | Wait() as primitive:
            return collective_step(extern, primitive)
    raise NotImplementedError(f"The cuda device cannot run {extern.node}.")
