"""Cut a contraction's long sum into parts, so that a small result still has parallel work.

Turn a contraction that scatters through windows into gathers, one for each phase of stride.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from jitloom._engine.compiler.graph_passes.contraction import (
    Contraction,
    Factor,
    Window,
    extent_hint,
)
from jitloom._engine.compiler.graph_passes.layout import Layouts
from jitloom._engine.compiler.graph_passes.scatter_to_gather import Reduce
from jitloom._engine.ir.algebra import bounds_mask, ceildiv, coordinates, floordiv, mod, nonnegative
from jitloom._engine.ir.dtypes import BOOL
from jitloom._engine.ir.elementwise import constant, where
from jitloom._engine.ir.expr import Axis, Index, hint, product, step_hint
from jitloom._engine.ir.node import ArrayType, Node
from jitloom._engine.ir.reindex import broadcast_to, index, reindex
from jitloom._engine.ir.sizes import as_size, specialize_zero_one


def split_k(
    contraction: Contraction, most: int, layouts: Layouts, contract: Callable[[Contraction], Node]
) -> Node:
    """The result, from `contract` of at most about `most` shares of the outermost depth axis."""
    left, right = contraction.lhs, contraction.rhs
    if most < 2:
        return contract(contraction)
    larger = max(left, right, key=lambda factor: extent_hint(factor.axes))
    offset = layouts.offset(larger.node, larger.index)
    whole = max(contraction.k, key=lambda axis: step_hint(offset, axis))
    count: Index = whole.extent if hint(whole.extent) <= 4 * most else 1
    if isinstance(whole.extent, int):
        count = next(n for n in range(most, 0, -1) if whole.extent % n == 0)
    if count == 1:
        return contract(contraction)

    part, within = Axis("share", count), Axis(whole.name, floordiv(whole.extent, count))
    values = {whole: part * within.extent + coordinates([within])[0]}
    shares = replace(
        contraction,
        lhs=left.substituted(values),
        rhs=right.substituted(values),
        batch=(part, *contraction.batch),
        k=tuple(within if axis == whole else axis for axis in contraction.k),
        rounded_to=None,
    )
    space = (*contraction.result_axes, part)
    return sum_last_axis(reindex(contract(shares), space, shares.result_axes, in_bounds=True))


def sum_last_axis(parts: Node) -> Node:
    """Over the last axis."""
    return Node(Reduce("add", 1), (parts,), ArrayType(parts.extents[:-1], parts.dtype))


def polyphase(contraction: Contraction, contract: Callable[[Contraction], Node]) -> Node:
    """The result, interleaved from `contract` of contractions that have no windows.

    Result positions that are equal modulo the stride receive the same subset of the taps.
    """
    windows, space = contraction.windows, contraction.result_axes
    left = contraction.lhs
    positions = tuple(window.position for window in windows)
    plain = [axis for axis in space + contraction.k if axis in left.axes]
    left = left.over([*(a for a in plain if a not in contraction.k), *positions, *contraction.k])
    contraction = replace(contraction, lhs=left)

    dtype = contraction.dtype
    result = broadcast_to(constant(0, dtype), [axis.extent for axis in space])
    for phases in itertools.product(*(range(window.stride) for window in windows)):
        gather = _gather_form(contraction, phases)
        if gather is None:
            continue
        within = {window.axis: floordiv(window.axis, window.stride) for window in windows}
        rests = [mod(w.axis, w.stride) - phase for w, phase in zip(windows, phases, strict=True)]
        mask = [condition for rest in rests for condition in (rest, -rest) if condition != 0]
        at = [within.get(axis, axis) for axis in space]
        part = reindex(contract(gather), space, at, where=mask, in_bounds=True)
        chosen = index(space, product(nonnegative(condition) for condition in mask), BOOL)
        result = where(chosen, part, result) if mask else part
    return result


def _gather_form(contraction: Contraction, phases: Sequence[int]) -> Contraction | None:
    values: dict[Axis, Index] = {}
    rows = {axis: axis for axis in contraction.m}
    taps = []
    for window, phase in zip(contraction.windows, phases, strict=True):
        solution = _solve(window, phase)
        if solution is None:
            return None
        rows[window.axis], tap, solved = solution
        taps.append(tap)
        values |= solved
    left = contraction.lhs.substituted(values)
    return replace(
        contraction,
        lhs=Factor(left.node, left.index, bounds_mask(left.index, left.node.extents)),
        rhs=contraction.rhs.substituted(values),
        m=tuple(rows.values()),
        k=(*taps, *contraction.k),
        windows=(),
    )


def _solve(window: Window, phase: int) -> tuple[Axis, Axis, dict[Axis, Index]] | None:
    """New row and tap axes for one phase, and the window's position and tap in terms of them."""
    stride, dilation = window.stride, window.dilation
    common = math.gcd(stride, dilation)
    step = stride // common
    reach = phase - window.offset
    first = next((k for k in range(step) if as_size(reach - k * dilation) % stride == 0), None)
    if first is None:
        return None
    row = Axis(
        f"{window.axis.name}q", specialize_zero_one(ceildiv(window.axis.extent - phase, stride))
    )
    tap = Axis(
        f"{window.axis.name}t", specialize_zero_one(ceildiv(window.tap.extent - first, step))
    )
    if as_size(row.extent) <= 0 or as_size(tap.extent) <= 0:
        return None
    # Taps are counted backward, so that the image is read forward.
    row_at, tap_at = coordinates((row, tap))
    turn = tap.extent - 1 - tap_at
    position = row_at + floordiv(reach - first * dilation, stride) - turn * (dilation // common)
    return row, tap, {window.position: position, window.tap: turn * step + first}
