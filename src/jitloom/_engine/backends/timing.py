"""Report a timed run to the observer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

from jitloom._engine.backends.compiled import CompiledPlan
from jitloom._engine.backends.settings import SETTINGS, KernelTiming
from jitloom._engine.compiler.nest import Kernel, Nest
from jitloom._engine.compiler.terms import Accumulator, Apply, Term
from jitloom._engine.ir.expr import Index, product, total
from jitloom._engine.ir.node import LibraryCall
from jitloom._engine.ir.sizes import compile_sizes

_METADATA: WeakKeyDictionary[
    CompiledPlan, tuple[list[tuple[str, str]], Callable[[Sequence[int]], list[int]]]
] = WeakKeyDictionary()
"""Each kernel's name and source, and a function that gives three counts for each."""


def report_timings(plan: CompiledPlan, sizes: Sequence[int], nanoseconds: Sequence[int]) -> None:
    if plan not in _METADATA:
        kernels = plan.program.kernels
        counts = compile_sizes([count for kernel in kernels for count in _counts(kernel)])
        _METADATA[plan] = list(zip(map(_name, kernels), plan.texts(), strict=True)), counts
    labels, counts = _METADATA[plan]
    figures = counts(sizes)
    timings = [
        KernelTiming(name, source, elapsed, *figures[3 * n : 3 * n + 3])
        for n, ((name, source), elapsed) in enumerate(zip(labels, nanoseconds, strict=True))
    ]
    if SETTINGS.observer is not None:
        SETTINGS.observer(timings)


def _counts(kernel: Kernel) -> list[Index]:
    traffic = [total(b.nbytes for b in set(each)) for each in (kernel.reads, kernel.writes)]
    return [*traffic, _operations(kernel)]


def _name(kernel: Kernel) -> str:
    """The routine, and the distinct ops of the nest."""
    names = [type(kernel.extern.primitive).__name__] if kernel.extern else []
    for term in kernel.nest.terms if kernel.nest else ():
        if isinstance(term, Apply | Accumulator):
            names.append(f"reduce_{term.op}" if isinstance(term, Accumulator) else term.op.name)
    return " ".join(dict.fromkeys(names)) or "copy"


def _operations(kernel: Kernel) -> Index:
    count: Index = 0
    if kernel.extern and isinstance(kernel.extern.primitive, LibraryCall):
        count += kernel.extern.primitive.operations
    if kernel.nest:
        count += total(_evaluations(term, kernel.nest) for term in kernel.nest.terms)
    return count


def _evaluations(term: Term, nest: Nest) -> Index:
    """How often arithmetic is done: once for each point of the loops that it depends on."""
    if isinstance(term, Accumulator):
        return nest.points
    if not isinstance(term, Apply):
        return 0
    return product(axis.extent for axis in term.axes if axis != nest.split)
