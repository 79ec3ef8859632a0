"""Say which of the user's ops and lines a kernel stands for."""

from __future__ import annotations

import linecache
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from jitloom._engine.ir.call import Call
from jitloom._engine.runtime.sites import Site, describe
from jitloom._engine.runtime.watching import PlanRun

if TYPE_CHECKING:
    from jitloom._engine.compiler.nest import ExternCall, LoopProgram

MAX_OPERANDS = 3


class Fused(NamedTuple):
    """The calls that have a part in a kernel."""

    numbers: list[int]
    """Their places among the plan's origins, in the order of recording."""
    calls: list[Call]
    leading: Call | None
    """The one that the kernel is mainly for."""
    site: Site | None
    routine: str = ""
    """The device's routine that it runs, if it is no plain loop nest."""


def program_of(run: PlanRun) -> LoopProgram | None:
    """The compiler's kernels and buffers, which only a device that compiles has."""
    return getattr(run.plan, "program", None)


def fused_in(run: PlanRun) -> list[Fused]:
    """For each kernel of a plan."""
    if program := program_of(run):
        return [_fused(run, kernel.origins, kernel.extern) for kernel in program.kernels]
    return [_fused(run, kernel.origins, None) for kernel in run.plan.kernels]


def _fused(run: PlanRun, origins: Collection[int], routine: ExternCall | None) -> Fused:
    """A kernel is mainly for its routine, else for its last reduction or layer, else its result."""
    recorded = {n: run.origins[n][0] for n in sorted(origins) if n >= 0}
    calls = {n: call for n, call in recorded.items() if isinstance(call, Call)}
    if not calls:
        return Fused([], [], None, None)
    of_routine, name = (
        (routine.node.origin, type(routine.primitive).__name__) if routine else (-1, "")
    )
    leading = max(calls, key=lambda n: (n == of_routine, calls[n].kind == "other", n))
    return Fused(list(calls), list(calls.values()), calls[leading], run.origins[leading][1], name)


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
