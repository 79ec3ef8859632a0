"""Subscripts, gather and scatter: reading and writing elements by position.

`resolve` turns what a user writes between brackets into a key, which ops take as an attribute.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from jitloom._engine.errors import DTypeError, ShapeError
from jitloom._engine.ir.algebra import coordinates
from jitloom._engine.ir.autodiff import WithGradient
from jitloom._engine.ir.capture import as_extent, is_symbolic
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import INT32, INT64, DType
from jitloom._engine.ir.elementwise import MAXIMUM, broadcast_shapes, check_index, constant, where
from jitloom._engine.ir.expr import Axis, Index, Lookup, as_index
from jitloom._engine.ir.node import Node
from jitloom._engine.ir.reindex import (
    axes_over,
    broadcast_to,
    identity_of,
    reindex,
    reindex_reduce,
    reshape,
)
from jitloom._engine.ir.sizes import as_size
from jitloom._engine.ops.checks import axis_of
from jitloom._engine.ops.traits import OTHER, saves, saves_nothing
from jitloom._engine.purity import opaque
from jitloom._engine.runtime.call_sites import describe, user_site

WHOLE = "whole"
LOOKUP = "lookup"

Key: TypeAlias = tuple[Any, ...]
"""An entry for each axis: a position, `(start, count, step)`, `WHOLE`, or `LOOKUP`, which takes
the next index operand. None inserts an axis. Positions and starts count from the front."""


@opaque
class MaskOf(NamedTuple):
    """Stands for a boolean array, which becomes an index operand for each of its axes."""

    shape: tuple[int, ...]


def index_error(message: str) -> IndexError:
    return IndexError(f"{message}, at {describe(user_site())}.")


def out_of_range(position: int, axis: int, extent: int) -> IndexError:
    return index_error(f"index {position} is out of range for axis {axis} of size {extent}")


def span(bounds: slice, extent: int) -> Any:
    """The entry for a slice."""
    if bounds.start is None and bounds.stop is None and bounds.step is None:
        return WHOLE
    varies = is_symbolic(extent) or is_symbolic(bounds.start) or is_symbolic(bounds.stop)
    if varies and (step := 1 if bounds.step is None else operator.index(bounds.step)) > 0:
        start, stop = _clamped(bounds.start, 0, extent), _clamped(bounds.stop, extent, extent)
        count = max((stop - start + step - 1) // step, 0)
    else:
        start, stop, step = bounds.indices(extent)
        count = len(range(start, stop, step))
    return (start, count, step) if count else (max(start, 0), 0, 1)


def _clamped(bound: Any, default: int, extent: int) -> int:
    """As `slice.indices` has it, which would fix a symbolic size at its present value."""
    position = default if bound is None else as_extent(bound)
    return max(position + extent, 0) if position < 0 else min(extent, position)


def _axes_taken(items: Sequence[Any]) -> int:
    taken = 0
    for item in items:
        if item is not None and item is not ...:
            taken += len(item.shape) if type(item) is MaskOf else 1
    return taken


def _axes_skipped(items: Sequence[Any], rank: int) -> int:
    """How many axes the ellipsis among `items` stands for."""
    if len([item for item in items if item is ...]) > 1:
        raise index_error("a subscript can hold only one ellipsis")
    return max(rank - _axes_taken(items), 0)


def resolve(items: Sequence[Any], shape: Sequence[int]) -> Key:
    """The key for ints, slices, None, `...`, `LOOKUP` and `MaskOf`, in an array of `shape`."""
    key: list[Any] = []
    axis, rank = 0, len(shape)
    for item in items:
        if item is None:
            key.append(None)
        elif item is ...:
            skipped = _axes_skipped(items, rank)
            key += [WHOLE] * skipped
            axis += skipped
        elif axis >= rank:
            raise index_error(f"{_axes_taken(items)} indices are too many for shape {list(shape)}")
        elif type(item) is MaskOf:
            if item.shape != tuple(shape[axis : axis + len(item.shape)]):
                raise index_error(
                    f"a mask of shape {list(item.shape)} does not fit shape {list(shape)} "
                    f"from axis {axis}"
                )
            key += [LOOKUP] * len(item.shape)
            axis += len(item.shape)
        else:
            extent = shape[axis]
            if type(item) is slice:
                key.append(span(item, extent))
            elif item is LOOKUP:
                key.append(LOOKUP)
            elif -extent <= item < extent:
                key.append(operator.index(item) % extent)
            else:
                raise out_of_range(item, axis, extent)
            axis += 1
    return tuple(key) + (WHOLE,) * (rank - axis)


def index_dtype(count: int) -> DType:
    return INT32 if count < 1 << 31 else INT64


def checked_positions(positions: Node, extent: int, *, wrap: bool = True) -> Node:
    """Positions in an axis of `extent`, counted from the front. The flush raises for a bad one."""
    if not positions.dtype.is_integer:
        raise DTypeError(f"An index must be integers, but got {positions.type}.", hint="Cast it.")
    if extent == 0 and positions.size != 0:
        raise index_error("no index is in range for an axis of size 0")
    wrap = wrap and positions.dtype.kind == "int"
    positions = positions.cast(index_dtype(extent) if positions.dtype is INT32 else INT64)
    valid = (positions >= (-extent if wrap else 0)) & (positions < extent)
    positions = check_index(positions, valid, extent, "index")
    return where(positions < 0, positions + extent, positions) if wrap else positions


def _lookup_shape(lookups: Sequence[Node]) -> tuple[int, ...]:
    try:
        return broadcast_shapes("index", (), *(each.shape for each in lookups))
    except ShapeError:
        shapes = " and ".join(str(list(each.shape)) for each in lookups)
        raise index_error(f"indices of shapes {shapes} do not broadcast together") from None


def _addresses(
    x: Node, key: Key, lookups: Sequence[Node], wrap: bool = True
) -> tuple[tuple[Axis, ...], list[Index], list[Node]]:
    """The axes of the selection, its position in `x`, and the checked index operands.

    The lookups' axes take their place if they stand together, and otherwise come first.
    """
    extents = iter(x.shape)
    entries = [(entry, 1 if entry is None else next(extents)) for entry in key]
    kept = [(e, n) for e, n in entries if e is None or isinstance(e, str | tuple)]
    places = [place for place, (entry, _) in enumerate(kept) if entry is LOOKUP]
    first = places[0] if places and places[-1] - places[0] < len(places) else 0
    sliced = [e[1] if isinstance(e, tuple) else n for e, n in kept if e is not LOOKUP]
    shared = _lookup_shape(lookups)
    space = axes_over(*sliced[:first], *shared, *sliced[first:])
    point = space[first : first + len(shared)]
    own = iter(space[:first] + space[first + len(shared) :])

    at: list[Index] = []
    checked: list[Node] = []
    for entry, extent in entries:
        if entry is None:
            next(own)
        elif entry is WHOLE:
            at.append(next(own))
        elif entry is LOOKUP:
            at.append(Lookup(len(checked), *coordinates(point)))
            positions = checked_positions(lookups[len(checked)], extent, wrap=wrap)
            checked.append(broadcast_to(positions, shared))
        elif isinstance(entry, tuple):
            at.append(next(own) * entry[2] + entry[0])
        else:
            at.append(as_index(entry))
    return space, at, checked


@composite(sizes=("key",))
def select(x: Node, *lookups: Node, key: Key) -> Node:
    """`x[key]`, for a key from `resolve`."""
    space, at, checked = _addresses(x, key, lookups)
    return reindex(x, space, at, lookups=checked, in_bounds=not lookups)


def _fitted(value: Node, shape: Sequence[int]) -> Node:
    """`value` broadcast to `shape`, without any spare leading axes of extent 1."""
    spare = max(value.ndim - len(shape), 0)
    pairs = zip(reversed(value.shape), (*reversed(shape), *(1,) * spare), strict=False)
    if any(extent != 1 and extent != wanted for extent, wanted in pairs):
        raise ShapeError(
            f"A value of shape {list(value.shape)} cannot be written to a selection of "
            f"shape {list(shape)}."
        )
    return broadcast_to(reshape(value, value.shape[spare:]), shape)


@saves_nothing
@composite(sizes=("key",))
def update(x: Node, value: Node, *lookups: Node, key: Key, op: str, wrap: bool = True) -> Node:
    """`x` with `value` written to `x[key]`: "set", or combined by one of the reductions."""
    space, at, checked = _addresses(x, key, lookups, wrap)
    value = _fitted(value.cast(x.dtype), [as_size(axis.extent) for axis in space])
    return reindex_reduce(op, value, x.shape, at, onto=x, lookups=checked, in_bounds=not lookups)


@composite
def masked_fill(x: Node, mask: Node, value: Node) -> Node:
    return where(mask, value.cast(x.dtype), x)


def narrow(x: Node, axis: int, start: int, count: int, step: int = 1) -> Node:
    """`count` slices along `axis`, which counts from the front. They must lie inside `x`."""
    return select(x, key=tuple((start, count, step) if n == axis else WHOLE for n in range(x.ndim)))


def shifted(x: Node, axis: int, steps: int, fill: float | None = None) -> Node:
    """out[i] = x[i - steps] along `axis`, and `fill` or 0 before the start."""
    space = axes_over(*x.shape)
    at = [own - steps if n == axis else own for n, own in enumerate(space)]
    return reindex(x, space, at, fill=fill)


@composite
def take(x: Node, positions: Node, *, axis: int, wrap: bool = True) -> Node:
    """The slices of `x` at `positions`, whose axes replace `axis`."""
    axis = axis_of("index_select", x, axis)
    space = axes_over(*x.shape[:axis], *positions.shape, *x.shape[axis + 1 :])
    end = axis + positions.ndim
    at = (*space[:axis], Lookup(0, *space[axis:end]), *space[end:])
    return reindex(x, space, at, lookups=[checked_positions(positions, x.shape[axis], wrap=wrap)])


def _along(space: Sequence[Axis], axis: int) -> list[Index]:
    return [Lookup(0, *space) if n == axis else own for n, own in enumerate(space)]


def _check_covers(who: str, x: Node, positions: Node, axis: int) -> None:
    pairs = enumerate(zip(positions.shape, x.shape, strict=False))
    if positions.ndim != x.ndim or any(n != axis and used > extent for n, (used, extent) in pairs):
        raise ShapeError(
            f"{who} needs an index with as many axes as shape {list(x.shape)} and no larger "
            f"apart from axis {axis}, but got shape {list(positions.shape)}."
        )


def take_along(x: Node, positions: Node, axis: int) -> Node:
    """`gather` for positions that are known to be in range."""
    space = axes_over(*positions.shape)
    return reindex(x, space, _along(space, axis), lookups=[positions], in_bounds=True)


@composite
def gather(x: Node, positions: Node, *, axis: int, wrap: bool = True) -> Node:
    """out[i, j] = x[i, positions[i, j]], for axis 1."""
    axis = axis_of("gather", x, axis)
    _check_covers("gather", x, positions, axis)
    space = axes_over(*positions.shape)
    lookups = [checked_positions(positions, x.shape[axis], wrap=wrap)]
    return reindex(x, space, _along(space, axis), lookups=lookups)


@composite
def scatter(
    x: Node, positions: Node, source: Node, *, axis: int, op: str, wrap: bool = True
) -> Node:
    """out[i, positions[i, j]] = source[i, j], for axis 1; elsewhere `x`.

    `source` is cut or broadcast to the shape of `positions`.
    """
    axis = axis_of("scatter", x, axis)
    _check_covers("scatter", x, positions, axis)
    space, source = axes_over(*positions.shape), source.cast(x.dtype)
    if source.ndim == positions.ndim:
        corner = axes_over(*map(min, source.shape, positions.shape))
        source = reindex(source, corner, corner, in_bounds=True)
    source = _fitted(source, positions.shape)
    lookups = [checked_positions(positions, x.shape[axis], wrap=wrap)]
    return reindex_reduce(op, source, x.shape, _along(space, axis), onto=x, lookups=lookups)


@saves(OTHER, output=OTHER)
@composite
def scatter_reduce(
    x: Node,
    positions: Node,
    source: Node,
    *,
    axis: int,
    op: str,
    averages: bool,
    include_self: bool,
) -> Node:
    """`scatter`, where ties for an extreme share its gradient, and `x` may be left out."""

    def onto(base: Node, values: Node, op: str) -> Node:
        return scatter(base, positions, values, axis=axis, op=op, wrap=False)

    corner = axes_over(*positions.shape)
    source, one = reindex(source, corner, corner, in_bounds=True), constant(1, INT32)
    counts = onto(broadcast_to(constant(int(include_self), INT32), x.shape), one, "add")
    base = x if include_self else where(counts > 0, constant(identity_of(op, x.dtype), x.dtype), x)
    if averages:
        total, counts = onto(base.cast(x.dtype.working), source, op), MAXIMUM(counts, 1)
        return (total / counts if x.dtype.is_float else total // counts).cast(x.dtype)
    result = onto(base, source, op)
    if op not in ("maximum", "minimum") or not x.dtype.is_float:
        return result
    wins = source.eq(gather(result, positions, axis=axis))
    share = result / MAXIMUM(onto(base.eq(result).cast(INT32), wins, "add"), 1)
    return Node(WithGradient(lambda grad, *_: [grad]), (result, share), result.type)
