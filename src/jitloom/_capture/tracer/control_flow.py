"""Branches and loops whose conditions only a replay knows."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, TypeVar

from jitloom._capture.program.instructions import Assume, If, Loop
from jitloom._capture.program.numbers import Condition, Host, Number
from jitloom._capture.tracer.branch_state import Carried, Side
from jitloom._capture.tracer.phis import Join, carry
from jitloom._capture.tracer.trace import Trace
from jitloom._capture.tracer.values import AlwaysRaises, Raised, Scope, Union
from jitloom._engine.ir.capture import Uncapturable
from jitloom._engine.runtime.value import next_serial

T = TypeVar("T")

MAX_DEPTH = 40
MAX_ROUNDS = 8
SMALL_ROUNDS = 3
"""For how many rounds a loop is followed in the hope that its sizes grow past 1."""


def _explore(trace: Trace, path: Callable[[], Any], fact: tuple[Number, bool] | None) -> Side:
    """Run `path`, and undo it. If it raises, the side's value is an `AlwaysRaises`."""
    recorder, side = trace.recorder, Side(trace, [])
    if len(recorder.open_branches) >= MAX_DEPTH:
        raise Uncapturable("its recursion depends on data")
    recorder.open_branches.append(next_serial())
    try:
        with (
            trace.journal.region(is_path=True) as region,
            recorder.writing(side.block),
            trace.doubts.on_a_path() as side.spoiled,
        ):
            side.start = region.start
            if fact is not None:
                recorder.learn(*fact)
            try:
                side.value = path()
            except (Raised, AlwaysRaises) as raised:
                side.value = AlwaysRaises(raised.error)
            side.changes = trace.journal.changes(region)
    finally:
        recorder.open_branches.pop()
    return side


def branch(trace: Trace, test: Host, then: Callable[[], T], otherwise: Callable[[], T]) -> T:
    """`then() if test else otherwise()`. If only a replay knows which, both are run and joined."""
    condition = trace.recorder.decide(test)
    if type(condition) is not Number:
        return then() if condition else otherwise()
    joined: T = _both_paths(trace, condition, then, otherwise)
    return joined


def _both_paths(
    trace: Trace, condition: Number, then: Callable[[], Any], otherwise: Callable[[], Any]
) -> Any:
    first = _explore(trace, then, (condition, True))
    second = _explore(trace, otherwise, (condition, False))
    match type(first.value) is AlwaysRaises, type(second.value) is AlwaysRaises:
        case True, True:
            raise first.value
        case True, False:
            return _go_on_alone(second, first.value.error, condition, False)
        case False, True:
            return _go_on_alone(first, second.value.error, condition, True)
    trace.recorder.emit(If(condition, first.block, second.block))
    value = Join(first, second, condition).run()
    trace.doubts.adopt(first.spoiled | second.spoiled)
    return value


def _go_on_alone(side: Side, error: BaseException | None, condition: Number, outcome: bool) -> Any:
    """On the other path, which raises `error`, the replay gives up and the function itself runs."""
    recorder = side.trace.recorder
    if recorder.handlers and recorder.is_for_saving:
        raise Uncapturable("it catches an error that depends on data")
    reason = f"it raises {type(error).__name__} behind the condition at {recorder.where()}"
    recorder.assume(Assume(condition, outcome, reason, error if recorder.is_for_saving else None))
    recorder.inline(side.block)
    side.trace.journal.apply(side.changes)
    side.trace.doubts.adopt(side.spoiled)
    return side.value


def is_option(trace: Trace, union: Union, wanted: Callable[[Any], bool]) -> Condition:
    """Whether the option that it holds is a `wanted` one."""
    calculate = trace.recorder.calculate
    codes = [code for code, option in union.options.items() if wanted(option)]
    others = [code for code in union.options if code not in codes]
    if not codes or not others:
        return bool(codes)
    test: Condition
    if type(union.selector.hint) is bool:
        test = union.selector if codes[0] else calculate("not", union.selector)
    elif (len(others), others[0]) < (len(codes), codes[0]):
        # A test and its opposite are spelled alike, so that to know one is to know the other.
        test = calculate("not", is_option(trace, union, lambda option: not wanted(option)))
    else:
        test = reduce(partial(calculate, "or"), [calculate("eq", union.selector, n) for n in codes])
    return test


def narrowed(union: Union, wanted: Callable[[Any], bool]) -> Any:
    """The union on a path that holds a `wanted` option, or that option if there is only one."""
    options = {code: option for code, option in union.options.items() if wanted(option)}
    first = next(iter(options.values()))
    return first if all(x is first for x in options.values()) else Union(union.selector, options)


def split(trace: Trace, value: Any, use: Callable[[Any], T]) -> T:
    """`use(value)`, on each of its options if it is a union."""
    if type(value) is not Union:
        return use(value)
    first = next(iter(value.options.values()))
    if all(option is first for option in value.options.values()):
        return split(trace, first, use)
    return branch(
        trace,
        is_option(trace, value, lambda option: option is first),
        lambda: split(trace, first, use),
        lambda: split(trace, narrowed(value, lambda option: option is not first), use),
    )


def loop(trace: Trace, scope: Scope, run_round: Callable[[], Host]) -> None:
    """Call `run_round` once, and again for as long as it returns true.

    A round is captured on the state at the head. If it changes something that the head has no
    variable for, the head is joined with the state at the end, and the round is captured again.
    """
    recorder, carried = trace.recorder, Carried(scope)
    saw_small_size = recorder.saw_small_size
    for attempt in range(MAX_ROUNDS):
        recorder.saw_small_size = False
        end = _explore(trace, run_round, None)
        if type(end.value) is AlwaysRaises:
            raise end.value
        trace.doubts.adopt(end.spoiled)
        head, back = Side(trace, recorder.block), Side(trace, [], end.changes, start=end.start)
        again = end.value
        if type(again) is not Number:
            if again:
                raise Uncapturable("a loop never ends on one of its paths")
            recorder.inline(end.block)
            trace.journal.apply(end.changes)
            break
        end.value = None
        wants_more = recorder.saw_small_size and attempt < SMALL_ROUNDS
        if not wants_more and carry(head, back, carried):
            recorder.emit(Loop(end.block, again, back.block))
            trace.journal.apply(end.changes)
            break
        Join(head, end, None, carried).run()
    else:
        raise Uncapturable("what a loop carries from round to round has no fixed form")
    recorder.saw_small_size |= saw_small_size
