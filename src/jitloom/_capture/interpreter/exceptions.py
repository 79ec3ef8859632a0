"""`raise`, `assert`, `try` and `with`."""

from __future__ import annotations

import ast
from functools import partial
from typing import Any, NoReturn

from jitloom._capture.interpreter import (
    assignments,
    attributes,
    calls,
    expressions,
    natives,
    operators,
    prelude,
    statements,
)
from jitloom._capture.interpreter.flow import Running, unless_left
from jitloom._capture.interpreter.frames import Frame
from jitloom._capture.tracer.control import branch
from jitloom._capture.tracer.values import MISSING, STATUS, AlwaysRaises, Raised, Status
from jitloom._engine.ir.capture import Uncapturable
from jitloom._engine.runtime.value import LOCK


def run_raise(frame: Frame, node: ast.Raise) -> NoReturn:
    if node.exc is None:
        error = frame.handling[-1] if frame.handling else RuntimeError("nothing to raise")
        raise Raised(error, is_exact=bool(frame.handling))
    try:
        error = expressions.evaluate(frame, node.exc)
    except Uncapturable:
        if not isinstance(node.exc, ast.Call):
            raise
        _raise_unworded(expressions.evaluate(frame, node.exc.func), node.exc)
    error = calls.call(frame.trace, error) if isinstance(error, type) else error
    raise Raised(error, is_exact=frame.code.co_filename != prelude.__file__)


def run_assert(frame: Frame, node: ast.Assert) -> None:
    def fail() -> None:
        if node.msg is None:
            raise Raised(AssertionError(), is_exact=True)
        try:
            text = natives.concrete(frame.trace, expressions.evaluate(frame, node.msg))
        except Uncapturable:
            _raise_unworded(AssertionError, node.msg)
        raise Raised(AssertionError(text), is_exact=True)

    branch(frame.trace, expressions.condition(frame, node.test), lambda: None, fail)


def _raise_unworded(kind: Any, message: ast.expr) -> NoReturn:
    """The message depends on data. The function itself will word it, if it comes to that."""
    is_error = isinstance(kind, type) and issubclass(kind, Exception)
    error = kind.__new__(kind) if is_error else RuntimeError()
    error.args = (ast.unparse(message),)
    raise AlwaysRaises(error)


def run_try(frame: Frame, node: ast.Try) -> Running:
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
    yield from statements.run_block(frame, node.finalbody)
    if frame.scope[STATUS] is not Status.NORMAL:
        raise Uncapturable("it leaves a `finally` block by `return`, `break` or `continue`")
    frame.set(STATUS, status)
    if pending is not None:
        raise pending


def _try_and_handle(frame: Frame, node: ast.Try) -> Running:
    try:
        yield from _watched_body(frame, node)
    except Raised as raised:
        error = raised.error
        if not raised.is_exact:
            frame.trace.doubts.spoil(error, "an error that Python itself would word")
        handler = next((each for each in node.handlers if _catches(frame, each, error)), None)
        if handler is None:
            raise
    else:
        return (yield from unless_left(frame, partial(statements.run_block, frame, node.orelse)))
    if handler.name:
        frame.store(handler.name, error)
    frame.handling.append(error)
    try:
        yield from statements.run_block(frame, handler.body)
    finally:
        frame.handling.pop()
    if handler.name:
        frame.store(handler.name, MISSING)


def _watched_body(frame: Frame, node: ast.Try) -> Running:
    recorder = frame.trace.recorder
    recorder.handlers += bool(node.handlers)
    try:
        yield from statements.run_block(frame, node.body)
    finally:
        recorder.handlers -= bool(node.handlers)


def _catches(frame: Frame, handler: ast.ExceptHandler, error: BaseException) -> bool:
    return handler.type is None or isinstance(error, expressions.evaluate(frame, handler.type))


def run_with(frame: Frame, items: list[ast.withitem], body: list[ast.stmt]) -> Running:
    if not items:
        return (yield from statements.run_block(frame, body))
    trace, manager = frame.trace, expressions.evaluate(frame, items[0].context_expr)
    if manager is LOCK:  # which a capture and a replay hold throughout
        return (yield from run_with(frame, items[1:], body))
    leave = attributes.get(trace, manager, "__exit__")
    entered = calls.call(trace, attributes.get(trace, manager, "__enter__"))
    try:
        if items[0].optional_vars is not None:
            assignments.assign(frame, items[0].optional_vars, entered)
        yield from run_with(frame, items[1:], body)
    except Raised as raised:
        swallows = calls.call(trace, leave, type(raised.error), raised.error, None)
        if not trace.recorder.pin(operators.truth(trace, swallows)):
            raise
    else:
        calls.call(trace, leave, None, None, None)
