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
from jitloom._engine.counters import COUNTERS
from jitloom._engine.errors import JitloomError
from jitloom._engine.runtime.faults import FAILED, FAULTS
from jitloom._engine.runtime.lock import LOCK
from jitloom._engine.runtime.pending import Pending, gather, reachable
from jitloom._engine.runtime.plans import WIRINGS, Binding, Wiring
from jitloom._engine.runtime.transfer import move
from jitloom._engine.runtime.turns import WAITING, Recorded, due, taking
from jitloom._engine.runtime.value import (
    JOINT,
    UNCHECKED,
    Value,
    is_held,
    is_virtual,
    worth_storing,
)
from jitloom._engine.runtime.watching import WATCHERS, PlanRun, watched

MAX_CALLS = 16384
"""A longer graph is flushed in pieces, which keeps planning linear and lets the pieces repeat."""

_HISTORY = attrgetter("history")
_IN_TWO_LISTS = max(map(getrefcount, [object()])) + 1


class _Progress:
    is_flushing = False


_PROGRESS = _Progress()


def flush(roots: Sequence[Value], *, is_asked: bool = True) -> None:
    """Compute `roots`, and keep whichever values a handle holds that are computed on the way.

    Unless they were asked for, another thread's bad index raises `OtherThreadsFault`.
    """
    SIGNALS.deferred(_flush_alone, roots, is_asked, may_interrupt=True)


def _flush_alone(roots: Sequence[Value], is_asked: bool) -> None:
    with LOCK:
        was_flushing = _PROGRESS.is_flushing
        if SIGNALS.finish_run is not None:
            SIGNALS.finish_run()
        elif was_flushing:
            raise JitloomError(
                "Arrays cannot be computed while this thread is in the middle of computing others.",
                hint="Do not compute in `__del__` or in the handler of a real-time signal.",
            )
        try:
            _PROGRESS.is_flushing = True
            _flush(roots, is_asked)
        finally:
            _PROGRESS.is_flushing = was_flushing


def _flush(roots: Sequence[Value], is_asked: bool, may_divide: bool = True) -> None:
    roots = [root for root in roots if root.call is not None]
    if not roots:
        return None
    turns = due(reachable(roots)) if WAITING else ()
    for turn in turns:
        roots += turn.outputs
    pending = gather(roots)
    if len(pending.calls) > MAX_CALLS and may_divide:
        _flush_in_pieces(pending.calls, is_asked)
        del pending
        return _flush(roots, is_asked, may_divide=False)
    wiring = WIRINGS.get(pending.key) or WIRINGS.put(pending.key, Wiring(pending))
    if wiring.tied and (siblings := _held_siblings(pending, wiring)):
        del pending
        return _flush(roots + siblings, is_asked, may_divide=may_divide)
    passed: Sequence[Value] = ()
    try:
        if UNCHECKED:
            FAULTS.before_flush(pending.calls, pending.leaves)
        _run(pending, wiring, roots, turns)
        passed = pending.calls
    except CheckFailure as fault:
        raise FAULTS.failed(pending.calls, fault, is_asked=is_asked) from None
    finally:
        if UNCHECKED:
            FAULTS.after_flush(passed)
    return None


def _run(pending: Pending, wiring: Wiring, roots: list[Value], turns: Sequence[Recorded]) -> None:
    calls = pending.calls
    device = calls[-1].device
    wanted, reached = _outside_interest(pending, wiring, roots)
    choice = device, SETTINGS.plan_key, wanted, reached, len(wiring.saved)
    found = wiring.runs.get(choice)
    if found is None:
        binding = wiring.bind(pending, device, wanted, reached)
        found = wiring.runs.put(choice, (binding, binding.plan.bind(binding.sizes)))
    binding, run = found

    def commit(results: list[Memory]) -> None:
        orders = binding.plan.orders
        for position, n in enumerate(binding.outputs):
            value = calls[n]
            if value.call is not None:
                value.memory, value.order, value.device = (
                    results[position],
                    orders[position],
                    device,
                )
                value.call, value.args = None, ()

    COUNTERS.flushes += 1
    if WATCHERS.of_runs:
        origins = [(value.call, value.site) for value in calls]
        run = watched(run, PlanRun(device, binding.plan, binding.sizes, origins))
    if turns:
        run = taking(run, turns, device)
    run([x.memory if x.device is device else move(x, device) for x in pending.leaves], commit)
    for n, history in binding.survivors:
        calls[n].history = history


def retained_bytes(roots: Sequence[Value]) -> int:
    """The bytes of the computed values that only the pending work for `roots` keeps alive."""
    pending = gather(roots)
    readers = Counter([id(arg) for value in pending.calls for arg in value.args])
    counts = list(map(getrefcount, pending.leaves))
    return sum(
        leaf.memory.block.capacity
        for leaf, references in zip(pending.leaves, counts, strict=True)
        if not leaf.type.weak and references - readers[id(leaf)] < _IN_TWO_LISTS
    )


def preview(roots: Sequence[Value], device: Device | None) -> tuple[Binding, list[Value]] | None:
    """The plan that flushing `roots` would run, and the calls that its origins count."""
    with LOCK:
        roots = [root for root in roots if root.call is not None]
        if not roots:
            return None
        pending = gather(roots)
        wiring = Wiring(pending)
        wanted, reached = _outside_interest(pending, wiring, roots)
        device = device or pending.calls[-1].device
        return wiring.bind(pending, device, wanted, reached), pending.calls


def _held_siblings(pending: Pending, wiring: Wiring) -> list[Value]:
    """Outputs that would be left behind, such as a batch norm's running statistics.

    Each would keep its call pending, and so make the next such call's graph one step longer.
    """
    references = (each for n in wiring.tied for each in getattr(pending.calls[n], "outputs", ()))
    held = [v for each in references if (v := each()) and v.call is not None and is_held(v)]
    inside = set(pending.calls) if held else ()
    return [value for value in held if value not in inside and value.history is not FAILED]


def _outside_interest(
    pending: Pending, wiring: Wiring, roots: Sequence[Value]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The calls to store, and the calls and leaves that anything outside this graph refers to.

    Reference counts answer the second for every kind of owner at once. They can only err toward
    "referred to", which costs a buffer and never a result.
    """
    values = pending.calls + pending.leaves[::-1]
    spare = map(sub, map(getrefcount, values), wiring.inner_references)
    outside = [*compress(count(), map(_IN_TWO_LISTS.__lt__, spare))]
    asked, calls = set(roots), len(pending.calls)
    # A flush that repeats earlier work keeps all that is reached, or the next might repeat more.
    repeats = any(map(_HISTORY, pending.calls))
    wanted: set[Value] = set()
    for n in outside:
        if n >= calls:
            break
        value = values[n]
        if value in asked:
            wanted.add(value)
        elif value.type is not JOINT and (repeats or is_held(value)):
            wanted.update(worth_storing(value))
    stored = compress(count(), map(wanted.__contains__, pending.calls))
    return tuple(stored), tuple([n if n < calls else n - len(values) for n in outside])


def _flush_in_pieces(calls: list[Value], is_asked: bool) -> None:
    step = MAX_CALLS // 4
    last_reader = {arg: n for n, value in enumerate(calls) for arg in value.args}
    for end in range(step, len(calls), step):
        needed = [value for value in calls[end - step : end] if last_reader.pop(value, 0) >= end]
        calls[end - step : end] = [calls[-1]] * step  # let go of what has been computed
        stored = [value for value in needed if value.type is not JOINT and not is_virtual(value)]
        _flush(stored, is_asked, may_divide=False)
