"""A program as text that reads like Python."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from jitloom._capture.program.guards import Source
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
    Warn,
)
from jitloom._capture.program.numbers import OPERATORS, Number
from jitloom._capture.program.program import (
    Choice,
    Constant,
    NewList,
    NewObject,
    NewTensor,
    Program,
    Rebind,
    Write,
)
from jitloom._engine.ir.node import ArrayType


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
            case If():
                yield f"if {_text(each.condition)}:"
                yield from _indented(each.then) or ["    pass"]
                yield from ["else:", *_indented(each.otherwise)] if each.otherwise else ()
            case Loop():
                yield from ["while True:", *_indented(each.body)]
                yield from [
                    f"    if not {_text(each.condition)}: break",
                    *_indented(each.back_edge),
                ]
            case _:
                yield _statement(each)


def _joined(items: Any) -> str:
    return ", ".join(map(_text, items))


def _statement(instruction: Instruction) -> str:
    match instruction:
        case Op(operands=operands, outputs=outputs):
            op = "leaf" if instruction.creates_leaf else instruction.call.op
            return f"{_joined(outputs)} = {op}({_arguments(operands, instruction.attributes)})"
        case HostOp(target, function, operands) if function in OPERATORS:
            return f"{target.name} = " + f" {OPERATORS[function]} ".join(map(_text, operands))
        case HostOp(target, function, operands):
            return f"{target.name} = {function}({_joined(operands)})"
        case Item(target, array):
            return f"{target.name} = {array.name}.item()"
        case Assume(condition, expected):
            return f"assert {'' if expected else 'not '}{condition.name}"
        case Warn(message):
            return f"warn({message!r})"
        case Moves(moves):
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
        case Unread():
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
