"""`while` and `for`: unrolled while the condition is concrete, and captured as loops after."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from jitloom._capture.interpreter import containers, expressions, statements
from jitloom._capture.interpreter.frames import Frame, Runner, exhaust, returning, unless_exited
from jitloom._capture.program.instructions import Block
from jitloom._capture.program.numbers import BindingTime, Condition, Number
from jitloom._capture.tracer.control_flow import branch, loop, narrowed, split
from jitloom._capture.tracer.side_effects import SideEffects
from jitloom._capture.tracer.values import (
    MISSING,
    STATUS,
    DynamicSequence,
    Raised,
    Scope,
    Status,
    Union,
    attempt,
)
from jitloom._engine.ir.capture import GraphBreak
from jitloom._engine.tensor.base import TensorBase

MAX_UNROLLED = 100_000
FEW = 8
"""A `for` that may break is unrolled if at most this many iterations remain."""

_END = object()
_TOO_LONG = f"a loop has more than {MAX_UNROLLED:,} iterations"


def _consume(frame: Frame, handled: Status) -> None:
    """Make the status normal on the paths where it is `handled`."""
    status = frame.scope[STATUS]
    if status is handled:
        frame.set(STATUS, Status.NORMAL)
    elif type(status) is Union and handled in status.options.values():
        options = {n: Status.NORMAL if x is handled else x for n, x in status.options.items()}
        frame.set(STATUS, narrowed(Union(status.selector, options), lambda _: True))


def _body(frame: Frame, node: ast.For | ast.While) -> Runner:
    yield from statements.run_block(frame, node.body)
    frame.line = node.lineno
    _consume(frame, Status.CONTINUE)


def _finish(frame: Frame, node: ast.For | ast.While) -> Runner:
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
    runner = unless_exited(frame, lambda: returning(test()), False)
    return frame.trace.recorder.decide(exhaust(runner))


def _capture(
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
    test, run_iteration = (
        partial(expressions.condition, frame, node.test),
        partial(_body, frame, node),
    )
    for _ in range(MAX_UNROLLED):
        goes_on = _if_normal(frame, test)
        if type(goes_on) is Number:
            _capture(frame, goes_on, test, run_iteration)
        if goes_on is not True:
            return (yield from _finish(frame, node))
        yield from run_iteration()
    raise GraphBreak(_TOO_LONG)


def run_for(frame: Frame, node: ast.For) -> Runner:
    iterable = expressions.evaluate(frame, node.iter)
    if type(iterable) is Union:
        split(frame.trace, iterable, lambda option: exhaust(_run_over(frame, node, option)))
    else:
        yield from _run_over(frame, node, iterable)
    yield from _finish(frame, node)


def _run_over(frame: Frame, node: ast.For, iterable: Any) -> Runner:
    trace = frame.trace
    sequence = containers.as_sequence(trace, iterable)
    if sequence is not None and type(length := sequence.length) is Number:
        must = length.binding_time is BindingTime.VARYING
        if length.binding_time is not BindingTime.GUARDED and _try_loop(
            frame, node, sequence, 0, must=must
        ):
            containers.mark_consumed(trace, iterable)
            return
    overrun: list[Iterator[Any]] = []
    yield from _unrolled(frame, node, iterable, sequence, overrun)
    for iterator in overrun:
        trace.poison.mark(iterator, containers.LEFT_MIDWAY)


def _unrolled(
    frame: Frame, node: ast.For, iterable: Any, sequence: DynamicSequence | None, overrun: list[Any]
) -> Runner:
    """`overrun` collects the iterators that speculation has advanced too far for some paths."""
    items, is_endless = containers.iterate(frame.trace, iterable), type(iterable) is itertools.count
    for done in range(MAX_UNROLLED):
        status = frame.scope[STATUS]
        if status is Status.NORMAL:
            item = attempt(next, items, _END)
        elif type(status) is Union and Status.NORMAL in status.options.values():
            if (
                sequence is not None
                and frame.trace.recorder.specialize(sequence.length) - done > FEW
            ):
                if _try_loop(frame, node, sequence, done, must=is_endless):
                    containers.mark_consumed(frame.trace, iterable)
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
    yield from _body(frame, node)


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

    def test() -> Condition:
        goes_on: Condition = recorder.calculate("lt", frame.scope[name], sequence.length)
        return goes_on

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
            _capture(frame, _if_normal(frame, test), test, run_iteration)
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
