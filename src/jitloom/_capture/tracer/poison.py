"""Objects whose state depends on the path that was taken, in a way that no variable holds.

Such an object is *spoiled*. That costs nothing unless the function looks into it again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar

from jitloom._capture.program.guards import Source
from jitloom._engine.ir.capture import Uncapturable

T = TypeVar("T")

Spoiled: TypeAlias = dict[int, tuple[Any, str]]
"""By its identity: an object, and what it has become."""

_Links: TypeAlias = dict[int, list[Any]]
"""By the identity of an object's `_place`."""


class Doubts:
    def __init__(self, source_of: Callable[[Any], Source | None]) -> None:
        self._source_of = source_of
        self._spoiled: Spoiled = {}
        self._originals: _Links = {}
        self._copies: _Links = {}

    def spoil(self, value: Any, what: str) -> None:
        """From now on, nothing may look into `value`, which has become `what`."""
        if (source := self._source_of(value)) is not None:
            raise Uncapturable(f"it makes {source.description} {what}")
        for each in (value, _place(value)):
            self._spoiled[id(each)] = each, what

    def is_spoiled(self, value: Any) -> bool:
        return id(value) in self._spoiled

    def check(self, value: T) -> T:
        if id(value) in self._spoiled:
            raise Uncapturable(f"it uses {self._spoiled[id(value)][1]}")
        return value

    @contextmanager
    def tentatively(self) -> Iterator[None]:
        """If the block is given up, what it has spoiled is whole again."""
        spoiled = dict(self._spoiled)
        try:
            yield
        except Uncapturable:
            self._spoiled.clear()
            self._spoiled.update(spoiled)
            raise

    @contextmanager
    def on_a_path(self) -> Iterator[Spoiled]:
        """What the block spoils stays whole for the other path, until it is given to `adopt`."""
        before, self._spoiled = self._spoiled, dict(self._spoiled)
        try:
            yield self._spoiled
        finally:
            self._spoiled = before

    def adopt(self, spoiled: Spoiled) -> None:
        self._spoiled.update(spoiled)

    def entangle(self, copy: Any, original: Any, on_its_path: Spoiled) -> None:
        """On some path `copy` stands for `original`, so neither may change alone."""
        key = id(_place(original))
        self._originals.setdefault(id(_place(copy)), []).append(original)
        self._copies.setdefault(key, []).append(copy)
        if found := on_its_path.get(key) or self._spoiled.get(key):
            self.spoil(copy, found[1])

    def is_copy(self, value: Any) -> bool:
        return id(_place(value)) in self._originals

    def others(self, value: Any) -> list[Any]:
        """The objects that `value` may be."""
        originals = _following(self._originals, [value])
        found = originals + _following(self._copies, [value, *originals])
        return [each for each in found if _place(each) is not _place(value)]

    def before_change(self, place: Any) -> None:
        self.check(place)
        for other in self.others(place):
            self.spoil(other, "an object that may or may not be one that was changed")


def _place(value: Any) -> Any:
    """What is touched when `value` changes."""
    has_attributes = type(value).__dictoffset__ and not isinstance(value, list | dict | type)
    return object.__getattribute__(value, "__dict__") if has_attributes else value


def _following(links: _Links, starts: list[Any]) -> list[Any]:
    found: dict[int, Any] = {}
    waiting = list(starts)
    while waiting:
        for each in links.get(id(_place(waiting.pop())), ()):
            if id(each) not in found:
                found[id(each)] = each
                waiting.append(each)
    return list(found.values())
