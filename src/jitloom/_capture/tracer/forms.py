"""Which values can be joined, and the parts that they are joined by."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from jitloom._capture.program.instructions import Block
from jitloom._capture.program.numbers import is_number
from jitloom._capture.tracer.doubts import Spoiled
from jitloom._capture.tracer.journal import Changes
from jitloom._capture.tracer.values import Stacked, is_engine_class, is_written_in_python
from jitloom._engine.tensor.base import TensorBase
from jitloom._engine.tensor.tape import Tracked

if TYPE_CHECKING:
    from jitloom._capture.tracer.trace import Trace

_NOT_RECORDS = "jitloom._capture.", "collections.", "functools.", "_thread."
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
    if kind is object or issubclass(kind, TensorBase):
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
