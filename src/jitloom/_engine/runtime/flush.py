"""Compute pending values."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import compress, count
from operator import attrgetter, sub
from sys import getrefcount

from jitloom._engine.backends.base import CheckFailure, Device
from jitloom._engine.backends.memory import Memory
from jitloom._engine.backends.settings import SETTINGS
from jitloom._engine.backends.signals import SIGNALS
from jitloom._engine.errors import JitloomError
from jitloom._engine.runtime.executable import BoundPlan
from jitloom._engine.runtime.faults import FAILED, UNDO_LOG
from jitloom._engine.runtime.lock import LOCK
from jitloom._engine.runtime.pending import PendingGraph, gather, reachable
from jitloom._engine.runtime.plans import _TOPOLOGIES, _Topology
from jitloom._engine.runtime.transfer import move
from jitloom._engine.runtime.turns import (
    PENDING_COLLECTIVES,
    PendingCollective,
    dequeue_collectives,
    due_collectives,
)
from jitloom._engine.runtime.value import (
    PENDING_CHECKS,
    TUPLE,
    Value,
    is_held,
    is_virtual,
    worth_storing,
)

MAX_CALLS = 16384
"""A longer graph is flushed in chunks, which keeps planning linear and lets the chunks repeat."""

_STATUS = attrgetter("status")
_REFS_IN_TWO_LISTS = max(map(getrefcount, [object()])) + 1


class _State:
    is_flushing = False


_STATE = _State()


def flush(roots: Sequence[Value], *, is_asked: bool = True) -> None:
    """Compute `roots`, and keep whichever values a tensor holds that are computed on the way.

    Unless they were asked for, another thread's bad index raises `ForeignCheckFailure`.
    """
    SIGNALS.deferred(_flush_locked, roots, is_asked, may_interrupt=True)


def _flush_locked(roots: Sequence[Value], is_asked: bool) -> None:
    with LOCK:
        was_flushing = _STATE.is_flushing
        if SIGNALS.finish_run is not None:
            SIGNALS.finish_run()
        elif was_flushing:
            raise JitloomError(
                "Arrays cannot be computed while this thread is in the middle of computing others.",
                hint="Do not compute in `__del__` or in the handler of a real-time signal.",
            )
        try:
            _STATE.is_flushing = True
            _flush(roots, is_asked)
        finally:
            _STATE.is_flushing = was_flushing


def _flush(roots: Sequence[Value], is_asked: bool, may_split: bool = True) -> None:
    roots = [root for root in roots if root.call is not None]
    if not roots:
        return None
    collectives = due_collectives(reachable(roots)) if PENDING_COLLECTIVES else ()
    for each in collectives:
        roots += each.outputs
    pending = gather(roots)
    if len(pending.calls) > MAX_CALLS and may_split:
        _flush_in_chunks(pending.calls, is_asked)
        del pending
        return _flush(roots, is_asked, may_split=False)
    topology = _TOPOLOGIES.get(pending.key) or _TOPOLOGIES.put(pending.key, _Topology(pending))
    if topology.tied and (siblings := _held_siblings(pending, topology)):
        del pending
        return _flush(roots + siblings, is_asked, may_split=may_split)
    passed: Sequence[Value] = ()
    try:
        if PENDING_CHECKS:
            UNDO_LOG.before_flush(pending.calls, pending.leaves)
        _run(pending, topology, roots, collectives)
        passed = pending.calls
    except CheckFailure as failure:
        raise UNDO_LOG.failed(pending.calls, failure, is_asked=is_asked) from None
    finally:
        if PENDING_CHECKS:
            UNDO_LOG.after_flush(passed)
    return None


def _run(
    pending: PendingGraph,
    topology: _Topology,
    roots: list[Value],
    collectives: Sequence[PendingCollective],
) -> None:
    calls = pending.calls
    device = calls[-1].device
    wanted, shared = _external_uses(pending, topology, roots)
    key = device, SETTINGS.plan_key, wanted, shared, len(topology.recomputed)
    if (entry := topology.entries.get(key)) is None:
        entry = topology.plan(pending, device, wanted, shared)
        entry.bound.load()
        topology.entries.put(key, entry)
    bound, outputs, dropped = entry

    def commit(results: list[Memory]) -> None:
        orders = bound.plan.orders
        for position, n in enumerate(outputs):
            value = calls[n]
            if value.call is not None:
                value.memory, value.order = results[position], orders[position]
                value.device, value.call, value.args = device, None, ()

    inputs = [x.memory if x.device is device else move(x, device) for x in pending.leaves]
    bound.launch(
        inputs, commit, calls, dequeue_collectives(collectives, device) if collectives else ()
    )
    for n, status in dropped:
        calls[n].status = status


def retained_bytes(roots: Sequence[Value]) -> int:
    """The bytes of the computed values that only the pending work for `roots` keeps alive."""
    pending = gather(roots)
    readers = Counter([id(arg) for value in pending.calls for arg in value.args])
    counts = list(map(getrefcount, pending.leaves))
    return sum(
        leaf.memory.block.capacity
        for leaf, references in zip(pending.leaves, counts, strict=True)
        if not leaf.type.weak and references - readers[id(leaf)] < _REFS_IN_TWO_LISTS
    )


def preview(roots: Sequence[Value], device: Device | None) -> tuple[BoundPlan, list[Value]] | None:
    """The plan that flushing `roots` would run, and the calls that its origins index."""
    with LOCK:
        roots = [root for root in roots if root.call is not None]
        if not roots:
            return None
        pending = gather(roots)
        topology = _Topology(pending)
        wanted, shared = _external_uses(pending, topology, roots)
        device = device or pending.calls[-1].device
        return topology.plan(pending, device, wanted, shared).bound, pending.calls


def _held_siblings(pending: PendingGraph, topology: _Topology) -> list[Value]:
    """Outputs that would be left behind, such as a batch norm's running statistics.

    Each would keep its call pending, and so make the next such call's graph one step longer.
    """
    references = (each for n in topology.tied for each in getattr(pending.calls[n], "outputs", ()))
    held = [v for each in references if (v := each()) and v.call is not None and is_held(v)]
    inside = set(pending.calls) if held else ()
    return [value for value in held if value not in inside and value.status is not FAILED]


def _external_uses(
    pending: PendingGraph, topology: _Topology, roots: Sequence[Value]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The calls to store, and the values that anything outside this graph refers to.

    Both are positions among the calls followed by the reversed leaves. Reference counts give the
    second for every kind of owner at once. An excess count costs a buffer, and never a result.
    """
    values = pending.calls + pending.leaves[::-1]
    extra = map(sub, map(getrefcount, values), topology.use_counts)
    external = tuple(compress(count(), map(_REFS_IN_TWO_LISTS.__lt__, extra)))
    asked, calls = set(roots), len(pending.calls)
    # A flush that repeats earlier work keeps all that is reached, or the next might repeat more.
    recomputes = any(map(_STATUS, pending.calls))
    wanted: set[Value] = set()
    for n in external:
        if n >= calls:
            break
        value = values[n]
        if value in asked:
            wanted.add(value)
        elif value.type is not TUPLE and (recomputes or is_held(value)):
            wanted.update(worth_storing(value))
    stored = compress(count(), map(wanted.__contains__, pending.calls))
    return tuple(stored), external


def _flush_in_chunks(calls: list[Value], is_asked: bool) -> None:
    step = MAX_CALLS // 4
    last_reader = {arg: n for n, value in enumerate(calls) for arg in value.args}
    for end in range(step, len(calls), step):
        needed = [value for value in calls[end - step : end] if last_reader.pop(value, 0) >= end]
        calls[end - step : end] = [calls[-1]] * step  # let go of what has been computed
        stored = [value for value in needed if value.type is not TUPLE and not is_virtual(value)]
        _flush(stored, is_asked, may_split=False)
