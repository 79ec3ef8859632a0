"""A captured program: its guards, instructions, result and effects, and dead-code elimination.

The result and the effects (writes to objects that outlive the call) are recipes, from which a
replay reconstructs Python objects.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

from jitloom._capture.program.guards import Guards, Source
from jitloom._capture.program.instructions import (
    Array,
    Assume,
    Block,
    Edge,
    HostOp,
    If,
    Instruction,
    Item,
    Loop,
    Moves,
    Op,
    Unread,
    Variable,
    Warn,
    reads,
    variables_in,
    writes,
)
from jitloom._capture.program.numbers import DynamicCall, Number, hint_of
from jitloom._engine.ir.capture import Uncapturable
from jitloom._engine.tensor.base import TensorBase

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


SeenKeys: TypeAlias = Literal["absence", "order"]


@dataclass
class Program:
    guards: Guards
    arrays: dict[Source, Edge]
    numbers: dict[Source, Number]
    """With `arrays`, the variables that the guards set."""
    examples: dict[Source, Any]
    """The arrays of the captured call, if the program is to be saved."""
    seen_keys: dict[tuple[Hashable, ...], SeenKeys | None]
    """By the path of a dict: whether the function missed a key in it, or went through them all."""
    modes: set[bool]
    """Whether the modules whose mode the function has read were training."""
    compares_arrays: bool
    """Whether it would show if two of its arrays were one, even if neither is written."""
    has_backward_pass: bool
    block: Block
    result: Recipe
    effects: list[Write | Rebind]

    def parts(self) -> list[Recipe]:
        return list(all_parts([*self.effects, self.result]))

    def escaping(self) -> list[Edge]:
        """The arrays whose autograd nodes the caller gets."""
        return [
            part.edge
            for part in self.parts()
            if type(part) is NewTensor or (type(part) is Rebind and part.has_new_grad_fn)
        ]

    def live_out(self) -> set[Variable]:
        """The variables that the result and the effects are made of."""
        return set(variables_in(*[getattr(part, "edge", part) for part in self.parts()]))


def eliminate_dead_code(program: Program) -> Program:
    live, count = program.live_out(), -1
    while count != len(live):  # a loop's last instruction may feed its first
        count, block = len(live), _sweep(program.block, live)
    for each in live:
        if type(each) is Array and each.problem:
            raise Uncapturable(each.problem)
    return replace(program, block=block)


def _sweep(block: Block, live: set[Variable]) -> Block:
    """Adds to `live` what the kept instructions read."""
    kept = []
    for each in reversed(block):
        if type(each) is If:
            each = If(each.condition, _sweep(each.then, live), _sweep(each.otherwise, live))
            is_live = bool(each.then or each.otherwise)
        elif type(each) is Loop:
            back_edge = _sweep(each.back_edge, live)
            each = Loop(_sweep(each.body, live), each.condition, back_edge)
            is_live = bool(each.body or each.back_edge)
        elif type(each) is Moves:
            each = Moves([move for move in each.moves if move.target in live])
            is_live = bool(each.moves)
        else:
            is_live = _has_side_effect(each) or not live.isdisjoint(writes(each))
        if not is_live and type(each) is Op and (checks := _only_checks(each)):
            each, is_live = checks, True
        if is_live:
            live.update(reads(each))
            kept.append(each)
    return kept[::-1]


def _has_side_effect(instruction: Instruction) -> bool:
    if type(instruction) is Op:
        return instruction.call.start is not None  # the other ranks wait for a collective
    if type(instruction) is HostOp:
        return instruction.may_raise
    return type(instruction) in (Assume, Item, Warn)  # a read raises if an index is bad


def _only_checks(op: Op) -> Op | None:
    """What is left of an unused op: the checks that the function makes at the call.

    It may also have used shapes that vary, which only a replay's trace of the op checks.
    """
    checked = {n for check in op.call.checks if check for n in check.operands}
    if not checked and not isinstance(op.call, DynamicCall):
        return None
    operands = [
        x if n in checked else Unread(x.array.type) if type(x) is Edge else hint_of(x)
        for n, x in enumerate(op.operands)
    ]
    return Op(op.call, operands, op.outputs, op.site, is_always_run=bool(checked))
