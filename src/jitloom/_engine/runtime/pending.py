"""The pending graph: `record` adds a call to it, and `gather` finds the part that a flush needs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import compress, count
from threading import get_ident
from typing import Any, NamedTuple
from weakref import ref

from jitloom._engine.backends.base import META, Device
from jitloom._engine.errors import DeviceError
from jitloom._engine.ir.call import Call
from jitloom._engine.ir.capture import CAPTURES, capturing
from jitloom._engine.purity import intrinsic
from jitloom._engine.runtime.batched import TRANSFORMS, innermost, unbatched
from jitloom._engine.runtime.call_sites import Site
from jitloom._engine.runtime.checks import PENDING_CHECKS, PendingCheck, check_on_host
from jitloom._engine.runtime.collectives import enqueue_collective
from jitloom._engine.runtime.executable import OBSERVERS
from jitloom._engine.runtime.value import TUPLE, Value, meta_value, reachable, tuple_item


def _meta_outputs(call: Call, operands: Sequence[Any], site: Site | None) -> list[Any]:
    """Single numbers and indices may have elements, and so may what is written to a part."""
    read = [operands[position] for position in call.used]
    if call.op.name != "update" and any(value.device is META for value in read):
        for value in read:
            is_mixed = value.type.shape and (value.type.dtype.is_float or call.kind == "pointwise")
            if is_mixed and value.device is not META:
                raise DeviceError(
                    f"{call.op.name} expected all tensors to be on the same device, but got one "
                    f"on meta and one of {value.type} that has data.",
                    hint="A layer that is still on meta has had no weights loaded.",
                )
    return [type and meta_value(type, site) for type in call.outputs]


@intrinsic
def record(call: Call, operands: Sequence[Any], device: Device, site: Site | None) -> list[Any]:
    """The outputs of `call` on `operands`: a value each, or None where the call gives none."""
    if TRANSFORMS and (level := innermost(operands)):
        return level.record(call, operands, device, site)  # type: ignore[no-any-return]
    if call.forwarded is not None:
        return [None if position is None else operands[position] for position in call.forwarded]
    if META.is_in_use and any(value and value.device is META for value in operands):
        return _meta_outputs(call, operands, site)
    # Each value gets a tuple of its own, since a flush counts references to see who else has one.
    args = tuple(operands if call.uses_all else compress(operands, call.uses))
    if call.returns_tuple:
        whole = Value(call, args, TUPLE, device, site)
        outputs: list[Any] = [
            type and Value(tuple_item(position), (whole,), type, device, site)
            for position, type in enumerate(call.outputs)
        ]
    else:
        outputs = [Value(call, args, call.outputs[0], device, site)]  # type: ignore[arg-type]
    if CAPTURES and (recorder := capturing()):
        recorder.recorded(call, operands, outputs)
        return outputs
    if call.checks and not check_on_host(call, operands, site):
        carrier: Any = whole if call.returns_tuple else outputs[0]
        PENDING_CHECKS.append(PendingCheck(ref(carrier), get_ident()))
    if call.start is not None:
        enqueue_collective(call, outputs)
    if OBSERVERS.of_ops is not None:
        OBSERVERS.of_ops(call, args, outputs)
    return outputs


def tie_outputs(outputs: Sequence[Value | None]) -> None:
    """Have a flush that computes one of a call's `outputs` compute those that are held too."""
    present = [output for output in outputs if output is not None]
    if TRANSFORMS:
        present = [*map(unbatched, present)]
    if present[0].device is not META:
        present[0].args[0].outputs = list(map(ref, present))


class PendingGraph(NamedTuple):
    """A value's slot is its position in `calls`, or `~position` in `leaves`."""

    calls: list[Value]
    """In the order of recording."""
    leaves: list[Value]
    wiring: tuple[Any, ...]
    """Each call's structure, followed by the slots of its arguments."""


def gather(roots: Iterable[Value]) -> PendingGraph:
    return wire(reachable(roots))


def wire(calls: list[Value]) -> PendingGraph:
    """Whatever `calls` read and do not compute is a leaf."""
    slots = dict(zip(calls, count()))
    leaves: list[Value] = []
    wiring: list[Any] = []
    for value in calls:
        wiring.append(value.call.structure)  # type: ignore[union-attr]
        for arg in value.args:
            slot = slots.get(arg)
            if slot is None:
                slot = slots[arg] = ~len(leaves)
                leaves.append(arg)
            wiring.append(slot)
    return tuple.__new__(PendingGraph, (calls, leaves, tuple(wiring)))  # quicker than calling it
