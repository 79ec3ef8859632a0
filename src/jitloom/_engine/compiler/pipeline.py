"""The one list of passes, and the driver that runs, times, prints, verifies and skips them."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

from jitloom._engine.compiler.graph_passes import (
    quantized_selection,
    rewrites,
    selection,
    simplify,
    sparse_updates,
)
from jitloom._engine.compiler.loop_passes import (
    fusion,
    loop_order,
    lowering,
    memory_planning,
    rounds,
    sharing,
)
from jitloom._engine.compiler.loop_passes import simd_schedule as simd
from jitloom._engine.compiler.loop_passes import simt_schedule as simt
from jitloom._engine.compiler.nest import LoopProgram
from jitloom._engine.compiler.target import SimdTarget, SimtTarget, Target
from jitloom._engine.counters import COUNTERS
from jitloom._engine.ir.graph import Graph

Transform = Callable[..., Any]
"""From the IR and the target to the new IR. It leaves the old one as it was."""


def _unchanged(ir: Any, target: Target) -> Any:
    return ir


class Pass(NamedTuple):
    name: str
    run: Transform
    if_skipped: Transform | None = _unchanged
    """None if the pass is required."""
    applies_to: type[Target] = Target
    compiles_bodies: bool = False
    """Whether it also takes a `BodyCompiler`."""


def _device_pass(name: str) -> Pass:
    return Pass(name, lambda graph, target: target.graph_passes.get(name, lambda g: g)(graph))


PASSES = [
    # On a `Graph`
    Pass("drop_empty_work", simplify.drop_empty_work, None),
    _device_pass("append_in_place"),
    _device_pass("fuse_attention"),
    _device_pass("batch_matvecs"),
    Pass("merge_sums", simplify.merge_sums),
    Pass("sparse_updates", sparse_updates.sparse_updates),
    Pass("accumulate_in_place", simplify.accumulate_in_place),
    Pass("select_quantized", quantized_selection.select_quantized),
    Pass("select_library_calls", selection.select_library_calls, selection.without_library_calls),
    _device_pass("merge_gemms"),
    _device_pass("prepack"),
    _device_pass("partial_sort"),
    Pass("drop_empty_work", simplify.drop_empty_work, None),  # an inverted map may hit nothing
    Pass("pad_windows", rewrites.pad_windows),
    Pass("plan_loops", rounds.plan_loops, None, compiles_bodies=True),
    # To `Stages`, and from those to a `LoopProgram`
    Pass("lower", lowering.lower, None),
    Pass("fuse", fusion.fuse, fusion.without_fusion),
    Pass("share_nests", sharing.share_nests, None, SimdTarget),
    # On each kernel's `Nest`
    Pass("split_loops", loop_order.split_loops),
    Pass("reorder_loops", loop_order.reorder_loops),
    Pass("expand_operands", loop_order.expand_operands),
    Pass("merge_loops", loop_order.merge_loops),
    Pass("flatten_loops", loop_order.flatten_loops, applies_to=SimdTarget),
    Pass("vectorize", loop_order.vectorize),
    Pass("transpose_operands", loop_order.transpose_operands),
    Pass("tile_loops", loop_order.tile_loops),
    Pass("skip_unused_loads", loop_order.skip_unused_loads),
    Pass("canonicalize", loop_order.canonicalize, None),
    Pass("plan_memory", memory_planning.plan_memory, None),
    Pass("inline_loops", rounds.inline_loops, None),
    # On each kernel's `Schedule`
    Pass("choose_lanes", simd.choose_lanes, None, SimdTarget),
    Pass("block_registers", simd.block_registers, applies_to=SimdTarget),
    Pass("transpose_tiles", simd.transpose_tiles, applies_to=SimdTarget),
    Pass("partition", simd.partition, None, SimdTarget),
    Pass("cache_subexpressions", simd.cache_subexpressions, applies_to=SimdTarget),
    Pass("peel_loops", simd.peel_loops, applies_to=SimdTarget),
    Pass("unroll", simd.unroll, applies_to=SimdTarget),
    Pass("prefetch", simd.prefetch, applies_to=SimdTarget),
    Pass("find_hazards", simt.find_hazards, None, SimtTarget),
    Pass("block_registers", simt.block_registers, applies_to=SimtTarget),
    Pass("map_to_threads", simt.map_to_threads, None, SimtTarget),
    Pass("unroll", simt.unroll, applies_to=SimtTarget),
]


def parse_options(text: object) -> frozenset[str]:
    """The words of the `debug_passes` setting: "time", "print", "verify", and "-name" to skip."""
    if not isinstance(text, str):
        raise TypeError(f'The setting debug_passes is text such as "time", but got {text!r}.')
    words = frozenset(text.replace(",", " ").split())
    optional = dict.fromkeys(each.name for each in PASSES if each.if_skipped)
    for word in sorted(words - {"time", "print", "verify", *(f"-{name}" for name in optional)}):
        raise ValueError(
            f'The setting debug_passes has {word!r}, but takes "time", "print", "verify", and '
            f"a minus sign before any of the optional passes: {', '.join(optional)}."
        )
    return words


def compile_graph(graph: Graph, target: Target, debug_passes: str = "") -> LoopProgram:
    COUNTERS.plans += 1
    options = parse_options(debug_passes)
    return _run_passes(PASSES, graph, target, options)


def _compile_body(
    target: Target,
    options: frozenset[str],
    body: Graph,
    hoist: Callable[[LoopProgram], LoopProgram],
) -> LoopProgram:
    """Its kernels get their schedules with those of the program that it is inlined in."""
    passes = [each for each in PASSES if each.applies_to is Target]
    position = [each.name for each in passes].index("plan_memory")
    passes.insert(position, Pass("hoist_invariants", lambda program, _: hoist(program), None))
    return _run_passes(passes, body, target, options)


def _run_passes(
    passes: list[Pass], ir: Any, target: Target, options: frozenset[str]
) -> LoopProgram:
    shown = _inspect("input", ir, None, "", options)
    for name, run, if_skipped, applies_to, compiles_bodies in passes:
        if isinstance(target, applies_to):
            transform = if_skipped if if_skipped and f"-{name}" in options else run
            before, start = ir, perf_counter()
            more = [partial(_compile_body, target, options)] if compiles_bodies else []
            ir = transform(ir, target, *more)
            if "time" in options:
                print(f"{1000 * (perf_counter() - start):9.3f} ms  {name}", file=sys.stderr)
            if ir is not before:
                shown = _inspect(name, ir, before, shown, options)
    assert isinstance(ir, LoopProgram)
    return ir


def _inspect(name: str, ir: Any, before: Any, shown: str, options: frozenset[str]) -> str:
    """Print `ir` unless it reads as `shown`, and verify it. Gives the text that was last shown."""
    # ruff: noqa: PLC0415 - ordinary runs need neither module
    if "print" in options:
        from jitloom._engine.compiler.printing import format_ir

        if (text := format_ir(ir)) != shown:
            print(f"=== {name} ===", shown := text, sep="\n", file=sys.stderr)
    if "verify" in options:
        from jitloom._engine.compiler.verify import verify

        verify(ir, before, name)
    return shown
