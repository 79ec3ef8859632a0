"""Expressions, and the assignment and deletion of names, attributes and items."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial, reduce
from typing import Any

from jitloom._capture.interpreter import attributes, native, operators
from jitloom._capture.interpreter.formatting import text_of
from jitloom._capture.interpreter.frames import Closure, Frame, resumable
from jitloom._capture.program.numbers import OPERATORS, Condition, Number
from jitloom._capture.tracer.control_flow import branch, split
from jitloom._capture.tracer.values import MISSING, Raised
from jitloom._engine.ir.capture import GraphBreak


def _operator_class(symbol: str) -> type:
    node: Any = ast.parse(f"a {symbol} b", mode="eval").body
    return type(node.ops[0] if isinstance(node, ast.Compare) else node.op)


BINARY = {_operator_class(symbol): name for name, symbol in (OPERATORS | {"matmul": "@"}).items()}
_UNARY = {ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert"}
_CONVERSIONS = {ord("s"): str, ord("r"): repr, ord("a"): ascii}


def evaluate(frame: Frame, node: ast.expr) -> Any:
    trace = frame.trace
    match node:
        case ast.Name():
            return frame.load(node.id)
        case ast.Constant():
            return node.value
        case ast.Attribute():
            return attributes.get(trace, evaluate(frame, node.value), node.attr)
        case ast.Call():
            return _call(frame, node)
        case ast.Subscript():
            owner = evaluate(frame, node.value)
            return operators.get_item(trace, owner, evaluate(frame, node.slice))
        case ast.BinOp():
            left, right = evaluate(frame, node.left), evaluate(frame, node.right)
            return operators.binary(trace, BINARY[type(node.op)], left, right)
        case ast.Compare():
            return _chain(frame, evaluate(frame, node.left), node, 0)
        case ast.UnaryOp(op=ast.Not()):
            return trace.recorder.calculate("not", condition(frame, node.operand))
        case ast.UnaryOp():
            return operators.unary(trace, _UNARY[type(node.op)], evaluate(frame, node.operand))
        case ast.BoolOp():
            return _short_circuit(frame, node, node.values, evaluate)
        case ast.IfExp():
            paths = [partial(evaluate, frame, each) for each in (node.body, node.orelse)]
            return branch(trace, condition(frame, node.test), *paths)
        case ast.Tuple():
            return tuple(_spread(frame, node.elts))
        case ast.List():
            return trace.effects.register(_spread(frame, node.elts))
        case ast.Set():
            return _set(frame, _spread(frame, node.elts))
        case ast.Dict():
            return trace.effects.register(dict(_pairs(frame, node)))
        case ast.Slice():
            return slice(*[x and evaluate(frame, x) for x in (node.lower, node.upper, node.step)])
        case ast.NamedExpr():
            frame.store(node.target.id, value := evaluate(frame, node.value))
            return value
        case ast.Lambda():
            return Closure(frame, node, partial(evaluate, frame))
        case ast.JoinedStr():
            parts = [_formatted(frame, each) for each in node.values]
            return reduce(partial(operators.binary, trace, "add"), parts, "")
        case ast.GeneratorExp():
            return resumable(trace, _comprehension(frame, node))
        case ast.ListComp():
            return trace.effects.register(list(_comprehension(frame, node)))
        case ast.SetComp():
            return _set(frame, _comprehension(frame, node))
        case ast.DictComp():
            pairs = _comprehension(frame, node)
            return trace.effects.register({operators.key(trace, k): v for k, v in pairs})
    raise GraphBreak(f"`{ast.unparse(node)}` is a kind of expression that is not converted")


def condition(frame: Frame, node: ast.expr) -> Condition:
    """The truth of an expression. Unlike its value, this needs no phi for `and` and `or`."""
    truth: Condition
    if isinstance(node, ast.BoolOp):
        truth = _short_circuit(frame, node, node.values, condition)
    elif isinstance(node, ast.Compare) and len(node.ops) > 1:
        truth = _chain(frame, evaluate(frame, node.left), node, 0, is_test=True)
    else:
        truth = operators.truth(frame.trace, evaluate(frame, node))
    return truth


def _short_circuit(
    frame: Frame, node: ast.BoolOp, operands: list[ast.expr], of: Callable[[Frame, ast.expr], Any]
) -> Any:
    first = of(frame, operands[0])
    if len(operands) == 1:
        return first
    is_or, test = isinstance(node.op, ast.Or), operators.truth(frame.trace, first)

    def stop() -> Any:
        return is_or if first.__class__ is bool else first  # a bool is known on this path

    go_on = partial(_short_circuit, frame, node, operands[1:], of)
    return branch(frame.trace, test, *((stop, go_on) if is_or else (go_on, stop)))


def _chain(frame: Frame, left: Any, node: ast.Compare, n: int, *, is_test: bool = False) -> Any:
    """A chain of comparisons from its `n`th operator on."""
    trace, op, right = frame.trace, node.ops[n], evaluate(frame, node.comparators[n])
    if isinstance(op, ast.Is | ast.IsNot):
        result = operators.identical(trace, left, right)
    elif isinstance(op, ast.In | ast.NotIn):
        result = operators.contains(trace, right, left)
    else:
        result = operators.binary(trace, BINARY[type(op)], left, right)
    if isinstance(op, ast.IsNot | ast.NotIn):
        result = trace.recorder.calculate("not", result)
    if n + 1 == len(node.ops):
        return operators.truth(trace, result) if is_test else result
    return branch(
        trace,
        operators.truth(trace, result),
        lambda: _chain(frame, right, node, n + 1, is_test=is_test),
        lambda: False if is_test or result.__class__ is bool else result,
    )


def _spread(frame: Frame, nodes: list[ast.expr]) -> list[Any]:
    items: list[Any] = []
    for node in nodes:
        if isinstance(node, ast.Starred):
            items += operators.items_of(frame.trace, evaluate(frame, node.value))
        else:
            items.append(evaluate(frame, node))
    return items


def _set(frame: Frame, items: Iterable[Any]) -> set[Any]:
    return frame.trace.effects.register({operators.key(frame.trace, each) for each in items})


def _pairs(frame: Frame, node: ast.Dict) -> Iterator[tuple[Any, Any]]:
    for key, value in zip(node.keys, node.values, strict=True):
        if key is None:
            yield from operators.entries_of(frame.trace, evaluate(frame, value))
        else:
            yield operators.key(frame.trace, evaluate(frame, key)), evaluate(frame, value)


def _call(frame: Frame, node: ast.Call) -> Any:
    trace, function = frame.trace, evaluate(frame, node.func)
    args = _spread(frame, node.args)
    keywords: dict[str, Any] = {}
    for each in node.keywords:
        value = evaluate(frame, each.value)
        for name, item in [(each.arg, value)] if each.arg else operators.entries_of(trace, value):
            if name in keywords:
                raise Raised(TypeError(f"got multiple values for the argument {name!r}"))
            keywords[name] = item
    if function is super and not args:
        args = _arguments_of_super(frame)
    frame.line = node.lineno
    return trace.call(function, *args, **keywords)


def _arguments_of_super(frame: Frame) -> list[Any]:
    method = frame
    while method.definition is None:  # a comprehension
        assert method.parent is not None
        method = method.parent
    own = method.definition.node.args
    first, *_ = *own.posonlyargs, *own.args
    return [frame.load("__class__"), method.load(first.arg)]


def _formatted(frame: Frame, node: Any) -> Any:
    if isinstance(node, ast.Constant):
        return str(node.value)
    given = evaluate(frame, node.value)
    spec = evaluate(frame, node.format_spec) if node.format_spec else ""

    def text(option: Any) -> Any:
        if node.conversion in _CONVERSIONS:
            option = text_of(frame.trace, _CONVERSIONS[node.conversion], option)
        return text_of(frame.trace, format, option, native.concrete(frame.trace, spec))

    return split(frame.trace, given, text)


def _comprehension(outer: Frame, node: Any) -> Iterator[Any]:
    trace, clauses = outer.trace, node.generators
    names = [x.id for each in clauses for x in ast.walk(each.target) if isinstance(x, ast.Name)]
    frame = Frame(trace, outer.function, names, None, outer)
    if isinstance(node, ast.GeneratorExp):
        outer.scope.outlives_return = frame.scope.is_of_generator = True

    def passes(test: ast.expr) -> bool:
        outcome = trace.recorder.decide(condition(frame, test))
        if type(outcome) is Number:
            raise GraphBreak("the filter of a comprehension depends on data")
        return bool(outcome)

    def run(depth: int, items: Iterator[Any]) -> Iterator[Any]:
        for item in items:
            assign(frame, clauses[depth].target, item)
            if not all(map(passes, clauses[depth].ifs)):
                continue
            if depth + 1 < len(clauses):
                inner = operators.iterate(trace, evaluate(frame, clauses[depth + 1].iter))
                yield from run(depth + 1, inner)
            elif isinstance(node, ast.DictComp):
                yield evaluate(frame, node.key), evaluate(frame, node.value)
            else:
                yield evaluate(frame, node.elt)

    return run(0, operators.iterate(trace, evaluate(outer, clauses[0].iter)))


def assign(frame: Frame, target: ast.expr, value: Any) -> None:
    """`MISSING` deletes."""
    trace, value_of = frame.trace, partial(evaluate, frame)
    match target:
        case ast.Name():
            if value is MISSING:
                frame.load(target.id)  # which raises if it is not set
            frame.store(target.id, value)
        case ast.Attribute():
            attributes.set(trace, value_of(target.value), target.attr, value)
        case ast.Subscript():
            operators.set_item(trace, value_of(target.value), value_of(target.slice), value)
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
    items = operators.items_of(frame.trace, value)
    for start, target in enumerate(targets):
        if isinstance(target, ast.Starred | ast.MatchStar) and len(items) >= len(targets) - 1:
            end = start + len(items) - len(targets) + 1
            items[start:end] = [frame.trace.effects.register(items[start:end])]
    return items


def update(frame: Frame, node: ast.AugAssign) -> None:
    trace, target, value_of = frame.trace, node.target, partial(evaluate, frame)

    def updated(old: Any) -> Any:
        name = BINARY[type(node.op)]
        return operators.binary(trace, name, old, value_of(node.value), in_place=True)

    if isinstance(target, ast.Name):
        frame.store(target.id, updated(frame.load(target.id)))
    elif isinstance(target, ast.Attribute):
        owner, name = value_of(target.value), target.attr
        attributes.set(trace, owner, name, updated(attributes.get(trace, owner, name)))
    else:
        owner, key = value_of(target.value), value_of(target.slice)
        operators.set_item(trace, owner, key, updated(operators.get_item(trace, owner, key)))
