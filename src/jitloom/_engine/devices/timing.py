"""Report a timed run to the observer."""

from __future__ import annotations

from collections.abc import Sequence

from jitloom._engine.compiler.nest import Kernel, Nest
from jitloom._engine.compiler.target import Routine
from jitloom._engine.compiler.terms import Apply, Term, Total
from jitloom._engine.devices.base import KernelText
from jitloom._engine.devices.settings import SETTINGS, KernelTiming
from jitloom._engine.ir.expr import Index, product, total
from jitloom._engine.ir.sizes import compile_sizes


def report_timings(
    kernels: Sequence[Kernel],
    texts: Sequence[KernelText],
    sizes: Sequence[int],
    nanoseconds: Sequence[int],
) -> None:
    timings = []
    for kernel, text, elapsed in zip(kernels, texts, nanoseconds, strict=True):
        traffic = [total(b.nbytes for b in set(each)) for each in (kernel.reads, kernel.writes)]
        counts = compile_sizes([*traffic, _operations(kernel)])(sizes)
        timings.append(KernelTiming(_name(kernel), text.source, elapsed, *counts))
    if SETTINGS.observer is not None:
        SETTINGS.observer(timings)


def _name(kernel: Kernel) -> str:
    """The routine, and the distinct ops of the nest."""
    names = [type(kernel.routine.primitive).__name__] if kernel.routine else []
    for term in kernel.nest.terms if kernel.nest else ():
        if isinstance(term, Apply | Total):
            names.append(f"reduce_{term.op}" if isinstance(term, Total) else term.op.name)
    return " ".join(dict.fromkeys(names)) or "copy"


def _operations(kernel: Kernel) -> Index:
    count: Index = 0
    if kernel.routine and isinstance(kernel.routine.primitive, Routine):
        count += kernel.routine.primitive.operations
    if kernel.nest:
        count += total(_repeats(term, kernel.nest) for term in kernel.nest.terms)
    return count


def _repeats(term: Term, nest: Nest) -> Index:
    """How often arithmetic is done: once for each point of the loops that it depends on."""
    if isinstance(term, Total):
        return nest.points
    if not isinstance(term, Apply):
        return 0
    return product(axis.extent for axis in term.axes if axis != nest.part)
