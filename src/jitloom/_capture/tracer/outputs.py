"""Turn a finished trace into a program: its result, its side effects and its last guards.

A replay reconstructs the objects that the function returns or stores from recipes. The rebuilt
tensors alias each other, and the arguments, as the function's own do.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from operator import attrgetter
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from numpy.lib.array_utils import byte_bounds

from jitloom._capture.program.guards import Guards, Source, listed
from jitloom._capture.program.numbers import Number, is_same
from jitloom._capture.program.program import (
    Choice,
    Constant,
    NewList,
    NewObject,
    NewTensor,
    Program,
    Rebind,
    Recipe,
    Write,
)
from jitloom._capture.tracer.aliases import UNKNOWN
from jitloom._capture.tracer.branch_state import is_plain_object
from jitloom._capture.tracer.environment import Environment, TensorProxy
from jitloom._capture.tracer.side_effects import CONTAINERS, builtin_base, slots_of
from jitloom._capture.tracer.trace import Trace
from jitloom._capture.tracer.values import MISSING, NOT_CARRIED, Union, stacked_in
from jitloom._engine.ir.capture import GraphBreak
from jitloom._engine.purity import is_jitloom_module
from jitloom._engine.tensor.aliasing import dict_attribute, instance_dict
from jitloom._engine.tensor.base import TensorBase
from jitloom._engine.tensor.storage import Borrowed, Storage
from jitloom._engine.tensor.tape import STOPPED, GradNode, ancestry


class CounterFoundError(Exception):
    """Restarts a capture that took for a constant a number that it updates, or uses as a key."""


_ALL = slice(None)
_SHARED = "two of the {} that it uses share their elements"


class _Change(NamedTuple):
    """A write to an item or a slot of an external object."""

    owner: Source
    key: Any
    path: Hashable
    before: Any
    after: Any
    is_slot: bool = False


def finish(trace: Trace, result: Any) -> Program:
    env, outputs = trace.env, Reconstructor(trace)
    if env.has_new_keys:
        raise CounterFoundError
    if trace.cleanups:
        raise GraphBreak("it abandons a generator inside `with` or `try`")
    changes = [*_in_dicts(env), *_in_lists(env)]
    changes = [each for each in changes if not is_same(each.before, each.after)]
    _look_for_counters(env, changes)
    writes = [_write(each, outputs) for each in changes]
    recipe = outputs.of(result)
    OutputAliasing(outputs).complete()
    rebinds = [rebind for each in env.proxies if (rebind := _rebind(trace, each))]
    trace.recorder.check_late_stops()
    guard_classes(trace)
    guard_grad_fns(trace)
    guard_distinctness(trace, rebinds, writes)
    trace.recorder.drop_python()
    examples = {each.source: each.real for each in env.proxies}
    return Program(
        guards=env.guards,
        arrays=env.arrays,
        numbers=env.numbers,
        examples=examples if env.policy.is_for_saving else {},
        seen_keys={each.source.path: each.seen_keys for each in env.dicts},
        modes=_modes_read(env),
        compares_arrays=compares_arrays(trace),
        has_backward_pass=bool(trace.recorder.passes),
        block=trace.recorder.block,
        result=recipe,
        effects=[*rebinds, *writes],
    )


def _modes_read(env: Environment) -> set[bool]:
    kind, mode = env.front_end.module, env.front_end.mode
    asked = {id(view.real) for view in env.dicts if mode in view.loaded}
    modules = [real for real, _ in env.objects() if issubclass(type(real), kind)]
    return {bool(getattr(each, mode)) for each in modules if id(vars(each)) in asked}


def _in_dicts(env: Environment) -> Iterator[_Change]:
    for view in list(env.dicts):
        for key, value in view.writes.items():
            before = view.original(key) if value is MISSING else view.loaded.get(key, NOT_CARRIED)
            if not view.is_replayable and not is_same(before, value):
                raise GraphBreak(f"it leaves {view.source.description} changed")
            yield _Change(view.source, key, view.paths.get(key), before, value, view.is_slots)


def _in_lists(env: Environment) -> Iterator[_Change]:
    for source, copy, original in env.copies:
        if type(copy) is list and copy and not original:  # any longer one would grow at each call
            yield _Change(source, _ALL, None, NOT_CARRIED, list(copy))
            continue
        if len(copy) != len(original) or (type(copy) is set and copy != original):
            raise GraphBreak(f"it adds to or removes from {source.description}")
        if type(copy) is list:
            for n, (before, after) in enumerate(zip(original, copy, strict=True)):
                yield _Change(source, n, (*source.path, n), before, after)


def _look_for_counters(env: Environment, changes: list[_Change]) -> None:
    counters = {
        each.path
        for each in changes
        if type(each.before) in (int, float) and each.after.__class__ is type(each.before)
    }
    if env.policy.finds_counters and not counters <= env.profile.changing:
        env.profile.changing |= counters
        raise CounterFoundError


def _write(change: _Change, outputs: Reconstructor) -> Write:
    value = None if change.after is MISSING else outputs.of(change.after)
    key = Constant(change.key) if change.key is _ALL else outputs.of(change.key)
    return Write(change.owner, key, value, change.is_slot, change.before is not NOT_CARRIED)


def _rebind(trace: Trace, start: TensorProxy) -> Rebind | None:
    proxy, source = start.proxy, start.source
    if proxy._storage is not start.storage:
        raise GraphBreak(f"it gives {source.description} other storage")
    if start.grad_fn.hook is not None:
        raise GraphBreak(f"it gives {source.description} a hook")
    value, grad_fn = proxy._tracked()
    has_new_value, has_new_grad_fn = value is not start.value, grad_fn is not start.grad_fn
    is_now_stopped = start.grad_fn.stopped and not start.was_stopped
    if not (has_new_value or has_new_grad_fn or is_now_stopped):
        return None
    if trace.front_end.has_written_through(proxy):
        test = trace.front_end.has_no_parent(source.name)
        trace.env.guards.require(test, f"{source.description} is a part of another tensor")
    edge = trace.recorder.edge(value, grad_fn if has_new_grad_fn else STOPPED)
    rebinder = trace.front_end.rebinder(proxy)
    return Rebind(source, edge, has_new_value, has_new_grad_fn, is_now_stopped, rebinder)


def guard_classes(trace: Trace) -> None:
    """Guard on absent class attributes. jitloom's classes count only if an instance is in use."""
    guards, front_end = trace.env.guards, trace.front_end
    kinds = {front_end.tensor_class, *[type(real) for real, _ in trace.env.objects()]}
    mixins = {*front_end.module.__mro__[1:], *front_end.tensor_class.__mro__[1:]}
    held = {base for kind in kinds for base in kind.__mro__} - mixins
    for kind, names in trace.absent_names.items():
        if is_jitloom_module(kind.__module__) and kind not in held:
            continue
        own = trace.class_dict(kind)
        test = " and ".join(f"{guards.constant(name)} not in {own}" for name in sorted(names))
        guards.require(test, f"the class {kind.__name__} has gained an attribute")


def guard_grad_fns(trace: Trace) -> None:
    """A captured backward pass stops at the inputs, so guard that it has no work behind them."""
    guards, inputs = trace.env.guards, trace.env.arrays
    names = {edge.grad_fn: edge.array.grad_fn_name for edge in inputs.values()}
    for behind, wanted in trace.recorder.passes:
        named = listed(names[each] for each in wanted or () if each in names)
        targets = "None" if wanted is None else f"({named})"
        for source, (array, grad_fn) in inputs.items():
            if grad_fn in behind and grad_fn is not STOPPED:
                name = array.grad_fn_name
                is_leaf = f"{name}.step is None and {name}.hook is None and not {name}.parents"
                guards.require(
                    f"{is_leaf} or {guards.constant(_ends_a_pass)}({name}, {targets})",
                    f"a gradient would go on through the grad_fn or a hook of {source.description}",
                )


def _ends_a_pass(grad_fn: GradNode, targets: tuple[GradNode, ...] | None) -> bool:
    """Whether a backward pass that reaches `grad_fn` has nothing to do behind it."""
    if grad_fn.hook is not None:
        return False
    if targets is None:
        return grad_fn.step is None and grad_fn.inputs is not None
    oldest = min([target.serial for target in targets], default=grad_fn.serial)
    return set(targets).isdisjoint(ancestry(grad_fn.parents, oldest))


def compares_arrays(trace: Trace) -> bool:
    return bool(trace.recorder.passes) or any(issubclass(x, TensorBase) for x in trace.env.compared)


def guard_distinctness(trace: Trace, rebinds: list[Rebind], writes: list[Write]) -> None:
    """Guard that distinct objects do not alias in a replay, where that could be observed."""
    env, guards = trace.env, trace.env.guards
    arrays = [each.source for each in env.proxies]
    if compares_arrays(trace):
        names = f"[{listed(each.name for each in arrays)}]"
        guards.require_distinct(names, len(arrays), (), _SHARED.format("arrays"))
    changed, storage = {each.tensor for each in rebinds}, trace.front_end.storage
    if changed:
        written = [storage(each.name) for each in arrays if each in changed]
        read = [storage(each.name) for each in arrays if each not in changed]
        _require_own_memory(guards, written, read, listed(x.name for x in env.uploads))

    kinds = {
        source: type(real)
        for real, source in env.objects()
        if not isinstance(real, TensorBase | FunctionType | ModuleType | MethodType)
    }
    owners = {write.owner for write in writes if write.owner in kinds}
    assigned = {kinds[each] for each in owners}
    chosen = [each for each, kind in kinds.items() if kind in env.compared or each in owners]
    others = [each for each, kind in kinds.items() if kind in assigned - env.compared]
    if not all(each.is_root for each in (*chosen, *others)):
        apart = [each.name for each in others if each not in owners]
        names = f"[{listed(each.name for each in chosen)}]"
        guards.require_distinct(names, len(chosen), apart, _SHARED.format("objects"))


def _require_own_memory(guards: Guards, written: list[str], read: list[str], uploads: str) -> None:
    """The arguments are guard code for storages, and for a list of ndarrays."""
    reason = _SHARED.format("tensors")
    guards.run(f"written = [{listed(written)}]", reason)
    guards.require_distinct("written", len(written), read, reason)
    backing = guards.constant(attrgetter("backing"))
    is_apart = f"{guards.constant(_is_writable_alone)}(written, [{listed(read)}], [{uploads}])"
    guards.require(f"not any(map({backing}, written)) or {is_apart}", reason)


def _is_writable_alone(written: list[Storage], read: list[Storage], uploads: list[Any]) -> bool:
    """Different storages share bytes only if they borrow them."""
    backings = [x.backing for x in written]
    targets = [x.array for x in backings if type(x) is Borrowed and x.writes_through]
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


class Reconstructor:
    """Makes one recipe for each object, so that a replay preserves identities."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.tensors: dict[int, tuple[TensorBase, NewTensor]] = {}
        """The new tensors that are returned."""
        self.has_rows = False
        self._made: dict[int, tuple[Any, Recipe]] = {}

    def of(self, value: Any) -> Recipe:
        trace = self.trace
        if value is NOT_CARRIED:
            raise GraphBreak(f"it returns {NOT_CARRIED.value}")
        if type(value) is Number:
            return value
        if (source := trace.env.source_of(value)) is not None:
            return source
        is_kept = isinstance(value, tuple | frozenset) and not trace.recorder.is_for_saving
        if is_kept and (sources := trace.env.sources_of_value(value)):
            return sources[0]
        if trace.is_constant(value):
            return Constant(value)
        if id(value) not in self._made:
            self._made[id(value)] = value, None  # while its parts are looked at
            self._made[id(value)] = value, self._new(trace.poison.check(value))
        if (recipe := self._made[id(value)][1]) is None:
            raise GraphBreak("it returns an object that contains itself")
        return recipe

    def of_base(self, base: TensorBase, *, has_grad_fn: bool) -> None:
        """Add a base that is returned only as the storage of a view."""
        if id(base) not in self._made and self.trace.env.source_of(base) is None:
            value, grad_fn = base._tracked()
            edge = self.trace.recorder.edge(value, grad_fn if has_grad_fn else STOPPED)
            self._made[id(base)] = base, self._noted(base, NewTensor(type(base), edge, {}))

    def _noted(self, tensor: TensorBase, recipe: NewTensor) -> Recipe:
        """Register a new tensor. A phi becomes a `Choice`, which `OutputAliasing` completes."""
        self.tensors[id(tensor)] = tensor, recipe
        origin = self.trace.origins.of_phi(tensor)
        return recipe if origin is None else Choice(origin, {UNKNOWN: recipe})

    def _each(self, parts: dict[Any, Any]) -> dict[Any, Recipe]:
        return {key: self.of(part) for key, part in parts.items()}

    def _new(self, value: Any) -> Recipe:
        if type(value) is Union:
            return Choice(value.selector, self._each(value.options))
        if (stacked := stacked_in(value)) is not None:
            self.has_rows |= not stacked.are_numbers
            first = list(map(self.of, stacked.first))
            return NewList(self._tensor(stacked.tensor, {}), stacked.are_numbers, first)
        attributes = self.trace.poison.check(getattr(value, dict_attribute(value), {}))
        if isinstance(value, TensorBase):
            return self._noted(value, self._tensor(value, attributes))
        kind = type(value)
        if issubclass(kind, CONTAINERS) and not issubclass(kind, defaultdict):
            return NewObject(kind, list(map(self.of, _items_of(value))), self._each(attributes))
        if is_plain_object(kind) or kind is SimpleNamespace:
            return NewObject(kind, None, self._each(attributes | slots_of(value)))
        raise GraphBreak(f"it returns a new {kind.__name__}")

    def _tensor(self, tensor: TensorBase, attributes: dict[str, Any]) -> NewTensor:
        try:
            edge = self.trace.recorder.edge(*tensor._tracked())
        except NotImplementedError as error:
            raise GraphBreak("it returns a tensor of a kind that is not supported") from error
        view_info = self.trace.front_end.view_info
        kept = {name: value for name, value in attributes.items() if name not in view_info}
        return NewTensor(type(tensor), edge, self._each(kept))


def _items_of(container: Any) -> list[Any]:
    """The items, bypassing a subclass's methods. For a dict, keys and values alternate."""
    base = builtin_base(container)
    if issubclass(base, dict):
        return [each for pair in base.items(container) for each in pair]
    return list(base.__iter__(container))


class OutputAliasing:
    """Adds view links and phi choices to the recipes, once all outputs are known."""

    def __init__(self, outputs: Reconstructor) -> None:
        self.outputs, self.trace = outputs, outputs.trace
        self.origins, self.front_end = self.trace.origins, self.trace.front_end
        self._possible: dict[int, TensorBase] = {}
        """The tensors that are returned only if a phi turns out to be one of them."""

    def complete(self) -> None:
        count = -1
        while count != len(self.outputs.tensors) + len(self._possible):  # a base is returned too
            count = len(self.outputs.tensors) + len(self._possible)
            for tensor, _ in list(self.outputs.tensors.values()):
                sources = self._sources(tensor)
                self._possible |= {id(x): x for x in sources if not self._is_returned(x)}
            tensors = [*[x for x, _ in self.outputs.tensors.values()], *self._possible.values()]
            found = self.front_end.links(tensors, self._escapes)
            links = dict(zip(map(id, tensors), found, strict=True))
            for tensor in tensors:
                if (link := links[id(tensor)]) and link.base is not None:
                    self.outputs.of_base(link.base, has_grad_fn=not tensor._grad_fn.stopped)
        earlier: list[TensorBase] = []
        for tensor, recipe in self.outputs.tensors.values():
            self._link(recipe, links[id(tensor)])
            if self.origins.of_phi(tensor) is not None:
                self._choose(tensor, recipe, links, earlier)
                earlier.append(tensor)
        if self.outputs.has_rows and not self.trace.recorder.is_for_saving:
            items, signature = self.trace.aliases.listed, self.front_end.signature
            self._refuse_shared(items, "an item of a list that grows")
            if any(signature(instance_dict(each)) != signature({}) for each in items):
                raise GraphBreak("it returns a list that grows, of tensors with other strides")

    def _sources(self, tensor: TensorBase, *, are_lost: bool = False) -> list[TensorBase]:
        """The live tensors that a phi may be."""
        if (origin := self.origins.of_phi(tensor)) is None:
            return []
        codes = sorted(self.origins.possible(origin)[are_lost])
        return [each for each in map(self.origins.tensor, codes) if each is not None]

    def _is_returned(self, tensor: TensorBase) -> bool:
        is_outside = self.trace.env.source_of(tensor) is not None
        return is_outside or id(tensor) in self.outputs.tensors

    def _escapes(self, tensor: TensorBase) -> bool:
        """Whether the caller may get this tensor or an alias of it."""
        if self._is_returned(tensor) or id(tensor) in self._possible:
            return True
        return any(map(self._is_shared, self._sources(tensor)))

    def _is_shared(self, tensor: TensorBase) -> bool:
        return any(map(self._escapes, (tensor, *self.front_end.aliases_of(tensor))))

    def _refuse_shared(self, tensors: Iterable[TensorBase], what: str) -> None:
        if any(map(self._is_shared, tensors)):
            raise GraphBreak(f"it returns {what}, which may share another tensor's elements")

    def _link(self, recipe: NewTensor, link: Any) -> NewTensor:
        if link is not None:
            base = Constant(None) if link.base is None else self.outputs.of(link.base)
            recipe.link = [base, *map(self._detail, link.details)]
        return recipe

    def _choose(
        self, tensor: TensorBase, own: NewTensor, links: dict[int, Any], earlier: list[TensorBase]
    ) -> None:
        choice, calculate = self.outputs.of(tensor), self.trace.recorder.calculate
        origin, options = choice.selector, {}
        for source in self._sources(tensor):
            if self._is_returned(source):
                options[self.origins.of(source)] = self.outputs.of(source)
            elif (link := links[id(source)]) is not None and link.base is not None:
                like = NewTensor(type(source), own.edge, own.attributes)
                options[self.origins.of(source)] = self._link(like, link)
        if not self.trace.recorder.is_for_saving:
            lost = self._sources(tensor, are_lost=True)
            others = [x for each in lost for x in self.front_end.aliases_of(each) if x is not each]
            env = [each for each in others if self.trace.env.source_of(each)]
            self._refuse_shared(env, "a tensor from an earlier iteration of a loop")
        choice.options = {**options, **choice.options}
        for other in earlier:
            theirs = self.origins.of_phi(other)
            assert theirs is not None
            if self.origins.possible(origin)[0] & self.origins.possible(theirs)[0]:
                are_identical = calculate("both", calculate("eq", origin, theirs), origin)
                apart = Choice(choice.selector, choice.options)
                choice.selector = are_identical
                choice.options = {1: self.outputs.of(other), 0: apart}

    def _detail(self, value: Any) -> Recipe:
        if type(value) in (Number, Union):
            return self.outputs.of(value)
        parts = list(map(self._detail, value)) if isinstance(value, tuple) else []
        is_fixed = all(type(each) is Constant for each in parts)
        return Constant(value) if is_fixed else NewObject(type(value), parts, {})
