"""The passes, in order."""

from __future__ import annotations

from dataclasses import dataclass

from jitloom._engine.compiler.graph_passes.padding import pad_reused_windows
from jitloom._engine.compiler.graph_passes.selection import select_routines
from jitloom._engine.compiler.graph_passes.simplify import (
    accumulate_sparsely,
    drop_empty_work,
    merge_sums,
)
from jitloom._engine.compiler.loop_passes.fusion import fuse
from jitloom._engine.compiler.loop_passes.loop_order import schedule
from jitloom._engine.compiler.loop_passes.lowering import lower_to_stages
from jitloom._engine.compiler.loop_passes.memory_planning import MemoryPlan, plan_memory
from jitloom._engine.compiler.nest import Kernel
from jitloom._engine.compiler.target import Target
from jitloom._engine.compiler.terms import Buffer
from jitloom._engine.ir.graph import Graph, Order


@dataclass(frozen=True)
class LoopProgram:
    kernels: list[Kernel]
    memory: MemoryPlan
    outputs: list[Buffer]
    orders: list[Order]


def compile_graph(graph: Graph, target: Target) -> LoopProgram:
    graph = drop_empty_work(graph)
    graph = merge_sums(graph)
    graph = accumulate_sparsely(graph)
    graph = target.regroup(select_routines(graph, target))
    graph = drop_empty_work(graph)  # inverting a map can show that it hits nothing
    graph = pad_reused_windows(graph)
    staged = lower_to_stages(graph, target)
    donated = {b for b, input in zip(staged.inputs, graph.inputs, strict=True) if input.donated}
    groups = fuse(staged, donated)
    kernels = schedule(groups, staged.outputs, target)
    kernels, memory = plan_memory(kernels, staged.inputs, staged.outputs, donated)
    return LoopProgram(kernels, memory, staged.outputs, staged.orders)
