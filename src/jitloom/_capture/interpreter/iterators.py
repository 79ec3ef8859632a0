"""Models of `range`, and of the built-in functions that take iterables and give iterators."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from jitloom._capture.interpreter import (
    attributes,
    calls,
    functions,
    iteration,
    natives,
    operators,
    prelude,
)
from jitloom._capture.program.numbers import BindingTime, Host, Number
from jitloom._capture.tracer.values import Counted

if TYPE_CHECKING:
    from jitloom._capture.tracer.trace import Trace


def _next(trace: Trace, iterator: Any, *default: Any) -> Any:
    return natives.attempt(next, iteration.iterate(trace, iterator), *default)


def _range(trace: Trace, *args: Any) -> Any:
    bounds = [operators.index(trace, each) for each in args]
    if all(type(each) is not Number for each in bounds):
        return natives.attempt(range, *bounds)
    start, stop, step = [0, *bounds, 1] if len(bounds) == 1 else [*bounds, 1][:3]
    count = natives.attempt(trace.recorder.calculate, "range_length", start, stop, step)
    return iteration.progression(trace, start, step, count)


def _open_ended(trace: Trace, iterables: Sequence[Any]) -> list[Counted]:
    """Them as `Counted`, if all can be and a loop over them might be captured as a loop."""
    found = [x for each in iterables if (x := iteration.counted(trace, each)) is not None]
    lengths = [each.length for each in found]
    is_open = any(type(n) is Number and n.binding_time is not BindingTime.GUARDED for n in lengths)
    if not is_open or len(found) < len(iterables):
        return []
    for each in iterables:
        iteration.use_up(trace, each)
    return found


def _enumerate(trace: Trace, iterable: Any, start: Any = 0) -> Any:
    if not (found := _open_ended(trace, [iterable])):
        return trace.born(enumerate(iteration.iterate(trace, iterable), trace.recorder.pin(start)))

    def item(position: Host) -> tuple[Host, Any]:
        return trace.recorder.calculate("add", position, start), found[0].item(position)

    return Counted(found[0].length, item, is_iterator=True)


def _zip(trace: Trace, *iterables: Any, strict: bool = False) -> Any:
    if not (found := _open_ended(trace, iterables)):
        return trace.born(zip(*[iteration.iterate(trace, x) for x in iterables], strict=strict))
    recorder, lengths = trace.recorder, [each.length for each in found]
    if strict:
        for length in lengths[1:]:
            recorder.assume_as_hinted(recorder.calculate("eq", length, lengths[0]))
    length = recorder.calculate("min", lengths[0], *lengths)
    return Counted(length, lambda n: tuple([each.item(n) for each in found]), is_iterator=True)


def _reversed(trace: Trace, sequence: Any) -> Any:
    if found := _open_ended(trace, [sequence]):
        (items,), calculate = found, trace.recorder.calculate
        last = calculate("sub", items.length, 1)
        return Counted(items.length, lambda n: items.item(calculate("sub", last, n)), True)
    if (bound := attributes.special(trace, sequence, "__reversed__")) is not None:
        return calls.call(trace, bound)
    if attributes.special(trace, sequence, "__getitem__") is not None:
        return functions.call_own(trace, prelude.backward, sequence)
    return trace.born(iter(iteration.items_of(trace, sequence)[::-1]))


def _accumulate(trace: Trace, items: Any, func: Any = operator.add, *, initial: Any = None) -> Any:
    step = partial(calls.call, trace, func)
    return trace.born(itertools.accumulate(iteration.iterate(trace, items), step, initial=initial))


def _chained(trace: Trace, iterables: Any) -> Any:
    inner = map(partial(iteration.iterate, trace), iteration.iterate(trace, iterables))
    return trace.born(itertools.chain.from_iterable(inner))


def _passing_on(function: Any, count: int | None, trace: Trace, *args: Any, **keywords: Any) -> Any:
    """For a function that only passes on the items of its first `count` arguments, or of all."""
    iterators = [iteration.iterate(trace, each) for each in args[:count]]
    others = args[len(iterators) :]
    others, keywords = natives.concrete(trace, (others, keywords), keeps_opaque=True)
    return trace.born(natives.attempt(function, *iterators, *others, **keywords))


_OF_MANY = itertools.chain, itertools.product, itertools.zip_longest
_OF_ONE = (
    itertools.combinations,
    itertools.cycle,
    itertools.islice,
    itertools.pairwise,
    itertools.permutations,
)

MODELS: dict[Any, Callable[..., Any]] = {
    enumerate: _enumerate,
    next: _next,
    range: _range,
    reversed: _reversed,
    zip: _zip,
    itertools.accumulate: _accumulate,
    itertools.chain.from_iterable: _chained,
    itertools.count: partial(_passing_on, itertools.count, 0),
    **{each: partial(_passing_on, each, 1) for each in _OF_ONE},
    **{each: partial(_passing_on, each, None) for each in _OF_MANY},
}
