"""The state at the end of a branch's arm, and which values of two arms can be merged.

Lists of different lengths merge as a tensor list: one tensor, stacked along axis 0.
"""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple

from jitloom._capture.program.instructions import Block
from jitloom._capture.program.numbers import is_number
from jitloom._capture.tracer.poison import Poisoned
from jitloom._capture.tracer.side_effects import Changes
from jitloom._capture.tracer.trace import Trace
from jitloom._capture.tracer.values import (
    Stacked,
    is_engine_class,
    is_internal,
    is_written_in_python,
    stacked_in,
)
from jitloom._engine.ir.capture import GraphBreak
from jitloom._engine.ir.dtypes import DType
from jitloom._engine.ops import creation, manipulation
from jitloom._engine.runtime.value import WEAK_TYPES
from jitloom._engine.tensor.base import TensorBase, apply
from jitloom._engine.tensor.tape import STOPPED, Tracked

_STATEFUL_MODULES = "collections.", "functools.", "_thread."
"""The modules whose classes keep state that a copy of their attributes would not carry on."""


@dataclass
class Arm:
    """One arm of a branch, or one iteration: its instructions, final state and value."""

    trace: Trace
    block: Block
    changes: Changes = field(default_factory=dict)
    value: Any = None
    start: int = 0
    """When it began, by the clock of `SideEffects`."""
    poisoned: Poisoned = field(default_factory=dict)

    def state(self, place: Any) -> Any:
        found = self.changes.get(id(place))
        return self.trace.effects.state_of(place) if found is None else found[1]

    def tracked(self, tensor: TensorBase) -> Tracked:
        if not self.trace.front_end.is_view(tensor):
            state = self.state(tensor)
            return state.value, state.grad_fn
        with self.trace.effects.transaction(), self.trace.recorder.emitting_to(self.block):
            self.trace.effects.apply(self.changes)
            self.trace.will_mutate_tensor(tensor)
            return tensor._tracked()

    def parts(self, value: Any) -> dict[Any, Any] | None:
        """The components of `value` by position, key or name; None if it is atomic."""
        kind = type(value)
        if issubclass(kind, tuple):
            return dict(enumerate(value))
        if kind is slice:
            return dict(enumerate((value.start, value.stop, value.step)))
        if kind is Stacked:
            return {0: value.tensor}
        if self.trace.env.source_of(value) is not None:
            return None
        if kind in (list, dict, OrderedDict):
            state = self.state(value)
            return dict(enumerate(state)) if kind is list else state
        if self.trace.is_constant(value) or not is_plain_object(kind):
            return None
        attributes = self.state(vars(value)) if hasattr(value, "__dict__") else {}
        return {**attributes, **self.state(value)}

    def signature(self, value: Any) -> Any:
        """Equal for values that can be merged."""
        if isinstance(value, TensorBase):
            state, front_end = self.state(value), self.trace.front_end
            type = state.value.type
            return TensorBase, type.dtype, len(type.shape), front_end.signature(state.view_info)
        if value.__class__ is Stacked:
            return Stacked, value.are_numbers, *map(id, value.first)
        if is_number(value):
            return value.__class__
        if (parts := self.parts(value)) is not None:
            return value.__class__, *[id(x) if isinstance(x, TensorBase) else x for x in parts]
        return (str, value) if isinstance(value, str) else id(value)


def is_plain_object(kind: type) -> bool:
    """Whether its instances are nothing but their attributes, and belong to the user."""
    if kind is object or is_internal(kind) or issubclass(kind, TensorBase):
        return False
    return all(
        is_written_in_python(base)
        and not is_engine_class(base)
        and not f"{base.__module__}.".startswith(_STATEFUL_MODULES)
        for base in kind.__mro__[:-1]
    )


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


def _apply(trace: Trace, op: Any, *operands: Any, **attributes: Any) -> TensorBase:
    made: TensorBase = apply(trace.front_end.tensor_class, op, operands, tuple(attributes.items()))
    return made


def _full(trace: Trace, number: Any, shape: tuple[Any, ...], dtype: DType) -> TensorBase:
    made = _apply(trace, creation.full, number, shape=shape, dtype=dtype)
    made._grad_fn = STOPPED
    return made


def _row(trace: Trace, item: Any, dtype: DType) -> TensorBase:
    if is_number(item):
        return _full(trace, item, (1,), dtype)
    trace.will_mutate_tensor(item)
    trace.aliases.freeze(item)
    return _apply(trace, manipulation.stack, item, axis=0)


def _concatenated(trace: Trace, rows: list[TensorBase]) -> TensorBase:
    return _apply(trace, manipulation.concat, *rows, axis=0)
