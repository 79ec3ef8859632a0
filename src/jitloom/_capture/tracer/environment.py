"""Everything that is older than the call: each read leaves a guard, and each write is held back.

An array becomes a proxy, a list or a set a copy, and a dict an `OutsideDict`. Other objects stay
themselves, and the interpreter reaches their attributes through an `OutsideDict`.

An array from outside is an input of the program. The interpreter gets a proxy in its place.
"""

from __future__ import annotations

import operator
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable
from functools import partial
from itertools import product
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, TypeVar
from weakref import ref

import numpy as np

from jitloom._capture.directives import dynamic_axes
from jitloom._capture.front_end import FrontEnd
from jitloom._capture.program.guards import Guards, Source
from jitloom._capture.program.instructions import Array, Edge
from jitloom._capture.program.numbers import (
    BindingTime,
    DynamicType,
    Number,
    array_type,
    numbers_in,
)
from jitloom._capture.tracer.guarded_dict import OutsideDict, OutsideSlots
from jitloom._capture.tracer.poison import Doubts
from jitloom._capture.tracer.policy import Experience, Policy
from jitloom._capture.tracer.recorder import Recorder, opaque_history
from jitloom._capture.tracer.side_effects import Journal
from jitloom._capture.tracer.values import BY_VALUE, is_constant, is_engine_object
from jitloom._engine.ir.capture import Uncapturable, reporting_to
from jitloom._engine.ir.dtypes import Scalar
from jitloom._engine.ir.node import ArrayType
from jitloom._engine.purity import is_jitloom_module
from jitloom._engine.runtime.value import LOCK, Value
from jitloom._engine.tensor.base import TensorBase, fresh_leaf
from jitloom._engine.tensor.generator import Generator
from jitloom._engine.tensor.storage import Storage
from jitloom._engine.tensor.tape import STOPPED, GradNode

T = TypeVar("T")

_DICTS = dict, OrderedDict, defaultdict
_NUMBERS = int, float, np.float64
_SCALARS = frozenset((bool, int, float, str, type(None)))
_LONG = 64
"""A longer sequence of scalars is compared whole, and none of its numbers becomes an input."""


class _Known(NamedTuple):
    real: Any
    stand_in: Any
    source: Source


class Outside:
    def __init__(
        self, recorder: Recorder, journal: Journal, experience: Experience, policy: Policy
    ) -> None:
        self.recorder, self.journal = recorder, journal
        self.front_end: FrontEnd = journal.front_end
        self.experience, self.policy = experience, policy
        self.guards = Guards()
        self.arrays: dict[Source, Edge] = {}
        self.numbers: dict[Source, Number] = {}
        self.doubts = Doubts(self.source_of)
        self.proxies: list[Proxied] = []
        self.copies: list[tuple[Source, Any, Any]] = []
        """Each list or set, with what it first held."""
        self.dicts: list[OutsideDict] = []
        self.uploads: list[Source] = []
        """NumPy's arrays, which a replay copies before it has written anything."""
        self.compared: set[type] = set()
        """The classes of the objects whose identities the function has compared."""
        self._by_real: dict[int, _Known] = {}
        self._by_stand_in: dict[int, _Known] = {}
        self._values: dict[int, list[_Known]] = {}
        """By the identity of its stand-in, each place where an immutable value was found."""
        self._views: dict[Hashable, OutsideDict] = {}

    def source_of(self, value: Any) -> Source | None:
        known = self._by_stand_in.get(id(value))
        return None if known is None else known.source

    def real(self, value: Any) -> Any:
        known = self._by_stand_in.get(id(value))
        return value if known is None else known.real

    def objects(self) -> list[tuple[Any, Source]]:
        """All that has been taken and is no constant."""
        return [(each.real, each.source) for each in self._by_real.values()]

    def take_root(self, value: Any, description: str) -> Any:
        """`take` for an object that is the same in every call."""
        if (known := self._by_real.get(id(value))) is not None:
            self.require_identity(value, known.source)
            return known.stand_in
        if self._is_fixed(value):
            return value
        return self.take(value, self.guards.root(value, description))

    def take(self, value: Any, source: Source) -> Any:
        """What the interpreter gets for a real object."""
        kind = type(value)
        has_changed = kind in _NUMBERS and self.experience.has_changed(source.path, value)
        if has_changed and self.policy.finds_counters:
            return self.take_number(value, source)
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
                self.guards.require(f"{source.name} is {known.source.name}", reason)
            return known.stand_in
        if kind is ModuleType or (kind is FunctionType and _is_made_once(value)):
            self.require_identity(value, source)
            return self._register(value, value, self.guards.root(value, source.description))
        if not source.is_root:
            self._require_type(value, source)
        return self._take_parts(value, source)

    def take_number(self, value: Scalar, source: Source) -> Number:
        """As an input of the program."""
        self._require_type(value, source)
        hint = value if type(value) is int else float(value)
        self.numbers[source] = self.recorder.number(
            hint, self.policy.binding_time or BindingTime.GUARDED
        )
        return self.numbers[source]

    def _is_fixed(self, value: Any) -> bool:
        is_engines = is_engine_object(value) or value is LOCK
        return is_engines or is_constant(value, self.front_end.constants)

    def _take_parts(self, value: Any, source: Source) -> Any:
        kind = type(value)
        if issubclass(kind, TensorBase):
            self.proxies.append(proxied(self, value, source))
            return self._register(value, self.proxies[-1].proxy, source)
        if issubclass(kind, tuple):
            items = self._items(value, source)
            is_same = all(map(operator.is_, items, value))
            return self._noted(value, value if is_same else tuple.__new__(kind, items), source)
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
            return self._register(value, OutsideDict(self, value, source), source)
        if kind is MethodType:
            return MethodType(*self._attributes(value, source, "__func__", "__self__"))
        if kind is partial:
            function, args, keywords = self._attributes(value, source, "func", "args", "keywords")
            return partial(function, *args, **keywords)
        return self._register(value, value, source)

    def _members(self, value: set[Any] | frozenset[Any], source: Source) -> Any:
        if not all(map(is_constant, value)):
            return self.take(tuple(value), self.derived(source, "tuple"))
        self._require_equal(type(value)(value), source)
        return value

    def _attributes(self, owner: Any, source: Source, *names: str) -> list[Any]:
        return [self.attribute(owner, source, name) for name in names]

    def attribute(self, owner: Any, source: Source, name: str) -> Any:
        """For attributes that no code in Python stands behind."""
        part = source.description if name == "__self__" else f"{source.description}.{name}"
        fetched = self.guards.fetch(source, name, f"{source.name}.{name}", part)
        return self.take(getattr(owner, name), fetched)

    def uploaded(self, convert: Any, array: Any, *settings: Any) -> TensorBase | None:
        """`convert(array, *settings)`, made in each call, if `array` is NumPy's and outside."""
        if type(array) is not np.ndarray or (source := self.source_of(array)) is None:
            return None
        self.uploads.append(source)
        constants = ", ".join(map(self.guards.constant, settings))
        code = f"{self.guards.constant(convert)}({source.name}, {constants})"
        fetched = self.guards.fetch(source, ("uploaded", *settings), code, source.description)
        with reporting_to(None):
            real = convert(array, *settings)
        value = self.take(real, fetched)._storage.value
        kind: type[TensorBase] = type(real)
        return self.journal.born(kind._of(value, fresh_leaf(value.type.dtype)))

    def namespace(self, obj: Any) -> OutsideDict:
        """Its `__dict__`."""
        return self._view(self._namespace, obj)

    def slots(self, obj: Any) -> OutsideDict:
        return self._view(self._slots, obj)

    def dict_part(self, obj: Any) -> OutsideDict:
        """The items of an instance of a subclass of dict, whatever methods that overrides."""
        return self._view(self._dict_part, obj)

    def _view(self, make: Callable[[Any, Source], OutsideDict], obj: Any) -> OutsideDict:
        if (make, id(obj)) not in self._views:
            real, _, source = self._by_stand_in[id(obj)]
            self._views[make, id(obj)] = make(real, source)
        return self._views[make, id(obj)]

    def _namespace(self, real: Any, source: Source) -> OutsideDict:
        has_hook = type(type(real).__getattribute__) is FunctionType
        own = object.__getattribute__(real, "__dict__") if has_hook else real.__dict__
        fetched = self.guards.fetch(
            source, "__dict__", f"{source.name}.__dict__", source.description
        )
        if type(own) is dict and id(own) not in self._by_real:
            view = OutsideDict(self, own, fetched, separator=".")
            if type(real) is Generator:
                view.always_inputs = frozenset(("key", "offset"))
            return self._register(own, view, fetched)
        found = self.take(own, fetched)  # it may be the object itself: `self.__dict__ = self`
        return found if type(found) is OutsideDict else self.dict_part(found)

    def _slots(self, real: Any, source: Source) -> OutsideDict:
        return OutsideSlots(self, real, source, separator=".")

    def _dict_part(self, real: Any, source: Source) -> OutsideDict:
        base = OrderedDict if isinstance(real, OrderedDict) else dict
        code = f"dict({self.guards.constant(base)}.items({source.name}))"
        fetched = self.guards.fetch(source, "items", code, source.description)
        view = OutsideDict(self, dict(base.items(real)), fetched)
        view.is_writable = False
        return view

    def globals(self, real: dict[str, Any]) -> OutsideDict:
        if id(real) not in self._by_real:
            source = self.guards.root(real, "")
            self._register(real, OutsideDict(self, real, source, separator=""), source)
        view: OutsideDict = self._by_real[id(real)].stand_in
        return view

    def pin(self, value: Any) -> None:
        """If it is from outside, each call must find this very object, not just one like it."""
        if (known := self._by_stand_in.get(id(value))) is not None:
            self._require_weakly(known.real, known.source)

    def require_identity(self, value: Any, source: Source) -> None:
        if not source.is_root:
            test = f"{source.name} is {self.guards.constant(value)}"
            self.guards.require(test, f"{source.description} has changed")

    def _require_weakly(self, value: Any, source: Source) -> None:
        """For an object that the program may drop, and that a capture must not keep alive."""
        if not type(value).__weakrefoffset__:
            self.require_identity(value, source)
        elif not source.is_root:
            test = f"{source.name} is {self.guards.constant(ref(value))}() is not None"
            self.guards.require(test, f"{source.description} has changed")

    def found_at(self, value: Any) -> list[Source]:
        """For one whose guards otherwise look only at its value: a number, a string, a tuple."""
        return [each.source for each in self._values.get(id(value), ())]

    def identity_of(self, value: Any) -> int:
        """Its `id`, which each call must then find."""
        known = self._by_stand_in.get(id(value))
        taken = self._values.get(id(value), []) if known is None else [known]
        for real, _, source in taken:
            test = f"id({source.name}) == {id(real)}"
            self.guards.require(test, f"{source.description} is another object")
        return id(taken[0].real if taken else value)

    def are_one(self, a: Any, b: Any) -> bool:
        """`a is b` for two such values, of which one at least is from outside."""
        names, reals = [], []
        for each in (a, b):
            taken = self._values.get(id(each), [])
            if not taken and not is_constant(each):
                return False  # the function has made it
            # A constant is boxed, since a literal in the guard would be another object.
            names.append([x.source.name for x in taken] or [f"{self.guards.constant([each])}[0]"])
            reals.append(taken[0].real if taken else each)
        are_one = reals[0] is reals[1]
        for first, second in product(*names):
            test = f"({first} is {second}) is {are_one}"
            self.guards.require(test, "whether two equal values are one object has changed")
        return are_one

    def _noted(self, real: Any, stand_in: T, source: Source) -> T:
        self._values.setdefault(id(stand_in), []).append(_Known(real, stand_in, source))
        return stand_in

    def _require_type(self, value: Any, source: Source) -> None:
        test = f"type({source.name}) is {self.guards.constant(type(value))}"
        self.guards.require(test, f"{source.description} has changed")

    def _require_equal(self, value: Any, source: Source) -> None:
        if source.is_root and type(value) is not set:
            return
        name, constant = source.name, self.guards.constant
        test = f"{name} == {constant(value)}"
        bounds = (value.start, value.stop, value.step) if type(value) is slice else ()
        if not _SCALARS.issuperset(map(type, bounds)):
            raise Uncapturable(f"{source.description} is a slice of arrays")
        is_inexact = isinstance(value, float | complex | np.inexact)
        if bounds or (is_inexact and (value == 0 or value != value)):  # -0.0 and NaN
            test = f"repr({name}) == {constant(repr(value))}"
        was = repr(value) if len(repr(value)) < 40 else "as it was"
        self.guards.require(
            f"type({name}) is {constant(type(value))} and {test}",
            f"{source.description} is no longer {was}",
        )

    def derived(self, source: Source, builtin: str) -> Source:
        return self.guards.fetch(source, builtin, f"{builtin}({source.name})", source.description)

    def _register(self, real: Any, stand_in: T, source: Source) -> T:
        self._by_real[id(real)] = self._by_stand_in[id(stand_in)] = _Known(real, stand_in, source)
        return self.journal.born(stand_in, is_old=True)

    def _items(self, value: Any, source: Source) -> list[Any]:
        guards, name = self.guards, source.name
        if source.is_root and isinstance(value, tuple):
            return [self.take_root(x, f"{source.description}[{n}]") for n, x in enumerate(value)]
        if len(value) > _LONG and _SCALARS.issuperset(map(type, value)):
            items, kinds = guards.constant(list(value)), guards.constant(list(map(type, value)))
            test = f"list({name}) == {items} and list(map(type, {name})) == {kinds}"
            guards.require(test, f"{source.description} has changed")
            return list(value)
        guards.require(
            f"len({name}) == {len(value)}", f"the length of {source.description} has changed"
        )
        return [
            self.take(item, guards.fetch(source, n, f"{name}[{n}]", f"{source.description}[{n}]"))
            for n, item in enumerate(value)
        ]


def _is_made_once(function: FunctionType) -> bool:
    """Unlike a user's closure, whatever name `wraps` has given that."""
    is_ours = is_jitloom_module(function.__module__) and "<" not in function.__qualname__
    return is_ours or "<" not in function.__code__.co_qualname


def _is_compared_by_value(value: Any) -> bool:
    """A bool is quicker by identity, and an instance of a subclass may have attributes."""
    is_scalar = isinstance(value, BY_VALUE) and type(value) is not bool
    return (is_scalar and not hasattr(value, "__dict__")) or type(value) is slice


class Proxied(NamedTuple):
    """A proxy, with the state that it began in."""

    proxy: TensorBase
    real: TensorBase
    source: Source
    cell: Storage
    value: Value
    record: GradNode
    was_stopped: bool


def proxied(outside: Outside, real: TensorBase, source: Source) -> Proxied:
    name, what = source.name, source.description
    try:
        with reporting_to(None):  # a view may take its steps only now, outside the program
            value, record = real._tracked()
    except NotImplementedError as error:
        raise Uncapturable(f"{what} is an array of a kind that is not supported") from error
    shape = [_extent(outside, real, source, *each) for each in enumerate(value.type.shape)]
    type = array_type(shape, value.type.dtype, value.type.weak)
    stand_in, array = outside.recorder.placeholder(type)
    outside.guards.run(
        f"held = {name}._storage; {array.grad_fn_name} = {name}._grad_fn; "
        f"{array.name} = held.stored if held.backing is None else held.value",
        f"{what} has changed",
    )
    _guard_type(outside, array, source)
    history = _history(outside, record, array, what) if type.dtype.is_float else STOPPED
    outside.recorder.name_history(history, stand_in, array)
    outside.arrays[source] = Edge(array, history)

    proxy = object.__new__(real.__class__)
    proxy._storage, proxy._grad_fn = Storage(stand_in), history
    TensorBase._rebind(proxy, stand_in, history)
    proxy._storage.version = 0
    _copy_traits(outside, real, source, proxy)
    return Proxied(proxy, real, source, proxy._storage, stand_in, history, history.stopped)


def _extent(outside: Outside, real: TensorBase, source: Source, axis: int, size: int) -> Any:
    policy = outside.policy
    has_changed = outside.experience.has_changed((*source.path, ("extent", axis)), size)
    if policy.binding_time is None:
        return size
    if axis in policy.declared.get(id(real), dynamic_axes(real)):
        return outside.recorder.number(max(size, policy.least_hint), BindingTime.BRANCHED)
    return outside.recorder.number(size, policy.binding_time) if has_changed and size > 1 else size


def _guard_type(outside: Outside, array: Array, source: Source) -> None:
    guards, what = outside.guards, source.description
    wanted: ArrayType = array.type
    found = f"{array.name}.type"
    if not isinstance(wanted, DynamicType):
        guards.require(f"{found} is {guards.constant(wanted)}", f"{what} is no longer {wanted}")
        return
    dynamic: dict[int, Any] = {
        axis: size for axis, size in enumerate(wanted.shape) if numbers_in(size)
    }
    tests = [
        f"len({found}.shape) == {len(wanted.shape)}",
        f"{found}.dtype is {guards.constant(wanted.dtype)}",
        *[
            f"{found}.shape[{n}] == {size}"
            for n, size in enumerate(wanted.shape)
            if n not in dynamic
        ],
    ]
    guards.require(" and ".join(tests), f"{what} is no longer like {wanted}")
    for axis, size in dynamic.items():
        extent = guards.fetch(source, ("extent", axis), f"{found}.shape[{axis}]", what)
        extent.axis = axis
        outside.numbers[extent] = size


def _history(outside: Outside, record: GradNode, array: Array, what: str) -> GradNode:
    guards, tracks_by_default = outside.guards, outside.front_end.tracks_by_default
    if outside.policy.is_for_saving:  # whoever loads it decides what is trained
        return GradNode() if tracks_by_default else opaque_history()
    changed = f"whether {what} has a gradient has changed"
    guards.require(f"{array.grad_fn_name}.stopped is {record.stopped}", changed)
    if record.stopped:
        return STOPPED
    if tracks_by_default:
        return GradNode()
    guards.require(f"type({array.grad_fn_name}) is {guards.constant(type(record))}", changed)
    return opaque_history() if type(record) is GradNode else type(record)()


def _copy_traits(outside: Outside, real: TensorBase, source: Source, proxy: TensorBase) -> None:
    if (traits := outside.front_end.traits) is None:
        return
    constant, what = outside.guards.constant, f"the layout or device of {source.description}"
    code = f"{constant(traits.get)}({source.name})"
    if (found := traits.get(real)) is not None:
        traits.set(proxy, outside.take(found, outside.guards.fetch(source, "traits", code, what)))
        return
    tests = [f"{source.name}.{x} is {constant(getattr(real, x))}" for x in traits.attributes]
    outside.guards.require(f"{' and '.join(tests)} or {code} is None", f"{what} has changed")
