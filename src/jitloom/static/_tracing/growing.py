"""Lists whose length depends on data, kept as one array with an axis for the items."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from jitloom._engine.handles.handle import Handle, apply
from jitloom._engine.handles.records import STOPPED
from jitloom._engine.ir.capture import Uncapturable
from jitloom._engine.ir.dtypes import DType
from jitloom._engine.maths import creation, joining
from jitloom._engine.runtime.value import WEAK_TYPES
from jitloom.static._program.numbers import is_number, is_same
from jitloom.static._tracing.forms import Side
from jitloom.static._tracing.values import Stacked, stacked_in

if TYPE_CHECKING:
    from jitloom.static._tracing.trace import Trace


def is_half_stacked(a: list[Any], b: list[Any]) -> bool:
    return (stacked_in(a) is None) != (stacked_in(b) is None)


def as_stacks(sides: tuple[Side, Side], a: Any, b: Any) -> tuple[list[Any], list[Any]] | None:
    """Two lists of different lengths in a form that can be joined, if their items are alike."""
    if type(a) is not list or type(b) is not list:
        return None
    if any(side.trace.outside.source_of(x) for side, x in zip(sides, (a, b), strict=True)):
        return None
    return contents_as_stacks(sides, a, sides[0].state(a), sides[1].state(b))


def contents_as_stacks(
    sides: tuple[Side, Side], place: Any, a: list[Any], b: list[Any]
) -> tuple[list[Any], list[Any]] | None:
    trace = sides[0].trace
    kinds = [_kind(side, item) for side, items in zip(sides, (a, b), strict=True) for item in items]
    if trace.outside.source_of(place) or not kinds or kinds[0] is None:
        return None
    if not all(kind is not None and _is_alike(kind, kinds[0]) for kind in kinds):
        return None
    shape, dtype, are_numbers = kinds[0]
    stacks = []
    for side, items in zip(sides, (a, b), strict=True):
        with trace.journal.region(), trace.recorder.writing(side.block):
            trace.journal.apply(side.changes)
            if stacked_in(items) is None:
                rows = [_row(trace, item, dtype) for item in items]
                whole = _joined(trace, rows) if rows else _full(trace, 0, (0, *shape), dtype)
                items = [Stacked(trace.born(whole), are_numbers)]
        stacks.append(trace.born(items))
    return stacks[0], stacks[1]


def appended(trace: Trace, stacked: Stacked, item: Any) -> Stacked:
    side = Side(trace, trace.recorder.block)
    own, kind = _kind(side, stacked), _kind(side, item)
    assert own is not None
    if kind is None or own[1:] != kind[1:] or len(own[0]) != len(kind[0]):
        raise Uncapturable("a list whose length depends on data gets items of several kinds")
    whole = _joined(trace, [stacked.handle, _row(trace, item, own[1])])
    return Stacked(trace.born(whole), stacked.are_numbers)


def _kind(side: Side, item: Any) -> tuple[tuple[Any, ...], DType, bool] | None:
    if is_number(item):
        return (), WEAK_TYPES[item.__class__].dtype, True
    if type(item) is Stacked:
        type_ = side.state(item.handle).value.type
        return type_.shape[1:], type_.dtype, item.are_numbers
    if isinstance(item, Handle):
        type_ = side.state(item).value.type
        return type_.shape, type_.dtype, False
    return None


def _is_alike(a: tuple[Any, ...], b: tuple[Any, ...]) -> bool:
    sizes = zip(a[0], b[0], strict=False)
    differ = any(type(x) is int and type(y) is int and not is_same(x, y) for x, y in sizes)
    return a[1:] == b[1:] and len(a[0]) == len(b[0]) and not differ


def _full(trace: Trace, number: Any, shape: tuple[Any, ...], dtype: DType) -> Handle:
    kind = trace.front_end.handle
    made: Handle = apply(kind, creation.full, (number,), (("shape", shape), ("dtype", dtype)))
    made._record = STOPPED
    return made


def _row(trace: Trace, item: Any, dtype: DType) -> Handle:
    if is_number(item):
        return _full(trace, item, (1,), dtype)
    trace.touch_handle(item)
    row: Handle = apply(trace.front_end.handle, joining.stack, (item,), (("axis", 0),))
    trace.freeze(item)
    return row


def _joined(trace: Trace, rows: list[Handle]) -> Handle:
    whole: Handle = apply(trace.front_end.handle, joining.concat, rows, (("axis", 0),))
    return whole
