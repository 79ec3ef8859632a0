"""The end of a replay's source: the effects, and the building of the result."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

from jitloom._capture.front_end import FrontEnd
from jitloom._capture.program.guards import Source, listed
from jitloom._capture.program.instructions import Array, Edge, Moves, walk, writes
from jitloom._capture.program.numbers import Number
from jitloom._capture.program.program import Program
from jitloom._capture.program.results import (
    Choice,
    Constant,
    NewList,
    NewObject,
    NewTensor,
    Rebind,
    Recipe,
    Write,
)
from jitloom._capture.replay import support
from jitloom._capture.replay.naming import Names
from jitloom._capture.replay.source import ReplaySource
from jitloom._engine.tensor.handle import TensorBase
from jitloom._engine.tensor.records import STOPPED, GradNode


class DryRun(NamedTuple):
    """What a replay returns in place of making its effects."""

    result: Any
    effects: list[tuple[Write | Rebind, Any, Any, Any]]
    """Each with its object, its key, and the value that it would set."""


class Epilogue:
    """Writes the end of a replay: its effects, and the construction of its result."""

    def __init__(
        self, program: Program, source: ReplaySource, names: Names, front_end: FrontEnd
    ) -> None:
        self.program, self.source, self.names = program, source, names
        self._attach = front_end.attach
        moves = [each for each in walk(program.block) if type(each) is Moves]
        self._phis = {variable for each in moves for variable in writes(each)}
        uses = Counter(map(id, program.parts()))
        self.shared = {key: f"t{n}" for n, (key, count) in enumerate(uses.items()) if count > 1}
        """By the identity of a recipe that is used twice, the variable that keeps its object."""

    def make_effects(self, computed: Collection[Array] = ()) -> None:
        for effect in self.program.effects:
            if isinstance(effect, Write):
                self._write(effect)
            elif effect.edge.array in computed and self._is_plain_update(effect):
                self._update(effect)
            elif self._may_be_unwritten(effect):
                tensor, value = effect.tensor.name, self.names.value(effect.edge)
                grad_fn = self._grad_fn(effect)
                is_written = (
                    f"{value} is not {tensor}._stored or {grad_fn} is not {tensor}._grad_fn"
                )
                with self.source.indented(f"if {is_written}:"):  # on the path that was taken
                    self._rebind(effect)
            else:
                self._rebind(effect)

    def result(self) -> str:
        return self._built(self.program.result)

    def dry_run(self, kind: type[TensorBase]) -> str:
        self._attach = None  # or its results would follow the function's own writes
        effects = listed(self._planned_effect(each, kind) for each in self.program.effects)
        return self.source.call(DryRun, self.result(), f"[{effects}]")

    def _planned_effect(self, effect: Write | Rebind, kind: type[TensorBase]) -> str:
        if isinstance(effect, Rebind):
            owner, key = effect.tensor.name, "None"
            value = self._tensor(NewTensor(kind, Edge(effect.edge.array, STOPPED), {}))
        else:
            owner, key = effect.owner.name, self._built(effect.key)
            value = "None" if effect.value is None else self._built(effect.value)
        return f"({self.source.constant(effect)}, {owner}, {key}, {value})"

    def _write(self, write: Write) -> None:
        source, owner, key = self.source, write.owner.name, self._built(write.key)
        if write.value is None and write.is_slot:
            source.add(source.call(object.__delattr__, owner, key))
        elif write.value is None:
            source.add(f"{owner}.pop({key}, None)")
        elif write.is_slot:
            source.add(source.call(object.__setattr__, owner, key, self._built(write.value)))
        else:
            source.add(f"{owner}[{key}] = {self._built(write.value)}")

    def _is_plain_update(self, rebind: Rebind) -> bool:
        """Whether the tensor only takes a value, and keeps its `grad_fn` or becomes a new leaf."""
        is_leaf = self.names.grad_fn(rebind.edge) == self.source.call(GradNode)
        is_plain = rebind.has_new_value and rebind.rebinder is None and not rebind.was_stopped
        return is_plain and (is_leaf or not rebind.has_new_grad_fn)

    def _update(self, rebind: Rebind) -> None:
        """`_rebind`, inlined for a computed value: a training step has one for each parameter."""
        tensor, value = rebind.tensor.name, self.names.value(rebind.edge)
        self.source.add(f"storage = {tensor}._storage; storage.version += 1")
        self.source.add(f"if storage.backing is None: storage.stored = {value}")
        self.source.add(f"else: storage.value = {value}")
        if rebind.has_new_grad_fn:
            self.source.add(f"{tensor}._start_gradient()")

    def _may_be_unwritten(self, rebind: Rebind) -> bool:
        return rebind.has_new_value and rebind.edge.array in self._phis and not rebind.was_stopped

    def _grad_fn(self, rebind: Rebind) -> str:
        own = f"{rebind.tensor.name}._grad_fn"
        return self.names.grad_fn(rebind.edge) if rebind.has_new_grad_fn else own

    def _rebind(self, rebind: Rebind) -> None:
        source, tensor = self.source, rebind.tensor.name
        if rebind.was_stopped:
            source.add(f"{tensor}._stop_gradient()")
        grad_fn = self._grad_fn(rebind)
        if rebind.has_new_value and rebind.rebinder is not None:
            source.add(source.call(rebind.rebinder, tensor, self.names.value(rebind.edge), grad_fn))
        elif rebind.has_new_value:
            source.add(f"{tensor}._rebind({self.names.value(rebind.edge)}, {grad_fn})")
        elif rebind.has_new_grad_fn:
            source.add(source.call(support.assign_grad_fn, tensor, grad_fn))

    def _built(self, recipe: Recipe) -> str:
        if type(recipe) is Number or type(recipe) is Source:
            return recipe.name
        if type(recipe) is Constant:
            return self.source.constant(recipe.value)
        code, name = self._new(recipe), self.shared.get(id(recipe))
        return code if name is None else f"({name} if {name} is not None else ({name} := {code}))"

    def _new(self, recipe: Recipe) -> str:
        match recipe:
            case Choice(selector=selector):
                *others, (_, last) = recipe.options.items()
                tests = [f"{self._built(x)} if {selector.name} == {n} else " for n, x in others]
                return f"({''.join(tests)}{self._built(last)})"
            case NewList():
                stacked = self._built(recipe.stacked)
                first = map(self._built, recipe.first)
                return self.source.call(support.unstack, stacked, repr(recipe.are_numbers), *first)
            case NewTensor():
                return self._tensor(recipe)
        return self._object(recipe)

    def _tensor(self, recipe: NewTensor) -> str:
        source, edge = self.source, recipe.edge
        grad_fn = self.names.grad_fn(edge)
        if edge.requires_grad and edge.array in self._phis:
            grad_fn = source.call(support.unowned, grad_fn)
        kind = source.constant(recipe.kind)
        code = source.call(support.plain_tensor, kind, self.names.value(edge), grad_fn)
        if recipe.link and self._attach is not None:
            code = source.call(self._attach, code, *map(self._built, recipe.link))
        if recipe.attributes:
            return source.call(support.with_attributes, code, self._attributes(recipe))
        return code

    def _object(self, recipe: NewObject) -> str:
        items = listed(map(self._built, recipe.items or ()))
        if recipe.kind is tuple:
            return f"({items})"
        if recipe.kind is list:
            return f"[{items}]"
        kind = self.source.constant(recipe.kind)
        items = "None" if recipe.items is None else f"[{items}]"
        return self.source.call(support.new_object, kind, items, self._attributes(recipe))

    def _attributes(self, recipe: NewTensor | NewObject) -> str:
        constant, pairs = self.source.constant, recipe.attributes.items()
        return "{" + listed(f"{constant(name)}: {self._built(x)}" for name, x in pairs) + "}"
