"""Lists whose length depends on data, kept as one array with an axis for the items."""

from __future__ import annotations

from itertools import takewhile
from typing import Any, NamedTuple

from jitloom._capture.program.numbers import is_number
from jitloom._capture.tracer.branch_state import Side
from jitloom._capture.tracer.trace import Trace
from jitloom._capture.tracer.values import Stacked, stacked_in
from jitloom._engine.ir.capture import Uncapturable
from jitloom._engine.ir.dtypes import DType
from jitloom._engine.ops import creation, manipulation
from jitloom._engine.runtime.value import WEAK_TYPES
from jitloom._engine.tensor.base import TensorBase, apply
from jitloom._engine.tensor.tape import STOPPED


class _Kind(NamedTuple):
    """Of an item."""

    shape: tuple[Any, ...]
    dtype: DType
    is_number: bool

    def may_equal(self, other: _Kind) -> bool:
        """Extents that vary are compared when the items are joined."""
        if (len(self.shape), self.dtype, self.is_number) != (len(other.shape), *other[1:]):
            return False
        pairs = zip(self.shape, other.shape, strict=True)
        return all(a == b for a, b in pairs if type(a) is int and type(b) is int)


def are_stacked_differently(a: list[Any], b: list[Any]) -> bool:
    starts = [(stacked := stacked_in(x)) and list(map(id, stacked.first)) for x in (a, b)]
    return starts[0] != starts[1]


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
    """The same, for the two states `a` and `b` of the list `place`."""
    trace = sides[0].trace
    kinds = [_kind(side, item) for side, items in zip(sides, (a, b), strict=True) for item in items]
    if trace.outside.source_of(place) or not kinds or kinds[0] is None:
        return None
    if not all(kind is not None and kind.may_equal(kinds[0]) for kind in kinds):
        return None
    shape, dtype, are_numbers = kinds[0]
    starts = [stacked.first if (stacked := stacked_in(x)) else x for x in (a, b)]
    common = takewhile(lambda pair: pair[0] is pair[1], zip(*starts, strict=False))
    first = () if are_numbers else tuple([item for item, _ in common])
    stacks = []
    for side, items in zip(sides, (a, b), strict=True):
        with trace.journal.region(), trace.recorder.writing(side.block):
            trace.journal.apply(side.changes)
            stacked = stacked_in(items)
            if not are_numbers:
                trace.aliases.listed += (stacked.first if stacked else items)[len(first) :]
            if stacked is not None:
                items = [Stacked(stacked.handle, are_numbers, first)]
            else:
                rows = [_row(trace, item, dtype) for item in items]
                whole = _joined(trace, rows) if rows else _full(trace, 0, (0, *shape), dtype)
                items = [Stacked(trace.born(whole), are_numbers, first)]
        stacks.append(trace.born(items))
    return stacks[0], stacks[1]


def appended(trace: Trace, stacked: Stacked, item: Any) -> Stacked:
    side = Side(trace, trace.recorder.block)
    own, kind = _kind(side, stacked), _kind(side, item)
    assert own is not None
    if kind is None or not kind.may_equal(own):
        raise Uncapturable("a list whose length depends on data gets items of several kinds")
    whole = _joined(trace, [stacked.handle, _row(trace, item, own.dtype)])
    trace.aliases.listed += [] if stacked.are_numbers else [item]
    return Stacked(trace.born(whole), stacked.are_numbers, stacked.first)


def _kind(side: Side, item: Any) -> _Kind | None:
    if is_number(item):
        return _Kind((), WEAK_TYPES[item.__class__].dtype, is_number=True)
    if type(item) is Stacked:
        whole = side.state(item.handle).value.type
        return _Kind(whole.shape[1:], whole.dtype, item.are_numbers)
    if isinstance(item, TensorBase):
        own = side.state(item).value.type
        return _Kind(own.shape, own.dtype, is_number=False)
    return None


def _full(trace: Trace, number: Any, shape: tuple[Any, ...], dtype: DType) -> TensorBase:
    kind = trace.front_end.handle
    made: TensorBase = apply(kind, creation.full, (number,), (("shape", shape), ("dtype", dtype)))
    made._grad_fn = STOPPED
    return made


def _row(trace: Trace, item: Any, dtype: DType) -> TensorBase:
    if is_number(item):
        return _full(trace, item, (1,), dtype)
    trace.touch_handle(item)
    row: TensorBase = apply(trace.front_end.handle, manipulation.stack, (item,), (("axis", 0),))
    trace.aliases.freeze(item)
    return row


def _joined(trace: Trace, rows: list[TensorBase]) -> TensorBase:
    whole: TensorBase = apply(trace.front_end.handle, manipulation.concat, rows, (("axis", 0),))
    return whole
