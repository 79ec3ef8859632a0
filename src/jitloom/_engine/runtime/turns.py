"""Keeps collectives in the order of recording, and runs each of them once.

A flush that needs one also runs all that were recorded before it, whether or not this rank ever
reads them, and stores their results so that nothing computes them again. Ranks may therefore
divide their programs into flushes differently, and still take the same turns.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING, Any, NamedTuple

from jitloom._engine.backends.base import Commit, Device, Run
from jitloom._engine.backends.world import WORLD, Fingerprint
from jitloom._engine.ir.call import Call
from jitloom._engine.ir.collective import Start
from jitloom._engine.runtime.sites import Site, describe

if TYPE_CHECKING:
    from jitloom._engine.runtime.value import Value


class Recorded(NamedTuple):
    call: Call
    serial: int
    """Of the value that carries the call."""
    outputs: list[Value]


WAITING: list[Recorded] = []
"""The collectives that have yet to run, oldest first."""


def enqueue(call: Call, outputs: Sequence[Value | None]) -> None:
    present = [output for output in outputs if output is not None]
    carrier = present[0].args[0] if call.returns_tuple else present[0]
    WAITING.append(Recorded(call, carrier.serial, present))


def waiting_values() -> list[Value]:
    return [output for each in WAITING for output in each.outputs]


def turns_so_far() -> int:
    """How many the program has asked for, which is alike at the same place on every rank."""
    return WORLD.sequence_number + len(WAITING)


def due(calls: Sequence[Value]) -> list[Recorded]:
    """The collectives up to the last one among `calls`, which are in the order of recording."""
    serials = {each.serial for each in WAITING}
    last = next((value.serial for value in reversed(calls) if value.serial in serials), -1)
    return list(takewhile(lambda each: each.serial <= last, WAITING))


def taking(run: Run, turns: Sequence[Recorded], device: Device) -> Run:
    """In place of the `run` of the plan that holds the oldest `turns`."""
    del WAITING[: len(turns)]
    return in_turns(run, [(each.call, each.outputs[0].site) for each in turns], device)


def in_turns(run: Run, calls: Sequence[tuple[Call, Site | None]], device: Device) -> Run:
    """In place of the `run` of a plan that holds these collectives, once none waits before them."""
    expected = [_described(call, site, device) for call, site in calls]

    def run_in_turns(inputs: list[Any], commit: Commit) -> None:
        WORLD.sequence_number += len(expected)
        with WORLD.communicating(expected):
            run(inputs, commit)

    return run_in_turns


def _described(call: Call, site: Site | None, device: Device) -> tuple[Fingerprint, Start]:
    assert call.start is not None
    medium = " between GPUs" if device.name == "cuda" else ""
    operands = tuple([repr(type) for type in call.operands if type and not type.weak])
    turn = Fingerprint(f"{call.start.collective}{medium}", operands, partial(describe, site))
    return turn, call.start
