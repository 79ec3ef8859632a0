"""Collective ordering: each collective runs exactly once, in the order of recording.

A flush that needs one also runs all that were recorded before it, whether or not this rank ever
reads them, and stores their results so that nothing computes them again. Ranks may therefore
divide their programs into flushes differently, and still run the same sequence.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from typing import NamedTuple, TypeAlias

from jitloom._engine.backends.base import Device
from jitloom._engine.backends.world import WORLD, Fingerprint
from jitloom._engine.ir.call import Call
from jitloom._engine.ir.collective import Start
from jitloom._engine.purity import intrinsic
from jitloom._engine.runtime.call_sites import Site, describe
from jitloom._engine.runtime.value import Value

ExpectedCollective: TypeAlias = tuple[Fingerprint, Start]


class PendingCollective(NamedTuple):
    call: Call
    serial: int
    """Of the value that carries the call."""
    outputs: list[Value]


PENDING_COLLECTIVES: list[PendingCollective] = []
"""The collectives that have yet to run, oldest first."""


def enqueue_collective(call: Call, outputs: Sequence[Value | None]) -> None:
    present = [output for output in outputs if output is not None]
    carrier = present[0].args[0] if call.returns_tuple else present[0]
    PENDING_COLLECTIVES.append(PendingCollective(call, carrier.serial, present))


@intrinsic
def collective_outputs() -> list[Value]:
    return [output for each in PENDING_COLLECTIVES for output in each.outputs]


@intrinsic
def collective_count() -> int:
    """How many the program has recorded, which is equal at the same place on every rank."""
    return WORLD.sequence_number + len(PENDING_COLLECTIVES)


def due_collectives(calls: Sequence[Value]) -> list[PendingCollective]:
    """The collectives up to the last one among `calls`, which are in the order of recording."""
    serials = {each.serial for each in PENDING_COLLECTIVES}
    last = next((value.serial for value in reversed(calls) if value.serial in serials), -1)
    return list(takewhile(lambda each: each.serial <= last, PENDING_COLLECTIVES))


def dequeue_collectives(
    oldest: Sequence[PendingCollective], device: Device
) -> list[ExpectedCollective]:
    del PENDING_COLLECTIVES[: len(oldest)]
    return [expected_collective(each.call, each.outputs[0].site, device) for each in oldest]


def expected_collective(call: Call, site: Site | None, device: Device) -> ExpectedCollective:
    assert call.start is not None
    action = f"{call.start.collective}{' between GPUs' if device.name == 'cuda' else ''}"
    operands = tuple([repr(type) for type in call.operands if type and not type.weak])
    return Fingerprint(action, operands, partial(describe, site)), call.start
