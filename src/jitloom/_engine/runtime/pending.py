"""The pending graph: `record` adds a call to it, and `gather` finds the part that a flush needs."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import count
from operator import attrgetter
from typing import Any, NamedTuple

from jitloom._engine.runtime.value import Value

_SERIAL = attrgetter("serial")


class PendingGraph(NamedTuple):
    """A value's slot is its position in `calls`, or `~position` in `leaves`."""

    calls: list[Value]
    """In the order of recording."""
    leaves: list[Value]
    key: tuple[Any, ...]
    """Equal only for the same calls, connected alike, on leaves of the same types and layouts."""


def reachable(roots: Iterable[Value]) -> list[Value]:
    """The pending values that `roots` depend on, themselves included, in the order of recording."""
    seen = set(roots)
    found = list(seen)
    for value in found:
        for arg in value.args:
            if arg.call is not None and arg not in seen:
                seen.add(arg)
                found.append(arg)
    found.sort(key=_SERIAL)
    return found


def gather(roots: Iterable[Value]) -> PendingGraph:
    calls = reachable(roots)
    slots = dict(zip(calls, count()))
    leaves: list[Value] = []
    key: list[Any] = []
    for value in calls:
        key.append(value.call)
        for arg in value.args:
            slot = slots.get(arg)
            if slot is None:
                slot = slots[arg] = ~len(leaves)
                leaves.append(arg)
                key += arg.type, arg.order
            key.append(slot)
    return tuple.__new__(PendingGraph, (calls, leaves, tuple(key)))  # quicker than its constructor
