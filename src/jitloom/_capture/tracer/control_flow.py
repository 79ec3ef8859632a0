"""Data-dependent branches and loops: trace each arm or iteration, and merge the states.

An in-place write to a phi is a branch too: it reaches whichever tensor the phi is.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any, TypeVar, cast

from jitloom._capture.program.instructions import Assume, If, Loop
from jitloom._capture.program.numbers import BindingTime, Condition, Host, Number
from jitloom._capture.tracer.aliases import PathCondition
from jitloom._capture.tracer.branch_state import Arm
from jitloom._capture.tracer.phis import LoopCarried, Merge, close_back_edge
from jitloom._capture.tracer.trace import Trace
from jitloom._capture.tracer.values import AlwaysRaises, Raised, Scope, Union
from jitloom._engine.ir.capture import GraphBreak
from jitloom._engine.runtime.value import Value, next_serial
from jitloom._engine.tensor.base import TensorBase
from jitloom._engine.tensor.tape import STOPPED, GradNode

T = TypeVar("T")

MAX_DEPTH = 40
MAX_WIDENINGS = 8
SMALL_SIZE_WIDENINGS = 3
"""How often a loop is traced again in the hope that its size hints grow past 1."""


def _trace_arm(trace: Trace, path: Callable[[], Any], fact: tuple[Number, bool] | None) -> Arm:
    """Trace `path`, then roll it back. If it raises, the arm's value is an `AlwaysRaises`."""
    recorder, arm = trace.recorder, Arm(trace, [])
    if len(recorder.open_branches) >= MAX_DEPTH:
        raise GraphBreak("its recursion depends on data")
    recorder.open_branches.append(next_serial())
    try:
        with (
            trace.effects.transaction(is_arm=True) as transaction,
            recorder.emitting_to(arm.block),
            trace.poison.in_arm() as arm.poisoned,
        ):
            arm.start = transaction.start
            if fact is not None:
                recorder.learn(*fact)
            try:
                arm.value = path()
            except (Raised, AlwaysRaises) as raised:
                arm.value = AlwaysRaises(raised.error)
            arm.changes = trace.effects.changes(transaction)
    finally:
        recorder.open_branches.pop()
    return arm


def branch(trace: Trace, test: Host, then: Callable[[], T], otherwise: Callable[[], T]) -> T:
    """`then() if test else otherwise()`. A symbolic test traces both arms and merges them."""
    condition = trace.recorder.decide(test)
    if type(condition) is not Number:
        return then() if condition else otherwise()
    first = _trace_arm(trace, then, (condition, True))
    second = _trace_arm(trace, otherwise, (condition, False))
    for arm, other in ((first, second), (second, first)):
        if type(other.value) is AlwaysRaises:
            if type(arm.value) is AlwaysRaises:
                raise arm.value
            _continue_in_arm(arm, other.value.error, condition, arm is first)
            return cast(T, arm.value)
    trace.recorder.emit(If(condition, first.block, second.block))
    value: T = Merge(first, second, condition).run()
    trace.poison.merge(first.poisoned | second.poisoned)
    return value


def _continue_in_arm(arm: Arm, error: BaseException | None, test: Number, outcome: bool) -> None:
    """The other arm raises `error`, so assume this one. A replay aborts where that fails."""
    recorder = arm.trace.recorder
    if recorder.handlers and recorder.is_for_saving and test.binding_time is BindingTime.VARYING:
        raise GraphBreak("it catches an error that depends on data")
    reason = f"it raises {type(error).__name__} behind the condition at {recorder.where()}"
    recorder.assume(Assume(test, outcome, reason, error if recorder.is_for_saving else None))
    recorder.inline(arm.block)
    arm.trace.effects.apply(arm.changes)
    arm.trace.poison.merge(arm.poisoned)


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


def loop(trace: Trace, scope: Scope, run_iteration: Callable[[], Host]) -> None:
    """Capture a do-while loop, whose `run_iteration` returns whether to go on.

    The iteration is traced on the state at the header. If it changes something that has no phi
    there, the header is widened by merging it with the final state, and the iteration is traced
    again, until a fixed point.
    """
    recorder, carried = trace.recorder, LoopCarried(scope)
    saw_small_size = recorder.saw_small_size
    for attempt in range(MAX_WIDENINGS):
        recorder.saw_small_size = False
        end = _trace_arm(trace, run_iteration, None)
        if type(end.value) is AlwaysRaises:
            raise end.value
        trace.poison.merge(end.poisoned)
        head, back = Arm(trace, recorder.block), Arm(trace, [], end.changes, start=end.start)
        again = end.value
        if type(again) is not Number:
            if again:
                raise GraphBreak("a loop never ends on one of its paths")
            recorder.inline(end.block)
            trace.effects.apply(end.changes)
            break
        end.value = None
        wants_more = recorder.saw_small_size and attempt < SMALL_SIZE_WIDENINGS
        if not wants_more and close_back_edge(head, back, carried):
            recorder.emit(Loop(end.block, again, back.block))
            trace.effects.apply(end.changes)
            break
        Merge(head, end, None, carried).run()
    else:
        raise GraphBreak("its loop-carried state reaches no fixed point")
    recorder.saw_small_size |= saw_small_size


@contextmanager
def mutating(trace: Trace, tensors: Iterable[TensorBase]) -> Iterator[None]:
    """Enclose code that may mutate these tensors, and so their aliases."""
    alias_sets = [trace.will_mutate_tensor(tensor) for tensor in tensors]
    watched = [
        {id(each): (each, each._stored) for each in alias_set}.values()
        for alias_set in alias_sets
        if any(map(trace.aliases.is_watched, alias_set))
    ]
    is_partly_stopped = trace.recorder.is_partly_stopped
    undecided = [x for alias_set in alias_sets for x in alias_set if is_partly_stopped(x._grad_fn)]
    yield
    # Where gradients are the default, a stopped tensor stays so whatever it is assigned.
    for each in undecided if trace.front_end.tracks_by_default else ():
        if not trace.recorder.may_be_stopped(each._grad_fn):
            raise GraphBreak("it assigns to a tensor that is stopped on some paths only")
    changed: dict[int, TensorBase] = {}
    for alias_set in watched:
        written = {id(each) for each, before in alias_set if each._stored is not before}
        for each, _ in alias_set:  # a view's own value is not renewed until it is read
            if id(each) in written or (written and trace.front_end.is_view(each)):
                changed[id(each)] = each
    for tensor in changed.values():
        _propagate(trace, tensor)


def check_written_through(trace: Trace, tensor: TensorBase) -> None:
    """A write to a row reaches its base, but a write to a phi of that row cannot."""
    front_end, effects = trace.front_end, trace.effects
    for other, _ in trace.aliases.others(tensor) if front_end.has_written_through(tensor) else ():
        if [*front_end.aliases_of(other)]:
            raise GraphBreak("it writes to a tensor that may or may not be a row of another")
        effects.will_mutate(other)
        front_end.count_writes(other, [effects.state_of(x) for x in (other, tensor)])


def _propagate(trace: Trace, tensor: TensorBase) -> None:
    if id(tensor) in trace.aliases.frozen:
        raise GraphBreak("it changes a tensor that is in a list whose length depends on data")
    if id(tensor) in trace.aliases.up_to_date:
        return
    check_written_through(trace, tensor)
    others = trace.aliases.others(tensor)
    before = trace.aliases.up_to_date
    waiting = [(other, condition) for other, condition in others if id(other) not in before]
    trace.aliases.up_to_date = before | {id(tensor), *[id(other) for other, _ in others]}
    try:
        for other, condition in waiting:
            _update_alias(trace, other, condition, tensor)
    finally:
        trace.aliases.up_to_date = before


def _update_alias(
    trace: Trace, other: TensorBase, condition: PathCondition, changed: TensorBase
) -> None:
    recorder = trace.recorder
    if condition is None:
        problem = "it changes in place a tensor that, in a loop, may or may not be another"
        poison, _ = recorder.placeholder(other._stored.type, problem)
        _assign(trace, other, poison, STOPPED)
        return
    are_identical: Any = True
    for number, outcome in condition:
        term = number if outcome else recorder.calculate("not", number)
        are_identical = recorder.calculate("both", are_identical, term)
    branch(trace, are_identical, lambda: _assign(trace, other, *changed._tracked()), lambda: None)


def _assign(trace: Trace, tensor: TensorBase, value: Value, grad_fn: GradNode) -> None:
    with mutating(trace, [tensor]):
        if trace.front_end.is_view(tensor):
            tensor._rebind(value, grad_fn)
        else:
            trace.front_end.overwrite(tensor, value, grad_fn)
