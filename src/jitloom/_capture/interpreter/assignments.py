"""Assigning to names, attributes and items, and deleting them."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from functools import partial
from typing import Any

from jitloom._capture.interpreter import attributes, containers, expressions, iteration, operators
from jitloom._capture.interpreter.frames import Frame
from jitloom._capture.tracer.values import MISSING, Raised


def assign(frame: Frame, target: ast.expr, value: Any) -> None:
    """`MISSING` deletes."""
    trace, evaluate = frame.trace, partial(expressions.evaluate, frame)
    match target:
        case ast.Name():
            if value is MISSING:
                frame.load(target.id)  # which raises if it is not set
            frame.store(target.id, value)
        case ast.Attribute():
            attributes.set(trace, evaluate(target.value), target.attr, value)
        case ast.Subscript():
            containers.set_item(trace, evaluate(target.value), evaluate(target.slice), value)
        case ast.Starred():
            assign(frame, target.value, value)
        case ast.Tuple(elts=targets) | ast.List(elts=targets):
            items = [value] * len(targets) if value is MISSING else unpacked(frame, targets, value)
            if len(items) != len(targets):
                raise Raised(ValueError(f"cannot unpack {len(items)} values into {len(targets)}"))
            for each, item in zip(targets, items, strict=True):
                assign(frame, each, item)


def unpacked(frame: Frame, targets: Sequence[ast.AST], value: Any) -> list[Any]:
    """The items of `value`, with those that a starred target takes gathered in a list."""
    items = iteration.items_of(frame.trace, value)
    for start, target in enumerate(targets):
        if isinstance(target, ast.Starred | ast.MatchStar) and len(items) >= len(targets) - 1:
            end = start + len(items) - len(targets) + 1
            items[start:end] = [frame.trace.journal.born(items[start:end])]
    return items


def update(frame: Frame, node: ast.AugAssign) -> None:
    trace, target, evaluate = frame.trace, node.target, partial(expressions.evaluate, frame)

    def updated(old: Any) -> Any:
        name = expressions.BINARY[type(node.op)]
        return operators.binary(trace, name, old, evaluate(node.value), in_place=True)

    if isinstance(target, ast.Name):
        frame.store(target.id, updated(frame.load(target.id)))
    elif isinstance(target, ast.Attribute):
        owner, name = evaluate(target.value), target.attr
        attributes.set(trace, owner, name, updated(attributes.get(trace, owner, name)))
    else:
        owner, key = evaluate(target.value), evaluate(target.slice)
        containers.set_item(trace, owner, key, updated(containers.get_item(trace, owner, key)))
