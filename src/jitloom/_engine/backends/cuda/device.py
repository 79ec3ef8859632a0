"""The CUDA device."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from jitloom._engine.backends.base import LOCK, Device, Download, Plan
from jitloom._engine.backends.cuda import cublas, nvrtc
from jitloom._engine.backends.cuda.driver import driver
from jitloom._engine.backends.cuda.intervals import ranges_of
from jitloom._engine.backends.cuda.plan import CudaPlan, Runner
from jitloom._engine.backends.cuda.row_ops import claim_row_op
from jitloom._engine.backends.memory import Memory
from jitloom._engine.backends.settings import SETTINGS
from jitloom._engine.compiler.loop_passes import simt_schedule
from jitloom._engine.compiler.target import SimtTarget
from jitloom._engine.ir.dtypes import DType
from jitloom._engine.ir.graph import Graph

TARGET = SimtTarget(
    lanes=8,  # one sector of memory, the least that an access fetches
    recompute_limit=48,
    claim=cublas.claim,
    claim_row_op=claim_row_op,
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
        nvrtc.architecture()

    def plan(self, graph: Graph) -> Plan:
        return CudaPlan(self.runner, graph, replace(TARGET, deterministic=SETTINGS.deterministic))

    def upload(self, array: NDArray[Any], dtype: DType) -> Memory:
        memory = self.pool.allocate(array.size * dtype.itemsize)
        ranges = ranges_of(array, dtype)
        with LOCK:
            self.runner.transfers.upload(memory, array, dtype)
            if ranges:
                self.runner.ranges[memory] = dtype, ranges
        return memory

    def read(self, memory: Memory, dtype: DType, count: int) -> NDArray[Any]:
        return self.read_async(memory, dtype, count).result()

    def read_async(self, memory: Memory, dtype: DType, count: int) -> Download:
        with LOCK:
            return self.runner.transfers.download(memory.address, dtype, count)

    def synchronize(self) -> None:
        with LOCK:
            driver().synchronize()

    def release_cache(self) -> None:
        with LOCK:
            self.runner.reclaim_loans()
        self.runner.arena.drop()
        super().release_cache()
