"""Proxies for external dicts and slots: reads are guarded, and writes are buffered."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, MutableMapping
from typing import TYPE_CHECKING, Any

from jitloom._capture.program.guards import Source
from jitloom._capture.program.numbers import Number
from jitloom._capture.program.program import SeenKeys
from jitloom._capture.tracer.values import MISSING, Internal
from jitloom._engine.ir.capture import GraphBreak

if TYPE_CHECKING:
    from jitloom._capture.tracer.environment import Environment

_CHANGING_NAMES = frozenset(("lr", "n_step"))
"""Keys and attributes whose numbers are inputs from the first capture on."""


class PendingWrites(dict[Any, Any]):
    """The buffered writes of a `GuardedDict`. `MISSING` stands for a deletion."""

    owner: GuardedDict


class GuardedDict(Internal, MutableMapping[Any, Any]):
    """Guards only the items that are asked for. It passes for the real one in `isinstance`."""

    is_slots = False
    is_writable = True
    is_replayable = True
    """Whether a replay can repeat its writes. If not, the function must undo them."""
    always_inputs: frozenset[str] = frozenset()
    """The keys whose numbers are inputs under every policy."""

    def __init__(self, env: Environment, real: Any, source: Source, separator: str = "[") -> None:
        self.env, self.real, self.source, self.separator = env, real, source, separator
        """The separator is "[" for items, and otherwise what stands before an attribute's name."""
        self.loaded: dict[Any, Any] = {}
        self.paths: dict[Any, Hashable] = {}
        self.writes = PendingWrites()
        self.writes.owner = self
        self._keys: tuple[Any, ...] | None = None
        self._key_views: list[object] = []
        self._value_views: list[object] = []
        env.dicts.append(self)

    @property
    def has_changed(self) -> bool:
        return any(self.loaded.get(key, self) is not value for key, value in self.writes.items())

    @property
    def seen_keys(self) -> SeenKeys | None:
        """What the function has observed of its keys, beyond those whose items it has read."""
        if self._keys is not None:
            return "order"
        return "absence" if any(each is MISSING for each in self.loaded.values()) else None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.real)

    def original(self, key: Any) -> Any:
        """The item as it was at the call, or `MISSING`."""
        if key not in self.loaded:
            self.loaded[key] = self._load(key)
        return self.loaded[key]

    def _wrap(self, key: Any, value: Any, source: Source) -> Any:
        self.paths[key] = source.path
        if key in self.always_inputs:
            return self.env.wrap_number(value, source)
        if type(key) is str and key in _CHANGING_NAMES:
            self.env.profile.changing.add(source.path)
        return self.env.wrap(value, source)

    def _load(self, key: Any) -> Any:
        env, guards, name = self.env, self.env.guards, self.source.name
        real_key, source = env.real(key), env.source_of(key)
        if isinstance(key, tuple) and any(map(env.source_of, key)):
            raise GraphBreak("it looks up a tuple of objects in an external dict")
        code = guards.constant(key) if source is None else source.name
        shown = source.description if source else repr(key)
        what = self.source.description + (
            f"[{shown}]" if self.separator == "[" else f"{self.separator}{key}"
        )
        inspected = (name,) if type(key) is str else None
        if real_key not in self.real:
            guards.require(f"{code} not in {name}", f"{what} has been set", inspected)
            return MISSING
        if type(self.real) is defaultdict:
            guards.require(f"{code} in {name}", f"{what} is gone", inspected)
        path = source.path if source else key
        fetched = guards.fetch(self.source, path, f"{name}[{code}]", what, inspected)
        return self._wrap(key, self.real[real_key], fetched)

    def get(self, key: Any, default: Any = None) -> Any:
        value = self.writes[key] if key in self.writes else self.original(key)
        return default if value is MISSING else value

    def __contains__(self, key: object) -> bool:
        return self.get(key, MISSING) is not MISSING

    def __getitem__(self, key: Any) -> Any:
        if key not in self and getattr(self.real, "default_factory", None) is not None:
            if self.real.default_factory not in (dict, list, int, float):
                raise GraphBreak("an external defaultdict would call its factory")
            self[key] = self.env.effects.register(self.real.default_factory())
        if key not in self:
            raise KeyError(key)
        return self.get(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        if not self.is_writable:
            raise GraphBreak(f"it writes to {self.source.description}")
        self.env.effects.will_mutate(self.writes)
        was_deleted = self.writes.get(key) is MISSING
        if was_deleted and self.original(key) is MISSING:
            del self.writes[key]  # it comes last again
        elif was_deleted and self.separator == "[":
            raise GraphBreak(f"it changes the order of {self.source.description}")
        self._outdate(self._value_views)
        if self._key_views and (value is MISSING or key not in self):
            self._outdate(self._key_views)
        self.writes[key] = value

    def _outdate(self, views: list[object]) -> None:
        """Poison them: they are snapshots, where a real dict's views would follow the change."""
        while views:
            self.env.poison.mark(views.pop(), "a view of a dict that has since changed")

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
            guards, name, keys = self.env.guards, self.source.name, tuple(self.real)
            if all(type(key) is str for key in keys):
                test = f"tuple({name}) == {guards.constant(keys)}" if keys else f"not {name}"
                reason = f"the keys of {self.source.description} have changed"
                guards.require(test, reason, (name,))
                self._keys = keys
            else:
                source = self.env.derived(self.source, "tuple")
                self._keys = tuple(map(self.env.recorder.specialize, self.env.wrap(keys, source)))
        keys = tuple(dict.fromkeys((*self._keys, *self.writes)))
        return [key for key in keys if self.writes.get(key) is not MISSING]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._present())

    def __reversed__(self) -> Iterator[Any]:
        return iter(self._present()[::-1])

    def __len__(self) -> int:
        return len(self._present())

    def keys(self) -> Any:
        self._key_views.append(view := dict.fromkeys(self._present()).keys())
        return view

    def items(self) -> Any:
        self._value_views.append(view := self._snapshot().items())
        return view

    def values(self) -> Any:
        self._value_views.append(view := self._snapshot().values())
        return view

    def _snapshot(self) -> dict[Any, Any]:
        return {key: self[key] for key in self._present()}

    def copy(self) -> Any:
        if type(self.real) is defaultdict:
            raise GraphBreak("it copies an external defaultdict")
        return type(self.real)(self._snapshot())

    __hash__ = object.__hash__


class GuardedSlots(GuardedDict):
    """The slots of an object, or the content of a closure's cell."""

    is_slots = True

    def _load(self, key: Any) -> Any:
        guards, source = self.env.guards, self.source
        what = source.description + ("" if key == "cell_contents" else f".{key}")
        code = f"{guards.constant(_read_slot)}({source.name}, {key!r})"
        value = _read_slot(self.real, key)
        if value is not MISSING and key == "cell_contents":
            code = f"{source.name}.cell_contents"
        fetched = guards.fetch(source, key, code, what)
        return self._wrap(key, value, fetched)


def _read_slot(obj: object, name: str) -> Any:
    try:
        return object.__getattribute__(obj, name)
    except (AttributeError, ValueError):
        return MISSING


VALUE = "value"
"""The only key of a `GuardedContext`."""


class GuardedContext(GuardedDict):
    """The value of a context variable."""

    is_replayable = False

    def _load(self, key: Any) -> Any:
        guards, source = self.env.guards, self.source
        code = f"{source.name}.get({guards.constant(MISSING)})"
        fetched = guards.fetch(source, key, code, source.description)
        return self._wrap(key, self.real.get(MISSING), fetched)


class _GuardedItem(GuardedDict):
    """The item of a list or a dict whose key is an input of the program."""

    def has(self, key: Number) -> bool:
        """Whether it was there at the call."""
        name, code = self.source.name, self.env.inputs[key].name
        if type(self.real) is list:
            test = f"-len({name}) <= {code} < len({name})"
            found = -len(self.real) <= key.hint < len(self.real)
        else:
            test, found = f"{code} in {name}", key.hint in self.real
        reason = f"the keys of {self.source.description} have changed"
        self.env.guards.require(f"({test}) is {found}", reason)
        return found

    def _load(self, key: Any) -> Any:
        if not self.has(key):
            return MISSING
        source, of_key = self.source, self.env.inputs[key]
        code, what = f"{source.name}[{of_key.name}]", f"{source.description}[{of_key.description}]"
        fetched = self.env.guards.fetch(source, of_key.path, code, what)
        return self._wrap(key, self.real[key.hint], fetched)


class IndexedContainer(Internal):
    """An external list or dict that is used at one key only, which varies: `cache[self.layer]`.

    Any other use is a graph break, and the capture then starts again with an ordinary proxy.
    """

    def __init__(self, env: Environment, real: Any, source: Source) -> None:
        self._items = _GuardedItem(env, real, source)
        self._key: Number | None = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._items.real)

    def _refuse(self, *args: Any) -> Any:
        raise GraphBreak(f"it uses more than one item of {self._items.source.description}")

    __getattr__ = __iter__ = __eq__ = _refuse
    __hash__ = object.__hash__

    def _checked(self, key: Any, *, is_of_dict: bool = False) -> Any:
        """Two keys might be equal in a replay."""
        is_input = type(key) is Number and key in self._items.env.inputs
        if not is_input or not (self._key is None or self._key is key):
            self._refuse()
        if self.__class__ is list and (is_of_dict or not self._items.has(key)):
            self._refuse()
        self._key = key
        return key

    def __getitem__(self, key: Any) -> Any:
        return self._items[key] if self._checked(key) in self._items else self._refuse()

    def __setitem__(self, key: Any, value: Any) -> None:
        self._items[self._checked(key)] = self._refuse() if value is MISSING else value

    def __contains__(self, key: Any) -> bool:
        return self._checked(key, is_of_dict=True) in self._items

    def get(self, key: Any, default: Any = None) -> Any:
        return self._items.get(self._checked(key, is_of_dict=True), default)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        return self._items.setdefault(self._checked(key, is_of_dict=True), default)

    def __len__(self) -> int:
        items = self._items
        if self.__class__ is dict and items.writes:
            self._refuse()
        reason = f"the length of {items.source.description} has changed"
        items.env.guards.require(f"len({items.source.name}) == {len(items.real)}", reason)
        return len(items.real)
