"""Going through the items of a value."""

from __future__ import annotations

import itertools
import re
import sys
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from jitloom._capture.interpreter import attributes, calls, containers, functions, natives, prelude
from jitloom._capture.program.numbers import BindingTime, Host, Number
from jitloom._capture.tracer.control import split
from jitloom._capture.tracer.values import Counted, Raised, Union, stacked_in
from jitloom._engine.ir.capture import Uncapturable
from jitloom._engine.tensor.base import TensorBase

if TYPE_CHECKING:
    from jitloom._capture.tracer.trace import Trace

OF_UNKNOWN_LENGTH = "it needs every item of a sequence whose length depends on data"
LEFT_MIDWAY = "an iterator whose position depends on data"


def counted(trace: Trace, value: Any) -> Counted | None:
    """`value` as a length and a way to each item, if any position will do for that."""
    trace.doubts.check(value)
    if type(value) is Counted:
        return value
    if type(value) is range:
        return progression(trace, value.start, value.step, len(value))
    if type(value) is itertools.count and trace.outside.source_of(value) is None:
        # It shows its state in no other way.
        if state := re.fullmatch(r"count\((-?\d+)(?:, (-?\d+))?\)", repr(value)):
            return progression(trace, int(state[1]), int(state[2] or 1), sys.maxsize)
    elif isinstance(value, TensorBase) or stacked_in(value) is not None:
        return Counted(containers.length(trace, value), partial(containers.get_item, trace, value))
    return None


def use_up(trace: Trace, value: Any) -> None:
    """After its items were taken by position, which leaves an iterator where it was."""
    if type(value) is itertools.count or (type(value) is Counted and value.is_iterator):
        trace.doubts.spoil(value, LEFT_MIDWAY)


def progression(trace: Trace, start: Host, step: Host, count: Host) -> Counted:
    calculate = trace.recorder.calculate
    return Counted(count, lambda n: calculate("add", calculate("mul", n, step), start))


def as_range(trace: Trace, progression: Counted) -> range:
    pin = trace.recorder.pin
    start, second, stop = [pin(progression.item(n)) for n in (0, 1, progression.length)]
    return range(start, stop, second - start)


def items_of(trace: Trace, value: Any) -> list[Any]:
    if type(value) is tuple:
        return list(value)
    return natives.attempt(list, iterate(trace, value))


def iterate(trace: Trace, value: Any) -> Iterator[Any]:
    """`iter(value)`. If that is `value` itself, the trace is told each time that it moves on."""
    iterator = iterator_of(trace, value)
    if iterator is not value:
        return iterator
    return trace.journal.born(map(partial(_noted, trace, value), iterator))


def _noted(trace: Trace, iterator: Iterator[Any], item: Any) -> Any:
    trace.advanced.append(trace.doubts.check(iterator))
    return item


def iterator_of(trace: Trace, value: Any) -> Iterator[Any]:
    if type(value) is Union:
        value = split(trace, value, lambda option: tuple(iterate(trace, option)))
        if type(value) is Union:
            raise Uncapturable(OF_UNKNOWN_LENGTH)
    if type(value) is Counted:
        return _by_position(trace, value)
    if isinstance(value, TensorBase) and type(containers.length(trace, value)) is Number:
        return _by_position(trace, value)
    if (bound := attributes.special(trace, value, "__iter__")) is not None:
        value = calls.call(trace, bound)
    if (following := attributes.special(trace, value, "__next__")) is not None:
        return _stepping(trace, following)
    if attributes.special(trace, value, "__getitem__") and not hasattr(value, "__iter__"):
        value = functions.call_own(trace, prelude.by_position, value)
    iterator: Iterator[Any] = natives.attempt(iter, containers.settled(trace, value))
    if iterator is value:
        trace.check_resumable(value)
    else:
        trace.journal.born(iterator)
    return iterator


def _by_position(trace: Trace, value: Counted | TensorBase) -> Iterator[Any]:
    sequence = counted(trace, value)
    assert sequence is not None
    if type(sequence.length) is Number and sequence.length.binding_time is BindingTime.VARYING:
        raise Uncapturable(OF_UNKNOWN_LENGTH)
    use_up(trace, value)
    return trace.journal.born(map(sequence.item, range(trace.recorder.pin(sequence.length))))


def _stepping(trace: Trace, following: Any) -> Iterator[Any]:
    while True:
        try:
            yield calls.call(trace, following)
        except Raised as raised:
            if isinstance(raised.error, StopIteration):
                return
            raise
