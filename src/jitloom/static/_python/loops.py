"""`while` and `for`: unrolled while Python knows that they go on, and captured as loops after."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from jitloom._engine.ir.capture import Uncapturable
from jitloom.static._program.numbers import Condition, Nature, Number
from jitloom.static._python import containers, expressions, statements
from jitloom.static._python.frames import Frame
from jitloom.static._tracing.control import branch, loop, narrowed, split
from jitloom.static._tracing.values import MISSING, STATUS, Counted, Status, Union

MAX_UNROLLED = 100_000
FEW = 8
"""So many remaining rounds of a `for` that may break are unrolled, rather than made a loop."""

_END = object()


def _consume(frame: Frame, handled: Status) -> None:
    status = frame.scope[STATUS]
    if status is handled:
        frame.set(STATUS, Status.NORMAL)
    elif type(status) is Union and handled in status.options.values():
        options = {n: Status.NORMAL if x is handled else x for n, x in status.options.items()}
        frame.set(STATUS, narrowed(Union(status.selector, options), lambda _: True))


def _body(frame: Frame, node: ast.For | ast.While) -> statements.Running:
    yield from statements.run_block(frame, node.body)
    frame.line = node.lineno
    _consume(frame, Status.CONTINUE)


def _finish(frame: Frame, node: ast.For | ast.While) -> statements.Running:
    def otherwise() -> statements.Running:
        return statements.run_block(frame, node.orelse)

    status = frame.scope[STATUS]
    if not node.orelse:
        return _consume(frame, Status.BREAK)
    if type(status) is not Union:
        return (
            (yield from otherwise()) if status is Status.NORMAL else _consume(frame, Status.BREAK)
        )

    def on(option: Status) -> Any:
        frame.set(STATUS, option)
        statements.exhaust(_finish(frame, node))

    split(frame.trace, status, on)


def _if_normal(frame: Frame, test: Callable[[], Condition]) -> Condition:
    running = statements.unless_left(frame, lambda: statements.giving(test()), False)
    return frame.trace.recorder.decide(statements.exhaust(running))


def _repeat(
    frame: Frame, test: Callable[[], Condition], run_round: Callable[[], statements.Running]
) -> statements.Running:
    for _ in range(MAX_UNROLLED):
        goes_on = _if_normal(frame, test)
        if type(goes_on) is Number:
            return _capture(frame, goes_on, test, run_round)
        if not goes_on:
            return None
        yield from run_round()
    raise Uncapturable(f"a loop has more than {MAX_UNROLLED:,} rounds")


def _capture(
    frame: Frame,
    enters: Condition,
    test: Callable[[], Condition],
    run_round: Callable[[], statements.Running],
) -> None:
    def one_round() -> Condition:
        statements.exhaust(run_round())
        return _if_normal(frame, test)

    def all_rounds(peels: bool) -> None:
        frame.set(STATUS, Status.NORMAL)
        if peels:
            branch(frame.trace, one_round(), partial(all_rounds, False), lambda: None)
        else:
            loop(frame.trace, frame.scope, one_round)

    branch(frame.trace, enters, partial(all_rounds, frame.trace.outside.policy.peels), lambda: None)


def run_while(frame: Frame, node: ast.While) -> statements.Running:
    test = partial(expressions.condition, frame, node.test)
    yield from _repeat(frame, test, partial(_body, frame, node))
    yield from _finish(frame, node)


def run_for(frame: Frame, node: ast.For) -> statements.Running:
    trace, iterable = frame.trace, expressions.evaluate(frame, node.iter)
    if type(iterable) is Union:

        def on(option: Any) -> None:
            statements.exhaust(_run_over(frame, node, option))

        split(trace, iterable, on)
    else:
        yield from _run_over(frame, node, iterable)
    yield from _finish(frame, node)


def _run_over(frame: Frame, node: ast.For, iterable: Any) -> statements.Running:
    trace = frame.trace
    counted = containers.counted(trace, iterable)
    length = counted and counted.length
    if type(length) is Number and length.nature is not Nature.GUARDED:
        assert counted is not None
        if _try_loop(frame, node, counted, 0, must=length.nature is Nature.VARYING):
            return
    items = containers.iterate(trace, iterable)
    may_loop = counted is not None
    for done in range(MAX_UNROLLED):
        status = frame.scope[STATUS]
        if type(status) is Union and Status.NORMAL in status.options.values():
            if may_loop and counted is not None and trace.recorder.pin(length) - done > FEW:
                if _try_loop(frame, node, counted, done, must=type(iterable) is itertools.count):
                    return
                may_loop = False
            item = _speculated(frame, items)
        elif status is Status.NORMAL:
            item = containers.advance(items, _END)
        else:
            return
        if item is _END:
            return
        yield from statements.unless_left(frame, partial(_round, frame, node, item))
    raise Uncapturable(f"a loop has more than {MAX_UNROLLED:,} rounds")


def _round(frame: Frame, node: ast.For, item: Any) -> statements.Running:
    statements.assign(frame, node.target, item)
    yield from _body(frame, node)


def _speculated(frame: Frame, items: Iterator[Any]) -> Any:
    """The next item, which on some paths would never have been asked for."""
    writes = frame.trace.outside.write_count
    item = containers.advance(items, _END)
    if frame.trace.outside.write_count != writes:
        raise Uncapturable("a generator with effects feeds a loop whose end depends on data")
    return item


def _try_loop(frame: Frame, node: ast.For, counted: Counted, done: int, *, must: bool) -> bool:
    """Capture the remaining rounds as a loop. Unless it `must`, a failure changes nothing."""
    trace, name = frame.trace, f"<position {node.lineno}:{node.col_offset}>"
    recorder, depth = trace.recorder, len(trace.frames)

    def test() -> Condition:
        return recorder.calculate("lt", frame.scope[name], counted.length)  # type: ignore[no-any-return]

    def run_round() -> statements.Running:
        position = frame.scope[name]
        frame.set(name, recorder.calculate("add", position, 1))
        yield from _round(frame, node, counted.item(position))

    block: list[Any] = []
    try:
        with trace.journal.region() as region, recorder.writing(block), trace.tentatively():
            frame.set(name, done)
            _capture(frame, _if_normal(frame, test), test, run_round)
            frame.set(name, MISSING)
            trace.journal.commit(region)
    except Uncapturable:
        if must:
            raise
        del trace.frames[depth:]
        return False
    except BaseException:
        recorder.inline(block)
        raise
    recorder.inline(block)
    return True
