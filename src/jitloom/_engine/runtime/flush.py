"""Flushing: choose which pending values to store and which inputs to donate, and compute them.

A graph that has been flushed before finds its work by dictionary lookups: its wiring gives a
`_Topology`, and the external references to its values choose an entry of that. It runs as one plan,
or as a sequence of regions.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Sequence
from itertools import chain, compress, count
from operator import attrgetter, sub
from sys import getrefcount
from typing import Any, NamedTuple, TypeAlias

from jitloom._engine.backends.base import LOCK, CheckFailure, Device
from jitloom._engine.backends.memory import Memory
from jitloom._engine.backends.settings import SETTINGS
from jitloom._engine.backends.signals import SIGNALS
from jitloom._engine.bounded import BoundedCache
from jitloom._engine.counters import COUNTERS
from jitloom._engine.errors import JitloomError
from jitloom._engine.runtime.checks import FAILED, PENDING_CHECKS, UNDO_LOG
from jitloom._engine.runtime.collectives import (
    PENDING_COLLECTIVES,
    PendingCollective,
    dequeue_collectives,
    due_collectives,
)
from jitloom._engine.runtime.executable import BoundPlan
from jitloom._engine.runtime.pending import PendingGraph, gather
from jitloom._engine.runtime.regions import (
    MIN_CALLS,
    FlushSite,
    Tiering,
    clear_sites,
    first_slice,
    token,
)
from jitloom._engine.runtime.state import take_initial_values
from jitloom._engine.runtime.steps import Step, plan_steps, still_reached, whole_subgraph
from jitloom._engine.runtime.subgraphs import SMALL, Subgraph, call_of, clear_subgraphs, side_vector
from jitloom._engine.runtime.value import (
    TUPLE,
    Value,
    is_virtual,
    move,
    must_be_stored,
    reachable,
    worth_storing,
)

EARLIER_SIZES = 3

_STATUS, _ORDER = attrgetter("status"), attrgetter("order")
_REFS_IN_TWO_LISTS = max(map(getrefcount, [object()])) + 1


class _State:
    is_flushing = False
    flushes_begun = 0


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


def _flush(roots: Sequence[Value], is_asked: bool, *, is_slice: bool = False) -> None:
    roots = [root for root in roots if root.call is not None]
    if not roots:
        return None
    if (budget := roots[0].device.pool.budget) >= 0 and not is_slice:
        while early := first_slice(roots, budget // 2):
            _flush(early, is_asked, is_slice=True)
        return _flush(roots, is_asked, is_slice=True)
    _STATE.flushes_begun += 1
    due = due_collectives(reachable(roots)) if PENDING_COLLECTIVES else ()
    for each in due:
        roots += each.outputs
    pending = gather(roots)
    key = pending.wiring, *map(_ORDER, pending.leaves)
    topologies = _TOPOLOGIES[len(pending.calls) > SMALL]
    if (topology := topologies.get(key)) is None:
        if initial := take_initial_values(pending.calls):
            del pending
            _flush(initial, is_asked)
            del initial  # or the step could not overwrite them
            return _flush(roots, is_asked)
        topology = topologies.put(key, _Topology(pending))
    if topology.tied and (siblings := _held_siblings(pending, topology)):
        del pending
        return _flush(roots + siblings, is_asked)
    passed: Sequence[Value] = ()
    try:
        if topology.tiering is None or topology.tiering.is_whole():
            if PENDING_CHECKS:
                UNDO_LOG.before_flush(pending.calls, pending.leaves)
            _run_whole(pending, topology, roots, due)
        elif not _run_regions(pending, topology, roots, due):
            del pending
            return _flush(roots, is_asked)
        passed = pending.calls
    except CheckFailure as failure:
        raise UNDO_LOG.failed(pending.calls, failure, is_asked=is_asked) from None
    finally:
        if PENDING_CHECKS:
            UNDO_LOG.after_flush(passed)
    return None


def _run_whole(
    pending: PendingGraph, topology: _Topology, roots: list[Value], due: Sequence[PendingCollective]
) -> None:
    calls = pending.calls
    device = calls[-1].device
    wanted, shared = _external_uses(pending, topology, roots)
    key = device, SETTINGS.plan_key, wanted, shared, len(topology.recomputed)
    if (entry := topology.wholes.get(key)) is None:
        entry = topology.wholes.put(key, topology.whole(pending, device, wanted, shared))
    subgraph, outputs, dropped = entry
    if not (bound := subgraph.bound(pending, topology.earlier_sizes)).is_loaded:
        bound.load()
    COUNTERS.flushes += 1
    _launch(bound, calls, pending.leaves, outputs, due)
    for n, status in dropped:
        calls[n].status = status


def _run_regions(
    pending: PendingGraph, topology: _Topology, roots: list[Value], due: Sequence[PendingCollective]
) -> bool:
    """Gives False if a signal's handler has computed meanwhile, which outdates the steps.

    Each region commits its results, so a failure or Ctrl-C leaves a shorter pending graph. For the
    same reason the undo log keeps its old values throughout.
    """
    assert topology.tiering is not None
    values, site = pending.calls, topology.tiering.site
    device, last, begun = values[-1].device, values[-1], _STATE.flushes_begun
    wanted, shared = _external_uses(pending, topology, roots)
    key = device, SETTINGS.plan_key, wanted, shared, len(site.recomputed), *map(call_of, values)
    if (entry := topology.sequences.get(key)) is None:
        entry = _sequence(pending, device, wanted, shared, site)
        if topology.sequences and len(topology.earlier_sizes) < EARLIER_SIZES:
            topology.earlier_sizes.append(side_vector(pending))
        topology.sequences.put(key, entry)
    steps, dropped = entry
    values += reversed(pending.leaves)
    value_at = values.__getitem__
    COUNTERS.flushes += 1
    for bound, calls, inputs, outputs, released, collectives in steps:
        own, due = due[:collectives], due[collectives:]
        try:
            _launch(bound, [*map(value_at, calls)], [*map(value_at, inputs)], outputs, own)
        except CheckFailure as failure:
            failure.origin = calls[failure.origin]
            raise
        for n in released:
            values[n] = last
        SIGNALS.interrupt(tuple)
        if _STATE.flushes_begun != begun:
            return False
    for n, status in dropped:
        values[n].status = status
    return True


def _launch(
    bound: BoundPlan,
    calls: list[Value],
    leaves: list[Value],
    outputs: Sequence[int],
    due: Sequence[PendingCollective],
) -> None:
    device = bound.device

    def commit(results: list[Memory]) -> None:
        orders = bound.plan.orders
        for position, n in enumerate(outputs):
            value = calls[n]
            if value.call is not None:
                value.memory, value.order = results[position], orders[position]
                value.device, value.call, value.args = device, None, ()

    inputs = [x.memory if x.device is device else move(x, device) for x in leaves]
    bound.launch(inputs, commit, calls, dequeue_collectives(due, device) if due else ())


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
        topology = _Topology(pending, is_run=False)
        wanted, shared = _external_uses(pending, topology, roots)
        device = device or pending.calls[-1].device
        return topology.whole(pending, device, wanted, shared).subgraph.plan(pending), pending.calls


def _held_siblings(pending: PendingGraph, topology: _Topology) -> list[Value]:
    """Outputs that would be left behind, such as a batch norm's running statistics.

    Each would keep its call pending, and so make the next such call's graph one step longer.
    """
    references = (each for n in topology.tied for each in getattr(pending.calls[n], "outputs", ()))
    held = [v for each in references if (v := each()) and v.call is not None and must_be_stored(v)]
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
    if recomputes:
        _note_recomputation(pending.calls)
    wanted: set[Value] = set()
    for n in external:
        if n >= calls:
            break
        value = values[n]
        if value in asked:
            wanted.add(value)
        elif recomputes:
            wanted.update(_stand_ins([value]))
        elif value.type is not TUPLE and must_be_stored(value):
            wanted.update(worth_storing(value))
    stored = compress(count(), map(wanted.__contains__, pending.calls))
    return tuple(stored), external


def _stand_ins(values: Iterable[Value]) -> set[Value]:
    """What to store so that the readers of `values` repeat no earlier call.

    A call with several outputs, as a layer's gradient is, runs again for each that is read alone.
    """
    read = (x for value in values for x in (value.args if value.type is TUPLE else (value,)))
    return {each for x in read if x.call is not None for each in worth_storing(x)}


Dropped: TypeAlias = list[tuple[int, tuple[set[Any], Hashable]]]
"""Each call that is computed but stays pending and reachable, and the status that it gets."""


class _Whole(NamedTuple):
    subgraph: Subgraph
    outputs: Sequence[int]
    dropped: Dropped


class _Topology:
    """All that follows from a graph's wiring and its leaves' layouts. It refers to no value."""

    def __init__(self, pending: PendingGraph, *, is_run: bool = True) -> None:
        calls, leaves, wiring = pending
        slots = chain(range(len(calls)), range(-len(leaves), 0))
        self.use_counts = list(map(Counter(wiring).__getitem__, slots))
        """By slot, how many of the calls refer to the value."""
        self.tied = [n for n, x in enumerate(calls) if x.type is TUPLE and hasattr(x, "outputs")]
        """The calls whose outputs are best computed together."""
        self.recomputed: set[int] = set()
        """The calls that a later flush had to compute again, and so are now stored."""
        self.tiering = Tiering(pending) if is_run and len(calls) >= MIN_CALLS else None
        self.earlier_sizes = self.tiering.earlier_sizes if self.tiering else []
        """Of runs as regions, so that the first whole plan has symbols for the sizes that vary."""
        self.wholes: BoundedCache[Any, _Whole] = BoundedCache(16)
        self.sequences: BoundedCache[Any, tuple[list[Step], Dropped]] = BoundedCache(4)

    def whole(
        self, pending: PendingGraph, device: Device, wanted: Sequence[int], shared: Sequence[int]
    ) -> _Whole:
        """`wanted` and `shared` are what `_external_uses` gives."""
        values = pending.calls + pending.leaves[::-1]
        external = [values[n] for n in shared]
        reached = _stand_ins(external) if self.recomputed else ()
        outputs = tuple(sorted({*wanted, *(n for n in self.recomputed if values[n] in reached)}))
        stored = {values[n] for n in outputs}
        live = still_reached(pending.calls, external, stored)
        dropped: Dropped = [(n, (self.recomputed, n)) for n in _left(pending.calls, live - stored)]
        return _Whole(whole_subgraph(pending, outputs, live, device), outputs, dropped)


def _sequence(
    pending: PendingGraph,
    device: Device,
    wanted: Sequence[int],
    shared: Sequence[int],
    site: FlushSite,
) -> tuple[list[Step], Dropped]:
    calls, values = pending.calls, pending.calls + pending.leaves[::-1]
    external = [values[n] for n in shared]
    stored = {values[n] for n in wanted}
    if recomputed := site.recomputed:
        stored.update(x for x in _stand_ins(external) if token(x) in recomputed)
    plans = COUNTERS.plans
    steps, left = plan_steps(pending, stored, external, device, site)
    if COUNTERS.plans > plans + 1:
        device.compile(dict.fromkeys(step.bound.plan for step in steps))
    for step in steps:
        if not step.bound.is_loaded:
            step.bound.load()
    return steps, [(n, (recomputed, token(calls[n]))) for n in _left(calls, left)]


def _left(calls: list[Value], unstored: Collection[Value]) -> list[int]:
    slots = compress(count(), map(unstored.__contains__, calls))
    return [n for n in slots if calls[n].type is not TUPLE and not is_virtual(calls[n])]


_TOPOLOGIES: Sequence[BoundedCache[Any, _Topology]] = BoundedCache(1024), BoundedCache(128)


def _note_recomputation(calls: Sequence[Value]) -> None:
    """Where newer calls read what a flush once dropped, have that flush store it from now on."""
    for value in calls:
        for arg in value.args if value.status is None else ():
            if arg.call is not None and isinstance(arg.status, tuple):
                recomputed, key = arg.status
                recomputed.add(key)


def clear_plans() -> None:
    for cache in _TOPOLOGIES:
        cache.clear()
    clear_subgraphs()
    clear_sites()
