"""Recipes by which a replay reconstructs the objects that a function returns or stores.

The rebuilt tensors alias each other, and the arguments, as the function's own do.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

from jitloom._capture.program.numbers import Number
from jitloom._capture.program.program import Choice, Constant, NewList, NewObject, NewTensor, Recipe
from jitloom._capture.tracer.aliases import UNKNOWN
from jitloom._capture.tracer.branch_state import is_plain_object
from jitloom._capture.tracer.side_effects import slots_of
from jitloom._capture.tracer.trace import Trace
from jitloom._capture.tracer.values import NOT_CARRIED, Union, stacked_in
from jitloom._engine.ir.capture import GraphBreak
from jitloom._engine.tensor.base import TensorBase
from jitloom._engine.tensor.tape import STOPPED

_CONTAINERS = tuple, list, OrderedDict, dict, set, frozenset


class Reconstructor:
    """Makes one recipe for each object, so that a replay preserves identities."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.tensors: dict[int, tuple[TensorBase, NewTensor]] = {}
        """The new tensors that are returned."""
        self.has_rows = False
        self._made: dict[int, tuple[Any, Recipe]] = {}

    def of(self, value: Any) -> Recipe:
        trace = self.trace
        if value is NOT_CARRIED:
            raise GraphBreak(f"it returns {NOT_CARRIED.value}")
        if type(value) is Number:
            return value
        if (source := trace.env.source_of(value)) is not None:
            return source
        is_kept = isinstance(value, tuple | frozenset) and not trace.recorder.is_for_saving
        if is_kept and (sources := trace.env.sources_of_value(value)):
            return sources[0]
        if trace.is_constant(value):
            return Constant(value)
        if id(value) not in self._made:
            self._made[id(value)] = value, None  # while its parts are looked at
            self._made[id(value)] = value, self._new(trace.poison.check(value))
        if (recipe := self._made[id(value)][1]) is None:
            raise GraphBreak("it returns an object that contains itself")
        return recipe

    def of_base(self, base: TensorBase, *, has_grad_fn: bool) -> None:
        """Add a base that is returned only as the storage of a view."""
        if id(base) not in self._made and self.trace.env.source_of(base) is None:
            value, grad_fn = base._tracked()
            edge = self.trace.recorder.edge(value, grad_fn if has_grad_fn else STOPPED)
            self._made[id(base)] = base, self._noted(base, NewTensor(type(base), edge, {}))

    def _noted(self, tensor: TensorBase, recipe: NewTensor) -> Recipe:
        """Register a new tensor. A phi becomes a `Choice`, which `OutputAliasing` completes."""
        self.tensors[id(tensor)] = tensor, recipe
        origin = self.trace.origins.of_phi(tensor)
        return recipe if origin is None else Choice(origin, {UNKNOWN: recipe})

    def _each(self, parts: dict[Any, Any]) -> dict[Any, Recipe]:
        return {key: self.of(part) for key, part in parts.items()}

    def _new(self, value: Any) -> Recipe:
        if type(value) is Union:
            return Choice(value.selector, self._each(value.options))
        if (stacked := stacked_in(value)) is not None:
            self.has_rows |= not stacked.are_numbers
            first = list(map(self.of, stacked.first))
            return NewList(self._tensor(stacked.tensor, {}), stacked.are_numbers, first)
        attributes = self.trace.poison.check(getattr(value, "__dict__", {}))
        if isinstance(value, TensorBase):
            return self._noted(value, self._tensor(value, attributes))
        kind = type(value)
        if issubclass(kind, _CONTAINERS) and not issubclass(kind, defaultdict):
            return NewObject(kind, list(map(self.of, _items_of(value))), self._each(attributes))
        if is_plain_object(kind) or kind is SimpleNamespace:
            return NewObject(kind, None, self._each(attributes | slots_of(value)))
        raise GraphBreak(f"it returns a new {kind.__name__}")

    def _tensor(self, tensor: TensorBase, attributes: dict[str, Any]) -> NewTensor:
        try:
            edge = self.trace.recorder.edge(*tensor._tracked())
        except NotImplementedError as error:
            raise GraphBreak("it returns a tensor of a kind that is not supported") from error
        view_info = self.trace.front_end.view_info
        kept = {name: value for name, value in attributes.items() if name not in view_info}
        return NewTensor(type(tensor), edge, self._each(kept))


def _items_of(container: Any) -> list[Any]:
    """The items, bypassing a subclass's methods. For a dict, keys and values alternate."""
    base: Any = next(each for each in _CONTAINERS if isinstance(container, each))
    if issubclass(base, dict):
        return [each for pair in base.items(container) for each in pair]
    return list(base.__iter__(container))


class OutputAliasing:
    """Adds view links and phi choices to the recipes, once all outputs are known."""

    def __init__(self, outputs: Reconstructor) -> None:
        self.outputs, self.trace = outputs, outputs.trace
        self.origins, self.front_end = self.trace.origins, self.trace.front_end
        self._possible: dict[int, TensorBase] = {}
        """The tensors that are returned only if a phi turns out to be one of them."""

    def complete(self) -> None:
        count = -1
        while count != len(self.outputs.tensors) + len(self._possible):  # a base is returned too
            count = len(self.outputs.tensors) + len(self._possible)
            for tensor, _ in list(self.outputs.tensors.values()):
                sources = self._sources(tensor)
                self._possible |= {id(x): x for x in sources if not self._is_returned(x)}
            tensors = [*[x for x, _ in self.outputs.tensors.values()], *self._possible.values()]
            links = dict(
                zip(map(id, tensors), self.front_end.links(tensors, self._escapes), strict=True)
            )
            for tensor in tensors:
                if (link := links[id(tensor)]) and link.base is not None:
                    self.outputs.of_base(link.base, has_grad_fn=not tensor._grad_fn.stopped)
        earlier: list[TensorBase] = []
        for tensor, recipe in self.outputs.tensors.values():
            self._link(recipe, links[id(tensor)])
            if self.origins.of_phi(tensor) is not None:
                self._choose(tensor, recipe, links, earlier)
                earlier.append(tensor)
        if self.outputs.has_rows and not self.trace.recorder.is_for_saving:
            items, signature = self.trace.aliases.listed, self.front_end.signature
            self._refuse_shared(items, "an item of a list that grows")
            if any(signature(vars(each)) != signature({}) for each in items):
                raise GraphBreak("it returns a list that grows, of tensors with other strides")

    def _sources(self, tensor: TensorBase, *, are_lost: bool = False) -> list[TensorBase]:
        """The live tensors that a phi may be."""
        if (origin := self.origins.of_phi(tensor)) is None:
            return []
        codes = sorted(self.origins.possible(origin)[are_lost])
        return [each for each in map(self.origins.tensor, codes) if each is not None]

    def _is_returned(self, tensor: TensorBase) -> bool:
        is_outside = self.trace.env.source_of(tensor) is not None
        return is_outside or id(tensor) in self.outputs.tensors

    def _escapes(self, tensor: TensorBase) -> bool:
        """Whether the caller may get this tensor or an alias of it."""
        if self._is_returned(tensor) or id(tensor) in self._possible:
            return True
        return any(map(self._is_shared, self._sources(tensor)))

    def _is_shared(self, tensor: TensorBase) -> bool:
        return any(map(self._escapes, (tensor, *self.front_end.aliases_of(tensor))))

    def _refuse_shared(self, tensors: Iterable[TensorBase], what: str) -> None:
        if any(map(self._is_shared, tensors)):
            raise GraphBreak(f"it returns {what}, which may share another tensor's elements")

    def _link(self, recipe: NewTensor, link: Any) -> NewTensor:
        if link is not None:
            base = Constant(None) if link.base is None else self.outputs.of(link.base)
            recipe.link = [base, *map(self._detail, link.details)]
        return recipe

    def _choose(
        self, tensor: TensorBase, own: NewTensor, links: dict[int, Any], earlier: list[TensorBase]
    ) -> None:
        choice, calculate = self.outputs.of(tensor), self.trace.recorder.calculate
        origin, options = choice.selector, {}
        for source in self._sources(tensor):
            if self._is_returned(source):
                options[self.origins.of(source)] = self.outputs.of(source)
            elif (link := links[id(source)]) is not None and link.base is not None:
                like = NewTensor(type(source), own.edge, own.attributes)
                options[self.origins.of(source)] = self._link(like, link)
        if not self.trace.recorder.is_for_saving:
            lost = self._sources(tensor, are_lost=True)
            others = [x for each in lost for x in self.front_end.aliases_of(each) if x is not each]
            env = [each for each in others if self.trace.env.source_of(each)]
            self._refuse_shared(env, "a tensor from an earlier iteration of a loop")
        choice.options = {**options, **choice.options}
        for other in earlier:
            theirs = self.origins.of_phi(other)
            assert theirs is not None
            if self.origins.possible(origin)[0] & self.origins.possible(theirs)[0]:
                are_identical = calculate("both", calculate("eq", origin, theirs), origin)
                apart = Choice(choice.selector, choice.options)
                choice.selector, choice.options = (
                    are_identical,
                    {1: self.outputs.of(other), 0: apart},
                )

    def _detail(self, value: Any) -> Recipe:
        if type(value) in (Number, Union):
            return self.outputs.of(value)
        parts = list(map(self._detail, value)) if isinstance(value, tuple) else []
        is_fixed = all(type(each) is Constant for each in parts)
        return Constant(value) if is_fixed else NewObject(type(value), parts, {})
