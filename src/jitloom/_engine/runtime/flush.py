"""Compute pending values."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from itertools import compress, count
from operator import attrgetter, sub
from sys import getrefcount

from jitloom._engine.counters import COUNTERS
from jitloom._engine.devices.base import Device, Fault
from jitloom._engine.devices.pool import Memory
from jitloom._engine.devices.settings import SETTINGS
from jitloom._engine.runtime.pending import Pending, gather, reachable
from jitloom._engine.runtime.plans import WIRINGS, Binding, Wiring
from jitloom._engine.runtime.sites import describe
from jitloom._engine.runtime.transfer import move
from jitloom._engine.runtime.turns import WAITING, due, taking
from jitloom._engine.runtime.value import JOINT, Value, is_held, is_virtual, worth_storing
from jitloom._engine.runtime.watching import WATCHERS, PlanRun, watched

MAX_CALLS = 16384
"""A longer graph is flushed in pieces, which keeps planning linear and lets the pieces repeat."""

FAILED = "failed"
"""The history of a value that raises when it is read."""

LOCK = threading.RLock()
os.register_at_fork(
    before=LOCK.acquire,
    after_in_parent=LOCK.release,
    after_in_child=LOCK._at_fork_reinit,  # type: ignore[attr-defined]
)

_HISTORY = attrgetter("history")
_IN_TWO_LISTS = max(map(getrefcount, [object()])) + 1


def flush(roots: Sequence[Value], *, may_divide: bool = True) -> None:
    """Compute `roots`, and keep whichever values a handle holds that are computed on the way."""
    with LOCK:
        roots = [root for root in roots if root.call is not None]
        if not roots:
            return None
        turns = due(reachable(roots)) if WAITING else ()
        for turn in turns:
            roots += turn.outputs
        pending = gather(roots)
        if len(pending.calls) > MAX_CALLS and may_divide:
            _flush_in_pieces(pending.calls)
            del pending
            return flush(roots, may_divide=False)
        device = pending.calls[-1].device
        wiring = WIRINGS.get(pending.key) or WIRINGS.put(pending.key, Wiring(pending))
        if wiring.tied and (siblings := _held_siblings(pending, wiring)):
            del pending
            return flush(roots + siblings, may_divide=may_divide)
        wanted, reached = _outside_interest(pending, wiring, roots)
        choice = device, SETTINGS.plan_key, wanted, reached, len(wiring.saved)
        found = wiring.runs.get(choice)
        if found is None:
            binding = wiring.bind(pending, device, wanted, reached)
            found = wiring.runs.put(choice, (binding, binding.plan.bind(binding.sizes)))
        binding, run = found
        calls = pending.calls

        def commit(results: list[Memory]) -> None:
            for n, memory, order in zip(binding.outputs, results, binding.plan.orders, strict=True):
                value = calls[n]
                value.memory, value.order, value.device = memory, order, device
                value.call, value.args = None, ()

        COUNTERS.flushes += 1
        if WATCHERS.of_runs:
            origins = [(value.call, value.site) for value in calls]
            run = watched(run, PlanRun(device, binding.plan, binding.sizes, origins))
        if turns:
            run = taking(run, turns, device)
        try:
            run(
                [x.memory if x.device is device else move(x, device) for x in pending.leaves],
                commit,
            )
        except Fault as fault:
            raise _failed(calls, fault) from None
        for n, history in binding.survivors:
            calls[n].history = history
        return None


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
    outside = [n for n, others in enumerate(spare) if others > _IN_TWO_LISTS]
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


def _flush_in_pieces(calls: list[Value]) -> None:
    step = MAX_CALLS // 4
    last_reader = {arg: n for n, value in enumerate(calls) for arg in value.args}
    for end in range(step, len(calls), step):
        needed = [value for value in calls[end - step : end] if last_reader.pop(value, 0) >= end]
        calls[end - step : end] = [calls[-1]] * step  # let go of what has been computed
        stored = [value for value in needed if value.type is not JOINT and not is_virtual(value)]
        flush(stored, may_divide=False)


def _failed(calls: list[Value], fault: Fault) -> IndexError:
    """Mark what depends on the fault, so that only reading it raises again."""
    culprit = calls[fault.origin]
    culprit.history = FAILED
    for value in calls[fault.origin :]:
        if any(arg.history is FAILED for arg in value.args):
            value.history = FAILED
    name = getattr(culprit.call, "op", "an op")
    return IndexError(f"{name}: {fault}, at {describe(culprit.site)}.")
