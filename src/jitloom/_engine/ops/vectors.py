"""The geometry of 3-vectors."""

from __future__ import annotations

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.node import Node
from jitloom._engine.ops.checks import axis_of
from jitloom._engine.ops.rearranging import roll
from jitloom._engine.ops.reductions import rounded_once


@composite
@rounded_once
def cross(a: Node, b: Node, *, axis: int) -> Node:
    axis = axis_of("cross", a, axis)
    if a.ndim != b.ndim or a.shape[axis] != 3 or b.shape[axis] != 3:
        raise ShapeError(
            f"cross needs extent 3 on axis {axis}, but got {list(a.shape)} and {list(b.shape)}."
        )

    def turned(x: Node, shift: int) -> Node:
        return roll(x, shift=shift, axis=axis)

    return turned(a, 2) * turned(b, 1) - turned(a, 1) * turned(b, 2)
