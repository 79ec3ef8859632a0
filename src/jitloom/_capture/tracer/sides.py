"""What the join after a branch and the way back to a loop's head both ask of their two sides."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from jitloom._capture.program.instructions import Array
from jitloom._capture.program.numbers import Host, Number
from jitloom._capture.tracer.forms import Side
from jitloom._capture.tracer.journal import HandleState
from jitloom._capture.tracer.overlays import Overlay
from jitloom._capture.tracer.values import LOST, MISSING, RESULT, STATUS, Scope, Status, Union
from jitloom._engine.ir.capture import Uncapturable
from jitloom._engine.runtime.value import Value
from jitloom._engine.tensor.base import TensorBase
from jitloom._engine.tensor.tape import GradNode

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
