"""From the state at the end of a capture to a program, with its result and its effects."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from jitloom._capture.program.guards import Source
from jitloom._capture.program.numbers import is_same
from jitloom._capture.program.program import Program, Rebind, Write
from jitloom._capture.tracer.last_guards import (
    compares_arrays,
    guard_classes,
    guard_distinctness,
    guard_histories,
)
from jitloom._capture.tracer.outside import Outside
from jitloom._capture.tracer.proxies import Proxied
from jitloom._capture.tracer.recipes import Recipes
from jitloom._capture.tracer.sharing import Sharing
from jitloom._capture.tracer.trace import Trace
from jitloom._capture.tracer.values import LOST, MISSING
from jitloom._engine.ir.capture import Uncapturable
from jitloom._engine.tensor.tape import STOPPED


class CounterFoundError(Exception):
    """A number that was taken for a constant is written, so the capture is better made again."""


class _Change(NamedTuple):
    """Of an item or a slot of an object from outside."""

    owner: Source
    key: Any
    path: Hashable
    before: Any
    after: Any
    is_slot: bool = False


def finish(trace: Trace, result: Any) -> Program:
    outside, recipes = trace.outside, Recipes(trace)
    changes = [*_in_dicts(outside), *_in_lists(outside)]
    changes = [each for each in changes if not is_same(each.before, each.after)]
    _look_for_counters(outside, changes)
    writes = [_write(each, recipes) for each in changes]
    recipe = recipes.of(result)
    Sharing(recipes).complete()
    rebinds = [rebind for each in outside.proxies if (rebind := _rebind(trace, each))]
    trace.recorder.check_late_stops()
    guard_classes(trace)
    guard_histories(trace)
    guard_distinctness(trace, rebinds, writes)
    trace.recorder.drop_python()
    examples = {each.source: each.real for each in outside.proxies}
    return Program(
        guards=outside.guards,
        arrays=outside.arrays,
        numbers=outside.numbers,
        examples=examples if outside.policy.is_for_saving else {},
        seen_keys={each.source.path: each.seen_keys for each in outside.dicts},
        modes=_modes_read(outside),
        compares_arrays=compares_arrays(trace),
        has_backward_pass=bool(trace.recorder.passes),
        block=trace.recorder.block,
        result=recipe,
        effects=[*rebinds, *writes],
    )


def _modes_read(outside: Outside) -> set[bool]:
    kind, mode = outside.front_end.module, outside.front_end.mode
    asked = {id(view.real) for view in outside.dicts if mode in view.loaded}
    modules = [real for real, _ in outside.objects() if issubclass(type(real), kind)]
    return {bool(getattr(each, mode)) for each in modules if id(vars(each)) in asked}


def _in_dicts(outside: Outside) -> Iterator[_Change]:
    for view in list(outside.dicts):
        for key, value in view.writes.items():
            before = view.original(key) if value is MISSING else view.loaded.get(key, LOST)
            yield _Change(view.source, key, view.paths.get(key), before, value, view.is_slots)


def _in_lists(outside: Outside) -> Iterator[_Change]:
    for source, copy, original in outside.copies:
        if len(copy) != len(original) or (type(copy) is set and copy != original):
            raise Uncapturable(f"it adds to or removes from {source.description}")
        if type(copy) is list:
            for n, (before, after) in enumerate(zip(original, copy, strict=True)):
                yield _Change(source, n, (*source.path, n), before, after)


def _look_for_counters(outside: Outside, changes: list[_Change]) -> None:
    counters = {
        each.path
        for each in changes
        if type(each.before) in (int, float) and each.after.__class__ is type(each.before)
    }
    if outside.policy.finds_counters and not counters <= outside.experience.changing:
        outside.experience.changing |= counters
        raise CounterFoundError


def _write(change: _Change, recipes: Recipes) -> Write:
    value = None if change.after is MISSING else recipes.of(change.after)
    return Write(change.owner, recipes.of(change.key), value, change.is_slot)


def _rebind(trace: Trace, start: Proxied) -> Rebind | None:
    proxy, source = start.proxy, start.source
    if proxy._storage is not start.cell:
        raise Uncapturable(f"it gives {source.description} other storage")
    if start.record.hook is not None:
        raise Uncapturable(f"it gives {source.description} a hook")
    value, record = proxy._tracked()
    has_new_value, has_new_grad_fn = value is not start.value, record is not start.record
    is_now_stopped = start.record.stopped and not start.was_stopped
    if not (has_new_value or has_new_grad_fn or is_now_stopped):
        return None
    if trace.front_end.has_written_through(proxy):
        test = trace.front_end.has_no_parent(source.name)
        trace.outside.guards.require(test, f"{source.description} is a part of another array")
    edge = trace.recorder.edge(value, record if has_new_grad_fn else STOPPED)
    rebinder = trace.front_end.rebinder(proxy)
    return Rebind(source, edge, has_new_value, has_new_grad_fn, is_now_stopped, rebinder)
