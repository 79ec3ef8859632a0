"""From the objects that a capture gives out to the recipes by which a replay makes them anew."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from types import SimpleNamespace
from typing import Any

from jitloom._capture.program.numbers import Number
from jitloom._capture.program.program import Choice, Constant, NewList, NewObject, NewTensor, Recipe
from jitloom._capture.tracer.forms import is_record
from jitloom._capture.tracer.journal import slots_of
from jitloom._capture.tracer.origins import UNKNOWN
from jitloom._capture.tracer.trace import Trace
from jitloom._capture.tracer.values import LOST, Union, stacked_in
from jitloom._engine.ir.capture import Uncapturable
from jitloom._engine.tensor.base import TensorBase
from jitloom._engine.tensor.tape import STOPPED

_CONTAINERS = tuple, list, OrderedDict, dict, set, frozenset


class Recipes:
    """Gives one recipe for one object, so that a replay's results share what the function's do."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.handles: dict[int, tuple[TensorBase, NewTensor]] = {}
        """The new arrays that are given out."""
        self.has_rows = False
        self._made: dict[int, tuple[Any, Recipe]] = {}

    def of(self, value: Any) -> Recipe:
        trace = self.trace
        if value is LOST:
            raise Uncapturable(f"it gives out {LOST.value}")
        if type(value) is Number:
            return value
        if (source := trace.outside.source_of(value)) is not None:
            return source
        is_kept = isinstance(value, tuple | frozenset) and not trace.recorder.is_for_saving
        if is_kept and (sources := trace.outside.found_at(value)):
            return sources[0]
        if trace.is_constant(value):
            return Constant(value)
        if id(value) not in self._made:
            self._made[id(value)] = value, None  # while its parts are looked at
            self._made[id(value)] = value, self._new(trace.doubts.check(value))
        if (recipe := self._made[id(value)][1]) is None:
            raise Uncapturable("it gives out an object that contains itself")
        return recipe

    def of_base(self, base: TensorBase, *, has_history: bool) -> None:
        """It may be given out only for its elements, which another array shares."""
        if id(base) not in self._made and self.trace.outside.source_of(base) is None:
            value, record = base._tracked()
            edge = self.trace.recorder.edge(value, record if has_history else STOPPED)
            self._made[id(base)] = base, self._noted(base, NewTensor(type(base), edge, {}))

    def _noted(self, handle: TensorBase, recipe: NewTensor) -> Recipe:
        """A joined array gains an option for each other array that it may be."""
        self.handles[id(handle)] = handle, recipe
        origin = self.trace.origins.of_join(handle)
        return recipe if origin is None else Choice(origin, {UNKNOWN: recipe})

    def _each(self, parts: dict[Any, Any]) -> dict[Any, Recipe]:
        return {key: self.of(part) for key, part in parts.items()}

    def _new(self, value: Any) -> Recipe:
        if type(value) is Union:
            return Choice(value.selector, self._each(value.options))
        if (stacked := stacked_in(value)) is not None:
            self.has_rows |= not stacked.are_numbers
            first = list(map(self.of, stacked.first))
            return NewList(self._handle(stacked.handle, {}), stacked.are_numbers, first)
        attributes = self.trace.doubts.check(getattr(value, "__dict__", {}))
        if isinstance(value, TensorBase):
            return self._noted(value, self._handle(value, attributes))
        kind = type(value)
        if issubclass(kind, _CONTAINERS) and not issubclass(kind, defaultdict):
            return NewObject(kind, list(map(self.of, _items_of(value))), self._each(attributes))
        if is_record(kind) or kind is SimpleNamespace:
            return NewObject(kind, None, self._each(attributes | slots_of(value)))
        raise Uncapturable(f"it gives out a new {kind.__name__}")

    def _handle(self, handle: TensorBase, attributes: dict[str, Any]) -> NewTensor:
        try:
            edge = self.trace.recorder.edge(*handle._tracked())
        except NotImplementedError as error:
            raise Uncapturable("it gives out an array of a kind that is not supported") from error
        structure = self.trace.front_end.structure
        kept = {name: value for name, value in attributes.items() if name not in structure}
        return NewTensor(type(handle), edge, self._each(kept))


def _items_of(container: Any) -> list[Any]:
    """Whatever methods its class overrides. Of a dict, the keys and values in turn."""
    base: Any = next(each for each in _CONTAINERS if isinstance(container, each))
    if issubclass(base, dict):
        return [each for pair in base.items(container) for each in pair]
    return list(base.__iter__(container))
