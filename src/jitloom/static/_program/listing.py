"""A program as text that reads like Python."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from jitloom.static._program.guards import Source
from jitloom.static._program.instructions import (
    Array,
    Assume,
    Block,
    Calculate,
    Edge,
    Gradient,
    If,
    Loop,
    Moves,
    Read,
    Step,
    Unread,
)
from jitloom.static._program.numbers import OPERATORS, Number
from jitloom.static._program.program import Program
from jitloom.static._program.results import (
    Choice,
    Constant,
    NewHandle,
    NewObject,
    Rebind,
    Rows,
    Write,
)


def listing(name: str, program: Program) -> str:
    lines = [
        f"{_text(edge)}: {_text(edge.array.type)} = {source.description}"
        for source, edge in program.arrays.items()
    ]
    for source, number in program.numbers.items():
        last = source.path[-1]
        axis = f".shape[{last[1]}]" if isinstance(last, tuple) and last[0] == "extent" else ""
        lines.append(f"{_text(number)} = {source.description}{axis}")
    lines += [*_lines(program.block), *map(_text, program.effects)]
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
                yield from [f"    if not {_text(each.again)}: break", *_indented(each.carry)]
            case _:
                yield _text(each)


def _joined(items: Any) -> str:
    return ", ".join(map(_text, items))


def _text(item: Any) -> str:
    if type(item) is Number:
        return f"n{item.index}"
    match item:
        case Array():
            return f"v{item.index}"
        case Edge() | NewHandle():
            return _text(item.array if type(item) is Edge else item.edge)  # type: ignore[union-attr]
        case Unread():
            return "_"
        case Step():
            settings = [f"{name}={_text(value)}" for name, value in item.attributes]
            arguments = ", ".join([*map(_text, item.operands), *settings])
            op = "leaf" if item.starts_history else item.call.op
            return f"{_joined(item.outputs)} = {op}({arguments})"
        case Calculate(function=name) if name in OPERATORS:
            return (
                f"{_text(item.target)} = {f' {OPERATORS[name]} '.join(map(_text, item.operands))}"
            )
        case Calculate():
            return f"{_text(item.target)} = {item.function}({_joined(item.operands)})"
        case Read():
            return f"{_text(item.target)} = {_text(item.array)}.item()"
        case Assume():
            return f"assert {'' if item.expected else 'not '}{_text(item.condition)}"
        case Moves():
            return " = ".join(map(_joined, zip(*item.moves, strict=True)))
        case Gradient():
            roots = _joined(root for root, _ in item.seeds)
            return f"{_joined(item.results)} = grad([{roots}], [{_joined(item.targets)}])"
        case Source():
            return item.description
        case Constant():
            return repr(item.value)
        case NewObject():
            named = [f"{name}={_text(value)}" for name, value in item.attributes.items()]
            return f"{item.kind.__name__}({', '.join([*map(_text, item.items or ()), *named])})"
        case Rows():
            return f"list({_text(item.stacked)})"
        case Choice():
            options = ", ".join(f"{code}: {_text(each)}" for code, each in item.options.items())
            return f"{{{options}}}[{_text(item.selector)}]"
        case Rebind():
            return f"{_text(item.handle)}.assign({_text(item.edge)})"
        case Write():
            target = f"{_text(item.owner) or 'globals()'}[{_text(item.key)}]"
            return f"del {target}" if item.value is None else f"{target} = {_text(item.value)}"
        case tuple():
            return f"({_joined(item)}{',' * (len(item) == 1)})"
    return f"{item.dtype}[{_joined(item.shape)}]" if hasattr(item, "extents") else repr(item)
