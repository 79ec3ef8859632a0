"""Gather stages into groups that can share their loops, and put the groups in order.

A group loops over rows, and within a row over the axes that its reductions share. A stage can
join if it runs once for each row or once for each element, and reads what the group writes only
at the point where it is written. That covers element-wise chains, the producers and consumers of
a reduction, dependent reductions such as softmax, siblings, and a routine's epilogue.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from jitloom._engine.compiler.loop_passes.lowering import ExternCall, Stage, Staged
from jitloom._engine.compiler.target import LibraryCall
from jitloom._engine.compiler.terms import Buffer, Check, Substitution
from jitloom._engine.ir.algebra import coordinates, indices, ravel, unravel
from jitloom._engine.ir.collective import Wait
from jitloom._engine.ir.expr import Axis, Index, affine, axes_of, hint, product

MAX_TERMS = 192
MAX_SIBLINGS = 4

Placement = dict[Axis, Index]
"""A stage's axes in terms of its group's."""
StandIns = dict[Buffer, Buffer]
"""For a buffer, the first that was written beside it, element for element."""


@dataclass(eq=False)
class Group:
    number: int
    axes: tuple[Axis, ...] = ()
    inner: frozenset[Axis] = frozenset()
    part: Axis | None = None
    extern: ExternCall | None = None
    members: list[tuple[Stage, Placement]] = field(default_factory=list)
    is_open: bool = True
    terms: int = 0
    writes: dict[Buffer, Index] = field(default_factory=dict)
    touches: dict[Buffer, Index] = field(default_factory=dict)
    needs: set[Group] = field(default_factory=set)
    ancestors: int = 0
    """A bit for each group that must run first, directly or not."""
    has_followers: bool = False

    @property
    def reads(self) -> set[Buffer]:
        fused = {buffer for stage, _ in self.members for buffer in stage.reads}
        return fused.union(self.extern.reads if self.extern else ())


def fuse(staged: Staged, donated: set[Buffer]) -> list[Group]:
    groups: list[Group] = []
    writers: dict[Buffer, Group] = {}
    readers: dict[Buffer, list[Group]] = {}
    stand_ins: StandIns = {}
    for stage in staged.stages:
        needs = dict.fromkeys(writers[buffer] for buffer in stage.reads if buffer in writers)
        group = None
        if isinstance(stage, Stage) and stage.start is None:
            large = [b for b in stage.reads if b.size == _size(stage.axes + stage.reduced) != 1]
            siblings = [
                g for b in large for g in readers.get(stand_ins.get(b, b), ())[-MAX_SIBLINGS:]
            ]
            producers = sorted(needs, key=lambda group: -group.number)
            # An update stays out of a routine, where it would run too early to be done in place.
            updates = any(buffer in donated for buffer in large)
            candidates = (g for g in producers + siblings if not (updates and g.extern))
            group = next((g for g in candidates if _join(stage, g, needs, stand_ins)), None)
        if group is None:
            group = _start(stage, len(groups))
            groups.append(group)
        _depend(group, needs, groups)
        writers[stage.buffer] = group
        if group.part:  # partial totals that are made together are finished together
            place = group.writes[stage.buffer]
            stand_ins[stage.buffer] = next(b for b, at in group.writes.items() if at == place)
        for buffer in stage.reads:
            if group not in readers.setdefault(buffer, [])[-MAX_SIBLINGS:]:
                readers[buffer].append(group)
    return _in_order(groups, donated, set(staged.outputs))


def _size(axes: Iterable[Axis]) -> Index:
    return product(axis.extent for axis in axes)


def _start(stage: Stage | ExternCall, number: int) -> Group:
    if isinstance(stage, ExternCall):
        space = stage.primitive.epilogue_space if isinstance(stage.primitive, LibraryCall) else None
        group = Group(number, indices(*space or (), prefix="g"), extern=stage, is_open=bool(space))
        offset = ravel(coordinates(group.axes), space or ())
        group.writes[stage.buffer] = group.touches[stage.buffer] = offset
        return group
    own = stage.axes + stage.reduced
    axes = indices(*(axis.extent for axis in own), prefix="g")
    group = Group(number, axes, is_open=stage.start is None)
    _admit(stage, group, dict(zip(own, axes, strict=True)))
    return group


def _admit(stage: Stage, group: Group, placement: Placement) -> None:
    placed = Substitution(placement)
    group.members.append((stage, placement))
    group.terms += len(stage.terms)
    if stage.reduced:
        group.inner, group.part = axes_of(*(placement[a] for a in stage.reduced)), stage.part
    for load in stage.loads:
        if load.buffer not in group.touches and _dense_axes(load.offset, load.buffer):
            group.touches[load.buffer] = placed.index(load.offset)
    group.writes[stage.buffer] = group.touches[stage.buffer] = placed.index(stage.offset)


def _dense_axes(offset: Index, buffer: Buffer) -> list[Axis] | None:
    """The axes, outermost first, if `offset` visits each element of `buffer` exactly once."""
    strides, constant = affine(offset) or ({}, 1)
    axes = sorted(strides, key=lambda axis: -hint(strides[axis]))
    if constant == 0 and _size(axes) == buffer.size:
        return axes if ravel(axes, [axis.extent for axis in axes]) == offset else None
    return None


def _join(stage: Stage, group: Group, needs: Iterable[Group], stand_ins: StandIns) -> bool:
    if not group.is_open or group.terms + len(stage.terms) > MAX_TERMS:
        return False
    if any(other.ancestors >> group.number & 1 for other in needs):
        return False  # the stage needs something that needs the group
    for placement in _placements(stage, group, stand_ins):
        if _fits(stage, group, placement):
            _admit(stage, group, placement)
            return True
    return False


def _placements(stage: Stage, group: Group, stand_ins: StandIns) -> Iterator[Placement]:
    """Line the stage up with the group through a buffer that both walk, the largest first."""
    walks = (
        (load, group.touches.get(stand_ins.get(load.buffer, load.buffer))) for load in stage.loads
    )
    shared = [(load, theirs) for load, theirs in walks if theirs is not None]
    for load, theirs in sorted(shared, key=lambda pair: -hint(pair[0].buffer.size))[:2]:
        dense = _dense_axes(load.offset, load.buffer)
        if dense is None or group.part in axes_of(theirs):
            continue
        placement = _spread(theirs, dense)
        rest = [axis for axis in stage.axes + stage.reduced if axis not in dense]
        spare = [axis for axis in group.axes if axis not in axes_of(theirs)]
        if rest and _size(rest) != _size(spare):
            continue
        position = ravel(coordinates(spare), [axis.extent for axis in spare])
        yield placement | _spread(position, rest)


def _spread(position: Index, axes: Sequence[Axis]) -> Placement:
    return dict(zip(axes, unravel(position, [axis.extent for axis in axes]), strict=True))


def _fits(stage: Stage, group: Group, placement: Placement) -> bool:
    everything = frozenset(axis for axis in group.axes if axis.extent != 1)
    kept = axes_of(*(placement[axis] for axis in stage.axes))
    reduced = axes_of(*(placement[axis] for axis in stage.reduced))
    if _size(kept) != _size(stage.axes) or _size(reduced) != _size(stage.reduced):
        return False
    if stage.reduced:
        if group.extern or kept & reduced or kept | reduced != everything:
            return False
        if group.inner and (reduced, stage.part) != (group.inner, group.part):
            return False
    elif kept != everything and (group.part or kept != everything - group.inner):
        return False
    placed = Substitution(placement)
    written = (load for load in stage.loads if load.buffer in group.writes)
    return all(
        not load.buffer.is_barrier and placed.index(load.offset) == group.writes[load.buffer]
        for load in written
    )


def _depend(group: Group, needs: Iterable[Group], groups: list[Group]) -> None:
    before = group.ancestors
    for other in needs:
        if other is not group:
            group.needs.add(other)
            group.ancestors |= other.ancestors | 1 << other.number
            other.has_followers = True
    if group.has_followers and group.ancestors != before:
        for other in groups:
            if other.ancestors >> group.number & 1:
                other.ancestors |= group.ancestors


def _in_order(groups: list[Group], donated: set[Buffer], outputs: set[Buffer]) -> list[Group]:
    """Keep the order of recording, but hold back a wait whose collective can run beside other
    work, and even longer a final update, until its old value is read."""

    def priority(group: Group) -> tuple[int, int]:
        if group.extern and group.extern.primitive == Wait(can_wait=True):
            return 1, group.number
        is_update = not group.has_followers and not group.extern and not group.inner
        checks = any(isinstance(t, Check) for stage, _ in group.members for t in stage.terms)
        overwrites = bool(group.reads & donated) and not outputs.isdisjoint(group.writes)
        return 2 * (is_update and overwrites and not checks), group.number

    waiting = {group: len(group.needs) for group in groups}
    followers: dict[Group, list[Group]] = {}
    for group in groups:
        for other in group.needs:
            followers.setdefault(other, []).append(group)
    ready = sorted(priority(group) for group in groups if not group.needs)
    order = []
    while ready:
        order.append(groups[heapq.heappop(ready)[1]])
        for follower in followers.get(order[-1], ()):
            waiting[follower] -= 1
            if not waiting[follower]:
                heapq.heappush(ready, priority(follower))
    return order
