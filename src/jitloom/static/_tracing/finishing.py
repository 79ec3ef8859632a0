"""From the state at the end of a capture to a program: its result, effects and last guards."""

from __future__ import annotations

from collections import OrderedDict
from types import FunctionType, MethodType, ModuleType
from typing import Any

from jitloom._engine.handles.handle import Handle
from jitloom._engine.handles.records import STOPPED, Record, ancestry
from jitloom._engine.ir.capture import Uncapturable
from jitloom.static._program.numbers import Number, is_same
from jitloom.static._program.program import Program
from jitloom.static._program.results import (
    Choice,
    Constant,
    NewHandle,
    NewObject,
    Rebind,
    Recipe,
    Rows,
    Write,
)
from jitloom.static._tracing.forms import is_record
from jitloom.static._tracing.journal import slots_of
from jitloom.static._tracing.outside import Proxied
from jitloom.static._tracing.trace import Trace
from jitloom.static._tracing.values import (
    LOST,
    MISSING,
    Union,
    is_constant,
    stacked_in,
)

_CONTAINERS = tuple, list, OrderedDict, dict, set, frozenset


class CounterFoundError(Exception):
    """A number that was taken for a constant is written, so the capture is better made again."""


def finish(trace: Trace, result: Any) -> Program:
    outside, recipes = trace.outside, _Recipes(trace)
    effects: list[Write | Rebind] = [*_writes(trace, recipes)]
    recipe = recipes.of(result)
    rebinds = [each for proxied in outside.proxies.values() if (each := _rebind(trace, proxied))]
    trace.recorder.check_late_stops()
    _guard_histories(trace)
    _guard_distinctness(trace, effects, bool(rebinds))
    proxies = outside.proxies.values() if outside.policy.is_for_saving else ()
    inputs = outside.arrays, outside.numbers, {each.source: each.real for each in proxies}
    return Program(outside.guards, *inputs, trace.recorder.block, recipe, rebinds + effects)


class _Recipes:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self._made: dict[int, tuple[Any, Recipe]] = {}

    def of(self, value: Any) -> Recipe:
        trace = self.trace
        if value is LOST:
            raise Uncapturable(f"it gives out {LOST.value}")
        if type(value) is Number:
            return value
        if (source := trace.outside.source_of(value)) is not None:
            return source
        if is_constant(value, trace.front_end.constants):
            return Constant(value)
        if id(value) not in self._made:
            self._made[id(value)] = value, None
            self._made[id(value)] = value, self._new(trace.check(value))
        if self._made[id(value)][1] is None:
            raise Uncapturable("it gives out an object that contains itself")
        return self._made[id(value)][1]

    def _new(self, value: Any) -> Recipe:
        kind, front_end = type(value), self.trace.front_end
        if kind is Union:
            return Choice(value.selector, {n: self.of(x) for n, x in value.options.items()})
        if (stacked := stacked_in(value)) is not None:
            return Rows(self.of(stacked.handle), stacked.are_numbers)
        own = self.trace.check(getattr(value, "__dict__", {}))
        if issubclass(kind, Handle):
            try:
                edge = self.trace.recorder.edge(*value._tracked())
            except NotImplementedError as error:
                raise Uncapturable(
                    "it gives out an array of a kind that is not supported"
                ) from error
            kept = {k: self.of(v) for k, v in own.items() if k not in front_end.structure}
            return NewHandle(kind, edge, kept)
        base = next((each for each in _CONTAINERS if issubclass(kind, each)), None)
        is_plain = base is not None and not hasattr(value, "default_factory")
        if not (is_plain or is_record(kind) or kind.__name__ == "SimpleNamespace"):
            raise Uncapturable(f"it gives out a new {kind.__name__}")
        if base in (dict, OrderedDict):
            items = [self.of(each) for pair in base.items(value) for each in pair]
        else:
            items = base and [self.of(each) for each in base.__iter__(value)]  # type: ignore[assignment]
        attributes = own if base else {**own, **slots_of(value)}
        return NewObject(kind, items, {k: self.of(v) for k, v in attributes.items()})


def _writes(trace: Trace, recipes: _Recipes) -> list[Write]:
    outside, found, counters = trace.outside, [], set()
    for view in list(outside.dicts):
        for key, value in view.writes.items():
            before = view.original(key) if value is MISSING else view.loaded.get(key, LOST)
            if is_same(before, value):
                continue
            if type(before) in (int, float) and value.__class__ is type(before):
                counters.add(view.paths[key])
            recipe = None if value is MISSING else recipes.of(value)
            found.append(Write(view.source, recipes.of(key), recipe, view.is_slots))
    for copy, original in outside.copies:
        source = outside.source_of(copy)
        assert source is not None
        if len(copy) != len(original) or (type(copy) is set and copy != original):
            raise Uncapturable(f"it adds to or removes from {source.description}")
        for n, (value, before) in enumerate(zip(copy, original, strict=True)):
            if type(copy) is list and not is_same(value, before):
                if type(before) in (int, float) and value.__class__ is type(before):
                    counters.add((*source.path, n))
                found.append(Write(source, Constant(n), recipes.of(value)))
    if outside.policy.finds_counters and not counters <= outside.experience.changing:
        outside.experience.changing |= counters
        raise CounterFoundError
    return found


def _rebind(trace: Trace, proxied: Proxied) -> Rebind | None:
    proxy, _, source, cell, value, record, was_stopped = proxied
    if proxy._cell is not cell:
        raise Uncapturable(f"it gives {source.description} other storage")
    if record.hook is not None:
        raise Uncapturable(f"it gives {source.description} a hook")
    new_value, new_record = proxy._tracked()
    has_new_value, has_new_record = new_value is not value, new_record is not record
    is_now_stopped = record.stopped and not was_stopped
    if not (has_new_value or has_new_record or is_now_stopped):
        return None
    if (test := trace.front_end.can_write(proxy, source.name)) is not None:
        trace.outside.guards.require(test, f"{source.description} is a part of another array")
    edge = trace.recorder.edge(new_value, new_record if has_new_record else STOPPED)
    return Rebind(source, edge, has_new_value, has_new_record, is_now_stopped)


def is_apart(record: Record, targets: tuple[Record, ...] | None) -> bool:
    """Whether a backward pass that reaches `record` has nothing to do behind it."""
    if record.hook is not None or targets is None:
        return record.hook is None and record.step is None and record.inputs is not None
    oldest = min([target.serial for target in targets], default=record.serial)
    return set(targets).isdisjoint(ancestry(record.parents, oldest))


def _guard_histories(trace: Trace) -> None:
    """A backward pass inside the function ends at its inputs, and so must have no more to do."""
    outside, guards = trace.outside, trace.outside.guards
    inputs = {edge.record: (s, f"r{edge.array.index}") for s, edge in outside.arrays.items()}
    for behind, wanted in trace.recorder.passes:
        named = "".join(f"{inputs[each][1]}, " for each in wanted or () if each in inputs)
        targets = "None" if wanted is None else f"({named})"
        for source, r in [found for record, found in inputs.items() if record in behind]:
            is_leaf = f"{r}.step is None and {r}.hook is None and not {r}.parents"
            guards.require(
                f"{is_leaf} or {guards.constant(is_apart)}({r}, {targets})",
                f"a gradient would go on through the history or a hook of {source.description}",
            )


def _guard_distinctness(trace: Trace, writes: list[Any], has_rebinds: bool) -> None:
    """Objects that were two in the capture must not be one in a replay, where that could show."""
    outside = trace.outside
    names = [each.source.name for each in outside.proxies.values()]
    if has_rebinds:
        _require_distinct(trace, [trace.front_end.storage(name) for name in names], "arrays")
    elif outside.compares_identities or trace.recorder.passes:
        _require_distinct(trace, [f"id({name})" for name in names], "arrays")
    if writes or outside.compares_identities:
        written = {id(write.owner) for write in writes}
        objects = [
            (type(real), source)
            for real, source in outside.mutables()
            if not isinstance(real, Handle | FunctionType | ModuleType | MethodType)
        ]
        kinds = {kind for kind, source in objects if id(source) in written}
        chosen = [s for kind, s in objects if outside.compares_identities or kind in kinds]
        _require_distinct(trace, [f"id({source.name})" for source in chosen], "objects")


def _require_distinct(trace: Trace, items: list[str], what: str) -> None:
    if len(items) > 1:
        trace.outside.guards.require(
            f"len({{{', '.join(items)}}}) == {len(items)}",
            f"two of the {what} that it uses share their elements",
        )
