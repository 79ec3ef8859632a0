"""Tensor lists: a list whose length depends on data is one tensor, stacked along axis 0."""

from __future__ import annotations

from itertools import takewhile
from typing import Any, NamedTuple

from jitloom._capture.program.numbers import is_number
from jitloom._capture.tracer.branch_state import Arm
from jitloom._capture.tracer.trace import Trace
from jitloom._capture.tracer.values import Stacked, stacked_in
from jitloom._engine.ir.capture import GraphBreak
from jitloom._engine.ir.dtypes import DType
from jitloom._engine.ops import creation, manipulation
from jitloom._engine.runtime.value import WEAK_TYPES
from jitloom._engine.tensor.base import TensorBase, apply
from jitloom._engine.tensor.tape import STOPPED


class _Kind(NamedTuple):
    """The type of an item."""

    shape: tuple[Any, ...]
    dtype: DType
    is_number: bool

    def may_equal(self, other: _Kind) -> bool:
        """Symbolic extents are compared later, when the items are concatenated."""
        if (len(self.shape), self.dtype, self.is_number) != (len(other.shape), *other[1:]):
            return False
        pairs = zip(self.shape, other.shape, strict=True)
        return all(a == b for a, b in pairs if type(a) is int and type(b) is int)


def are_stacked_differently(a: list[Any], b: list[Any]) -> bool:
    starts = [(stacked := stacked_in(x)) and list(map(id, stacked.first)) for x in (a, b)]
    return starts[0] != starts[1]


def as_stacks(arms: tuple[Arm, Arm], a: Any, b: Any) -> tuple[list[Any], list[Any]] | None:
    """Two lists of different lengths as tensor lists, if their items have one type."""
    if type(a) is not list or type(b) is not list:
        return None
    if any(arm.trace.env.source_of(x) for arm, x in zip(arms, (a, b), strict=True)):
        return None
    return contents_as_stacks(arms, a, arms[0].state(a), arms[1].state(b))


def contents_as_stacks(
    arms: tuple[Arm, Arm], place: Any, a: list[Any], b: list[Any]
) -> tuple[list[Any], list[Any]] | None:
    """`as_stacks` for the two states `a` and `b` of the list `place`."""
    trace = arms[0].trace
    kinds = [_kind(arm, item) for arm, items in zip(arms, (a, b), strict=True) for item in items]
    if trace.env.source_of(place) or not kinds or kinds[0] is None:
        return None
    if not all(kind is not None and kind.may_equal(kinds[0]) for kind in kinds):
        return None
    shape, dtype, are_numbers = kinds[0]
    starts = [stacked.first if (stacked := stacked_in(x)) else x for x in (a, b)]
    common = takewhile(lambda pair: pair[0] is pair[1], zip(*starts, strict=False))
    first = () if are_numbers else tuple([item for item, _ in common])
    stacks = []
    for arm, items in zip(arms, (a, b), strict=True):
        with trace.effects.transaction(), trace.recorder.emitting_to(arm.block):
            trace.effects.apply(arm.changes)
            stacked = stacked_in(items)
            if not are_numbers:
                trace.aliases.listed += (stacked.first if stacked else items)[len(first) :]
            if stacked is not None:
                items = [Stacked(stacked.tensor, are_numbers, first)]
            else:
                rows = [_row(trace, item, dtype) for item in items]
                whole = _concatenated(trace, rows) if rows else _full(trace, 0, (0, *shape), dtype)
                items = [Stacked(trace.track_new(whole), are_numbers, first)]
        stacks.append(trace.track_new(items))
    return stacks[0], stacks[1]


def appended(trace: Trace, stacked: Stacked, item: Any) -> Stacked:
    arm = Arm(trace, trace.recorder.block)
    own, kind = _kind(arm, stacked), _kind(arm, item)
    assert own is not None
    if kind is None or not kind.may_equal(own):
        raise GraphBreak("a list whose length depends on data gets items of several kinds")
    whole = _concatenated(trace, [stacked.tensor, _row(trace, item, own.dtype)])
    trace.aliases.listed += [] if stacked.are_numbers else [item]
    return Stacked(trace.track_new(whole), stacked.are_numbers, stacked.first)


def _kind(arm: Arm, item: Any) -> _Kind | None:
    if is_number(item):
        return _Kind((), WEAK_TYPES[item.__class__].dtype, is_number=True)
    if type(item) is Stacked:
        whole = arm.state(item.tensor).value.type
        return _Kind(whole.shape[1:], whole.dtype, item.are_numbers)
    if isinstance(item, TensorBase):
        own = arm.state(item).value.type
        return _Kind(own.shape, own.dtype, is_number=False)
    return None


def _full(trace: Trace, number: Any, shape: tuple[Any, ...], dtype: DType) -> TensorBase:
    kind = trace.front_end.tensor_class
    made: TensorBase = apply(kind, creation.full, (number,), (("shape", shape), ("dtype", dtype)))
    made._grad_fn = STOPPED
    return made


def _row(trace: Trace, item: Any, dtype: DType) -> TensorBase:
    if is_number(item):
        return _full(trace, item, (1,), dtype)
    trace.will_mutate_tensor(item)
    row: TensorBase = apply(
        trace.front_end.tensor_class, manipulation.stack, (item,), (("axis", 0),)
    )
    trace.aliases.freeze(item)
    return row


def _concatenated(trace: Trace, rows: list[TensorBase]) -> TensorBase:
    whole: TensorBase = apply(
        trace.front_end.tensor_class, manipulation.concat, rows, (("axis", 0),)
    )
    return whole
