"""Flushing: choose which pending values to store and which inputs to donate, and compute them.

A graph that has been flushed before finds its bound plan by two dictionary lookups: its exact key
gives a `_Topology`, and the external references to its values choose an entry of that.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from functools import partial
from itertools import compress, count
from operator import attrgetter, sub
from sys import getrefcount
from typing import Any, NamedTuple

from jitloom._engine.backends.base import LOCK, CheckFailure, Device, Plan
from jitloom._engine.backends.memory import Memory
from jitloom._engine.backends.settings import SETTINGS
from jitloom._engine.backends.signals import SIGNALS
from jitloom._engine.bounded import BoundedCache
from jitloom._engine.errors import JitloomError
from jitloom._engine.ir.call import Call, erase_shape, restore_shape
from jitloom._engine.ir.sizes import SizeCache
from jitloom._engine.runtime.checks import FAILED, PENDING_CHECKS, UNDO_LOG
from jitloom._engine.runtime.collectives import (
    PENDING_COLLECTIVES,
    PendingCollective,
    dequeue_collectives,
    due_collectives,
)
from jitloom._engine.runtime.executable import BoundPlan, CallGraph, CallNode, Executable, Use
from jitloom._engine.runtime.pending import PendingGraph, gather
from jitloom._engine.runtime.value import (
    TUPLE,
    TupleItem,
    Value,
    is_held,
    is_virtual,
    move,
    reachable,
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
    pending: PendingGraph, topology: _Topology, roots: list[Value], due: Sequence[PendingCollective]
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
    expected = dequeue_collectives(due, device) if due else ()
    bound.launch(inputs, commit, calls, expected)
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


class _Entry(NamedTuple):
    bound: BoundPlan
    outputs: list[int]
    """The slots of the calls that it stores."""
    dropped: list[tuple[int, tuple[set[int], int]]]
    """Each call that is computed but stays pending and reachable, and the status that it gets."""


class _Topology:
    """All that follows from a `PendingGraph.key` alone. It refers to no value."""

    def __init__(self, pending: PendingGraph) -> None:
        calls, leaves, _ = pending
        slot_of = {value: n for n, value in enumerate(calls)}
        slot_of |= {leaf: ~n for n, leaf in enumerate(leaves)}
        self.args = tuple([tuple([slot_of[arg] for arg in value.args]) for value in calls])
        self.use_counts = [0] * len(slot_of)
        """By slot, how many of the calls refer to the value."""
        for slots in self.args:
            for slot in slots:
                self.use_counts[slot] += 1
        self.tied = [n for n, x in enumerate(calls) if x.type is TUPLE and hasattr(x, "outputs")]
        """The calls whose outputs are best computed together."""
        self.calls: list[Any] = [value.call for value in calls]
        self.inputs = tuple([erase_shape(leaf.type) for leaf in leaves])
        self.orders = tuple([leaf.order for leaf in leaves])
        self.sizes = [extent for leaf in leaves for extent in leaf.type.shape]
        self.sizes += [n for call in self.calls if isinstance(call, Call) for n in call.sizes]
        ops = tuple([getattr(call, "structure", call) for call in self.calls])
        self.structure: Hashable = ops, self.args, self.inputs, self.orders
        """The key without its `sizes`."""
        known = _RECOMPUTED.get(self.structure)
        self.recomputed = _RECOMPUTED.put(self.structure, set()) if known is None else known
        """The calls that a later flush had to compute again, and so are now stored."""
        self.entries: BoundedCache[Any, _Entry] = BoundedCache(16)

    def plan(
        self, pending: PendingGraph, device: Device, wanted: Sequence[int], shared: Sequence[int]
    ) -> _Entry:
        """`wanted` and `shared` are what `_external_uses` gives."""
        _note_recomputation(pending.calls)
        live = {n if n < len(self.calls) else n - len(self.use_counts) for n in shared}
        stored = {*wanted, *(self.recomputed & live)}
        for n in reversed(range(len(self.args))):
            if n in live and n not in stored:
                live.update(self.args[n])
        donated = [n for n, x in enumerate(pending.leaves) if ~n not in live and not x.type.weak]
        outputs = sorted(stored)
        graph_at, structure = partial(self._call_graph, outputs), (self.structure, *outputs)
        executable = Executable(graph_at, device, _PLANS, structure)
        bound = executable.plan(self.sizes, self.orders, tuple(donated))
        left = [n for n in live - stored if n >= 0 and pending.calls[n].type is not TUPLE]
        dropped = [(n, (self.recomputed, n)) for n in left if not is_virtual(pending.calls[n])]
        return _Entry(bound, outputs, dropped)

    def _call_graph(self, outputs: list[int], vector: list[int]) -> CallGraph:
        sizes, nodes = iter(vector), {}
        inputs: list[Any] = [restore_shape(each, sizes) for each in self.inputs]
        uses = {~n: Use(~n) for n in range(len(inputs))}
        is_exact = all(type(size) is int for size in vector)  # so each call's own sizes serve
        for slot, (call, args) in enumerate(zip(self.calls, self.args, strict=True)):
            if type(call) is TupleItem:
                uses[slot] = Use(args[0], call.position)
                continue
            attributes, operands = call.attributes, list(call.operands)
            if call.sizes and not is_exact:
                attributes = call.op.with_sizes(call.structure.attributes, sizes)
                for position, is_read in enumerate(call.uses):
                    if not is_read:
                        operands[position] = restore_shape(erase_shape(operands[position]), sizes)
            for n, position in enumerate(call.used):
                operands[position] = uses[args[n]]
            uses[slot] = tuple.__new__(Use, (slot, 0, False))  # quicker than their constructors
            nodes[slot] = tuple.__new__(CallNode, (call.op, attributes, operands, ()))
        return CallGraph(inputs, nodes, [uses[slot] for slot in outputs])


_TOPOLOGIES: BoundedCache[tuple[Any, ...], _Topology] = BoundedCache(128)
_PLANS: SizeCache[Plan] = SizeCache(capacity=512)
_RECOMPUTED: BoundedCache[Hashable, set[int]] = BoundedCache(512)


def _note_recomputation(calls: Sequence[Value]) -> None:
    """Where newer calls read what a flush once dropped, have that flush store it from now on."""
    for value in calls:
        for arg in value.args if value.status is None else ():
            if arg.call is not None and isinstance(arg.status, tuple):
                recomputed, slot = arg.status
                recomputed.add(slot)


def clear_plans() -> None:
    for cache in (_TOPOLOGIES, _PLANS, _RECOMPUTED):
        cache.clear()
