"""Statements, including exception handling and `match`. Loops are in `loops`."""

from __future__ import annotations

import ast
import importlib
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

from jitloom._capture.interpreter import (
    attributes,
    containers,
    expressions,
    loops,
    native,
    operators,
    polyfills,
)
from jitloom._capture.interpreter.frames import Closure, Frame, Runner, choose, unless_exited
from jitloom._capture.program.numbers import Condition
from jitloom._capture.tracer.control_flow import branch, split
from jitloom._capture.tracer.values import (
    MISSING,
    RESULT,
    STATUS,
    AlwaysRaises,
    Raised,
    Status,
    attempt,
)
from jitloom._engine.ir.capture import GraphBreak, reporting_to
from jitloom._engine.runtime.value import LOCK


def run_block(frame: Frame, nodes: list[ast.stmt]) -> Runner:
    for n, node in enumerate(nodes):
        frame.line = node.lineno
        yield from _run(frame, node)
        if frame.scope[STATUS] is not Status.NORMAL:
            if nodes[n + 1 :]:
                yield from unless_exited(frame, partial(run_block, frame, nodes[n + 1 :]))
            return


def _run(frame: Frame, node: ast.stmt) -> Runner:
    evaluate = partial(expressions.evaluate, frame)
    match node:
        case ast.Expr():
            yield from _value(frame, node.value)
        case ast.Assign():
            value = yield from _value(frame, node.value)
            for target in node.targets:
                expressions.assign(frame, target, value)
        case ast.AnnAssign(value=ast.expr() as given):
            expressions.assign(frame, node.target, evaluate(given))
        case ast.AugAssign():
            expressions.update(frame, node)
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
            yield from run_with(frame, node.items, node.body)
        case ast.Try():
            yield from run_try(frame, node)
        case ast.Match():
            yield from _match(frame, evaluate(node.subject), node.cases)
        case ast.Raise():
            run_raise(frame, node)
        case ast.Assert() if __debug__:
            run_assert(frame, node)
        case ast.Delete():
            for target in node.targets:
                expressions.assign(frame, target, MISSING)
        case ast.FunctionDef():
            _define(frame, node)
        case ast.Import():
            _import(frame, node)
        case ast.ImportFrom():
            _import_from(frame, node)
        case ast.Pass() | ast.Global() | ast.Nonlocal() | ast.AnnAssign() | ast.Assert():
            pass
        case _:
            raise GraphBreak(f"a statement of the kind {type(node).__name__} is not converted")


def _value(frame: Frame, node: ast.expr) -> Runner:
    """Only the whole value of a statement may be a `yield`."""
    if isinstance(node, ast.Yield):
        return (yield node.value and expressions.evaluate(frame, node.value))
    if isinstance(node, ast.YieldFrom):
        iterable = expressions.evaluate(frame, node.value)
        return (yield from containers.iterator_of(frame.trace, iterable))
    return expressions.evaluate(frame, node)


def _match(frame: Frame, subject: Any, cases: list[ast.match_case]) -> Runner:
    if not cases:
        return
    case, trace = cases[0], frame.trace
    test = matches(frame, case.pattern, subject)
    if (guard := case.guard) is not None:
        test = branch(trace, test, partial(expressions.condition, frame, guard), lambda: False)
    rest = partial(_match, frame, subject, cases[1:])
    yield from choose(frame, test, partial(run_block, frame, case.body), rest)


def _define(frame: Frame, node: ast.FunctionDef) -> None:
    if getattr(node, "type_params", None):
        raise GraphBreak(f"it defines {node.name}, which has type parameters")
    decorators = [expressions.evaluate(frame, each) for each in node.decorator_list]
    function: Any = Closure(frame, node, partial(expressions.evaluate, frame))
    for decorator in reversed(decorators):
        function = frame.trace.call(decorator, function)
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
        module = attempt(importlib.import_module, name, package)
    return frame.trace.env.wrap_root(module, name)


def run_raise(frame: Frame, node: ast.Raise) -> NoReturn:
    if node.exc is None:
        error = frame.handling[-1] if frame.handling else RuntimeError("nothing to raise")
        raise Raised(error, is_exact=bool(frame.handling))
    try:
        error = expressions.evaluate(frame, node.exc)
    except GraphBreak:
        if not isinstance(node.exc, ast.Call):
            raise
        _raise_without_message(expressions.evaluate(frame, node.exc.func), node.exc)
    error = frame.trace.call(error) if isinstance(error, type) else error
    raise Raised(error, is_exact=frame.code.co_filename != polyfills.__file__)


def run_assert(frame: Frame, node: ast.Assert) -> None:
    def fail() -> None:
        if node.msg is None:
            raise Raised(AssertionError(), is_exact=True)
        try:
            text = native.concrete(frame.trace, expressions.evaluate(frame, node.msg))
        except GraphBreak:
            _raise_without_message(AssertionError, node.msg)
        raise Raised(AssertionError(text), is_exact=True)

    branch(frame.trace, expressions.condition(frame, node.test), lambda: None, fail)


def _raise_without_message(kind: Any, message: ast.expr) -> NoReturn:
    """For a message that depends on data. If the path is taken, the function itself raises."""
    is_error = isinstance(kind, type) and issubclass(kind, Exception)
    error = kind.__new__(kind) if is_error else RuntimeError()
    error.args = (ast.unparse(message),)
    raise AlwaysRaises(error)


def run_try(frame: Frame, node: ast.Try) -> Runner:
    if not node.finalbody:
        return (yield from _try_and_handle(frame, node))
    frame.scope.outlives_return = True
    pending = None
    try:
        yield from _try_and_handle(frame, node)
    except Raised as raised:
        pending = raised
    status = frame.scope[STATUS]
    frame.set(STATUS, Status.NORMAL)
    yield from run_block(frame, node.finalbody)
    if frame.scope[STATUS] is not Status.NORMAL:
        raise GraphBreak("it leaves a `finally` block by `return`, `break` or `continue`")
    frame.set(STATUS, status)
    if pending is not None:
        raise pending


def _try_and_handle(frame: Frame, node: ast.Try) -> Runner:
    try:
        yield from _watched_body(frame, node)
    except Raised as raised:
        error = raised.error
        if not raised.is_exact:
            frame.trace.poison.mark(error, "an error that Python itself would word")
        handler = next((each for each in node.handlers if _catches(frame, each, error)), None)
        if handler is None:
            raise
    else:
        return (yield from unless_exited(frame, partial(run_block, frame, node.orelse)))
    if handler.name:
        frame.store(handler.name, error)
    frame.handling.append(error)
    try:
        yield from run_block(frame, handler.body)
    finally:
        frame.handling.pop()
    if handler.name:
        frame.store(handler.name, MISSING)


def _watched_body(frame: Frame, node: ast.Try) -> Runner:
    recorder = frame.trace.recorder
    recorder.handlers += bool(node.handlers)
    try:
        yield from run_block(frame, node.body)
    finally:
        recorder.handlers -= bool(node.handlers)


def _catches(frame: Frame, handler: ast.ExceptHandler, error: BaseException) -> bool:
    return handler.type is None or isinstance(error, expressions.evaluate(frame, handler.type))


def run_with(frame: Frame, items: list[ast.withitem], body: list[ast.stmt]) -> Runner:
    if not items:
        return (yield from run_block(frame, body))
    trace, manager = frame.trace, expressions.evaluate(frame, items[0].context_expr)
    if manager is LOCK:  # which a capture and a replay hold throughout
        return (yield from run_with(frame, items[1:], body))
    leave = attributes.get(trace, manager, "__exit__")
    entered = trace.call(attributes.get(trace, manager, "__enter__"))
    try:
        if items[0].optional_vars is not None:
            expressions.assign(frame, items[0].optional_vars, entered)
        yield from run_with(frame, items[1:], body)
    except Raised as raised:
        swallows = trace.call(leave, type(raised.error), raised.error, None)
        if not trace.recorder.specialize(operators.truth(trace, swallows)):
            raise
    else:
        trace.call(leave, None, None, None)


_MATCH_THEMSELVES = bool, bytearray, bytes, dict, float, frozenset, int, list, set, str, tuple


def matches(frame: Frame, pattern: ast.pattern, subject: Any) -> Condition:
    return split(frame.trace, subject, lambda option: _matches(frame, pattern, option))


def _matches(frame: Frame, pattern: ast.pattern, subject: Any) -> Condition:
    trace = frame.trace
    match pattern:
        case ast.MatchValue():
            wanted = expressions.evaluate(frame, pattern.value)
            return operators.truth(trace, operators.binary(trace, "eq", subject, wanted))
        case ast.MatchSingleton():
            return operators.identical(trace, subject, pattern.value)
        case ast.MatchAs() | ast.MatchStar():
            if pattern.name:
                frame.store(pattern.name, subject)
            inner = getattr(pattern, "pattern", None)
            return inner is None or _matches(frame, inner, subject)
        case ast.MatchOr(patterns=[first, *others]):
            return branch(
                trace,
                _matches(frame, first, subject),
                lambda: True,
                lambda: bool(others) and _matches(frame, ast.MatchOr(others), subject),
            )
        case ast.MatchSequence():
            return _sequence(frame, pattern.patterns, subject)
        case ast.MatchMapping():
            return _mapping(frame, pattern, subject)
    assert isinstance(pattern, ast.MatchClass)
    return _instance(frame, pattern, subject)


def _all(frame: Frame, patterns: Iterable[ast.pattern], parts: Sequence[Any]) -> Condition:
    pairs = list(zip(patterns, parts, strict=True))

    def following(n: int) -> Condition:
        if n == len(pairs):
            return True
        return branch(
            frame.trace, matches(frame, *pairs[n]), lambda: following(n + 1), lambda: False
        )

    return all(part is not MISSING for part in parts) and following(0)


def _sequence(frame: Frame, patterns: list[ast.pattern], subject: Any) -> Condition:
    if not isinstance(subject, Sequence) or isinstance(subject, str | bytes | bytearray):
        return False
    items = expressions.unpacked(frame, patterns, subject)
    return len(items) == len(patterns) and _all(frame, patterns, items)


def _mapping(frame: Frame, pattern: ast.MatchMapping, subject: Any) -> Condition:
    if not isinstance(subject, Mapping):
        return False
    entries = dict(containers.entries_of(frame.trace, subject))
    parts = [entries.pop(expressions.evaluate(frame, key), MISSING) for key in pattern.keys]
    if pattern.rest:
        frame.store(pattern.rest, frame.trace.effects.track_new(entries))
    return _all(frame, pattern.patterns, parts)


def _instance(frame: Frame, pattern: ast.MatchClass, subject: Any) -> Condition:
    kind = expressions.evaluate(frame, pattern.cls)
    if not isinstance(subject, kind):
        return False
    if pattern.patterns and kind in _MATCH_THEMSELVES:
        return _all(frame, pattern.patterns, [subject])
    names = [*getattr(kind, "__match_args__", ())[: len(pattern.patterns)], *pattern.kwd_attrs]
    parts = [attributes.get_or(frame.trace, subject, name, MISSING) for name in names]
    return _all(frame, [*pattern.patterns, *pattern.kwd_patterns], parts)
