"""Recipes that reconstruct a function's result, and its writes to objects that outlive it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from jitloom._capture.program.guards import Source
from jitloom._capture.program.instructions import Edge
from jitloom._capture.program.numbers import Number
from jitloom._engine.tensor.handle import TensorBase

Recipe: TypeAlias = Any
"""One of the classes here, a `Number`, or the `Source` of something that the caller already had."""


@dataclass(eq=False)
class Constant:
    value: Any


@dataclass(eq=False)
class NewTensor:
    kind: type[TensorBase]
    edge: Edge
    attributes: dict[str, Recipe]
    link: list[Recipe] = field(default_factory=list)
    """The arguments for `FrontEnd.attach`, if it shares elements or has other strides."""


@dataclass(eq=False)
class NewObject:
    """Built without running any code of its class."""

    kind: type
    items: list[Recipe] | None
    """Of a list, a tuple or a set; of a dict, the keys and values in turn."""
    attributes: dict[str, Recipe]


@dataclass(eq=False)
class NewList:
    """A list with the slices of an array along its first axis, or with its elements as numbers."""

    stacked: NewTensor
    are_numbers: bool
    first: list[Recipe]
    """The items that it has on every path."""


@dataclass(eq=False)
class Choice:
    """The last option is for every other value of `selector` too."""

    selector: Number
    options: dict[int, Recipe]


@dataclass(eq=False)
class Write:
    """Sets an item or a slot, or without a `value` deletes it."""

    owner: Source
    key: Recipe
    value: Recipe | None
    is_slot: bool = False


@dataclass(eq=False)
class Rebind:
    """An array from outside was changed in place."""

    tensor: Source
    edge: Edge
    has_new_value: bool
    has_new_grad_fn: bool
    was_stopped: bool
    rebinder: Callable[..., None] | None
    """What is called in place of its `_rebind`."""


def parts_of(recipe: Recipe) -> list[Recipe]:
    match recipe:
        case NewTensor():
            return [*recipe.attributes.values(), *recipe.link]
        case NewObject():
            return [*(recipe.items or ()), *recipe.attributes.values()]
        case NewList():
            return [recipe.stacked, *recipe.first]
        case Choice():
            options = list(recipe.options.values())
            return options if len(options) == 1 else [recipe.selector, *options]
        case Write():
            return [recipe.key] if recipe.value is None else [recipe.key, recipe.value]
    return []


def all_parts(recipes: list[Recipe]) -> Iterator[Recipe]:
    """Each as often as it is referred to."""
    seen: set[int] = set()
    stack = recipes[::-1]
    while stack:
        yield (recipe := stack.pop())
        if id(recipe) not in seen:
            seen.add(id(recipe))
            stack += parts_of(recipe)[::-1]
