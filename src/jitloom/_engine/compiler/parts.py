"""Cut a contraction's long sum into parts, so that a small result still has parallel work."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from jitloom._engine.compiler.contraction import Contraction, extent_hint
from jitloom._engine.compiler.invert import Reduce
from jitloom._engine.compiler.layout import Layouts
from jitloom._engine.ir.algebra import coordinates, floordiv
from jitloom._engine.ir.expr import Axis, Index, hint, step_hint
from jitloom._engine.ir.node import ArrayType, Node
from jitloom._engine.ir.reindex import reindex


def in_parts(
    contraction: Contraction, most: int, layouts: Layouts, contract: Callable[[Contraction], Node]
) -> Node:
    """The result, from `contract` of at most about `most` shares of the outermost depth axis."""
    left, right = contraction.left, contraction.right
    if most < 2:
        return contract(contraction)
    larger = max(left, right, key=lambda factor: extent_hint(factor.axes))
    offset = layouts.offset(larger.node, larger.index)
    whole = max(contraction.depth, key=lambda axis: step_hint(offset, axis))
    count: Index = whole.extent if hint(whole.extent) <= 4 * most else 1
    if isinstance(whole.extent, int):
        count = next(n for n in range(most, 0, -1) if whole.extent % n == 0)
    if count == 1:
        return contract(contraction)

    part, within = Axis("share", count), Axis(whole.name, floordiv(whole.extent, count))
    values = {whole: part * within.extent + coordinates([within])[0]}
    shares = replace(
        contraction,
        left=left.substituted(values),
        right=right.substituted(values),
        batch=(part, *contraction.batch),
        depth=tuple(within if axis == whole else axis for axis in contraction.depth),
        rounded_to=None,
    )
    space = (*contraction.result_axes, part)
    return summed(reindex(contract(shares), space, shares.result_axes, in_bounds=True))


def summed(parts: Node) -> Node:
    """Over the last axis."""
    return Node(Reduce("add", 1), (parts,), ArrayType(parts.extents[:-1], parts.dtype))
