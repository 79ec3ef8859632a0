"""From the objects that a capture gives out to the recipes by which a replay makes them anew.

Have the arrays that a replay gives out share their elements as the function's own do.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

from jitloom._capture.program.numbers import Number
from jitloom._capture.program.program import Choice, Constant, NewList, NewObject, NewTensor, Recipe
from jitloom._capture.tracer.aliases import UNKNOWN
from jitloom._capture.tracer.branch_state import is_record
from jitloom._capture.tracer.side_effects import slots_of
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


class Sharing:
    """Completes the recipes, once all that is given out is known."""

    def __init__(self, recipes: Recipes) -> None:
        self.recipes, self.trace = recipes, recipes.trace
        self.origins, self.front_end = self.trace.origins, self.trace.front_end
        self._possible: dict[int, TensorBase] = {}
        """The handles that are given out only if a joined one turns out to be them."""

    def complete(self) -> None:
        count = -1
        while count != len(self.recipes.handles) + len(self._possible):  # a base is given out too
            count = len(self.recipes.handles) + len(self._possible)
            for handle, _ in list(self.recipes.handles.values()):
                sources = self._sources(handle)
                self._possible |= {id(x): x for x in sources if not self._is_given(x)}
            handles = [*[x for x, _ in self.recipes.handles.values()], *self._possible.values()]
            links = dict(
                zip(map(id, handles), self.front_end.links(handles, self._is_out), strict=True)
            )
            for handle in handles:
                if (link := links[id(handle)]) and link.base is not None:
                    self.recipes.of_base(link.base, has_history=not handle._grad_fn.stopped)
        earlier: list[TensorBase] = []
        for handle, recipe in self.recipes.handles.values():
            self._link(recipe, links[id(handle)])
            if self.origins.of_join(handle) is not None:
                self._choose(handle, recipe, links, earlier)
                earlier.append(handle)
        if self.recipes.has_rows and not self.trace.recorder.is_for_saving:
            items, form = self.trace.aliases.listed, self.front_end.form
            self._refuse_shared(items, "an item of a list that grows")
            if any(form(vars(each)) != form({}) for each in items):
                raise Uncapturable("it gives out a list that grows, of arrays with other strides")

    def _sources(self, handle: TensorBase, *, are_lost: bool = False) -> list[TensorBase]:
        """The living handles that a joined one may be."""
        if (origin := self.origins.of_join(handle)) is None:
            return []
        codes = sorted(self.origins.possible(origin)[are_lost])
        return [each for each in map(self.origins.handle, codes) if each is not None]

    def _is_given(self, handle: TensorBase) -> bool:
        is_outside = self.trace.outside.source_of(handle) is not None
        return is_outside or id(handle) in self.recipes.handles

    def _is_out(self, handle: TensorBase) -> bool:
        """Whether the caller may get it, or an array that it shares its elements with."""
        if self._is_given(handle) or id(handle) in self._possible:
            return True
        return any(map(self._is_shared, self._sources(handle)))

    def _is_shared(self, handle: TensorBase) -> bool:
        return any(map(self._is_out, (handle, *self.front_end.related(handle))))

    def _refuse_shared(self, handles: Iterable[TensorBase], what: str) -> None:
        if any(map(self._is_shared, handles)):
            raise Uncapturable(f"it gives out {what}, which may share another array's elements")

    def _link(self, recipe: NewTensor, link: Any) -> NewTensor:
        if link is not None:
            base = Constant(None) if link.base is None else self.recipes.of(link.base)
            recipe.link = [base, *map(self._detail, link.details)]
        return recipe

    def _choose(
        self, handle: TensorBase, own: NewTensor, links: dict[int, Any], earlier: list[TensorBase]
    ) -> None:
        choice, calculate = self.recipes.of(handle), self.trace.recorder.calculate
        origin, options = choice.selector, {}
        for source in self._sources(handle):
            if self._is_given(source):
                options[self.origins.of(source)] = self.recipes.of(source)
            elif (link := links[id(source)]) is not None and link.base is not None:
                like = NewTensor(type(source), own.edge, own.attributes)
                options[self.origins.of(source)] = self._link(like, link)
        if not self.trace.recorder.is_for_saving:
            lost = self._sources(handle, are_lost=True)
            others = [x for each in lost for x in self.front_end.related(each) if x is not each]
            outside = [each for each in others if self.trace.outside.source_of(each)]
            self._refuse_shared(outside, "an array from an earlier round of a loop")
        choice.options = {**options, **choice.options}
        for other in earlier:
            theirs = self.origins.of_join(other)
            assert theirs is not None
            if self.origins.possible(origin)[0] & self.origins.possible(theirs)[0]:
                are_one = calculate("both", calculate("eq", origin, theirs), origin)
                apart = Choice(choice.selector, choice.options)
                choice.selector, choice.options = are_one, {1: self.recipes.of(other), 0: apart}

    def _detail(self, value: Any) -> Recipe:
        if type(value) in (Number, Union):
            return self.recipes.of(value)
        parts = list(map(self._detail, value)) if isinstance(value, tuple) else []
        is_fixed = all(type(each) is Constant for each in parts)
        return Constant(value) if is_fixed else NewObject(type(value), parts, {})
