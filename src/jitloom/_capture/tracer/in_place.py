"""A change in place must reach every handle that, on the path taken, is the same array."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from jitloom._capture.tracer.aliases import Terms
from jitloom._capture.tracer.control_flow import branch
from jitloom._capture.tracer.trace import Trace
from jitloom._engine.ir.capture import Uncapturable
from jitloom._engine.runtime.value import Value
from jitloom._engine.tensor.base import TensorBase
from jitloom._engine.tensor.tape import STOPPED, GradNode


@contextmanager
def changing(trace: Trace, handles: Iterable[TensorBase]) -> Iterator[None]:
    """Around code that may change these handles, and so those that share their elements."""
    families = [trace.touch_handle(handle) for handle in handles]
    watched = [
        {id(each): (each, each._stored) for each in family}.values()
        for family in families
        if any(trace.aliases.has_links(each) or id(each) in trace.aliases.frozen for each in family)
    ]
    is_partly_stopped = trace.recorder.is_partly_stopped
    undecided = [x for family in families for x in family if is_partly_stopped(x._grad_fn)]
    yield
    # Where gradients come unasked, a stopped array stays so whatever it is assigned.
    for each in undecided if trace.front_end.tracks_by_default else ():
        if not trace.recorder.may_be_stopped(each._grad_fn):
            raise Uncapturable("it assigns to an array that is stopped on some paths only")
    changed: dict[int, TensorBase] = {}
    for family in watched:
        written = {id(each) for each, before in family if each._stored is not before}
        for each, _ in family:  # a view's own value is not renewed until it is read
            if id(each) in written or (written and trace.front_end.is_view(each)):
                changed[id(each)] = each
    for handle in changed.values():
        _pass_on(trace, handle)


def check_written_through(trace: Trace, handle: TensorBase) -> None:
    """A write to a row reaches its parent, but not a write to what stands for the row."""
    front_end, journal = trace.front_end, trace.journal
    for other, _ in trace.aliases.others(handle) if front_end.has_written_through(handle) else ():
        if [*front_end.related(other)]:
            raise Uncapturable("it writes to an array that may or may not be a row of another")
        journal.touch(other)
        front_end.count_writes(other, [journal.state_of(x).writes for x in (other, handle)])


def _pass_on(trace: Trace, handle: TensorBase) -> None:
    if id(handle) in trace.aliases.frozen:
        raise Uncapturable("it changes an array that is in a list whose length depends on data")
    if id(handle) in trace.aliases.up_to_date:
        return
    check_written_through(trace, handle)
    others = trace.aliases.others(handle)
    waiting = [
        (other, terms) for other, terms in others if id(other) not in trace.aliases.up_to_date
    ]
    before = trace.aliases.up_to_date
    trace.aliases.up_to_date = before | {id(handle), *[id(other) for other, _ in others]}
    try:
        for other, terms in waiting:
            _tell(trace, other, terms, handle)
    finally:
        trace.aliases.up_to_date = before


def _tell(trace: Trace, other: TensorBase, terms: Terms, changed: TensorBase) -> None:
    recorder = trace.recorder
    if terms is None:
        _give(trace, other, recorder.unknown(other._stored.type), STOPPED)
        return
    are_one: Any = True
    for number, outcome in terms:
        term = number if outcome else recorder.calculate("not", number)
        are_one = recorder.calculate("both", are_one, term)
    branch(trace, are_one, partial(_copy, trace, other, changed), lambda: None)


def _copy(trace: Trace, target: TensorBase, source: TensorBase) -> None:
    _give(trace, target, *source._tracked())


def _give(trace: Trace, handle: TensorBase, value: Value, record: GradNode) -> None:
    with changing(trace, [handle]):
        if trace.front_end.is_view(handle):
            handle._rebind(value, record)
        else:
            trace.front_end.overwrite(handle, value, record)
