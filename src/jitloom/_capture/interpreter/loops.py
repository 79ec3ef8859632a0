"""`while` and `for`: unrolled while Python knows that they go on, and captured as loops after."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from jitloom._capture.interpreter import containers, expressions, statements
from jitloom._capture.interpreter.frames import Frame, Running, exhaust, giving, unless_left
from jitloom._capture.program.instructions import Block
from jitloom._capture.program.numbers import BindingTime, Condition, Number
from jitloom._capture.tracer.control_flow import branch, loop, narrowed, split
from jitloom._capture.tracer.side_effects import Journal
from jitloom._capture.tracer.values import (
    MISSING,
    STATUS,
    Counted,
    Raised,
    Scope,
    Status,
    Union,
    attempt,
)
from jitloom._engine.ir.capture import Uncapturable
from jitloom._engine.tensor.base import TensorBase

MAX_UNROLLED = 100_000
FEW = 8
"""So many remaining rounds of a `for` that may break are unrolled, rather than made a loop."""

_END = object()
_TOO_LONG = f"a loop has more than {MAX_UNROLLED:,} rounds"


def _consume(frame: Frame, handled: Status) -> None:
    """Make the status normal on the paths where it is `handled`."""
    status = frame.scope[STATUS]
    if status is handled:
        frame.set(STATUS, Status.NORMAL)
    elif type(status) is Union and handled in status.options.values():
        options = {n: Status.NORMAL if x is handled else x for n, x in status.options.items()}
        frame.set(STATUS, narrowed(Union(status.selector, options), lambda _: True))


def _body(frame: Frame, node: ast.For | ast.While) -> Running:
    yield from statements.run_block(frame, node.body)
    frame.line = node.lineno
    _consume(frame, Status.CONTINUE)


def _finish(frame: Frame, node: ast.For | ast.While) -> Running:
    def on(option: Status) -> None:
        frame.set(STATUS, option)
        exhaust(_finish(frame, node))

    status = frame.scope[STATUS]
    if node.orelse and type(status) is Union:
        split(frame.trace, status, on)
    elif status is Status.NORMAL:
        yield from statements.run_block(frame, node.orelse)
    else:
        _consume(frame, Status.BREAK)


def _if_normal(frame: Frame, test: Callable[[], Condition]) -> Condition:
    running = unless_left(frame, lambda: giving(test()), False)
    return frame.trace.recorder.decide(exhaust(running))


def _capture(
    frame: Frame,
    enters: Condition,
    test: Callable[[], Condition],
    run_round: Callable[[], Running],
) -> None:
    def one_round() -> Condition:
        exhaust(run_round())
        return _if_normal(frame, test)

    def all_rounds(peels: bool) -> None:
        frame.set(STATUS, Status.NORMAL)
        if peels:
            branch(frame.trace, one_round(), partial(all_rounds, False), lambda: None)
        else:
            loop(frame.trace, frame.scope, one_round)

    branch(frame.trace, enters, partial(all_rounds, frame.trace.outside.policy.peels), lambda: None)


def run_while(frame: Frame, node: ast.While) -> Running:
    test, run_round = partial(expressions.condition, frame, node.test), partial(_body, frame, node)
    for _ in range(MAX_UNROLLED):
        goes_on = _if_normal(frame, test)
        if type(goes_on) is Number:
            _capture(frame, goes_on, test, run_round)
        if goes_on is not True:
            return (yield from _finish(frame, node))
        yield from run_round()
    raise Uncapturable(_TOO_LONG)


def run_for(frame: Frame, node: ast.For) -> Running:
    iterable = expressions.evaluate(frame, node.iter)
    if type(iterable) is Union:
        split(frame.trace, iterable, lambda option: exhaust(_run_over(frame, node, option)))
    else:
        yield from _run_over(frame, node, iterable)
    yield from _finish(frame, node)


def _run_over(frame: Frame, node: ast.For, iterable: Any) -> Running:
    trace = frame.trace
    counted = containers.counted(trace, iterable)
    if counted is not None and type(length := counted.length) is Number:
        must = length.binding_time is BindingTime.VARYING
        if length.binding_time is not BindingTime.GUARDED and _try_loop(
            frame, node, counted, 0, must=must
        ):
            containers.use_up(trace, iterable)
            return
    overdrawn: list[Iterator[Any]] = []
    yield from _unrolled(frame, node, iterable, counted, overdrawn)
    for iterator in overdrawn:
        trace.doubts.spoil(iterator, containers.LEFT_MIDWAY)


def _unrolled(
    frame: Frame, node: ast.For, iterable: Any, counted: Counted | None, overdrawn: list[Any]
) -> Running:
    """`overdrawn` gets the iterators that have moved on further than they do on some paths."""
    items, is_endless = containers.iterate(frame.trace, iterable), type(iterable) is itertools.count
    for done in range(MAX_UNROLLED):
        status = frame.scope[STATUS]
        if status is Status.NORMAL:
            item = attempt(next, items, _END)
        elif type(status) is Union and Status.NORMAL in status.options.values():
            if counted is not None and frame.trace.recorder.pin(counted.length) - done > FEW:
                if _try_loop(frame, node, counted, done, must=is_endless):
                    containers.use_up(frame.trace, iterable)
                    return
                counted = None
            item = _speculated(frame, items, overdrawn)
        else:
            return
        if item is _END:
            return
        yield from unless_left(frame, partial(_round, frame, node, item))
    raise Uncapturable(_TOO_LONG)


def _round(frame: Frame, node: ast.For, item: Any) -> Running:
    expressions.assign(frame, node.target, item)
    yield from _body(frame, node)


def _speculated(frame: Frame, items: Iterator[Any], overdrawn: list[Any]) -> Any:
    """The next item, which on some paths would never have been asked for."""
    trace, journal = frame.trace, frame.trace.journal
    count = len(trace.advanced)
    with journal.region() as region:
        try:
            item = attempt(next, items, _END)
        except Raised as raised:
            raise Uncapturable("a generator raises in a loop whose end depends on data") from raised
        if any(_is_an_effect(journal, *each) for each in region.before.values()):
            raise Uncapturable("a generator with effects feeds a loop whose end depends on data")
        journal.commit(region)
    overdrawn += trace.advanced[count:]
    return item


def _is_an_effect(journal: Journal, place: Any, before: Any) -> bool:
    if isinstance(place, TensorBase):  # which each op touches, in case it works in place
        return bool(journal.state_of(place).differs_from(before))
    return not (type(place) is Scope and place.is_of_generator)


def _try_loop(frame: Frame, node: ast.For, counted: Counted, done: int, *, must: bool) -> bool:
    """Capture the remaining rounds as a loop. Unless it `must`, a failure changes nothing."""
    trace, name = frame.trace, f"<position {node.lineno}:{node.col_offset}>"
    recorder, depth = trace.recorder, len(trace.frames)

    def test() -> Condition:
        goes_on: Condition = recorder.calculate("lt", frame.scope[name], counted.length)
        return goes_on

    def run_round() -> Running:
        position = frame.scope[name]
        frame.set(name, recorder.calculate("add", position, 1))
        yield from _round(frame, node, counted.item(position))

    block: Block = []
    try:
        with trace.journal.region() as region, recorder.writing(block), trace.doubts.tentatively():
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
