"""Launches of the scans and sorts in ordered.h."""

from __future__ import annotations

from jitloom._engine.compiler.stages import RoutineStage
from jitloom._engine.devices.building import NAME, Source
from jitloom._engine.devices.c_writer import INFIX, header, short_name
from jitloom._engine.devices.cpu.launch import Launch
from jitloom._engine.ir.expr import product
from jitloom._engine.ir.ordered import ArgSort, Scan


def ordered_launch(stage: RoutineStage, primitive: Scan | ArgSort) -> Launch:
    (source,), (*rows, length) = stage.reads, stage.node.extents
    element = f"{short_name(source.dtype)}_t"
    defines = f"typedef {element} element;\n"
    if isinstance(primitive, Scan):
        running = "f64_t" if source.dtype.is_float else element
        defines += f"typedef {running} running;\n#define COMBINE {INFIX[primitive.op]}\n"
    else:
        defines += f"#define BEFORE(a, b) less({'b, a' if primitive.descending else 'a, b'})\n"
    signature = f"void {NAME}(const index_t *args, index_t begin, index_t end, void *scratch)"
    text = f"{signature} {{\n    run_rows(args, begin, end);\n}}\n"
    prelude = header("cpu/base.h") + defines + header("cpu/ordered.h")
    work = source.size * (16 if isinstance(primitive, Scan) else 512)
    return Launch(Source(text, prelude), [source, stage.buffer, length], product(rows), work)
