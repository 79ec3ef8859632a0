"""Give every buffer a place: in an input, in an output, or in the plan's arena."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from jitloom._engine.compiler.loop_passes.lowering import ExternCall
from jitloom._engine.compiler.nest import Kernel, Store
from jitloom._engine.compiler.terms import Buffer, Load
from jitloom._engine.ir.algebra import ceildiv, maximum
from jitloom._engine.ir.collective import Start, Wait
from jitloom._engine.ir.expr import Index, hint
from jitloom._engine.ir.node import Node

ALIGNMENT = 256


class Place(NamedTuple):
    region: Literal["input", "output", "arena"]
    number: int = 0
    offset: Index = 0


@dataclass(frozen=True)
class MemoryPlan:
    places: dict[Buffer, Place]
    arena_bytes: Index


def plan_memory(
    kernels: list[Kernel], inputs: list[Buffer], outputs: list[Buffer], donated: set[Buffer]
) -> tuple[list[Kernel], MemoryPlan]:
    """Also drops the copies that would land on their own source."""
    last_read = {buffer: n for n, kernel in enumerate(kernels) for buffer in kernel.reads}
    last_read |= dict.fromkeys([*outputs, *(set(inputs) - donated)], len(kernels))
    # A failure must leave the inputs whole, so none is overwritten while one can still come.
    last_check = max((n for n, kernel in enumerate(kernels) if _can_fail(kernel)), default=-1)

    home = {buffer: buffer for buffer in inputs}
    spans: dict[Buffer, list[int]] = {}
    kept = []
    for number, kernel in enumerate(kernels):
        dying = [
            buffer
            for buffer in dict.fromkeys(kernel.reads)
            if last_read[buffer] == number and (number > last_check or home[buffer] not in donated)
        ]
        dying.sort(key=lambda buffer: home[buffer] not in donated)
        reused = _in_place(kernel, dying)
        for buffer in kernel.writes:
            home[buffer] = home[reused[buffer]] if buffer in reused else buffer
            spans.setdefault(home[buffer], [number, number])[1] = last_read.get(buffer, number)
        if not _is_copy_onto_itself(kernel, reused):
            kept.append(kernel)

    places = {home.setdefault(b, b): Place("output", n) for n, b in enumerate(outputs)}
    places |= {buffer: Place("input", n) for n, buffer in enumerate(inputs)}
    offsets, arena_bytes = _pack({b: span for b, span in spans.items() if b not in places})
    places |= {buffer: Place("arena", offset=offset) for buffer, offset in offsets.items()}
    everything = {buffer: places[first] for buffer, first in home.items()}
    return kept, MemoryPlan(everything, arena_bytes)


def _can_fail(kernel: Kernel) -> bool:
    """By a bad index, or by ranks that disagree or never answer."""
    waits = kernel.extern is not None and isinstance(kernel.extern.primitive, Wait)
    return waits or bool(kernel.nest and kernel.nest.checks)


def _in_place(kernel: Kernel, dying: list[Buffer]) -> dict[Buffer, Buffer]:
    """For each result that can overwrite a buffer that is read here for the last time, which."""
    nest = kernel.nest
    if nest and nest.start:
        return {nest.stores[0].buffer: nest.start}
    match kernel.extern:
        case ExternCall(result, Node(primitive=Wait()), [started]):
            return {result: started}
        case ExternCall(result, Node(primitive=Start(parts=1)), [sent, *_]):
            return {result: sent} if sent in dying and sent.size == result.size else {}
    if nest is None or nest.inner:
        return {}
    free = [b for b in dying if not kernel.extern or b not in kernel.extern.reads]

    def can_overwrite(store: Store, buffer: Buffer) -> bool:
        alike = (buffer.dtype.itemsize, buffer.size) == (
            store.buffer.dtype.itemsize,
            store.buffer.size,
        )
        return alike and all(x.offset == store.offset for x in nest.loads if x.buffer is buffer)

    reused = {}
    for store in nest.stores:
        if found := next((buffer for buffer in free if can_overwrite(store, buffer)), None):
            free.remove(found)
            reused[store.buffer] = found
    return reused


def _is_copy_onto_itself(kernel: Kernel, reused: dict[Buffer, Buffer]) -> bool:
    if kernel.extern or not kernel.nest or kernel.nest.start:
        return False
    return all(
        isinstance(store.value, Load)
        and not store.value.mask
        and reused.get(store.buffer) is store.value.buffer
        for store in kernel.nest.stores
    )


def _pack(spans: dict[Buffer, list[int]]) -> tuple[dict[Buffer, Index], Index]:
    """Offsets at which buffers that are alive together do not overlap, and the bytes needed."""
    sizes = {buffer: ceildiv(buffer.nbytes, ALIGNMENT) * ALIGNMENT for buffer in spans}
    offsets: dict[Buffer, Index] = {}

    # Fixed sizes, largest first, each in the lowest gap that holds it.
    placed: list[tuple[int, int, int, int]] = []
    fixed = {buffer: size for buffer, size in sizes.items() if isinstance(size, int)}
    for buffer in sorted(fixed, key=lambda buffer: -fixed[buffer]):
        first, last = spans[buffer]
        offset = 0
        for start, end in sorted((s, e) for s, e, f, l in placed if f <= last and first <= l):  # noqa: E741
            if start >= offset + fixed[buffer]:
                break
            offset = max(offset, end)
        offsets[buffer] = offset
        placed.append((offset, offset + fixed[buffer], first, last))
    end_of_arena: Index = max((end for _, end, _, _ in placed), default=0)

    # Symbolic sizes take turns in slots, each as large as the largest that it will hold.
    slots: list[list[Buffer]] = []
    for buffer in (buffer for buffer in spans if buffer not in fixed):
        idle = [slot for slot in slots if spans[slot[-1]][1] < spans[buffer][0]]
        nearest = min(idle, key=lambda s: abs(hint(sizes[s[0]] - sizes[buffer])), default=None)
        if nearest is None:
            slots.append([buffer])
        else:
            nearest.append(buffer)
    for slot in slots:
        offsets |= dict.fromkeys(slot, end_of_arena)
        width = sizes[slot[0]]
        for size in dict.fromkeys(sizes[buffer] for buffer in slot):
            width = maximum(width, size)
        end_of_arena += width
    return offsets, end_of_arena
