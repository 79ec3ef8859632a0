"""Statements. A loop is unrolled while its condition is concrete, and captured as a loop after."""

from __future__ import annotations

import ast
import importlib
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NoReturn

from jitloom._capture.interpreter import attributes, expressions, native, operators, polyfills
from jitloom._capture.interpreter.frames import (
    Closure,
    Frame,
    Runner,
    being_handled,
    choose,
    exhaust,
    returning,
    unless_exited,
)
from jitloom._capture.program.instructions import Block
from jitloom._capture.program.numbers import BindingTime, Condition, Number
from jitloom._capture.tracer.control_flow import branch, loop, narrowed, split
from jitloom._capture.tracer.side_effects import SideEffects
from jitloom._capture.tracer.values import (
    MISSING,
    RESULT,
    STATUS,
    AlwaysRaises,
    DynamicSequence,
    FirstUse,
    Raised,
    Scope,
    Status,
    Union,
    attempt,
)
from jitloom._engine.backends.base import LOCK
from jitloom._engine.ir.capture import GraphBreak, reporting_to
from jitloom._engine.tensor.base import TensorBase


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
            expressions.assign(frame, node.target, (yield from _value(frame, given)))
        case ast.AugAssign():
            expressions.update(frame, node)
        case ast.If():
            paths = [partial(run_block, frame, each) for each in (node.body, node.orelse)]
            yield from choose(frame, expressions.condition(frame, node.test), *paths)
        case ast.Return():
            frame.set(RESULT, node.value and (yield from _value(frame, node.value)))
            frame.set(STATUS, Status.RETURN)
        case ast.For():
            yield from run_for(frame, node)
        case ast.While():
            yield from run_while(frame, node)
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
        return (yield from operators.iterator_of(frame.trace, iterable))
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
        error = being_handled(frame.trace)
        if error is None:
            raise GraphBreak("it raises again an error that was caught outside it")
        raise Raised(error, is_exact=True)
    try:
        error = expressions.evaluate(frame, node.exc)
    except GraphBreak:
        if not isinstance(node.exc, ast.Call):
            raise
        _raise_without_message(expressions.evaluate(frame, node.exc.func), node.exc)
    error = frame.trace.call(error) if isinstance(error, type) else error
    if node.cause is not None:
        cause = expressions.evaluate(frame, node.cause)
        cause = frame.trace.call(cause) if isinstance(cause, type) else cause
        attributes.set_plainly(frame.trace, error, "__cause__", cause)
    raise Raised(error, is_exact=frame.code.co_filename != polyfills.__file__)


def _chain(frame: Frame, error: BaseException, earlier: BaseException | None) -> None:
    """Give `error` its `__context__`, unless it has one. The interpreter's own do not count."""
    is_new = frame.trace.env.source_of(error) is None and error is not earlier
    if is_new and (error.__context__ is None or type(error.__context__) is Raised):
        error.__context__ = earlier


@contextmanager
def _handling(frame: Frame, error: BaseException) -> Iterator[None]:
    _chain(frame, error, being_handled(frame.trace))
    frame.handling.append(frame.trace.track_new(error))
    try:
        yield
    except Raised as raised:
        _chain(frame, raised.error, error)
        raise
    finally:
        frame.handling.pop()


def _owing_cleanup(frame: Frame, runner: Runner) -> Runner:
    frame.trace.cleanups += 1
    try:
        yield from runner
    finally:
        frame.trace.cleanups -= 1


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
        yield from _owing_cleanup(frame, _try_and_handle(frame, node))
    except Raised as raised:
        pending = raised
    status = frame.scope[STATUS]
    frame.set(STATUS, Status.NORMAL)
    with nullcontext() if pending is None else _handling(frame, pending.error):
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
        _poison_if_inexact(frame, raised)
        handler = next((each for each in node.handlers if _catches(frame, each, error)), None)
        if handler is None:
            raise
    else:
        return (yield from unless_exited(frame, partial(run_block, frame, node.orelse)))
    if handler.name:
        frame.store(handler.name, error)
    with _handling(frame, error):
        yield from run_block(frame, handler.body)
    if handler.name:
        frame.store(handler.name, MISSING)


def _poison_if_inexact(frame: Frame, raised: Raised) -> None:
    if not raised.is_exact:
        frame.trace.poison.mark(raised.error, "an error whose message may differ from Python's")


def _watched_body(frame: Frame, node: ast.Try) -> Runner:
    recorder = frame.trace.recorder
    recorder.handlers += bool(node.handlers)
    try:
        yield from run_block(frame, node.body)
    finally:
        recorder.handlers -= bool(node.handlers)


def _catches(frame: Frame, handler: ast.ExceptHandler, error: BaseException) -> bool:
    return handler.type is None or isinstance(error, expressions.evaluate(frame, handler.type))


_LOCKS = type(threading.Lock()), type(threading.RLock())


def run_with(frame: Frame, items: list[ast.withitem], body: list[ast.stmt]) -> Runner:
    if not items:
        return (yield from run_block(frame, body))
    trace, manager = frame.trace, expressions.evaluate(frame, items[0].context_expr)
    if manager is LOCK:  # which a capture and a replay hold throughout
        return (yield from run_with(frame, items[1:], body))
    if isinstance(manager, _LOCKS):  # often around what is set up only once
        raise FirstUse("it takes a lock")
    leave = attributes.get(trace, manager, "__exit__")
    entered = trace.call(attributes.get(trace, manager, "__enter__"))
    try:
        if items[0].optional_vars is not None:
            expressions.assign(frame, items[0].optional_vars, entered)
        yield from _owing_cleanup(frame, run_with(frame, items[1:], body))
    except Raised as raised:
        _poison_if_inexact(frame, raised)
        with _handling(frame, raised.error):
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
        test = matches(frame, *pairs[n])
        return branch(frame.trace, test, lambda: following(n + 1), lambda: False)

    return all(part is not MISSING for part in parts) and following(0)


def _sequence(frame: Frame, patterns: list[ast.pattern], subject: Any) -> Condition:
    if not isinstance(subject, Sequence) or isinstance(subject, str | bytes | bytearray):
        return False
    items = expressions.unpacked(frame, patterns, subject)
    return len(items) == len(patterns) and _all(frame, patterns, items)


def _mapping(frame: Frame, pattern: ast.MatchMapping, subject: Any) -> Condition:
    if not isinstance(subject, Mapping):
        return False
    entries = dict(operators.entries_of(frame.trace, subject))
    parts = [entries.pop(expressions.evaluate(frame, key), MISSING) for key in pattern.keys]
    if pattern.rest:
        frame.store(pattern.rest, frame.trace.effects.register(entries))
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


MAX_UNROLLED = 100_000
FEW = 8
"""A `for` that may break is unrolled if at most this many iterations remain."""

_END = object()
_TOO_LONG = f"a loop has more than {MAX_UNROLLED:,} iterations"


def _clear_status(frame: Frame, handled: Status) -> None:
    """Make the status normal on the paths where it is `handled`."""
    status = frame.scope[STATUS]
    if status is handled:
        frame.set(STATUS, Status.NORMAL)
    elif type(status) is Union and handled in status.options.values():
        options = {n: Status.NORMAL if x is handled else x for n, x in status.options.items()}
        frame.set(STATUS, narrowed(Union(status.selector, options), lambda _: True))


def _loop_body(frame: Frame, node: ast.For | ast.While) -> Runner:
    yield from run_block(frame, node.body)
    frame.line = node.lineno
    _clear_status(frame, Status.CONTINUE)


def _finish_loop(frame: Frame, node: ast.For | ast.While) -> Runner:
    def on(option: Status) -> None:
        frame.set(STATUS, option)
        exhaust(_finish_loop(frame, node))

    status = frame.scope[STATUS]
    if node.orelse and type(status) is Union:
        split(frame.trace, status, on)
    elif status is Status.NORMAL:
        yield from run_block(frame, node.orelse)
    else:
        _clear_status(frame, Status.BREAK)


def _if_normal(frame: Frame, test: Callable[[], Condition]) -> Condition:
    runner = unless_exited(frame, lambda: returning(test()), False)
    return frame.trace.recorder.decide(exhaust(runner))


def _capture_loop(
    frame: Frame,
    enters: Condition,
    test: Callable[[], Condition],
    run_iteration: Callable[[], Runner],
) -> None:
    def one_iteration() -> Condition:
        exhaust(run_iteration())
        return _if_normal(frame, test)

    def all_iterations(peels: bool) -> None:
        frame.set(STATUS, Status.NORMAL)
        if peels:
            branch(frame.trace, one_iteration(), partial(all_iterations, False), lambda: None)
        else:
            loop(frame.trace, frame.scope, one_iteration)

    branch(frame.trace, enters, partial(all_iterations, frame.trace.env.policy.peels), lambda: None)


def run_while(frame: Frame, node: ast.While) -> Runner:
    test = partial(expressions.condition, frame, node.test)
    run_iteration = partial(_loop_body, frame, node)
    for _ in range(MAX_UNROLLED):
        goes_on = _if_normal(frame, test)
        if type(goes_on) is Number:
            _capture_loop(frame, goes_on, test, run_iteration)
        if goes_on is not True:
            return (yield from _finish_loop(frame, node))
        yield from run_iteration()
    raise GraphBreak(_TOO_LONG)


def run_for(frame: Frame, node: ast.For) -> Runner:
    iterable = expressions.evaluate(frame, node.iter)
    if type(iterable) is Union:
        split(frame.trace, iterable, lambda option: exhaust(_run_over(frame, node, option)))
    else:
        yield from _run_over(frame, node, iterable)
    yield from _finish_loop(frame, node)


def _run_over(frame: Frame, node: ast.For, iterable: Any) -> Runner:
    trace = frame.trace
    sequence = operators.as_sequence(trace, iterable)
    if sequence is not None and type(length := sequence.length) is Number:
        must = length.binding_time is BindingTime.VARYING
        may = length.binding_time is not BindingTime.GUARDED
        if may and _try_loop(frame, node, sequence, 0, must=must):
            operators.mark_consumed(trace, iterable)
            return
    overrun: list[Iterator[Any]] = []
    yield from _unrolled(frame, node, iterable, sequence, overrun)
    for iterator in overrun:
        trace.poison.mark(iterator, operators.LEFT_MIDWAY)


def _unrolled(
    frame: Frame, node: ast.For, iterable: Any, sequence: DynamicSequence | None, overrun: list[Any]
) -> Runner:
    """`overrun` collects the iterators that speculation has advanced too far for some paths."""
    trace, is_endless = frame.trace, type(iterable) is itertools.count
    items = operators.iterate(trace, iterable)
    for done in range(MAX_UNROLLED):
        status = frame.scope[STATUS]
        if status is Status.NORMAL:
            item = attempt(next, items, _END)
        elif type(status) is Union and Status.NORMAL in status.options.values():
            if sequence is not None and trace.recorder.specialize(sequence.length) - done > FEW:
                if _try_loop(frame, node, sequence, done, must=is_endless):
                    operators.mark_consumed(trace, iterable)
                    return
                sequence = None
            item = _speculated(frame, items, overrun)
        else:
            return
        if item is _END:
            return
        yield from unless_exited(frame, partial(_iteration, frame, node, item))
    raise GraphBreak(_TOO_LONG)


def _iteration(frame: Frame, node: ast.For, item: Any) -> Runner:
    expressions.assign(frame, node.target, item)
    yield from _loop_body(frame, node)


def _speculated(frame: Frame, items: Iterator[Any], overrun: list[Any]) -> Any:
    """Fetch the next item speculatively: the paths that have left the loop never would."""
    trace, effects = frame.trace, frame.trace.effects
    count = len(trace.advanced)
    with effects.transaction() as transaction:
        try:
            item = attempt(next, items, _END)
        except Raised as raised:
            raise GraphBreak("a generator raises in a loop whose end depends on data") from raised
        if any(_is_an_effect(effects, *each) for each in transaction.before.values()):
            raise GraphBreak("a generator with effects feeds a loop whose end depends on data")
        effects.commit(transaction)
    overrun += trace.advanced[count:]
    return item


def _is_an_effect(effects: SideEffects, place: Any, before: Any) -> bool:
    if isinstance(place, TensorBase):  # which each op logs, in case it works in place
        return bool(effects.state_of(place).differs_from(before))
    return not (type(place) is Scope and place.is_of_generator)


def _try_loop(
    frame: Frame, node: ast.For, sequence: DynamicSequence, done: int, *, must: bool
) -> bool:
    """Capture the remaining iterations as a loop. Unless it `must`, a failure changes nothing."""
    trace, name = frame.trace, f"<position {node.lineno}:{node.col_offset}>"
    recorder, depth = trace.recorder, len(trace.frames)

    def test() -> Any:
        return recorder.calculate("lt", frame.scope[name], sequence.length)

    def run_iteration() -> Runner:
        position = frame.scope[name]
        frame.set(name, recorder.calculate("add", position, 1))
        yield from _iteration(frame, node, sequence.item(position))

    block: Block = []
    try:
        with (
            trace.effects.transaction() as transaction,
            recorder.emitting_to(block),
            trace.poison.tentatively(),
        ):
            frame.set(name, done)
            _capture_loop(frame, _if_normal(frame, test), test, run_iteration)
            frame.set(name, MISSING)
            trace.effects.commit(transaction)
    except GraphBreak:
        if must:
            raise
        del trace.frames[depth:]
        return False
    except BaseException:
        recorder.inline(block)
        raise
    recorder.inline(block)
    return True
