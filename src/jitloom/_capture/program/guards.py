"""Guards: the flat Python that finds a call's inputs, and checks all else that it has read."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple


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


class GuardLine(NamedTuple):
    code: str
    failure: str
    """What has changed if it raises or, for a test, if it is false."""
    is_test: bool


class Guards:
    def __init__(self) -> None:
        self.lines: list[GuardLine] = []
        self.namespace: dict[str, Any] = {}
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

    def fetch(self, owner: Source, key: Hashable, code: str, description: str) -> Source:
        """For the part of `owner` that `code` gives, and that `key` tells from its other parts."""
        source = Source(f"o{len(self.lines)}", (*owner.path, key), description)
        self.run(f"{source.name} = {code}", f"{description} is gone")
        return source

    def run(self, code: str, failure: str) -> None:
        self.lines.append(GuardLine(code, failure, False))

    def require(self, code: str, failure: str) -> None:
        if code not in self._tested:
            self._tested.add(code)
            self.lines.append(GuardLine(code, failure, True))
