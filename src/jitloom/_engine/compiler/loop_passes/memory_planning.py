"""Memory planning: reuse dying buffers in place, and pack the other temporaries into one arena."""

from __future__ import annotations

from functools import reduce

from jitloom._engine.compiler.loop_passes.rounds import planned_loop
from jitloom._engine.compiler.nest import ExternCall, Kernel, LoopProgram, MemoryPlan, Place, Store
from jitloom._engine.compiler.target import Target
from jitloom._engine.compiler.terms import Buffer, Load
from jitloom._engine.ir.algebra import ceildiv, maximum
from jitloom._engine.ir.collective import Start, Wait
from jitloom._engine.ir.expr import Index, hint
from jitloom._engine.ir.external import External
from jitloom._engine.ir.node import Node

ALIGNMENT = 256


def plan_memory(program: LoopProgram, target: Target) -> LoopProgram:
    """Also drops the copies that would land on their own source."""
    kernels, inputs, outputs, _, donated, _ = program
    last_read = {buffer: n for n, kernel in enumerate(kernels) for buffer in kernel.reads}
    last_read |= dict.fromkeys([*outputs, *(set(inputs) - donated)], len(kernels))
    # A failure must leave the inputs whole, so none is overwritten while one can still come.
    last_check = max((n for n, kernel in enumerate(kernels) if _can_fail(kernel)), default=-1)

    owner = {buffer: buffer for buffer in inputs}
    lifetimes: dict[Buffer, list[int]] = {}
    kept = []
    for number, kernel in enumerate(kernels):
        for empty in [x for x in kernel.reads if x not in owner and x.size == 0]:  # never written
            owner[empty], lifetimes[empty] = empty, [number, number]
        dying = [
            buffer
            for buffer in dict.fromkeys(kernel.reads)
            if last_read[buffer] == number and (number > last_check or owner[buffer] not in donated)
        ]
        dying.sort(key=lambda buffer: owner[buffer] not in donated)
        reused = _in_place(kernel, dying)
        for buffer in kernel.writes:
            owner[buffer] = owner[reused[buffer]] if buffer in reused else buffer
            lifetimes.setdefault(owner[buffer], [number, number])[1] = last_read.get(buffer, number)
        if not _is_copy_onto_itself(kernel, reused):
            kept.append(kernel)

    places = {owner.setdefault(b, b): Place("output", n) for n, b in enumerate(outputs)}
    places |= {buffer: Place("input", n) for n, buffer in enumerate(inputs)}
    temporaries = {buffer: span for buffer, span in lifetimes.items() if buffer not in places}
    offsets, arena_bytes = _assign_offsets(temporaries)
    places |= {buffer: Place("arena", offset=offset) for buffer, offset in offsets.items()}
    everything = {buffer: places[first] for buffer, first in owner.items()}
    return program._replace(kernels=kept, memory=MemoryPlan(everything, arena_bytes))


def _can_fail(kernel: Kernel) -> bool:
    """By a bad index, in a user's own code, or by ranks that disagree or never answer."""
    if loop := planned_loop(kernel):
        return any(map(_can_fail, loop.body.kernels))
    can_raise = kernel.extern is not None and isinstance(kernel.extern.primitive, Wait | External)
    return can_raise or bool(kernel.nest and kernel.nest.checks)


def _in_place(kernel: Kernel, dying: list[Buffer]) -> dict[Buffer, Buffer]:
    """For each result that can overwrite a buffer that is read here for the last time, which."""
    nest, own = kernel.nest, kernel.own
    if nest and nest.base:
        return {own(nest.stores[0].buffer): own(nest.base)}
    match kernel.extern:
        case ExternCall(result, Node(primitive=Wait()), [started]):
            return {result: started}
        case ExternCall(result, Node(primitive=Start(parts=1)), [sent, *_]):
            return {result: sent} if sent in dying and sent.size == result.size else {}
    if nest is None or nest.inner:
        return {}
    free = [b for b in dying if not kernel.extern or b not in kernel.extern.reads]

    def can_overwrite(store: Store, buffer: Buffer) -> bool:
        result = store.buffer
        alike = buffer.size == result.size and buffer.dtype.itemsize == result.dtype.itemsize
        offsets = (load.offset for load in nest.loads if own(load.buffer) is buffer)
        return alike and all(offset == store.offset for offset in offsets)

    reused = {}
    for store in nest.stores:
        if found := next((buffer for buffer in free if can_overwrite(store, buffer)), None):
            free.remove(found)
            reused[own(store.buffer)] = found
    return reused


def _is_copy_onto_itself(kernel: Kernel, reused: dict[Buffer, Buffer]) -> bool:
    if kernel.extern or not kernel.nest or kernel.nest.base:
        return False
    return all(
        isinstance(store.value, Load)
        and not store.value.mask
        and reused.get(kernel.own(store.buffer)) is kernel.own(store.value.buffer)
        for store in kernel.nest.stores
    )


def _assign_offsets(lifetimes: dict[Buffer, list[int]]) -> tuple[dict[Buffer, Index], Index]:
    """Offsets at which buffers that are alive together do not overlap, and the bytes needed."""
    sizes = {buffer: ceildiv(buffer.nbytes, ALIGNMENT) * ALIGNMENT for buffer in lifetimes}
    offsets: dict[Buffer, Index] = {}

    # Fixed sizes, largest first, each in the lowest gap that holds it.
    placed: list[tuple[int, int, int, int]] = []
    fixed = {buffer: size for buffer, size in sizes.items() if isinstance(size, int)}
    for buffer in sorted(fixed, key=lambda buffer: -fixed[buffer]):
        first, last = lifetimes[buffer]
        offset = 0
        for start, end in sorted((s, e) for s, e, f, l in placed if f <= last and first <= l):  # noqa: E741
            if start >= offset + fixed[buffer]:
                break
            offset = max(offset, end)
        offsets[buffer] = offset
        placed.append((offset, offset + fixed[buffer], first, last))
    end_of_arena: Index = max((end for _, end, _, _ in placed), default=0)

    # Symbolic sizes share slots, each as large as the largest that it will hold.
    slots: list[list[Buffer]] = []
    for buffer in (buffer for buffer in lifetimes if buffer not in fixed):
        idle = [slot for slot in slots if lifetimes[slot[-1]][1] < lifetimes[buffer][0]]
        nearest = min(idle, key=lambda s: abs(hint(sizes[s[0]] - sizes[buffer])), default=None)
        if nearest is None:
            slots.append([buffer])
        else:
            nearest.append(buffer)
    for slot in slots:
        offsets |= dict.fromkeys(slot, end_of_arena)
        end_of_arena += reduce(maximum, dict.fromkeys(sizes[buffer] for buffer in slot))
    return offsets, end_of_arena
