"""Dicts and slots from outside: each is read through guards, and written in an overlay."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, MutableMapping
from typing import TYPE_CHECKING, Any

from jitloom._engine.ir.capture import Uncapturable
from jitloom.static._program.guards import Source
from jitloom.static._tracing.values import MISSING

if TYPE_CHECKING:
    from jitloom.static._tracing.outside import Outside

ALWAYS_CHANGING = frozenset(("lr", "n_step"))
"""Keys and attributes whose numbers are inputs from the first capture on."""


class Overlay(dict[Any, Any]):
    """What has been written to an `OutsideDict`. `MISSING` stands for what was deleted."""

    owner: OutsideDict


class OutsideDict(MutableMapping[Any, Any]):
    """Guards only the items that are asked for. It passes for the real one in `isinstance`."""

    is_slots = False
    is_writable = True

    def __init__(self, outside: Outside, real: Any, source: Source, separator: str = "[") -> None:
        self.outside, self.real, self.source, self.separator = outside, real, source, separator
        self.loaded: dict[Any, Any] = {}
        self.paths: dict[Any, Hashable] = {}
        self.writes = Overlay()
        self.writes.owner = self
        self._keys: tuple[Any, ...] | None = None
        outside.dicts.append(self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.real)

    def original(self, key: Any, *, is_changing: bool = False) -> Any:
        if key not in self.loaded:
            self.loaded[key] = self._load(
                key, is_changing or (type(key) is str and key in ALWAYS_CHANGING)
            )
        return self.loaded[key]

    def _load(self, key: Any, is_changing: bool) -> Any:
        outside, guards, name = self.outside, self.outside.guards, self.source.name
        real_key, source = outside.real(key), outside.source_of(key)
        if isinstance(key, tuple) and any(map(outside.source_of, key)):
            raise Uncapturable("it looks up a tuple of objects in a dict from outside")
        code = guards.constant(key) if source is None else source.name
        shown = source.description if source else repr(key)
        what = self.source.description + (
            f"[{shown}]" if self.separator == "[" else f"{self.separator}{key}"
        )
        if real_key not in self.real:
            guards.require(f"{code} not in {name}", f"{what} has been set")
            return MISSING
        if type(self.real) is defaultdict:
            guards.require(f"{code} in {name}", f"{what} is gone")
        fetched = guards.fetch(self.source, source.path if source else key, f"{name}[{code}]", what)
        self.paths[key] = fetched.path
        return outside.take(self.real[real_key], fetched, is_changing=is_changing)

    def get(self, key: Any, default: Any = None) -> Any:
        value = self.writes[key] if key in self.writes else self.original(key)
        return default if value is MISSING else value

    def __contains__(self, key: object) -> bool:
        return self.get(key, MISSING) is not MISSING

    def __getitem__(self, key: Any) -> Any:
        if key not in self and getattr(self.real, "default_factory", None) is not None:
            if self.real.default_factory not in (dict, list, int, float):
                raise Uncapturable("a defaultdict from outside would call its factory")
            self[key] = self.outside.journal.born(self.real.default_factory())
        if key not in self:
            raise KeyError(key)
        return self.get(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        if not self.is_writable:
            raise Uncapturable(f"it writes to {self.source.description}")
        self.outside.journal.touch(self.writes)
        self.outside.write_count += 1
        if self.writes.get(key) is MISSING and self.original(key) is MISSING:
            del self.writes[key]  # it comes last again
        self.writes[key] = value

    def __delitem__(self, key: Any) -> None:
        if key not in self:
            raise KeyError(key)
        self[key] = MISSING

    def pop(self, key: Any, *default: Any) -> Any:
        if key not in self and default:
            return default[0]
        value = self.get(key)
        del self[key]
        return value

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def _present(self) -> list[Any]:
        if self._keys is None:
            source = self.outside.derived(self.source, "tuple")
            keys = tuple(self.real)
            if all(type(key) is str for key in keys):
                test = f"{source.name} == {self.outside.guards.constant(keys)}"
                self.outside.guards.require(test, f"the keys of {source.description} have changed")
                self._keys = keys
            else:
                self._keys = tuple(map(self.outside.recorder.pin, self.outside.take(keys, source)))
        keys = tuple(dict.fromkeys((*self._keys, *self.writes)))
        return [key for key in keys if self.writes.get(key) is not MISSING]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._present())

    def __reversed__(self) -> Iterator[Any]:
        return iter(self._present()[::-1])

    def __len__(self) -> int:
        return len(self._present())

    def keys(self) -> Any:
        return dict.fromkeys(self._present()).keys()

    def items(self) -> Any:
        return {key: self[key] for key in self._present()}.items()

    def values(self) -> Any:
        return dict(self.items()).values()

    def copy(self) -> dict[Any, Any]:
        if type(self.real) is defaultdict:
            raise Uncapturable("it copies a defaultdict from outside")
        return type(self.real)(self.items())  # type: ignore[no-any-return]

    __hash__ = object.__hash__


class OutsideSlots(OutsideDict):
    """The slots of an object, or the content of a closure's cell."""

    is_slots = True

    def _load(self, key: Any, is_changing: bool) -> Any:
        guards, source = self.outside.guards, self.source
        what = source.description + ("" if key == "cell_contents" else f".{key}")
        code = f"{guards.constant(read_slot)}({source.name}, {key!r})"
        value = read_slot(self.real, key)
        if value is not MISSING and key == "cell_contents":
            code = f"{source.name}.cell_contents"
        fetched = guards.fetch(source, key, code, what)
        self.paths[key] = fetched.path
        return self.outside.take(value, fetched, is_changing=is_changing)


def read_slot(obj: object, name: str) -> Any:
    try:
        return object.__getattribute__(obj, name)
    except (AttributeError, ValueError):
        return MISSING
