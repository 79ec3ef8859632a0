"""The verifier of the loop IR, and the entry point for all levels. Graphs are in `ir/verify.py`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from jitloom._engine.compiler.nest import ExternCall, LoopProgram, Nest, Stages, Store
from jitloom._engine.compiler.terms import Buffer, Load, is_inner
from jitloom._engine.ir.algebra import bounds
from jitloom._engine.ir.expr import Axis, affine, axes_of, hint
from jitloom._engine.ir.graph import Graph
from jitloom._engine.ir.verify import InvalidIRError, expect, verify_graph


def verify(ir: Graph | Stages | LoopProgram, before: object = None, name: str = "input") -> None:
    """What pass `name` has taken over from `before` is not verified again."""
    try:
        if isinstance(ir, Graph):
            verify_graph(ir)
        elif isinstance(ir, Stages):
            _verify_stages(ir)
        else:
            _verify_program(ir, before if isinstance(before, LoopProgram) else None)
    except InvalidIRError as error:
        raise InvalidIRError(f"The IR after {name!r} is invalid: {error}.") from None


def _verify_stages(ir: Stages) -> None:
    _verify_dataflow(ir, [(stage.reads, stage.writes) for stage in ir.stages])
    for stage in ir.stages:
        if not isinstance(stage, ExternCall):
            loops = (*stage.axes, *stage.reduced, *filter(None, [stage.split]))
            _verify_bound(axes_of(stage.offset, *stage.mask) | stage.value.axes, loops)


def _verify_program(ir: LoopProgram, before: LoopProgram | None) -> None:
    known = {id(kernel.nest) for kernel in before.kernels} if before else set()
    for kernel in ir.kernels:
        if kernel.nest and id(kernel.nest) not in known:
            _verify_nest(kernel.nest)
            for access in kernel.nest.accesses:
                _verify_in_bounds(access)
        if kernel.schedule and kernel.schedule.nest is not kernel.nest:
            _verify_nest(kernel.schedule.nest)
    if not ir.memory.places:
        _verify_dataflow(ir, [(kernel.reads, kernel.writes) for kernel in ir.kernels])
    elif before is None or before.memory is not ir.memory:
        _verify_places(ir)


def _verify_dataflow(
    ir: Stages | LoopProgram, steps: Sequence[tuple[list[Buffer], list[Buffer]]]
) -> None:
    defined = set(ir.inputs)
    for reads, writes in [*steps, (ir.outputs, [])]:
        expect(all(b in defined or b.size == 0 for b in reads), "a buffer is used before its store")
        expect(defined.isdisjoint(writes), "a buffer is defined twice")
        defined.update(writes)


def _verify_bound(used: Iterable[Axis], loops: Sequence[Axis]) -> None:
    # A loop of one step may have been dropped, since its axis can only be 0.
    unbound = [axis for axis in used if axis not in loops and axis.extent != 1]
    expect(not unbound, "no loop binds %s", unbound)


def _verify_nest(nest: Nest) -> None:
    loops = nest.outer + nest.inner
    expect(len({axis.name for axis in loops}) == len(loops), "the loops %s share a name", loops)
    is_sorted = nest.base or nest.inner == tuple(filter(is_inner, loops))  # a GPU flattens scatters
    expect(is_sorted, "%s mixes inner and outer loops", loops)
    expect(nest.vector in (None, *loops), "no loop binds the vector axis %s", nest.vector)
    _verify_bound(axes_of(*nest.indices), loops)
    for store in nest.stores:
        expect(store.value.dtype is store.buffer.dtype, "a store changes the dtype")
        _verify_bound(store.value.axes, loops if store.is_per_element else nest.outer)


def _verify_in_bounds(access: Load | Store) -> None:
    """Only for an affine offset without a mask is range analysis exact."""
    if not access.mask and affine(access.offset):
        low, high = bounds(access.offset)
        if low is not None and high is not None:
            fits = 0 <= hint(low) <= hint(high) < hint(access.buffer.size)
            expect(fits, "offset %s leaves a buffer of %s", access.offset, access.buffer.size)


def _verify_places(ir: LoopProgram) -> None:
    """No kernel overwrites a buffer that is still to be read."""
    places = ir.memory.places
    last_read = {buffer: n for n, kernel in enumerate(ir.kernels) for buffer in kernel.reads}
    last_read |= dict.fromkeys([*ir.outputs, *(set(ir.inputs) - ir.donated)], len(ir.kernels))
    expect(places.keys() >= last_read.keys(), "a buffer has no place")

    def span(buffer: Buffer) -> tuple[object, int, int]:
        start = hint(places[buffer].offset)
        return places[buffer][:2], start, start + hint(buffer.nbytes)

    live = {buffer: span(buffer) for buffer in ir.inputs}
    for number, kernel in enumerate(ir.kernels):
        live = {b: at for b, at in live.items() if last_read.get(b, -1) > number}
        for buffer in kernel.writes:
            block, start, end = span(buffer)
            clobbers = any(b == block and s < end and start < e for b, s, e in live.values())
            expect(not clobbers, "kernel %s overwrites a buffer that is still live", number)
            live[buffer] = block, start, end
