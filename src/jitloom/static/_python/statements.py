"""Runs statements. Each runner is a generator, so that an interpreted `yield` can pass through.

`break`, `continue` and `return` set the frame's status. After a branch that may be a union, and
the statements that follow then run in a branch of their own.
"""

from __future__ import annotations

import ast
import importlib
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import Any, TypeAlias

from jitloom._engine.ir.capture import Uncapturable, reporting_to
from jitloom.static._program.numbers import Condition, Number
from jitloom.static._python import (
    attributes,
    calls,
    containers,
    expressions,
    loops,
    natives,
    operators,
    patterns,
)
from jitloom.static._python.frames import Frame
from jitloom.static._tracing.control import branch, is_option, narrowed
from jitloom.static._tracing.values import (
    MISSING,
    RESULT,
    STATUS,
    AlwaysRaises,
    Raised,
    Status,
    Union,
)

Running: TypeAlias = Generator[Any, Any, Any]


def exhaust(running: Running) -> Any:
    try:
        next(running)
    except StopIteration as stop:
        return stop.value
    raise Uncapturable("a generator yields behind a condition that depends on data")


def choose(
    frame: Frame, test: Condition, then: Callable[[], Running], otherwise: Callable[[], Running]
) -> Running:
    outcome = frame.trace.recorder.decide(test)
    if type(outcome) is not Number:
        return (yield from (then if outcome else otherwise)())
    return branch(frame.trace, outcome, lambda: exhaust(then()), lambda: exhaust(otherwise()))


def giving(value: Any = None) -> Running:
    yield from ()
    return value


def unless_left(frame: Frame, run: Callable[[], Running], default: Any = None) -> Running:
    """Run on the paths whose status is still normal."""
    status = frame.scope[STATUS]
    if type(status) is not Union:
        return (yield from run()) if status is Status.NORMAL else default

    def on(is_normal: bool) -> Running:
        frame.set(STATUS, narrowed(status, lambda each: (each is Status.NORMAL) is is_normal))
        return (yield from run()) if is_normal else default

    test = is_option(frame.trace, status, lambda each: each is Status.NORMAL)
    return (yield from choose(frame, test, partial(on, True), partial(on, False)))


def run_block(frame: Frame, nodes: list[ast.stmt]) -> Running:
    for n, node in enumerate(nodes):
        frame.line = node.lineno
        yield from _run(frame, node)
        if frame.scope[STATUS] is not Status.NORMAL:
            if nodes[n + 1 :]:
                yield from unless_left(frame, partial(run_block, frame, nodes[n + 1 :]))
            return


def _run(frame: Frame, node: ast.stmt) -> Running:
    trace, evaluate = frame.trace, partial(expressions.evaluate, frame)
    match node:
        case ast.Expr():
            yield from _value(frame, node.value)
        case ast.Assign():
            value = yield from _value(frame, node.value)
            for target in node.targets:
                assign(frame, target, value)
        case ast.AnnAssign(value=ast.expr() as given):
            assign(frame, node.target, evaluate(given))
        case ast.AugAssign():
            _update(frame, node)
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
            yield from _with(frame, node.items, node.body)
        case ast.Try():
            yield from _finally(frame, partial(_try, frame, node), node.finalbody)
        case ast.Match():
            yield from _match(frame, evaluate(node.subject), node.cases)
        case ast.Raise():
            _raise(frame, node)
        case ast.Assert() if __debug__:
            failure = partial(_fail, frame, lambda: AssertionError, node.msg)
            branch(trace, expressions.condition(frame, node.test), lambda: None, failure)
        case ast.Delete():
            for target in node.targets:
                assign(frame, target, MISSING)
        case ast.FunctionDef():
            decorators = [evaluate(each) for each in node.decorator_list]
            function: Any = calls.Closure(frame, node)
            for decorator in reversed(decorators):
                function = calls.call(trace, decorator, function)
            frame.store(node.name, function)
        case ast.Import() | ast.ImportFrom():
            _import(frame, node)
        case ast.Pass() | ast.Global() | ast.Nonlocal() | ast.AnnAssign() | ast.Assert():
            pass
        case _:
            raise Uncapturable(f"a statement of the kind {type(node).__name__} is not converted")


def _value(frame: Frame, node: ast.expr) -> Running:
    if isinstance(node, ast.Yield):
        return (yield node.value and expressions.evaluate(frame, node.value))
    if isinstance(node, ast.YieldFrom):
        return (yield from containers.iterate(frame.trace, expressions.evaluate(frame, node.value)))
    return expressions.evaluate(frame, node)


def assign(frame: Frame, target: ast.expr, value: Any) -> None:
    """`MISSING` deletes."""
    trace, evaluate = frame.trace, partial(expressions.evaluate, frame)
    match target:
        case ast.Name():
            if value is MISSING:
                frame.load(target.id)
            frame.store(target.id, value)
        case ast.Attribute():
            attributes.set(trace, evaluate(target.value), target.attr, value)
        case ast.Subscript():
            containers.set_item(trace, evaluate(target.value), evaluate(target.slice), value)
        case ast.Tuple(elts=targets) | ast.List(elts=targets):
            items = [value] * len(targets) if value is MISSING else _unpacked(frame, targets, value)
            for each, item in zip(targets, items, strict=True):
                assign(frame, each.value if isinstance(each, ast.Starred) else each, item)


def _unpacked(frame: Frame, targets: list[ast.expr], value: Any) -> list[Any]:
    items = containers.items_of(frame.trace, value)
    star = next((n for n, each in enumerate(targets) if isinstance(each, ast.Starred)), None)
    if star is not None and len(items) >= len(targets) - 1:
        end = len(items) - (len(targets) - star - 1)
        items[star:end] = [frame.trace.journal.born(items[star:end])]
    if len(items) != len(targets):
        raise Raised(ValueError(f"cannot unpack {len(items)} values into {len(targets)}"))
    return items


def _update(frame: Frame, node: ast.AugAssign) -> None:
    trace, target, evaluate = frame.trace, node.target, partial(expressions.evaluate, frame)

    def updated(old: Any) -> Any:
        name = expressions.BINARY[type(node.op)]
        return operators.binary(trace, name, old, evaluate(node.value), in_place=True)

    if isinstance(target, ast.Name):
        frame.store(target.id, updated(frame.load(target.id)))
    elif isinstance(target, ast.Attribute):
        owner = evaluate(target.value)
        attributes.set(
            trace, owner, target.attr, updated(attributes.get(trace, owner, target.attr))
        )
    else:
        owner, key = evaluate(target.value), evaluate(target.slice)
        containers.set_item(trace, owner, key, updated(containers.get_item(trace, owner, key)))


def _raise(frame: Frame, node: ast.Raise) -> None:
    given = node.exc
    if given is None:
        raise Raised(frame.handling[-1] if frame.handling else RuntimeError("nothing to raise"))
    try:
        error = expressions.evaluate(frame, given)
    except Uncapturable:
        if not isinstance(given, ast.Call):
            raise
        _give_up(frame, expressions.evaluate(frame, given.func), given)
    raise Raised(calls.call(frame.trace, error) if isinstance(error, type) else error)


def _fail(frame: Frame, kind: Callable[[], type], message: ast.expr | None) -> None:
    if message is None:
        raise Raised(kind()())
    try:
        text = natives.concrete(frame.trace, expressions.evaluate(frame, message))
    except Uncapturable:
        _give_up(frame, kind(), message)
    raise Raised(kind()(text))


def _give_up(frame: Frame, kind: Any, message: ast.expr) -> None:
    """The message depends on data. The function itself will word it, if it comes to that."""
    is_error = isinstance(kind, type) and issubclass(kind, Exception)
    error = kind.__new__(kind) if is_error else RuntimeError()
    error.args = (ast.unparse(message),)
    raise AlwaysRaises(error)


def _try(frame: Frame, node: ast.Try) -> Running:
    trace = frame.trace
    trace.recorder.handlers += bool(node.handlers)
    try:
        try:
            yield from run_block(frame, node.body)
        finally:
            trace.recorder.handlers -= bool(node.handlers)
    except Raised as raised:
        error = raised.error
        for handler in node.handlers:
            if handler.type is None or isinstance(error, expressions.evaluate(frame, handler.type)):
                break
        else:
            raise
    else:
        return (yield from unless_left(frame, partial(run_block, frame, node.orelse)))
    if handler.name:
        frame.store(handler.name, error)
    frame.handling.append(error)
    try:
        yield from run_block(frame, handler.body)
    finally:
        frame.handling.pop()
    if handler.name:
        frame.store(handler.name, MISSING)


def _finally(frame: Frame, body: Callable[[], Running], last: list[ast.stmt]) -> Running:
    if not last:
        return (yield from body())
    frame.scope.outlives_return = True
    pending = None
    try:
        yield from body()
    except Raised as raised:
        pending = raised
    status = frame.scope[STATUS]
    frame.set(STATUS, Status.NORMAL)
    yield from run_block(frame, last)
    if frame.scope[STATUS] is not Status.NORMAL:
        raise Uncapturable("it leaves a `finally` block by `return`, `break` or `continue`")
    frame.set(STATUS, status)
    if pending is not None:
        raise pending


def _with(frame: Frame, items: list[ast.withitem], body: list[ast.stmt]) -> Running:
    if not items:
        return (yield from run_block(frame, body))
    trace, manager = frame.trace, expressions.evaluate(frame, items[0].context_expr)
    leave = attributes.get(trace, manager, "__exit__")
    entered = calls.call(trace, attributes.get(trace, manager, "__enter__"))
    try:
        if items[0].optional_vars is not None:
            assign(frame, items[0].optional_vars, entered)
        yield from _with(frame, items[1:], body)
    except Raised as raised:
        swallows = calls.call(trace, leave, type(raised.error), raised.error, None)
        if not trace.recorder.pin(operators.truth(trace, swallows)):
            raise
    else:
        calls.call(trace, leave, None, None, None)


def _match(frame: Frame, subject: Any, cases: list[ast.match_case]) -> Running:
    if not cases:
        return
    case, trace = cases[0], frame.trace
    test = patterns.matches(frame, case.pattern, subject)
    if (guard := case.guard) is not None:
        test = branch(trace, test, partial(expressions.condition, frame, guard), lambda: False)
    rest = partial(_match, frame, subject, cases[1:])
    yield from choose(frame, test, partial(run_block, frame, case.body), rest)


def _import(frame: Frame, node: ast.Import | ast.ImportFrom) -> None:
    trace = frame.trace

    def load(name: str) -> Any:
        with reporting_to(None):
            package = frame.function.__globals__.get("__package__")
            module = natives.attempt(importlib.import_module, name, package)
        return trace.outside.take_root(module, name)

    def names() -> Iterator[tuple[str, Any]]:
        for each in node.names:
            if isinstance(node, ast.ImportFrom):
                module = load("." * node.level + (node.module or ""))
                if not hasattr(module, each.name):
                    load(f"{module.__name__}.{each.name}")
                yield each.asname or each.name, attributes.get(trace, module, each.name)
            else:
                module, top = load(each.name), each.name.partition(".")[0]
                yield each.asname or top, module if each.asname else load(top)

    for name, value in names():
        frame.store(name, value)
