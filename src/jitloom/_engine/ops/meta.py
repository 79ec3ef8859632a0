"""`reindex` and `reindex_reduce` as users write them, with parsed index strings."""

from __future__ import annotations

from collections.abc import Sequence

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir import reindex as meta
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.expr import Axis, Index, as_index
from jitloom._engine.ir.index_parser import Scope, Tree, truth
from jitloom._engine.ir.node import Node, Shape
from jitloom._engine.ops.checks import check_shape

_TREES = ("shape", "index", "overflow")


def _resolve(
    who: str,
    space: Sequence[Axis],
    target: Shape,
    index: Sequence[Tree],
    overflow: Sequence[Tree],
    extras: Sequence[Node],
) -> tuple[list[Index], list[Index]]:
    """The index, and the conditions under which it counts."""
    if len(index) != len(target):
        raise ShapeError(
            f"{who} needs one index string for each axis of shape {list(target)}, "
            f"but got {len(index)}."
        )
    names: dict[str, Index] = {f"i{n}": axis for n, axis in enumerate(space)}
    names |= {f"xshape{n}": as_index(extent) for n, extent in enumerate(target)}
    names |= {f"yshape{n}": axis.extent for n, axis in enumerate(space)}
    for number, extra in enumerate(extras):
        names |= {f"extras{number}_shape{n}": extent for n, extent in enumerate(extra.extents)}
    scope = Scope(names, [extra.extents for extra in extras], f"{who} of shape {list(target)}")
    at = [scope.resolve(tree) for tree in index]
    conditions = [-truth(scope.resolve(tree)) for tree in overflow]
    return at, conditions + scope.conditions


@composite(sizes=_TREES)
def reindex(
    x: Node,
    fill: Node | None,
    *extras: Node,
    shape: Shape,
    index: tuple[Tree, ...],
    overflow: tuple[Tree, ...],
) -> Node:
    check_shape("reindex", shape)
    space = meta.axes_over(*shape)
    at, where = _resolve("reindex", space, x.shape, index, overflow, extras)
    return meta.reindex(x, space, at, fill=fill, where=where, lookups=extras)


@composite(sizes=_TREES)
def reindex_reduce(
    x: Node,
    *extras: Node,
    op: str,
    shape: Shape,
    index: tuple[Tree, ...],
    overflow: tuple[Tree, ...],
) -> Node:
    check_shape("reindex_reduce", shape)
    at, where = _resolve("reindex_reduce", meta.axes_over(*x.shape), shape, index, overflow, extras)
    return meta.reindex_reduce(op, x, shape, at, where=where, lookups=extras)
