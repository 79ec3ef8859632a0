"""Which values can be joined, and the parts that they are joined by.

What the join after a branch and the way back to a loop's head both ask of their two sides.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from jitloom._capture.program.instructions import Array, Block
from jitloom._capture.program.numbers import Host, Number, is_number
from jitloom._capture.tracer.guarded_dict import Overlay
from jitloom._capture.tracer.poison import Spoiled
from jitloom._capture.tracer.side_effects import Changes, HandleState
from jitloom._capture.tracer.trace import Trace
from jitloom._capture.tracer.values import (
    LOST,
    MISSING,
    RESULT,
    STATUS,
    Scope,
    Stacked,
    Status,
    Union,
    is_engine_class,
    is_internal,
    is_written_in_python,
)
from jitloom._engine.ir.capture import Uncapturable
from jitloom._engine.runtime.value import Value
from jitloom._engine.tensor.base import TensorBase
from jitloom._engine.tensor.tape import GradNode, Tracked

_NOT_RECORDS = "collections.", "functools.", "_thread."
"""The modules whose classes keep state that a copy of their attributes would not carry on."""


class _Slot(NamedTuple):
    name: str


@dataclass
class Side:
    """One of two paths: its instructions, the state that it leaves, and its value."""

    trace: Trace
    block: Block
    changes: Changes = field(default_factory=dict)
    value: Any = None
    start: int = 0
    """When it began, by the journal's count."""
    spoiled: Spoiled = field(default_factory=dict)

    def state(self, place: Any) -> Any:
        found = self.changes.get(id(place))
        return self.trace.journal.state_of(place) if found is None else found[1]

    def tracked(self, handle: TensorBase) -> Tracked:
        if not self.trace.front_end.is_view(handle):
            state = self.state(handle)
            return state.value, state.record
        with self.trace.journal.region(), self.trace.recorder.writing(self.block):
            self.trace.journal.apply(self.changes)
            self.trace.touch_handle(handle)
            return handle._tracked()

    def parts(self, value: Any) -> dict[Any, Any] | None:
        """By position, key or name; None if `value` is not taken apart."""
        kind = type(value)
        if issubclass(kind, tuple):
            return dict(enumerate(value))
        if kind is slice:
            return dict(enumerate((value.start, value.stop, value.step)))
        if kind is Stacked:
            return {0: value.handle}
        if self.trace.outside.source_of(value) is not None:
            return None
        if kind in (list, dict, OrderedDict):
            state = self.state(value)
            return dict(enumerate(state)) if kind is list else state
        if self.trace.is_constant(value) or not is_record(kind):
            return None
        attributes = self.state(vars(value)) if hasattr(value, "__dict__") else {}
        slots = {_Slot(name): part for name, part in self.state(value).items()}
        return attributes | slots

    def form(self, value: Any) -> Any:
        """Equal for values that can be joined."""
        if isinstance(value, TensorBase):
            state, front_end = self.state(value), self.trace.front_end
            type = state.value.type
            return front_end.handle, type.dtype, len(type.shape), front_end.form(state.structure)
        if value.__class__ is Stacked:
            return Stacked, value.are_numbers, *map(id, value.first)
        if is_number(value):
            return value.__class__
        if (parts := self.parts(value)) is not None:
            return value.__class__, *map(_key_form, parts)
        return (str, value) if isinstance(value, str) else id(value)


def _key_form(key: Any) -> Hashable:
    return id(key) if isinstance(key, TensorBase) else key


def is_record(kind: type) -> bool:
    """Whether its instances are nothing but their attributes, and belong to the user."""
    if kind is object or is_internal(kind) or issubclass(kind, TensorBase):
        return False
    return all(
        is_written_in_python(base)
        and not is_engine_class(base)
        and not f"{base.__module__}.".startswith(_NOT_RECORDS)
        for base in kind.__mro__[:-1]
    )


def rebuilt(like: Any, parts: dict[Any, Any]) -> Any:
    """The inverse of `Side.parts`."""
    kind = type(like)
    if issubclass(kind, tuple):
        return tuple.__new__(kind, parts.values())
    if kind is slice:
        return slice(*parts.values())
    if kind is Stacked:
        return Stacked(parts[0], like.are_numbers, like.first)
    if kind in (list, dict, OrderedDict):
        return list(parts.values()) if kind is list else kind(parts)
    made = object.__new__(kind)
    for key, value in parts.items():
        if type(key) is _Slot:
            object.__setattr__(made, key.name, value)
        else:
            vars(made)[key] = value
    return made


Path: TypeAlias = tuple[Hashable, ...]
"""Leads to a value from the place that holds it."""

State: TypeAlias = dict[Any, Any]
"""Of a dict, a scope or an object."""


class JoinedArray(NamedTuple):
    value: Value
    array: Array
    record: GradNode | None
    """None if both sides have the same one, which then is not carried."""
    extents: list[Number | None]
    """None for each that both sides agree on."""


@dataclass
class Carried:
    """The variables that the joins at the head of a loop have made, and where each was put."""

    scope: Scope
    """Of the frame that the loop is in."""
    numbers: dict[Path, Number] = field(default_factory=dict)
    arrays: dict[int, JoinedArray] = field(default_factory=dict)
    """By the identity of a cell."""
    paths: dict[int, tuple[Any, set[Path]]] = field(default_factory=dict)
    """By the identity of a new handle or container: itself, and the paths to it."""


def entry(place: Any, state: State, key: Any) -> Any:
    if key in state:
        return state[key]
    return place.owner.original(key) if type(place) is Overlay else MISSING


def is_reordered(place: Any, a: State, b: State) -> bool:
    """Whether a loop over a dict would meet the keys that both states have in different orders."""
    if type(place) in (Scope, Overlay) or not isinstance(place, dict):
        return False
    positions = {key: n for n, key in enumerate(b)}
    order = [positions[key] for key in a if key in positions]
    return order != sorted(order)


def relevant(scope: Scope, a: State, b: State, carried: Carried | None) -> tuple[State, State]:
    """Two states of a scope, made alike in whatever one of the paths has no more use for."""
    if carried is not None:  # only a round that ends normally leads to another
        return (a, b | _outcome(a)) if scope is carried.scope else (a, b)
    if not scope.outlives_return:
        a = b | _outcome(a) if a[STATUS] is Status.RETURN else a
        b = a | _outcome(b) if b[STATUS] is Status.RETURN else b
    if a[RESULT] is MISSING or b[RESULT] is MISSING:
        result = {RESULT: b[RESULT] if a[RESULT] is MISSING else a[RESULT]}
        return a | result, b | result
    return a, b


def _outcome(state: State) -> State:
    return {STATUS: state[STATUS], RESULT: state[RESULT]}


def options_of(value: Any) -> dict[int, Any]:
    return value.options if type(value) is Union else {0: value}


def form_in_union(side: Side, option: Any, *, is_carried: bool) -> Hashable:
    """A loop cannot carry an object that each round makes anew and that has no parts to join."""
    form = side.form(option)
    is_opaque = form == id(option) and not side.trace.is_constant(option)
    is_new = is_opaque and side.trace.outside.source_of(option) is None
    return LOST if option is LOST or (is_carried and is_new) else form


def translated(side: Side, value: Any, table: dict[int, int]) -> Host:
    """The code of the option that `value` holds, by another union's numbering."""
    if type(value) is not Union:
        return table[0]
    with side.trace.recorder.writing(side.block):
        codes = [table.get(code, 0) for code in range(max(table) + 1)]
        code: Host = side.trace.recorder.calculate("choose", value.selector, *codes)
    return code


def changed_handles(places: list[Any], sides: tuple[Side, Side]) -> list[TensorBase]:
    """One handle for each cell whose value or history either side has changed."""
    trace = sides[0].trace
    found: dict[int, TensorBase] = {}
    for handle in places:
        if not isinstance(handle, TensorBase):
            continue
        before: HandleState = trace.journal.state_of(handle)
        states: list[HandleState] = [side.state(handle) for side in sides]
        if any(x.cell is not before.cell for x in states):
            raise Uncapturable("an array is given other storage on one path")
        if any(x.record is before.record and x.is_stopped != before.is_stopped for x in states):
            raise Uncapturable("it stops the gradient of an older array on one path")
        is_changed = any(x.differs_from(before) for x in states)
        # Of several that share a cell, one that has a history must speak for it.
        is_best = id(before.cell) not in found or not all(x.is_stopped for x in states)
        if is_changed and is_best and not trace.front_end.is_view(handle):
            found[id(before.cell)] = handle
    return list(found.values())
