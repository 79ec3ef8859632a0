"""What the kernels of a compiled plan read and write."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from jitloom._engine.ir.sizes import compile_sizes
from jitloom._engine.runtime.watching import PlanRun
from jitloom.insight._origins import program_of


@dataclass
class Written:
    """An array that a plan makes, and the kernels between which it lives."""

    nbytes: int
    is_temporary: bool
    writer: int
    last_reader: int


class Traffic(NamedTuple):
    """Of one kernel."""

    inputs: list[int]
    """The inputs of the plan that it reads."""
    reads: list[Written]
    writes: list[Written]


def traffic_in(run: PlanRun) -> list[Traffic]:
    """For each kernel. A plan that is not compiled has no buffers, and gives nothing."""
    program = program_of(run)
    if program is None:
        return []
    places, traffic = program.memory.places, []
    sizes = iter(compile_sizes([b.nbytes for k in program.kernels for b in k.writes])(run.sizes))
    occupants: dict[object, Written] = {}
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
            occupants[place] = Written(next(sizes), place.region == "arena", number, number)
            writes.append(occupants[place])
        traffic.append(Traffic(inputs, reads, writes))
    return traffic


def temporaries_at_their_peak(run: PlanRun) -> list[Written]:
    """Those that are alive in the kernel during which they take the most memory."""
    traffic = traffic_in(run)
    temporaries = [each for kernel in traffic for each in kernel.writes if each.is_temporary]
    changes = [0] * (len(traffic) + 1)
    for each in temporaries:
        changes[each.writer] += each.nbytes
        changes[each.last_reader + 1] -= each.nbytes
    levels = list(accumulate(changes))
    fullest = levels.index(max(levels))
    return [each for each in temporaries if each.writer <= fullest <= each.last_reader]
