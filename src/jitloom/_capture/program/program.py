"""A captured program, with its dead-code elimination and its listing.

The result and the effects (writes to objects that outlive the call) are recipes, from which a
replay reconstructs Python objects.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

from jitloom._capture.program import instructions as ir
from jitloom._capture.program.guards import Guards, Source
from jitloom._capture.program.instructions import Array, Block, Edge, Variable, reads, writes
from jitloom._capture.program.numbers import OPERATORS, DynamicCall, Number, hint_of
from jitloom._engine.ir.capture import GraphBreak
from jitloom._engine.ir.node import ArrayType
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
    was_read: bool = True
    """Whether the function has looked at what was there before."""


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
        return set(ir.variables_in(*[getattr(part, "edge", part) for part in self.parts()]))


def eliminate_dead_code(program: Program) -> Program:
    live, count = program.live_out(), -1
    while count != len(live):  # a loop's last instruction may feed its first
        count, block = len(live), _sweep(program.block, live)
    for each in live:
        if type(each) is Array and each.problem:
            raise GraphBreak(each.problem)
    return replace(program, block=block)


def _sweep(block: Block, live: set[Variable]) -> Block:
    """Adds to `live` what the kept instructions read."""
    kept = []
    for each in reversed(block):
        if type(each) is ir.If:
            each = ir.If(each.condition, _sweep(each.then, live), _sweep(each.otherwise, live))
            is_live = bool(each.then or each.otherwise)
        elif type(each) is ir.Loop:
            back_edge = _sweep(each.back_edge, live)
            each = ir.Loop(_sweep(each.body, live), each.condition, back_edge)
            is_live = bool(each.body or each.back_edge)
        elif type(each) is ir.Moves:
            each = ir.Moves([move for move in each.moves if move.target in live])
            is_live = bool(each.moves)
        else:
            is_live = _has_side_effect(each) or not live.isdisjoint(writes(each))
        if not is_live and type(each) is ir.Op and (checks := _only_checks(each)):
            each, is_live = checks, True
        if is_live:
            live.update(reads(each))
            kept.append(each)
    return kept[::-1]


def _has_side_effect(instruction: ir.Instruction) -> bool:
    if type(instruction) is ir.Op:
        return instruction.call.start is not None  # the other ranks wait for a collective
    if type(instruction) is ir.HostOp:
        return instruction.may_raise
    return type(instruction) in (ir.Assume, ir.Item, ir.Warn)  # a read raises if an index is bad


def _only_checks(op: ir.Op) -> ir.Op | None:
    """What is left of an unused op: the checks that the function makes at the call.

    It may also have used shapes that vary, which only a replay's trace of the op checks.
    """
    checked = {n for check in op.call.checks if check for n in check.operands}
    if not checked and not isinstance(op.call, DynamicCall):
        return None
    operands = [
        x if n in checked else ir.Unread(x.array.type) if type(x) is Edge else hint_of(x)
        for n, x in enumerate(op.operands)
    ]
    return ir.Op(op.call, operands, op.outputs, op.site, is_always_run=bool(checked))


def listing(name: str, program: Program) -> str:
    lines = [
        f"{_text(edge)}: {_text(edge.array.type)} = {source.description}"
        for source, edge in program.arrays.items()
    ]
    for source, number in program.numbers.items():
        axis = "" if source.axis is None else f".shape[{source.axis}]"
        lines.append(f"{number.name} = {source.description}{axis}")
    lines += [*_lines(program.block), *map(_effect, program.effects)]
    lines.append(f"return {_text(program.result)}")
    return "\n    ".join([f"def {name}(...):", *lines]) + "\n"


def _indented(block: Block) -> list[str]:
    return [f"    {line}" for line in _lines(block)]


def _lines(block: Block) -> Iterator[str]:
    for each in block:
        match each:
            case ir.If():
                yield f"if {_text(each.condition)}:"
                yield from _indented(each.then) or ["    pass"]
                yield from ["else:", *_indented(each.otherwise)] if each.otherwise else ()
            case ir.Loop():
                yield from ["while True:", *_indented(each.body)]
                yield f"    if not {_text(each.condition)}: break"
                yield from _indented(each.back_edge)
            case _:
                yield _statement(each)


def _joined(items: Any) -> str:
    return ", ".join(map(_text, items))


def _statement(instruction: ir.Instruction) -> str:
    match instruction:
        case ir.Op(call, operands, outputs):
            op = "leaf" if instruction.creates_leaf else call.op
            return f"{_joined(outputs)} = {op}({_arguments(operands, call.attributes)})"
        case ir.HostOp(target, function, operands) if function in OPERATORS:
            return f"{target.name} = " + f" {OPERATORS[function]} ".join(map(_text, operands))
        case ir.HostOp(target, function, operands):
            return f"{target.name} = {function}({_joined(operands)})"
        case ir.Item(target, array):
            return f"{target.name} = {array.name}.item()"
        case ir.Assume(condition, expected):
            return f"assert {'' if expected else 'not '}{condition.name}"
        case ir.PythonCall(name, _, operands, outputs):
            return f"{_joined(outputs)} = {name}({_joined(operands)})"
        case ir.Warn(message):
            return f"warn({message!r})"
        case ir.Moves(moves):
            return " = ".join(map(_joined, zip(*moves, strict=True)))
    roots, targets = _joined(root for root, _ in instruction.seeds), _joined(instruction.targets)
    return f"{_joined(instruction.results)} = grad([{roots}], [{targets}])"


def _effect(effect: Write | Rebind) -> str:
    if isinstance(effect, Rebind):
        return f"{_text(effect.tensor)}.assign({_text(effect.edge)})"
    target = f"{_text(effect.owner) or 'globals()'}[{_text(effect.key)}]"
    return f"del {target}" if effect.value is None else f"{target} = {_text(effect.value)}"


def _arguments(positional: Iterable[Any], named: Iterable[tuple[str, Any]]) -> str:
    return ", ".join([*map(_text, positional), *[f"{name}={_text(x)}" for name, x in named]])


def _text(item: Any) -> str:
    """Of an operand, an attribute or a recipe."""
    if type(item) in (Array, Number):
        return str(item.name)
    match item:
        case Edge(array=array) | NewTensor(edge=Edge(array=array)):
            return array.name
        case ArrayType():
            return f"{item.dtype}[{_joined(item.shape)}]"
        case ir.Unread():
            return "_"
        case Source():
            return item.description
        case Constant():
            return repr(item.value)
        case NewObject():
            return f"{item.kind.__name__}({_arguments(item.items or (), item.attributes.items())})"
        case NewList():
            return f"list({_text(item.stacked)})"
        case Choice() if len(item.options) == 1:
            return _text(*item.options.values())
        case Choice():
            options = ", ".join(f"{code}: {_text(each)}" for code, each in item.options.items())
            return f"{{{options}}}[{item.selector.name}]"
        case (only,) if isinstance(item, tuple):
            return f"({_text(only)},)"
        case tuple():
            return f"({_joined(item)})"
    return repr(item)
