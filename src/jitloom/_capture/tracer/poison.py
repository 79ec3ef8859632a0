"""Poison: objects whose state depends on the path taken, in a way that no phi can express.

A poisoned object costs nothing unless the function uses it again, which is a graph break.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar

from jitloom._capture.program.guards import Source
from jitloom._engine.ir.capture import GraphBreak
from jitloom._engine.tensor.aliasing import instance_dict

T = TypeVar("T")

Poisoned: TypeAlias = dict[int, tuple[Any, str]]
"""By `id`: an object, and a description of what it has become."""

_Links: TypeAlias = dict[int, list[Any]]
"""By the identity of an object's `_place`."""


class Poison:
    def __init__(self, source_of: Callable[[Any], Source | None]) -> None:
        self._source_of = source_of
        self._poisoned: Poisoned = {}
        self._originals: _Links = {}
        self._copies: _Links = {}

    def mark(self, value: Any, what: str) -> None:
        """Poison `value`. `what` describes it in the graph break that a later use causes."""
        if (source := self._source_of(value)) is not None:
            raise GraphBreak(f"it makes {source.description} {what}")
        for each in (value, _place(value)):
            self._poisoned[id(each)] = each, what

    def is_poisoned(self, value: Any) -> bool:
        return id(value) in self._poisoned

    def check(self, value: T) -> T:
        if id(value) in self._poisoned:
            raise GraphBreak(f"it uses {self._poisoned[id(value)][1]}")
        return value

    @contextmanager
    def tentatively(self) -> Iterator[None]:
        """Undo what the block has poisoned if it ends in a graph break."""
        poisoned = dict(self._poisoned)
        try:
            yield
        except GraphBreak:
            self._poisoned.clear()
            self._poisoned.update(poisoned)
            raise

    @contextmanager
    def in_arm(self) -> Iterator[Poisoned]:
        """Keep what the block poisons from the other arm, until it is passed to `merge`."""
        before, self._poisoned = self._poisoned, dict(self._poisoned)
        try:
            yield self._poisoned
        finally:
            self._poisoned = before

    def merge(self, poisoned: Poisoned) -> None:
        self._poisoned.update(poisoned)

    def may_alias(self, copy: Any, original: Any, in_its_arm: Poisoned) -> None:
        """`copy` is `original` on some path, so mutating either poisons the other."""
        key = id(_place(original))
        self._originals.setdefault(id(_place(copy)), []).append(original)
        self._copies.setdefault(key, []).append(copy)
        if found := in_its_arm.get(key) or self._poisoned.get(key):
            self.mark(copy, found[1])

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
            self.mark(other, "an object that may or may not be one that was changed")


def _place(value: Any) -> Any:
    """The object that is mutated when `value` is: its `__dict__`, or itself."""
    has_attributes = type(value).__dictoffset__ and not isinstance(value, list | dict | type)
    return instance_dict(value) if has_attributes else value


def _following(links: _Links, starts: list[Any]) -> list[Any]:
    found: dict[int, Any] = {}
    waiting = list(starts)
    while waiting:
        for each in links.get(id(_place(waiting.pop())), ()):
            if id(each) not in found:
                found[id(each)] = each
                waiting.append(each)
    return list(found.values())
