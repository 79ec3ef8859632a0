"""External objects, which are older than the call: reads are guarded and writes are deferred.

Each has a `Source`, by which a replay finds it. A tensor becomes a program input with a proxy, a
list or a set becomes a copy, and a dict a `GuardedDict`. Other objects stay themselves, and the
interpreter reaches their attributes through a `GuardedDict`. A `Policy` says which numbers and
extents are specialized on, and which become symbolic.
"""

from __future__ import annotations

import gc
import operator
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from types import BuiltinFunctionType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, NamedTuple, TypeVar
from weakref import ref

import numpy as np

from jitloom._capture.directives import dynamic_axes
from jitloom._capture.front_end import FrontEnd
from jitloom._capture.program.guards import Guards, Source, listed
from jitloom._capture.program.instructions import Array, Edge
from jitloom._capture.program.numbers import (
    BindingTime,
    DynamicType,
    Number,
    array_type,
    numbers_in,
)
from jitloom._capture.tracer.guarded_dict import (
    GuardedContext,
    GuardedDict,
    GuardedSlots,
    IndexedContainer,
)
from jitloom._capture.tracer.poison import Poison
from jitloom._capture.tracer.recorder import Recorder, opaque_grad_fn
from jitloom._capture.tracer.side_effects import SideEffects
from jitloom._capture.tracer.values import BY_VALUE, is_constant, is_engine_object
from jitloom._engine.backends.base import LOCK
from jitloom._engine.ir.capture import GraphBreak, reporting_to
from jitloom._engine.ir.dtypes import Scalar
from jitloom._engine.ir.node import ArrayType
from jitloom._engine.purity import is_jitloom_module
from jitloom._engine.runtime.value import Value
from jitloom._engine.tensor.aliasing import dict_attribute, instance_dict
from jitloom._engine.tensor.base import TensorBase, fresh_leaf
from jitloom._engine.tensor.context import CONTEXT
from jitloom._engine.tensor.generator import Generator
from jitloom._engine.tensor.storage import Storage
from jitloom._engine.tensor.tape import STOPPED, GradNode

T = TypeVar("T")

_DICTS = dict, OrderedDict, defaultdict
_NUMBERS = int, float, np.float64
_SCALARS = frozenset((bool, int, float, str, type(None)))
_SHALLOW = frozenset((*_DICTS, list, tuple))
_LONG = 64
"""A longer sequence of scalars is compared whole, and none of its numbers becomes an input."""


@dataclass
class ValueProfile:
    """The numbers and extents that a function's captures have seen, by source path."""

    seen: dict[Hashable, Any] = field(default_factory=dict)
    changing: set[Hashable] = field(default_factory=set)
    indexed: dict[Hashable, bool] = field(default_factory=dict)
    """The lists and dicts with a key that changes, and whether an `IndexedContainer` serves."""

    def has_changed(self, path: Hashable, value: Any) -> bool:
        if repr(self.seen.setdefault(path, value)) != repr(value):
            self.changing.add(path)
        return path in self.changing


@dataclass(frozen=True)
class Policy:
    """How general a capture tries to be."""

    binding_time: BindingTime | None
    """That of the numbers which have been seen to change. None makes them constants."""
    declared: dict[int, frozenset[int]]
    """By the identity of a tensor, the axes that the user has called dynamic."""
    min_hint: int = 0
    """The least hint of a declared extent. Ops would specialize on 0 or 1."""
    item_hint: int = 2
    """The hint for an int that is read from a tensor."""
    peels: bool = False
    """Whether the first iteration of a loop is captured on its own."""
    is_for_saving: bool = False
    """A saved graph has no function to fall back on, and is never captured again."""
    extent_names: dict[tuple[int, int], str] = field(default_factory=dict)
    """By the identity of a tensor and an axis. Declared extents of one name are equal."""
    may_specialize: bool = False
    """Whether even a saved graph fixes an extent whose value Python needs."""

    @property
    def finds_counters(self) -> bool:
        """Whether external numbers that change become inputs."""
        return self.binding_time is not None and not self.is_for_saving


class _Known(NamedTuple):
    real: Any
    proxy: Any
    source: Source


class Environment:
    def __init__(
        self, recorder: Recorder, effects: SideEffects, profile: ValueProfile, policy: Policy
    ) -> None:
        self.recorder, self.effects = recorder, effects
        self.front_end: FrontEnd = effects.front_end
        self.profile, self.policy = profile, policy
        self.guards = Guards()
        self.arrays: dict[Source, Edge] = {}
        self.numbers: dict[Source, Number] = {}
        self.inputs: dict[Number, Source] = {}
        """The ints among `numbers` that are no extents."""
        self.indexed: list[Hashable] = []
        """The paths of its `IndexedContainer`s."""
        self.has_new_keys = False
        """Whether another capture would have more of them."""
        self.poison = Poison(self.source_of)
        self.proxies: list[TensorProxy] = []
        self.copies: list[tuple[Source, Any, Any]] = []
        """Each list or set, with what it first held."""
        self.dicts: list[GuardedDict] = []
        self.uploads: list[Source] = []
        """NumPy's arrays, which a replay copies before it has written anything."""
        self.compared: set[type] = set()
        """The classes of the objects whose identities the function has compared."""
        self._by_real: dict[int, _Known] = {}
        self._by_proxy: dict[int, _Known] = {}
        self._values: dict[int, list[_Known]] = {}
        """By the `id` of its proxy, each source from which an immutable value was read."""
        self._views: dict[Hashable, GuardedDict] = {}

    def source_of(self, value: Any) -> Source | None:
        known = self._by_proxy.get(id(value))
        return None if known is None else known.source

    def real(self, value: Any) -> Any:
        known = self._by_proxy.get(id(value))
        return value if known is None else known.real

    def objects(self) -> list[tuple[Any, Source]]:
        """Every wrapped object that is not a constant, with its source."""
        return [(each.real, each.source) for each in self._by_real.values()]

    def wrap_root(self, value: Any, description: str) -> Any:
        """`wrap` for an object that is the same in every call."""
        if (known := self._by_real.get(id(value))) is not None:
            self.require_identity(value, known.source)
            return known.proxy
        if self._is_fixed(value):
            return value
        return self.wrap(value, self.guards.root(value, description))

    def wrap(self, value: Any, source: Source) -> Any:
        """Guard a real object, and give what the interpreter uses in its place."""
        kind = type(value)
        has_changed = kind in _NUMBERS and self.profile.has_changed(source.path, value)
        if has_changed and self.policy.finds_counters:
            return self.wrap_number(value, source)
        if _is_compared_by_value(value):
            self._require_equal(value, source)
            return self._noted(value, value, source)
        if kind is BuiltinFunctionType and not isinstance(value.__self__, ModuleType | type | None):
            self._require_weakly(value, source)  # it holds its object
            return value
        if self._is_fixed(value):
            self.require_identity(value, source)
            return value
        if (known := self._by_real.get(id(value))) is not None:
            if known.source.name != source.name:
                reason = f"{source.description} is no longer {known.source.description}"
                self.guards.require(f"{source.name} is {known.source.name}", reason, ())
            return known.proxy
        if kind is ModuleType or (kind is FunctionType and _is_made_once(value)):
            self.require_identity(value, source)
            return self._register(value, value, self.guards.root(value, source.description))
        if issubclass(kind, self.front_end.module):
            self.guards.modules.add(source.name)
        if not source.is_root:
            self._require_type(value, source)
        return self._wrap_parts(value, source)

    def wrap_number(self, value: Scalar, source: Source) -> Number:
        """Make a number a symbolic input of the program."""
        self._require_type(value, source)
        hint = value if type(value) is int else float(value)
        binding_time = self.policy.binding_time or BindingTime.GUARDED
        self.numbers[source] = number = self.recorder.number(hint, binding_time)
        if type(value) is int:
            self.inputs[number] = source
        return number

    def note_key(self, container: Any, key: Any) -> None:
        """Call this before a list or a dict is used at `key`, which may then be specialized."""
        is_input = type(key) is Number and key in self.inputs
        source = self.source_of(container) if is_input else None
        is_plain = source is not None and type(self.real(container)) in (list, dict)
        if source is not None and is_plain and source.path not in self.profile.indexed:
            self.profile.indexed[source.path] = self.has_new_keys = True

    def is_steady(self, value: object) -> bool:
        """Whether it is a tensor that will likely keep its value, as a weight does in inference."""
        if not isinstance(value, TensorBase) or CONTEXT.grad_enabled:
            return False
        return value._storage.backing is None and not self.front_end.is_view(value)

    def _is_fixed(self, value: Any) -> bool:
        is_opaque = is_engine_object(value) or value is LOCK
        return is_opaque or is_constant(value, self.front_end.constants)

    def _wrap_parts(self, value: Any, source: Source) -> Any:
        kind = type(value)
        if issubclass(kind, TensorBase):
            self.proxies.append(_make_proxy(self, value, source))
            return self._register(value, self.proxies[-1].proxy, source)
        if issubclass(kind, tuple):
            items = self._items(value, source)
            is_same = all(map(operator.is_, items, value))
            return self._noted(value, value if is_same else tuple.__new__(kind, items), source)
        if (
            kind in (list, dict)
            and self.policy.finds_counters
            and self.profile.indexed.get(source.path)
        ):
            self.indexed.append(source.path)
            return self._register(value, IndexedContainer(self, value, source), source)
        if kind is MappingProxyType and type(inner := _behind(value)) in _DICTS:
            code = f"{self.guards.constant(_behind)}({source.name})"
            fetched = self.guards.fetch(source, "mapping", code, source.description)
            return self._noted(value, MappingProxyType(self.wrap(inner, fetched)), source)
        if kind is list:
            copy: Any = self._register(value, [], source)  # first, since it may contain itself
            copy += self._items(value, source)
            self.copies.append((source, copy, list(copy)))
            return copy
        if kind is frozenset:
            return self._noted(value, frozenset(self._members(value, source)), source)
        if kind is set:
            copy = self._register(value, set(self._members(value, source)), source)
            self.copies.append((source, copy, set(copy)))
            return copy
        if kind in _DICTS:
            return self._register(value, GuardedDict(self, value, source), source)
        part = partial(self.attribute, value, source)
        if kind is MethodType:
            return MethodType(part("__func__"), part("__self__"))
        if kind is partial:
            return partial(part("func"), *part("args"), **part("keywords"))
        return self._register(value, value, source)

    def _members(self, value: set[Any] | frozenset[Any], source: Source) -> Any:
        if not all(map(is_constant, value)):
            return self.wrap(tuple(value), self.derived(source, "tuple"))
        self._require_equal(type(value)(value), source)
        return value

    def attribute(self, owner: Any, source: Source, name: str) -> Any:
        """Wrap an attribute whose lookup runs no Python code."""
        part = source.description if name == "__self__" else f"{source.description}.{name}"
        fetched = self.guards.fetch(source, name, f"{source.name}.{name}", part)
        return self.wrap(getattr(owner, name), fetched)

    def uploaded(self, convert: Any, array: Any, *settings: Any) -> TensorBase | None:
        """`convert(array, *settings)` as an input, if `array` is an external ndarray. Else None."""
        if type(array) is not np.ndarray or (source := self.source_of(array)) is None:
            return None
        self.uploads.append(source)
        constants = ", ".join(map(self.guards.constant, settings))
        code = f"{self.guards.constant(convert)}({source.name}, {constants})"
        fetched = self.guards.fetch(source, ("uploaded", *settings), code, source.description)
        with reporting_to(None):
            real = convert(array, *settings)
        value = self.wrap(real, fetched)._storage.value
        kind: type[TensorBase] = type(real)
        node = fresh_leaf(value.type.dtype) if kind._tracks_by_default else STOPPED
        return self.effects.register(kind._of(value, node))

    def namespace(self, obj: Any) -> GuardedDict:
        """Its `__dict__`."""
        return self._view(self._namespace, obj)

    def slots(self, obj: Any) -> GuardedDict:
        return self._view(self._slots, obj)

    def context(self, variable: Any) -> GuardedDict:
        return self._view(self._context, variable)

    def dict_part(self, obj: Any) -> GuardedDict:
        """The items of an instance of a subclass of dict, whatever methods that overrides."""
        return self._view(self._dict_part, obj)

    def _view(self, make: Callable[[Any, Source], GuardedDict], obj: Any) -> GuardedDict:
        if (make, id(obj)) not in self._views:
            real, _, source = self._by_proxy[id(obj)]
            self._views[make, id(obj)] = make(real, source)
        return self._views[make, id(obj)]

    def _namespace(self, real: Any, source: Source) -> GuardedDict:
        has_hook = type(type(real).__getattribute__) is FunctionType
        own = instance_dict(real) if has_hook else getattr(real, dict_attribute(real))
        code = f"{source.name}.{dict_attribute(real)}"
        is_plain = not has_hook and isinstance(real, self.front_end.module)
        inspected = (source.name,) if is_plain else None
        fetched = self.guards.fetch(source, "__dict__", code, source.description, inspected)
        if type(own) is dict and id(own) not in self._by_real:
            view = GuardedDict(self, own, fetched, separator=".")
            if type(real) is Generator:
                view.always_inputs = frozenset(("key", "offset"))
            return self._register(own, view, fetched)
        found = self.wrap(own, fetched)  # it may be the object itself: `self.__dict__ = self`
        return found if type(found) is GuardedDict else self.dict_part(found)

    def _slots(self, real: Any, source: Source) -> GuardedDict:
        return GuardedSlots(self, real, source, separator=".")

    def _context(self, real: Any, source: Source) -> GuardedDict:
        return GuardedContext(self, real, source, separator=".")

    def _dict_part(self, real: Any, source: Source) -> GuardedDict:
        base = OrderedDict if isinstance(real, OrderedDict) else dict
        code = f"dict({self.guards.constant(base)}.items({source.name}))"
        fetched = self.guards.fetch(source, "items", code, source.description)
        view = GuardedDict(self, dict(base.items(real)), fetched)
        view.is_writable = False
        return view

    def globals(self, real: dict[str, Any]) -> GuardedDict:
        if id(real) not in self._by_real:
            source = self.guards.root(real, "")
            self._register(real, GuardedDict(self, real, source, separator=""), source)
        view: GuardedDict = self._by_real[id(real)].proxy
        return view

    def has_written(self, real: dict[Any, Any]) -> bool:
        return any(view.writes for view in self.dicts if view.real is real)

    def has_effects(self) -> bool:
        """Whether the function has so far changed any external object, or drawn random numbers."""
        return (
            any(view.has_changed for view in self.dicts)
            or any(map(_has_changed, self.proxies))
            or any(list(map(id, now)) != list(map(id, first)) for _, now, first in self.copies)
        )

    def guard_object(self, value: Any) -> None:
        """Guard on the identity of `value`, if it is external."""
        if (known := self._by_proxy.get(id(value))) is not None:
            self._require_weakly(known.real, known.source)

    def require_identity(self, value: Any, source: Source) -> None:
        if not source.is_root:
            test = f"{source.name} is {self.guards.constant(value)}"
            self.guards.require(test, f"{source.description} has changed", ())

    def _require_weakly(self, value: Any, source: Source) -> None:
        """Guard on identity without keeping the object alive."""
        if not type(value).__weakrefoffset__:
            self.require_identity(value, source)
        elif not source.is_root:
            test = f"{source.name} is {self.guards.constant(ref(value))}() is not None"
            self.guards.require(test, f"{source.description} has changed")

    def sources_of_value(self, value: Any) -> list[Source]:
        """The sources of an object that is guarded by value: a number, a string or a tuple."""
        return [each.source for each in self._values.get(id(value), ())]

    def identity_of(self, value: Any) -> int:
        """`id(value)`, guarded."""
        known = self._by_proxy.get(id(value))
        taken = self._values.get(id(value), []) if known is None else [known]
        for real, _, source in taken:
            test = f"id({source.name}) == {id(real)}"
            self.guards.require(test, f"{source.description} is another object")
        return id(taken[0].real if taken else value)

    def are_identical(self, a: Any, b: Any) -> bool:
        """`a is b`, guarded, for objects that are guarded by value. At least one is external."""
        names, reals = [], []
        for each in (a, b):
            taken = self._values.get(id(each), [])
            if not taken and not is_constant(each):
                return False  # the function has made it
            # A constant is boxed, since a literal in the guard would be another object.
            names.append([x.source.name for x in taken] or [f"{self.guards.constant([each])}[0]"])
            reals.append(taken[0].real if taken else each)
        are_identical = reals[0] is reals[1]
        for first, second in product(*names):
            test = f"({first} is {second}) is {are_identical}"
            self.guards.require(test, "whether two equal values are one object has changed")
        return are_identical

    def _noted(self, real: Any, proxy: T, source: Source) -> T:
        self._values.setdefault(id(proxy), []).append(_Known(real, proxy, source))
        return proxy

    def _require_type(self, value: Any, source: Source) -> None:
        test = f"type({source.name}) is {self.guards.constant(type(value))}"
        is_shallow = type(value) in _SHALLOW or isinstance(value, self.front_end.module)
        inspected = (source.name,) if is_shallow or self.is_steady(value) else None
        self.guards.require(test, f"{source.description} has changed", inspected)

    def _require_equal(self, value: Any, source: Source) -> None:
        if source.is_root and type(value) is not set:
            return
        name, constant = source.name, self.guards.constant
        test = f"{name} == {constant(value)}"
        bounds = (value.start, value.stop, value.step) if type(value) is slice else ()
        if not _SCALARS.issuperset(map(type, bounds)):
            raise GraphBreak(f"{source.description} is a slice of tensors")
        is_inexact = isinstance(value, float | complex | np.inexact)
        if bounds or (is_inexact and (value == 0 or value != value)):  # -0.0 and NaN
            test = f"repr({name}) == {constant(repr(value))}"
        was = repr(value) if len(repr(value)) < 40 else "as it was"
        self.guards.require(
            f"type({name}) is {constant(type(value))} and {test}",
            f"{source.description} is no longer {was}",
            (name,) if type(value) in _SCALARS else None,
        )

    def derived(self, source: Source, builtin: str) -> Source:
        return self.guards.fetch(source, builtin, f"{builtin}({source.name})", source.description)

    def _register(self, real: Any, proxy: T, source: Source) -> T:
        self._by_real[id(real)] = self._by_proxy[id(proxy)] = _Known(real, proxy, source)
        return self.effects.register(proxy, is_old=True)

    def _items(self, value: Any, source: Source) -> list[Any]:
        guards, name = self.guards, source.name
        if source.is_root and isinstance(value, tuple):
            return [self.wrap_root(x, f"{source.description}[{n}]") for n, x in enumerate(value)]
        if len(value) > _LONG and _SCALARS.issuperset(map(type, value)):
            items, kinds = guards.constant(list(value)), guards.constant(list(map(type, value)))
            test = f"list({name}) == {items} and list(map(type, {name})) == {kinds}"
            guards.require(test, f"{source.description} has changed")
            return list(value)
        reason = f"the length of {source.description} has changed"
        what, inspected = source.description, (name,) if type(value) in _SHALLOW else None
        guards.require(f"len({name}) == {len(value)}", reason, inspected)
        return [
            self.wrap(item, guards.fetch(source, n, f"{name}[{n}]", f"{what}[{n}]", inspected))
            for n, item in enumerate(value)
        ]


def _behind(view: MappingProxyType[Any, Any]) -> Any:
    """The mapping that it shows, which the function may also reach and change."""
    return gc.get_referents(view)[0]


def _is_made_once(function: FunctionType) -> bool:
    """Whether it is a top-level function and no closure, whatever name `wraps` has given it."""
    is_ours = is_jitloom_module(function.__module__) and "<" not in function.__qualname__
    return is_ours or "<" not in function.__code__.co_qualname


def _is_compared_by_value(value: Any) -> bool:
    """A bool is quicker by identity, and an instance of a subclass may have attributes."""
    is_scalar = isinstance(value, BY_VALUE) and type(value) is not bool
    return (is_scalar and not hasattr(value, "__dict__")) or type(value) is slice


class TensorProxy(NamedTuple):
    """A tensor's proxy, with its initial state."""

    proxy: TensorBase
    real: TensorBase
    source: Source
    storage: Storage
    value: Value
    grad_fn: GradNode
    was_stopped: bool


def _has_changed(start: TensorProxy) -> bool:
    storage = start.proxy._storage
    is_written = storage is not start.storage or storage.stored is not start.value
    return is_written or start.proxy._grad_fn is not start.grad_fn


def _make_proxy(env: Environment, real: TensorBase, source: Source) -> TensorProxy:
    name, what = source.name, source.description
    try:
        with reporting_to(None):  # a stale view is recomputed now, outside the program
            value, grad_fn = real._tracked()
    except NotImplementedError as error:
        raise GraphBreak(f"{what} is a tensor of a kind that is not supported") from error
    shape = [_extent(env, real, source, *each) for each in enumerate(value.type.shape)]
    type = array_type(shape, value.type.dtype, value.type.weak)
    placeholder, array = env.recorder.placeholder(type)
    env.guards.run(
        f"held = {name}._storage; {array.grad_fn_name} = {name}._grad_fn; "
        f"{array.name} = held.stored if held.backing is None else held.value",
        f"{what} has changed",
        (name, f"{name}._storage") if env.is_steady(real) else None,
    )
    _guard_type(env, array, source)
    node = _input_grad_fn(env, grad_fn, array, what) if type.dtype.is_float else STOPPED
    env.recorder.name_grad_fn(node, placeholder, array)
    env.arrays[source] = Edge(array, node)

    proxy = object.__new__(real.__class__)
    proxy._storage, proxy._grad_fn = Storage(placeholder), node
    TensorBase._rebind(proxy, placeholder, node)
    proxy._storage.version = 0
    _copy_metadata(env, real, source, proxy)
    return TensorProxy(proxy, real, source, proxy._storage, placeholder, node, node.stopped)


def _extent(env: Environment, real: TensorBase, source: Source, axis: int, size: int) -> Any:
    policy = env.policy
    has_changed = env.profile.has_changed((*source.path, ("extent", axis)), size)
    if policy.binding_time is None:
        return size
    if axis in policy.declared.get(id(real), dynamic_axes(real)):
        binding_time = policy.binding_time if policy.is_for_saving else BindingTime.BRANCHED
        name = policy.extent_names.get((id(real), axis))
        return env.recorder.extent(max(size, policy.min_hint), binding_time, name)
    return env.recorder.number(size, policy.binding_time) if has_changed and size > 1 else size


def _guard_type(env: Environment, array: Array, source: Source) -> None:
    guards, what = env.guards, source.description
    wanted: ArrayType = array.type
    found = f"{array.name}.type"
    if not isinstance(wanted, DynamicType):
        test = f"{found} is {guards.constant(wanted)}"
        guards.require(test, f"{what} is no longer {wanted}", (array.name,))
        return
    dynamic: dict[int, Any] = {n: x for n, x in enumerate(wanted.shape) if numbers_in(x)}
    extents = [f"shape[{n}]" if n in dynamic else str(x) for n, x in enumerate(wanted.shape)]
    test = f"{found}.dtype is {guards.constant(wanted.dtype)}"
    test += f" and (shape := {found}.shape) == ({listed(extents)})"
    guards.require(test, f"{what} is no longer like {wanted}")  # too few axes raise
    for axis, size in dynamic.items():
        extent = guards.fetch(source, ("extent", axis), f"{found}.shape[{axis}]", what)
        extent.axis = axis
        env.numbers[extent] = size


def _input_grad_fn(env: Environment, grad_fn: GradNode, array: Array, what: str) -> GradNode:
    guards, tracks_by_default = env.guards, env.front_end.tracks_by_default
    if env.policy.is_for_saving:  # whoever loads it decides what is trained
        return GradNode() if tracks_by_default else opaque_grad_fn()
    changed = f"whether {what} has a gradient has changed"
    name = array.grad_fn_name
    guards.require(f"{name}.stopped is {grad_fn.stopped}", changed, (name,))
    if grad_fn.stopped:
        return STOPPED
    if tracks_by_default:
        return GradNode()
    guards.require(f"type({name}) is {guards.constant(type(grad_fn))}", changed, (name,))
    return opaque_grad_fn() if type(grad_fn) is GradNode else type(grad_fn)()


def _copy_metadata(env: Environment, real: TensorBase, source: Source, proxy: TensorBase) -> None:
    if (metadata := env.front_end.metadata) is None:
        return
    constant, what = env.guards.constant, f"the layout or device of {source.description}"
    code = f"{constant(metadata.get)}({source.name})"
    if (found := metadata.get(real)) is not None:
        metadata.set(proxy, env.wrap(found, env.guards.fetch(source, "traits", code, what)))
        return
    tests = [
        f"{source.name}.{x} is {constant(operator.attrgetter(x)(real))}"
        for x in metadata.attributes
    ]
    name, inspected = source.name, None
    if env.is_steady(real):
        parts = dict_attribute(real), "_storage", "_storage.stored"
        inspected = name, *[f"{name}.{part}" for part in parts]
    env.guards.require(f"{' and '.join(tests)} or {code} is None", f"{what} has changed", inspected)
