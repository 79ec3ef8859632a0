"""From the state at the end of a capture to a program, with its result and its effects.

The guards that are known to be needed only once the function has ended.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from operator import attrgetter
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from numpy.lib.array_utils import byte_bounds

from jitloom._capture.program.guards import Guards, Source, listed
from jitloom._capture.program.numbers import is_same
from jitloom._capture.program.program import Program, Rebind, Write
from jitloom._capture.tracer.environment import Outside, Proxied
from jitloom._capture.tracer.reconstruct import Recipes, Sharing
from jitloom._capture.tracer.trace import Trace
from jitloom._capture.tracer.values import LOST, MISSING
from jitloom._engine.ir.capture import Uncapturable
from jitloom._engine.purity import is_jitloom_module
from jitloom._engine.tensor.base import TensorBase
from jitloom._engine.tensor.storage import Storage
from jitloom._engine.tensor.tape import STOPPED, GradNode, ancestry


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


def guard_classes(trace: Trace) -> None:
    """Of jitloom's own, only those count that the program has an instance of, without mixins."""
    guards, front_end = trace.outside.guards, trace.front_end
    kinds = {front_end.handle, *[type(real) for real, _ in trace.outside.objects()]}
    mixins = {*front_end.module.__mro__[1:], *front_end.handle.__mro__[1:]}
    held = {base for kind in kinds for base in kind.__mro__} - mixins
    for kind, names in trace.absent_names.items():
        if is_jitloom_module(kind.__module__) and kind not in held:
            continue
        own = trace.class_dict(kind)
        test = " and ".join(f"{guards.constant(name)} not in {own}" for name in sorted(names))
        guards.require(test, f"the class {kind.__name__} has gained an attribute")


def guard_histories(trace: Trace) -> None:
    """A backward pass inside the function ends at its inputs, and so must have no more to do."""
    guards, inputs = trace.outside.guards, trace.outside.arrays
    names = {edge.grad_fn: edge.array.grad_fn_name for edge in inputs.values()}
    for behind, wanted in trace.recorder.passes:
        named = "".join(f"{names[each]}, " for each in wanted or () if each in names)
        targets = "None" if wanted is None else f"({named})"
        for source, (array, record) in inputs.items():
            if record in behind and record is not STOPPED:
                name = array.grad_fn_name
                is_leaf = f"{name}.step is None and {name}.hook is None and not {name}.parents"
                guards.require(
                    f"{is_leaf} or {guards.constant(_ends_a_pass)}({name}, {targets})",
                    f"a gradient would go on through the history or a hook of {source.description}",
                )


def _ends_a_pass(record: GradNode, targets: tuple[GradNode, ...] | None) -> bool:
    """Whether a backward pass that reaches `record` has nothing to do behind it."""
    if record.hook is not None:
        return False
    if targets is None:
        return record.step is None and record.inputs is not None
    oldest = min([target.serial for target in targets], default=record.serial)
    return set(targets).isdisjoint(ancestry(record.parents, oldest))


def compares_arrays(trace: Trace) -> bool:
    return bool(trace.recorder.passes) or any(
        issubclass(x, TensorBase) for x in trace.outside.compared
    )


def guard_distinctness(trace: Trace, rebinds: list[Rebind], writes: list[Write]) -> None:
    """Objects that were two in the capture must not be one in a replay, where that could show."""
    outside, guards = trace.outside, trace.outside.guards
    arrays = [each.source for each in outside.proxies]
    if compares_arrays(trace):
        _require_distinct(guards, "arrays", [f"id({each.name})" for each in arrays])
    changed, storage = {each.tensor for each in rebinds}, trace.front_end.storage
    if changed:
        written = listed(storage(each.name) for each in arrays if each in changed)
        read = listed(storage(each.name) for each in arrays if each not in changed)
        _require_own_memory(guards, written, read, listed(x.name for x in outside.uploads))

    kinds = {
        source: type(real)
        for real, source in outside.objects()
        if not isinstance(real, TensorBase | FunctionType | ModuleType | MethodType)
    }
    assigned = {kinds[write.owner] for write in writes if write.owner in kinds}
    chosen = [each for each, kind in kinds.items() if kind in outside.compared | assigned]
    found = [f"id({source.name})" for source in chosen if not source.is_root]
    fixed = [str(source.path[0]) for source in chosen if source.is_root]
    _require_distinct(guards, "objects", found, fixed)


def _require_own_memory(guards: Guards, written: str, read: str, uploads: str) -> None:
    """The arguments are lists in code: of cells, of cells, and of NumPy's arrays."""
    reason = "two of the arrays that it uses share their elements"
    guards.run(f"written = [{written}]", reason)
    guards.require(f"len(set(written).difference([{read}])) == len(written)", reason)
    backing = guards.constant(attrgetter("backing"))
    is_apart = f"{guards.constant(_is_writable_alone)}(written, [{read}], [{uploads}])"
    guards.require(f"not any(map({backing}, written)) or {is_apart}", reason)


def _is_writable_alone(written: list[Storage], read: list[Storage], uploads: list[Any]) -> bool:
    """Different cells share bytes only if they borrow them."""
    targets = [x.array for x in written if x.array is not None and x.backing.writes_through]
    others = [*uploads, *[x.array for x in read if x.array is not None]]
    spans = [(*byte_bounds(each), True) for each in targets if each.size]
    spans += [(*byte_bounds(each), False) for each in others if each.size]
    end_of_any = end_of_written = 0
    for start, end, is_written in sorted(spans):
        if start < (end_of_any if is_written else end_of_written):
            return False
        end_of_any = max(end_of_any, end)
        end_of_written = end if is_written else end_of_written
    return all(each.flags.writeable for each in targets)


def _require_distinct(
    guards: Guards, what: str, items: list[str], others: Sequence[str] = ()
) -> None:
    """No two of `items` may be one, nor one of them and one of the `others`."""
    if items and len(items) + len(others) > 1:
        distinct = "{" + ", ".join(items) + "}"
        apart = f"{distinct}.difference([{', '.join(others)}])" if others else distinct
        guards.require(
            f"len({apart}) == {len(items)}", f"two of the {what} that it uses share their elements"
        )
