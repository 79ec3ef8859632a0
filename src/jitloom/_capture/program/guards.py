"""Guards: the flat Python that finds a call's inputs, and checks all else that it has read."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias


@dataclass(eq=False)
class Source:
    """How a replay finds an object from outside."""

    name: str
    """Of the variable that holds it."""
    path: tuple[Hashable, ...]
    """The same in every capture that finds it the same way."""
    description: str
    axis: int | None = None
    """If it is an extent of the array that is described."""

    @property
    def is_root(self) -> bool:
        """Whether it is the same object in every call. Its path is then that object's `id`."""
        return len(self.path) == 1


def listed(items: Iterable[str]) -> str:
    """With a comma after each, so that a single item makes a tuple too."""
    return "".join(f"{each}, " for each in items)


Inspected: TypeAlias = tuple[str, ...] | None
"""For a shallow guard, code for the objects whose classes and referents alone decide it. The first
is a variable, and each other is a referent of one before it."""


class GuardLine(NamedTuple):
    code: str
    failure: str
    """What has changed if it raises or, for a test, if it is false."""
    is_test: bool
    inspected: Inspected = None
    others: tuple[str, ...] = ()
    """If given, `code` is a set of addresses, and none of these objects may have one."""

    @property
    def text(self) -> str:
        if not self.others:
            return self.code
        return f"{self.code}.isdisjoint(map(id, [{listed(self.others)}]))"


class Guards:
    def __init__(self) -> None:
        self.lines: list[GuardLine] = []
        self.namespace: dict[str, Any] = {}
        self.modules: set[str] = set()
        """The variables that hold modules."""
        self.cache_misses: list[tuple[str, int]] = []
        """Each memoised function whose body the capture has run, and how many lines came before."""
        self._names: dict[int, str] = {}
        self._tested: set[str] = set()

    def constant(self, value: Any) -> str:
        """Code for `value`."""
        if value is None or type(value) is bool or (type(value) is int and abs(value) < 1 << 63):
            return repr(value)
        if type(value) is str and value.isidentifier():
            return repr(value)
        if id(value) not in self._names:
            self._names[id(value)] = name = f"k{len(self._names)}"
            self.namespace[name] = value
        return self._names[id(value)]

    def root(self, value: Any, description: str) -> Source:
        """For an object that is the same in every call."""
        return Source(self.constant(value), (id(value),), description)

    def fetch(
        self, owner: Source, key: Hashable, code: str, description: str, inspected: Inspected = None
    ) -> Source:
        """For the part of `owner` that `code` gives, and that `key` tells from its other parts."""
        source = Source(f"o{len(self.lines)}", (*owner.path, key), description)
        self.run(f"{source.name} = {code}", f"{description} is gone", inspected)
        return source

    def run(self, code: str, failure: str, inspected: Inspected = None) -> None:
        self.lines.append(GuardLine(code, failure, False, inspected))

    def require_distinct(self, items: str, count: int, others: Sequence[str], failure: str) -> None:
        """Guard that the list `items` has `count` different objects, and none of `others`."""
        if count and count + len(others) > 1:
            name = f"apart{len(self.lines)}"
            self.require(f"len({name} := set(map(id, {items}))) == {count}", failure)
            if others:
                self.lines.append(GuardLine(name, failure, True, others=tuple(others)))

    def require(self, code: str, failure: str, inspected: Inspected = None) -> None:
        if code not in self._tested:
            self._tested.add(code)
            self.lines.append(GuardLine(code, failure, True, inspected))
