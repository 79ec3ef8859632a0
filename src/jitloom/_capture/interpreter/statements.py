"""Runs statements."""

from __future__ import annotations

import ast
import importlib
from functools import partial
from typing import Any

from jitloom._capture.interpreter import (
    assignments,
    attributes,
    calls,
    exceptions,
    expressions,
    functions,
    iteration,
    loops,
    natives,
    patterns,
)
from jitloom._capture.interpreter.flow import Running, choose, unless_left
from jitloom._capture.interpreter.frames import Frame
from jitloom._capture.tracer.control import branch
from jitloom._capture.tracer.values import MISSING, RESULT, STATUS, Status
from jitloom._engine.ir.capture import Uncapturable, reporting_to


def run_block(frame: Frame, nodes: list[ast.stmt]) -> Running:
    for n, node in enumerate(nodes):
        frame.line = node.lineno
        yield from _run(frame, node)
        if frame.scope[STATUS] is not Status.NORMAL:
            if nodes[n + 1 :]:
                yield from unless_left(frame, partial(run_block, frame, nodes[n + 1 :]))
            return


def _run(frame: Frame, node: ast.stmt) -> Running:
    evaluate = partial(expressions.evaluate, frame)
    match node:
        case ast.Expr():
            yield from _value(frame, node.value)
        case ast.Assign():
            value = yield from _value(frame, node.value)
            for target in node.targets:
                assignments.assign(frame, target, value)
        case ast.AnnAssign(value=ast.expr() as given):
            assignments.assign(frame, node.target, evaluate(given))
        case ast.AugAssign():
            assignments.update(frame, node)
        case ast.If():
            paths = [partial(run_block, frame, each) for each in (node.body, node.orelse)]
            yield from choose(frame, expressions.condition(frame, node.test), *paths)
        case ast.Return():
            frame.set(RESULT, node.value and (yield from _value(frame, node.value)))
            frame.set(STATUS, Status.RETURN)
        case ast.For():
            yield from loops.run_for(frame, node)
        case ast.While():
            yield from loops.run_while(frame, node)
        case ast.Break() | ast.Continue():
            frame.set(STATUS, Status.BREAK if isinstance(node, ast.Break) else Status.CONTINUE)
        case ast.With():
            yield from exceptions.run_with(frame, node.items, node.body)
        case ast.Try():
            yield from exceptions.run_try(frame, node)
        case ast.Match():
            yield from _match(frame, evaluate(node.subject), node.cases)
        case ast.Raise():
            exceptions.run_raise(frame, node)
        case ast.Assert() if __debug__:
            exceptions.run_assert(frame, node)
        case ast.Delete():
            for target in node.targets:
                assignments.assign(frame, target, MISSING)
        case ast.FunctionDef():
            _define(frame, node)
        case ast.Import():
            _import(frame, node)
        case ast.ImportFrom():
            _import_from(frame, node)
        case ast.Pass() | ast.Global() | ast.Nonlocal() | ast.AnnAssign() | ast.Assert():
            pass
        case _:
            raise Uncapturable(f"a statement of the kind {type(node).__name__} is not converted")


def _value(frame: Frame, node: ast.expr) -> Running:
    """Only the whole value of a statement may be a `yield`."""
    if isinstance(node, ast.Yield):
        return (yield node.value and expressions.evaluate(frame, node.value))
    if isinstance(node, ast.YieldFrom):
        iterable = expressions.evaluate(frame, node.value)
        return (yield from iteration.iterator_of(frame.trace, iterable))
    return expressions.evaluate(frame, node)


def _match(frame: Frame, subject: Any, cases: list[ast.match_case]) -> Running:
    if not cases:
        return
    case, trace = cases[0], frame.trace
    test = patterns.matches(frame, case.pattern, subject)
    if (guard := case.guard) is not None:
        test = branch(trace, test, partial(expressions.condition, frame, guard), lambda: False)
    rest = partial(_match, frame, subject, cases[1:])
    yield from choose(frame, test, partial(run_block, frame, case.body), rest)


def _define(frame: Frame, node: ast.FunctionDef) -> None:
    if getattr(node, "type_params", None):
        raise Uncapturable(f"it defines {node.name}, which has type parameters")
    decorators = [expressions.evaluate(frame, each) for each in node.decorator_list]
    function: Any = functions.Closure(frame, node)
    for decorator in reversed(decorators):
        function = calls.call(frame.trace, decorator, function)
    frame.store(node.name, function)


def _import(frame: Frame, node: ast.Import) -> None:
    for each in node.names:
        module, top = _imported(frame, each.name), each.name.partition(".")[0]
        frame.store(each.asname or top, module if each.asname else _imported(frame, top))


def _import_from(frame: Frame, node: ast.ImportFrom) -> None:
    module = _imported(frame, "." * node.level + (node.module or ""))
    for each in node.names:
        if not hasattr(module, each.name):
            _imported(frame, f"{module.__name__}.{each.name}")
        frame.store(each.asname or each.name, attributes.get(frame.trace, module, each.name))


def _imported(frame: Frame, name: str) -> Any:
    package = frame.function.__globals__.get("__package__")
    with reporting_to(None):
        module = natives.attempt(importlib.import_module, name, package)
    return frame.trace.outside.take_root(module, name)
