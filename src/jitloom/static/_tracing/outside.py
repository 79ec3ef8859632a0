"""Everything that is older than the call: each read leaves a guard, and each write is held back.

An array becomes a proxy, a list or a set a copy, and a dict an `OutsideDict`. Other objects stay
themselves, and the interpreter reaches their attributes through an `OutsideDict`.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Hashable, MutableMapping
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from jitloom._engine.handles.handle import Cell, Handle, fresh_leaf
from jitloom._engine.handles.records import STOPPED, Record
from jitloom._engine.ir.capture import Uncapturable, reporting_to
from jitloom._engine.runtime.value import Value
from jitloom.static._front_end import FrontEnd
from jitloom.static._marks import dynamic_axes
from jitloom.static._program.guards import Guards, Source
from jitloom.static._program.instructions import Edge
from jitloom.static._program.numbers import Nature, Number
from jitloom.static._program.shapes import array_type
from jitloom.static._tracing.journal import Journal
from jitloom.static._tracing.overlays import OutsideDict, OutsideSlots
from jitloom.static._tracing.policy import Experience, Policy
from jitloom.static._tracing.recorder import Recorder, opaque_history
from jitloom.static._tracing.values import BY_VALUE, is_constant, is_engine_object

_DICTS = dict, OrderedDict, defaultdict
_SCALARS = frozenset((bool, int, float, str, type(None)))
_LONG = 64
_STREAM = "key", "offset"
"""Of the random generator, which are inputs under every policy."""


class Proxied(NamedTuple):
    proxy: Handle
    real: Handle
    source: Source
    cell: Cell
    value: Value
    record: Record
    was_stopped: bool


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
        self.proxies: dict[int, Proxied] = {}
        self.copies: list[tuple[Any, Any]] = []
        """Each list or set, with what it first held."""
        self.dicts: list[OutsideDict] = []
        self.compares_identities = False
        self.write_count = 0
        self._known: dict[int, tuple[Any, Any, Source]] = {}
        """By the identity of a real object: itself, what stands for it, and its source."""
        self._origins: dict[int, tuple[Any, Source]] = {}
        """The inverse."""
        self._views: dict[Hashable, OutsideDict] = {}

    def source_of(self, value: Any) -> Source | None:
        found = self._origins.get(id(value))
        return found and found[1]

    def real(self, value: Any) -> Any:
        return self._origins.get(id(value), (value,))[0]

    def mutables(self) -> list[tuple[Any, Source]]:
        return [(real, source) for real, _, source in self._known.values()]

    def take_root(self, value: Any, description: str) -> Any:
        """`take` for an object that is the same in every call."""
        if id(value) in self._known:
            return self._known[id(value)][1]
        if is_constant(value, self.front_end.constants) or is_engine_object(value):
            return value
        return self.take(value, self.guards.root(value, description))

    def take(self, value: Any, source: Source, *, is_changing: bool = False) -> Any:
        """What the interpreter gets for a real object."""
        guards, kind, name = self.guards, type(value), source.name
        changed = f"{source.description} has changed"
        if kind in (int, float, np.float64):
            is_changing |= self.experience.has_changed(source.path, value)
            if is_changing and (self.policy.finds_counters or source.path[-1] in _STREAM):
                guards.require(f"type({name}) is {guards.constant(kind)}", changed)
                hint = value if kind is int else float(value)
                nature = self.policy.nature or Nature.GUARDED
                self.numbers[source] = self.recorder.number(hint, nature)
                return self.numbers[source]
        if kind is not bool and (issubclass(kind, BY_VALUE) or kind is slice):
            self._require_equal(value, source)
            return value
        if is_constant(value, self.front_end.constants) or is_engine_object(value):
            self.require_identity(value, source)
            return value
        if id(value) in self._known and not issubclass(kind, tuple):
            _, known, first = self._known[id(value)]
            if first.name != name:
                reason = f"{source.description} is no longer {first.description}"
                guards.require(f"{name} is {first.name}", reason)
            return known
        if kind is ModuleType or (kind is FunctionType and "<" not in value.__qualname__):
            self.require_identity(value, source)
            return self._register(value, value, guards.root(value, source.description))
        if len(source.path) > 1:
            guards.require(f"type({name}) is {guards.constant(kind)}", changed)
        return self._take_parts(value, source)

    def _take_parts(self, value: Any, source: Source) -> Any:
        kind = type(value)
        if issubclass(kind, Handle):
            return self._proxy(value, source)
        if issubclass(kind, tuple):
            items = self._items(value, source)
            is_same = all(a is b for a, b in zip(items, value, strict=True))
            return value if is_same else tuple.__new__(kind, items)
        if kind is list:
            copy = self._register(value, [], source)
            copy += self._items(value, source)
            self.copies.append((copy, list(copy)))
            return copy
        if kind in (set, frozenset):
            if not all(map(is_constant, value)):
                members = self.take(tuple(value), self.derived(source, "tuple"))
                return frozenset(members)
            self._require_equal(kind(value), source)
            if kind is frozenset:
                return value
            self.copies.append((self._register(value, set(value), source), set(value)))
            return self.copies[-1][0]
        if kind in _DICTS:
            return self._register(value, OutsideDict(self, value, source), source)
        if kind is MethodType:
            parts = [self.attribute(value, source, name) for name in ("__func__", "__self__")]
            return MethodType(*parts)
        if kind is partial:
            function, args, keywords = (
                self.attribute(value, source, name) for name in ("func", "args", "keywords")
            )
            return partial(function, *args, **keywords)
        return self._register(value, value, source)

    def attribute(self, owner: Any, source: Source, name: str) -> Any:
        """For attributes that no code in Python stands behind."""
        part = source.description if name == "__self__" else f"{source.description}.{name}"
        fetched = self.guards.fetch(source, name, f"{source.name}.{name}", part)
        return self.take(getattr(owner, name), fetched)

    def uploaded(self, convert: Any, array: Any, *settings: Any) -> Handle | None:
        """`convert(array, *settings)`, made in each call, if `array` is NumPy's and outside."""
        if type(array) is not np.ndarray or (source := self.source_of(array)) is None:
            return None
        constants = ", ".join(map(self.guards.constant, settings))
        code = f"{self.guards.constant(convert)}({source.name}, {constants})"
        fetched = self.guards.fetch(source, ("uploaded", *settings), code, source.description)
        with reporting_to(None):
            real = convert(array, *settings)
        value = self.take(real, fetched)._cell.value
        return self.journal.born(type(real)._of(value, fresh_leaf(value.type.dtype)))  # type: ignore[no-any-return]

    def namespace(self, obj: Any) -> OutsideDict:
        """Its `__dict__`."""
        real, source = self._origins[id(obj)]
        if ("dict", id(real)) not in self._views:
            own = object.__getattribute__(real, "__dict__") if _is_plain(real) else real.__dict__
            if id(own) not in self._known:
                code = f"{source.name}.__dict__"
                fetched = self.guards.fetch(source, "__dict__", code, source.description)
                self._register(own, OutsideDict(self, own, fetched, separator="."), fetched)
            self._views["dict", id(real)] = self._known[id(own)][1]
        return self._views["dict", id(real)]

    def globals(self, real: dict[str, Any]) -> OutsideDict:
        if id(real) not in self._known:
            source = self.guards.root(real, "")
            self._register(real, OutsideDict(self, real, source, separator=""), source)
        return self._known[id(real)][1]  # type: ignore[no-any-return]

    def slots(self, obj: Any) -> OutsideDict:
        real, source = self._origins[id(obj)]
        if ("slots", id(real)) not in self._views:
            self._views["slots", id(real)] = OutsideSlots(self, real, source, separator=".")
        return self._views["slots", id(real)]

    def dict_part(self, obj: Any) -> MutableMapping[Any, Any]:
        """The items of an instance of a subclass of dict, whatever methods that overrides."""
        real, source = self._origins[id(obj)]
        if ("items", id(real)) not in self._views:
            base = OrderedDict if isinstance(real, OrderedDict) else dict
            code = f"dict({self.guards.constant(base)}.items({source.name}))"
            fetched = self.guards.fetch(source, "items", code, source.description)
            view = OutsideDict(self, dict(base.items(real)), fetched)
            view.is_writable = False
            self._views["items", id(real)] = view
        return self._views["items", id(real)]

    def require_identity(self, value: Any, source: Source) -> None:
        constant = self.guards.constant(value)
        if constant != source.name:
            self.guards.require(f"{source.name} is {constant}", f"{source.description} has changed")

    def _require_equal(self, value: Any, source: Source) -> None:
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

    def _register(self, real: Any, stand_in: Any, source: Source) -> Any:
        self._known[id(real)] = real, stand_in, source
        self._origins[id(stand_in)] = real, source
        return self.journal.born(stand_in, is_old=True)

    def _items(self, value: Any, source: Source) -> list[Any]:
        guards, name = self.guards, source.name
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

    def _proxy(self, real: Handle, source: Source) -> Handle:
        guards, name, what = self.guards, source.name, source.description
        try:
            value, record = real._tracked()
        except NotImplementedError as error:
            raise Uncapturable(f"{what} is an array of a kind that is not supported") from error
        shape = [self._extent(real, source, n, size) for n, size in enumerate(value.type.shape)]
        type = array_type(shape, value.type.dtype, value.type.weak)
        own, array = self.recorder.placeholder(type)
        v, r = f"v{array.index}", f"r{array.index}"
        guards.run(f"{v} = {name}._cell.value; {r} = {name}._record", f"{what} has changed")
        if type is value.type:
            guards.require(f"{v}.type is {guards.constant(type)}", f"{what} is no longer {type}")
        else:
            fixed = [f"len({v}.type.shape) == {len(shape)}"]
            fixed += [f"{v}.type.dtype is {guards.constant(type.dtype)}"]
            fixed += [f"{v}.type.shape[{n}] == {x}" for n, x in enumerate(shape) if is_constant(x)]
            guards.require(" and ".join(fixed), f"{what} is no longer like {type}")
            for n, size in enumerate(shape):
                if not is_constant(size):
                    extent = guards.fetch(source, ("extent", n), f"{v}.type.shape[{n}]", what)
                    extent.axis = n
                    self.numbers[extent] = size
        history = self._history(record, r, what, type.dtype.is_float)
        self.recorder.name_history(history, own, array)
        self.arrays[source] = Edge(array, history)

        proxy = object.__new__(real.__class__)
        proxy._cell, proxy._record = Cell(), history
        proxy._cell.version = 0
        Handle._rebind(proxy, own, history)
        self.proxies[id(proxy)] = Proxied(
            proxy, real, source, proxy._cell, own, history, history.stopped
        )
        return self._register(real, proxy, source)  # type: ignore[no-any-return]

    def _history(self, record: Record, name: str, what: str, is_float: bool) -> Record:
        if not is_float:
            return STOPPED
        if self.policy.is_for_saving:  # whoever loads it decides what is trained
            return Record() if self.front_end.tracks_by_default else opaque_history()
        changed = f"whether {what} has a gradient has changed"
        self.guards.require(f"{name}.stopped is {record.stopped}", changed)
        if record.stopped:
            return STOPPED
        if self.front_end.tracks_by_default:
            return Record()
        self.guards.require(f"type({name}) is {self.guards.constant(type(record))}", changed)
        return opaque_history() if type(record) is Record else type(record)()

    def _extent(self, real: Handle, source: Source, axis: int, size: int) -> Any:
        policy = self.policy
        has_changed = self.experience.has_changed((*source.path, ("extent", axis)), size)
        if policy.nature is not None and axis in policy.declared.get(id(real), dynamic_axes(real)):
            return self.recorder.number(max(size, policy.least_hint), Nature.BRANCHED)
        if policy.nature is not None and has_changed and size > 1:
            return self.recorder.number(size, policy.nature)
        return size


def _is_plain(obj: Any) -> bool:
    return type(type(obj).__getattribute__) is FunctionType
