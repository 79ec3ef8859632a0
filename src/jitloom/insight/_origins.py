"""What a plan's kernels stand for: the user's ops and lines, and the buffers that they access."""

from __future__ import annotations

import linecache
from collections.abc import Collection
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from jitloom._engine.ir.call import Call
from jitloom._engine.ir.sizes import compile_sizes
from jitloom._engine.runtime.call_sites import Site, describe
from jitloom._engine.runtime.executable import PlanRun

if TYPE_CHECKING:
    from jitloom._engine.compiler.nest import ExternCall, LoopProgram


MAX_OPERANDS = 3


class FusedOps(NamedTuple):
    """The calls that have a part in a kernel."""

    numbers: list[int]
    """Their places among the plan's origins, in the order of recording."""
    calls: list[Call]
    leading: Call | None
    """The one that the kernel is mainly for."""
    site: Site | None
    library_call: str = ""
    """The library call that it is, if it is no plain loop nest."""


def program_of(run: PlanRun) -> LoopProgram | None:
    """The compiler's kernels and buffers, which only a device that compiles has."""
    return getattr(run.plan, "program", None)


def fused_ops(run: PlanRun) -> list[FusedOps]:
    """For each kernel of a plan."""
    if program := program_of(run):
        return [_fused(run, kernel.origins, kernel.extern) for kernel in program.kernels]
    return [_fused(run, kernel.origins, None) for kernel in run.plan.kernels]


def _fused(run: PlanRun, origins: Collection[int], library_call: ExternCall | None) -> FusedOps:
    """A kernel is named for its library call, else its last reduction or layer, else its result."""
    recorded = {n: run.origins[n][0] for n in sorted(origins) if n >= 0}
    calls = {n: call for n, call in recorded.items() if isinstance(call, Call)}
    if not calls:
        return FusedOps([], [], None, None)
    of_library = library_call.node.origin if library_call else -1
    name = type(library_call.primitive).__name__ if library_call else ""
    leading = max(calls, key=lambda n: (n == of_library, calls[n].kind == "other", n))
    site = run.origins[leading][1]
    return FusedOps(list(calls), list(calls.values()), calls[leading], site, name)


def signature(call: Call) -> str:
    """The op and the shapes of its first arrays."""
    shapes = [str(list(t.shape)).replace(" ", "") for t in call.operands if t and not t.weak]
    return " ".join([call.op.name, *shapes[:MAX_OPERANDS]])


def short_line(line: str) -> str:
    """A "file:line" without its folders."""
    return Path(line).name


def source_at(line: str) -> str:
    """The text at "file:line", or nothing if the file cannot be read."""
    file, _, number = line.rpartition(":")
    return linecache.getline(file, int(number)).strip() if number.isdecimal() else ""


def line_of(site: Site | None) -> str:
    return "" if site is None else describe(site)


@dataclass
class LiveBuffer:
    """An array that a plan makes, and the kernels between which it lives."""

    nbytes: int
    is_temporary: bool
    writer: int
    last_reader: int


class KernelAccesses(NamedTuple):
    """Of one kernel."""

    inputs: list[int]
    """The inputs of the plan that it reads."""
    reads: list[LiveBuffer]
    writes: list[LiveBuffer]


def buffer_accesses(run: PlanRun) -> list[KernelAccesses]:
    """For each kernel. A plan that is not compiled has no buffers, and gives nothing."""
    program = program_of(run)
    if program is None:
        return []
    places, accesses = program.memory.places, []
    sizes = iter(compile_sizes([b.nbytes for k in program.kernels for b in k.writes])(run.sizes))
    occupants: dict[object, LiveBuffer] = {}
    for number, kernel in enumerate(program.kernels):
        read = dict.fromkeys(places[buffer] for buffer in kernel.reads)
        inputs = [p.number for p in read if p.region == "input" and p not in occupants]
        reads = [occupants[place] for place in read if place in occupants]
        for each in reads:
            each.last_reader = number
        writes = []
        for place in (places[buffer] for buffer in kernel.writes):
            if place in read and place in occupants:  # written over, so the two never coexist
                occupants[place].last_reader = number - 1
            occupants[place] = LiveBuffer(next(sizes), place.region == "arena", number, number)
            writes.append(occupants[place])
        accesses.append(KernelAccesses(inputs, reads, writes))
    return accesses


def peak_temporaries(run: PlanRun) -> list[LiveBuffer]:
    """Those that are alive in the kernel during which they take the most memory."""
    accesses = buffer_accesses(run)
    temporaries = [each for kernel in accesses for each in kernel.writes if each.is_temporary]
    changes = [0] * (len(accesses) + 1)
    for each in temporaries:
        changes[each.writer] += each.nbytes
        changes[each.last_reader + 1] -= each.nbytes
    levels = list(accumulate(changes))
    fullest = levels.index(max(levels))
    return [each for each in temporaries if each.writer <= fullest <= each.last_reader]
