"""Loop fusion: gather stages into groups that share their loops, and make each group a kernel.

A group loops over rows, and within a row over the axes that its reductions share. A stage can
join if it runs once for each row or once for each element, and reads what the group writes only
at the point where it is written. That covers element-wise chains, the producers and consumers of
a reduction, dependent reductions such as softmax, siblings, and a library call's epilogue.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from graphlib import TopologicalSorter

from jitloom._engine.compiler import terms
from jitloom._engine.compiler.nest import (
    ExternCall,
    Kernel,
    LoopProgram,
    Nest,
    Stage,
    Stages,
    Store,
)
from jitloom._engine.compiler.target import Target
from jitloom._engine.compiler.terms import Accumulator, Buffer, Check, Substitution, Term, make
from jitloom._engine.ir.algebra import coordinates, indices, ravel, substitute, unravel
from jitloom._engine.ir.collective import Wait
from jitloom._engine.ir.expr import (
    Axis,
    Index,
    affine,
    axes_of,
    extents_of,
    hint,
    step_hint,
    volume,
)
from jitloom._engine.ir.node import LibraryCall

Placement = dict[Axis, Index]
"""A stage's axes in terms of its group's."""
Leaders = dict[Buffer, Buffer]
"""For a buffer, the first that its group writes at the same offsets."""


@dataclass(eq=False)
class Group:
    number: int
    axes: tuple[Axis, ...] = ()
    inner: frozenset[Axis] = frozenset()
    split: Axis | None = None
    extern: ExternCall | None = None
    members: list[tuple[Stage, Placement]] = field(default_factory=list)
    is_open: bool = True
    terms: int = 0
    writes: dict[Buffer, Index] = field(default_factory=dict)
    touches: dict[Buffer, Index] = field(default_factory=dict)
    needs: set[Group] = field(default_factory=set)
    ancestors: int = 0
    """A bit for each group that must run first, directly or not."""
    has_successors: bool = False

    @property
    def reads(self) -> set[Buffer]:
        fused = {buffer for stage, _ in self.members for buffer in stage.reads}
        return fused.union(self.extern.reads if self.extern else ())


def fuse(ir: Stages, target: Target) -> LoopProgram:
    groups = _in_order(_group(ir, target), ir.donated, set(ir.outputs))
    needed = {b for group in groups for b in group.reads if b not in group.writes}.union(ir.outputs)
    kernels = []
    for group in groups:
        origins = {origin for stage, _ in group.members for origin in stage.origins}
        if group.extern:
            origins.add(group.extern.node.origin)
        nest = _assemble(group, needed) if group.members else None
        kernels.append(Kernel(nest, group.extern, frozenset(origins)))
    return LoopProgram(kernels, ir.inputs, ir.outputs, ir.orders, ir.donated)


def without_fusion(ir: Stages, target: Target) -> LoopProgram:
    """A kernel for each stage."""
    return fuse(ir, replace(target, max_fused_terms=0))


def _group(ir: Stages, target: Target) -> list[Group]:
    groups: list[Group] = []
    writers: dict[Buffer, Group] = {}
    readers: dict[Buffer, list[Group]] = {}
    leaders: Leaders = {}
    recent = slice(-target.max_siblings, None)
    for stage in ir.stages:
        needs = dict.fromkeys(writers[buffer] for buffer in stage.reads if buffer in writers)
        group = None
        if isinstance(stage, Stage) and stage.base is None:
            large = [b for b in stage.reads if b.size == volume(stage.axes + stage.reduced) != 1]
            siblings = [g for b in large for g in readers.get(leaders.get(b, b), [])[recent]]
            producers = sorted(needs, key=lambda group: -group.number)
            # An update is no epilogue, which would run too early for it to be done in place.
            updates = not ir.donated.isdisjoint(large)
            room = target.max_fused_terms - len(stage.terms)
            candidates = (g for g in producers + siblings if g.is_open and g.terms <= room)
            fit = (g for g in candidates if not (updates and g.extern))
            group = next((g for g in fit if _join(stage, g, needs, leaders, target)), None)
        if group is None:
            group = _start(stage, len(groups))
            groups.append(group)
        _depend(group, needs, groups)
        writers.update(dict.fromkeys(stage.writes, group))
        if group.split:  # partial results that are made together are combined together
            place = group.writes[stage.buffer]
            leaders[stage.buffer] = next(b for b, at in group.writes.items() if at == place)
        for buffer in stage.reads:
            if group not in readers.setdefault(buffer, [])[recent]:
                readers[buffer].append(group)
    return groups


def _start(stage: Stage | ExternCall, number: int) -> Group:
    if isinstance(stage, ExternCall):
        space = stage.primitive.epilogue_space if isinstance(stage.primitive, LibraryCall) else None
        group = Group(number, indices(*space or (), prefix="g"), extern=stage, is_open=bool(space))
        offset = ravel(coordinates(group.axes), space or ())
        group.writes[stage.buffer] = group.touches[stage.buffer] = offset
        return group
    own = stage.axes + stage.reduced
    axes = indices(*extents_of(own), prefix="g")
    group = Group(number, axes, is_open=stage.base is None)
    _admit(stage, group, dict(zip(own, axes, strict=True)))
    return group


def _admit(stage: Stage, group: Group, placement: Placement) -> None:
    placed = Substitution(placement)
    group.members.append((stage, placement))
    group.terms += len(stage.terms)
    if stage.reduced:
        group.inner, group.split = axes_of(*(placement[a] for a in stage.reduced)), stage.split
    for load in stage.loads:
        if load.buffer not in group.touches and _dense_axes(load.offset, load.buffer):
            group.touches[load.buffer] = placed.index(load.offset)
    group.writes[stage.buffer] = group.touches[stage.buffer] = placed.index(stage.offset)


def _dense_axes(offset: Index, buffer: Buffer) -> list[Axis] | None:
    """The axes, outermost first, if `offset` visits each element of `buffer` exactly once."""
    strides, constant = affine(offset) or ({}, 1)
    axes = sorted(strides, key=lambda axis: -hint(strides[axis]))
    if constant == 0 and volume(axes) == buffer.size:
        return axes if ravel(axes, extents_of(axes)) == offset else None
    return None


def _join(
    stage: Stage, group: Group, needs: Iterable[Group], leaders: Leaders, target: Target
) -> bool:
    if any(other.ancestors >> group.number & 1 for other in needs):
        return False  # the stage needs something that needs the group
    for placement in _placements(stage, group, leaders):
        if _fits(stage, group, placement) and not _transposes(stage, group, placement, target):
            _admit(stage, group, placement)
            return True
    return False


def _placements(stage: Stage, group: Group, leaders: Leaders) -> Iterator[Placement]:
    """Line the stage up with the group through a buffer that both traverse, the largest first."""
    accesses = (
        (load, group.touches.get(leaders.get(load.buffer, load.buffer))) for load in stage.loads
    )
    shared = [(load, theirs) for load, theirs in accesses if theirs is not None]
    for load, theirs in sorted(shared, key=lambda pair: -hint(pair[0].buffer.size))[:2]:
        dense = _dense_axes(load.offset, load.buffer)
        if dense is None or group.split in axes_of(theirs):
            continue
        placement = _unravelled(theirs, dense)
        rest = [axis for axis in stage.axes + stage.reduced if axis not in dense]
        spare = [axis for axis in group.axes if axis not in axes_of(theirs)]
        if rest and volume(rest) != volume(spare):
            continue
        position = ravel(coordinates(spare), extents_of(spare))
        yield placement | _unravelled(position, rest)


def _unravelled(position: Index, axes: Sequence[Axis]) -> Placement:
    return dict(zip(axes, unravel(position, extents_of(axes)), strict=True))


def _fits(stage: Stage, group: Group, placement: Placement) -> bool:
    everything = frozenset(axis for axis in group.axes if axis.extent != 1)
    kept = axes_of(*(placement[axis] for axis in stage.axes))
    reduced = axes_of(*(placement[axis] for axis in stage.reduced))
    if volume(kept) != volume(stage.axes) or volume(reduced) != volume(stage.reduced):
        return False
    if stage.reduced:
        if group.extern or kept & reduced or kept | reduced != everything:
            return False
        if group.inner and (reduced, stage.split) != (group.inner, group.split):
            return False
    elif kept != everything and (group.split or kept != everything - group.inner):
        return False
    placed = Substitution(placement)
    written = (load for load in stage.loads if load.buffer in group.writes)
    return all(
        not load.buffer.is_barrier and placed.index(load.offset) == group.writes[load.buffer]
        for load in written
    )


def _transposes(stage: Stage, group: Group, placement: Placement, target: Target) -> bool:
    """Whether, as an epilogue, it would give each lane a cache line of its own in a large array.

    An epilogue's loops are its call's. A nest of its own can transpose in registers.
    """
    size = hint(stage.buffer.size)
    if not group.extern or size < target.min_copy_points:
        return False
    placed = Substitution(placement)
    large = (load for load in stage.loads if hint(load.buffer.size) >= size and not load.inputs)
    offsets = stage.offset, *(load.offset for load in large)
    return any(step_hint(placed.index(each), group.axes[-1]) >= target.lanes for each in offsets)


def _depend(group: Group, needs: Iterable[Group], groups: list[Group]) -> None:
    before = group.ancestors
    for other in needs:
        if other is not group:
            group.needs.add(other)
            group.ancestors |= other.ancestors | 1 << other.number
            other.has_successors = True
    if group.has_successors and group.ancestors != before:
        for other in groups:
            if other.ancestors >> group.number & 1:
                other.ancestors |= group.ancestors


def _in_order(groups: list[Group], donated: set[Buffer], outputs: set[Buffer]) -> list[Group]:
    """Keep the order of recording, but hold back a wait whose collective can run beside other
    work, and even longer a final update, until its old value is read."""
    bases = {stage.base for group in groups for stage, _ in group.members}

    def priority(group: Group) -> tuple[int, int]:
        if group.extern and group.extern.primitive == Wait(can_wait=True):
            return 1, group.number
        is_update = not group.has_successors and not group.extern and not group.inner
        checks = any(isinstance(t, Check) for stage, _ in group.members for t in stage.terms)
        overwrites = bool(group.reads & donated) and not outputs.isdisjoint(group.writes)
        is_scattered_into = not bases.isdisjoint(group.writes) and bool(group.reads & donated)
        return 2 * (((is_update and overwrites) or is_scattered_into) and not checks), group.number

    sorter = TopologicalSorter({group: group.needs for group in groups})
    sorter.prepare()
    ready: list[tuple[int, int]] = []
    order = []
    while sorter.is_active():
        for group in sorter.get_ready():
            heapq.heappush(ready, priority(group))
        order.append(groups[heapq.heappop(ready)[1]])
        sorter.done(order[-1])
    return order


def _assemble(group: Group, needed: set[Buffer]) -> Nest:
    """Forward each stage's value to its readers, and store only those that are needed elsewhere."""
    first, placement = group.members[0]
    inner_axes = axes_of(*(placement[a] for a in first.colliding)) if first.base else group.inner
    outer = indices(*(axis.extent for axis in group.axes if axis not in inner_axes))
    inner = indices(*(axis.extent for axis in group.axes if axis in inner_axes), prefix="r")
    old = sorted(group.axes, key=lambda axis: axis in inner_axes)
    renamed = dict(zip(old, coordinates(outer + inner), strict=True))

    values: dict[Buffer, Term] = {}
    stores = []
    if group.extern and group.extern.buffer in needed:
        tile = group.extern.buffer
        offset = ravel(coordinates(outer), extents_of(outer))
        stores.append(Store(tile, offset, terms.load(tile, offset)))
    for stage, placement in group.members:
        by = Substitution({a: substitute(i, renamed) for a, i in placement.items()}, values.get)
        value = by.term(stage.value)
        if stage.reduced:
            value = make(Accumulator, value.dtype, (value,), stage.op)
        values[stage.buffer] = value
        if stage.buffer in needed:
            combine = stage.op if stage.base else None
            offset, mask = by.index(stage.offset), by.mask(stage.mask)
            stores.append(Store(stage.buffer, offset, value, mask, combine))
    split = (group.split,) if group.split else ()
    return Nest(split + outer, inner, tuple(stores), group.split, base=first.base)
