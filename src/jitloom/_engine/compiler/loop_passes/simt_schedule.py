"""The schedule of a nest on a GPU, and the passes that fill it in."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from jitloom._engine.compiler.loop_passes.register_blocking import block_rows
from jitloom._engine.compiler.nest import Kernel, LoopProgram, Nest, Schedule, schedule_pass
from jitloom._engine.compiler.target import ReductionShape, SimtTarget
from jitloom._engine.compiler.terms import is_inner
from jitloom._engine.ir.algebra import bounds, ceildiv, divide_exactly
from jitloom._engine.ir.expr import Axis, Index, atoms_in, hint, product, stride_along, volume
from jitloom._engine.ir.sizes import as_size

INT32_LIMIT = (1 << 31) - (1 << 20)
"""Leaves room for the last block's threads to count past the end."""


@dataclass(frozen=True, repr=False)
class SimtSchedule(Schedule):
    """A row is a point of the outer loops, or `lanes` of them if the vector axis is outer."""

    lanes: int = 1
    """How many adjacent elements along the vector axis a thread takes at a time."""
    group: int = 1
    """The threads that share a row's inner loops."""
    rows_per_block: int = 0
    group_is_adjacent: bool = False
    index_bits: int = 32
    in_place: bool = False
    """Whether a pointer that it writes may alias one that it reads."""
    skips_after_fault: bool = False
    """Whether it does nothing once a check has failed, because it would overwrite an input."""
    is_atomic: bool = False
    """Whether two threads of a scatter may update one element."""
    is_ordered: bool = False
    """Whether one thread takes, in order, all the points of a scatter that may collide."""
    shared_trips: int | None = None
    """The trips of a group's loop, if that is unrolled completely."""
    unroll_factor: int = 1
    """Of a group's loop otherwise."""

    @property
    def threads(self) -> int:
        return self.group * self.rows_per_block

    @property
    def shares_loop(self) -> bool:
        """Whether the inner loops are flattened into one, for a group or for a split."""
        return self.group > 1 or self.nest.split is not None

    def steps(self, axis: Axis) -> Index:
        """How many positions a thread can have along `axis`."""
        if axis != self.nest.vector:
            return axis.extent
        return divide_exactly(axis.extent, self.lanes) or ceildiv(axis.extent, self.lanes)

    @property
    def rows(self) -> Index:
        return product(map(self.steps, self.nest.outer))


def fits_int32(*sizes: Index) -> bool:
    """Leaves a guard on any size that is symbolic."""
    return all(as_size(size) < INT32_LIMIT for size in sizes)


def reduction_splits(reduction: ReductionShape) -> int:
    """Split a reduction whose rows are too few to fill the GPU."""
    rows, length, along_memory, _ = reduction
    if not along_memory:
        splits = min(hint(length) // 128, SimtTarget.resident_threads // 4 // hint(rows), 512)
    elif not isinstance(length, int) and hint(rows) < 8:
        splits = 256
    else:
        splits = min(hint(length) >> 13, 1024 // hint(rows))
    return splits if splits >= 4 else 1


def find_hazards(program: LoopProgram, target: SimtTarget) -> LoopProgram:
    """Start each schedule, with what it must respect: aliasing, failed checks and collisions."""
    places = program.memory.places
    has_checks = any(kernel.nest and kernel.nest.checks for kernel in program.kernels)

    def scheduled(kernel: Kernel, nest: Nest) -> SimtSchedule:
        collides = bool(nest.base and nest.inner)
        is_ordered = collides and target.deterministic
        if nest.base and not is_ordered:  # every point of the scatter gets a thread
            nest = replace(nest, outer=nest.inner + nest.outer, inner=())
        return SimtSchedule(
            nest,
            in_place=bool({places[b] for b in kernel.reads} & {places[b] for b in kernel.writes}),
            skips_after_fault=has_checks and program.overwrites_input(kernel),
            is_atomic=collides and not is_ordered,
            is_ordered=is_ordered,
        )

    return program.with_schedules(scheduled)


@schedule_pass
def block_registers(old: SimtSchedule, target: SimtTarget) -> SimtSchedule:
    """Only as far as enough threads are left."""
    if not old.nest.inner or old.nest.split:
        return old
    waves = hint(volume(old.nest.outer)) // target.resident_threads
    nest, rows = block_rows(old.nest, min(waves, target.max_blocked_rows), target)
    return replace(old, nest=nest, blocked_rows=rows)


@schedule_pass
def map_to_threads(old: SimtSchedule, target: SimtTarget) -> SimtSchedule:
    """Choose the vector width, the thread groups and the blocks, and the dtypes that suffice."""
    nest, length = old.nest, old.nest.reduction_length
    lanes, group, is_adjacent = (1, 1, False) if old.is_ordered else _geometry(nest, target)
    return replace(
        old,
        lanes=lanes,
        group=group,
        rows_per_block=target.block // group if group <= target.warp else 1,
        group_is_adjacent=is_adjacent,
        has_tail=bool(nest.vector and divide_exactly(nest.vector.extent, lanes) is None),
        index_bits=32 if _has_32_bit_indices(nest) else 64,
        float64_sums=not isinstance(length, int)
        or length > target.max_float32_sum * group * nest.splits,
    )


def _geometry(nest: Nest, target: SimtTarget) -> tuple[int, int, bool]:
    """The lanes of a thread, the threads of a group, and whether those are adjacent."""
    lanes, warp, resident = _lanes_for(nest), target.warp, target.resident_threads
    if not nest.inner:
        return lanes if hint(nest.points) >= 4 * target.block * lanes else 1, 1, False
    rows = hint(volume(nest.outer))
    is_static = isinstance(nest.reduction_length, int)
    length = hint(nest.reduction_length) // nest.splits
    if not is_static and nest.split:
        length = max(length, 4 * target.block * lanes)  # it has changed before, and may well grow

    if nest.vector is None or is_inner(nest.vector):
        steps = 4 if rows * length >= resident * 4 * lanes else 1
        group = min(_power_of_two(length / lanes / steps), target.max_block)
        return lanes, group if is_static else max(group, warp), True

    if rows * warp < resident // 2:
        lanes = 1
    group = min(_power_of_two(resident * lanes / rows), _power_of_two(length / 4), warp)
    return lanes, 1 if length <= 16 and is_static else group, False


def _power_of_two(least: float) -> int:
    return 1 << max(math.ceil(least) - 1, 0).bit_length()


def _lanes_for(nest: Nest) -> int:
    """Sixteen bytes of the large arrays, if the vector axis can be cut into such pieces."""
    vector = nest.vector
    if vector is None or nest.base:
        return 1
    along = [a.buffer for a in nest.accesses if stride_along(a.offset, vector) == 1]
    if not along:
        return 1
    largest = max(hint(buffer.size) for buffer in along)
    itemsize = max(b.dtype.itemsize for b in along if 4 * hint(b.size) >= largest)
    widest = min(16 // itemsize, 8)
    if not nest.inner and len(nest.outer) == 1:
        return widest  # the last thread takes the tail
    return next(n for n in (8, 4, 2, 1) if n <= widest and divide_exactly(vector.extent, n))


def _has_32_bit_indices(nest: Nest) -> bool:
    """Whether every index, and every part of one, stays within 32 bits."""
    nested = [arg for index in nest.indices for atom in atoms_in(index) for arg in atom.args]
    limits = [bounds(index) for index in (*nest.indices, *nested)]
    counts = [volume(axes) for axes in (nest.outer, nest.inner)]
    return fits_int32(*counts) and all(
        low is not None and high is not None and fits_int32(-low, high) for low, high in limits
    )


@schedule_pass
def unroll(old: SimtSchedule, target: SimtTarget) -> SimtSchedule:
    nest, inner, limit = old.nest, old.nest.inner, target.max_unrolled_trips
    if old.shares_loop:
        length = product(map(old.steps, inner))
        if nest.split is None and isinstance(length, int) and length <= limit * old.group:
            return replace(old, shared_trips=-(-length // old.group))
        return replace(old, unroll_factor=target.unroll_factor)

    def is_short(number: int, axis: Axis) -> bool:
        points = volume(inner[number:])
        step = old.lanes if axis == nest.vector else 1
        return isinstance(points, int) and points <= limit * step

    return replace(old, unrolled=tuple(a for n, a in enumerate(inner) if is_short(n, a)))
