"""Guard groups: the guards on a module and its contents, which are skipped while nothing changes.

A model has tens of guards for each of its layers. A shallow guard depends only on the referents of
some objects, so a `Fingerprint` of those stands for it.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from jitloom._capture.program.guards import GuardLine, listed
from jitloom._capture.replay.fingerprint import Fingerprint

MIN_LINES = 200
"""Fewer take no longer than a native call."""
FIRST_WAIT, MIN_HITS = 2, 16
"""A fingerprint is taken after so many passes, and after twice as many if the last had few hits."""

_VARIABLE = re.compile(r"(?<![\w'.])[orv]\d+\b")
_TARGET = re.compile(r"\b([orv]\d+) = ")


@dataclass(eq=False)
class GuardGroup:
    root: str
    """The variable that holds the module."""
    lines: list[GuardLine] = field(default_factory=list)
    variables: list[str] = field(default_factory=list)
    """That its lines set."""

    @property
    def inspected(self) -> list[str]:
        return list(dict.fromkeys(each for line in self.lines for each in line.inspected or ()))


def grouped(
    lines: Sequence[GuardLine], modules: Collection[str], written: Collection[str]
) -> list[GuardLine | GuardGroup]:
    """Each large group takes the place of its first line. A shallow guard has no side effect, and
    needs no guard from outside its group, so it may run earlier.

    `modules` and `written` are variables. What the replay itself writes belongs to no group.
    """
    groups: dict[str, GuardGroup] = {}
    owners: list[GuardGroup | None] = []
    for line in lines:
        group = None
        if line.inspected is not None:
            targets = _TARGET.findall(line.code)
            read = {*_VARIABLE.findall(line.code), *line.inspected[:1]}.difference(targets)
            for name in read.difference(groups).intersection(modules):
                groups[name] = GuardGroup(name)
            found = {groups.get(name) for name in read}
            if len(found) == 1 and read.isdisjoint(written) and (group := found.pop()):
                group.lines.append(line)
                group.variables += targets
                groups |= dict.fromkeys(targets, group)
        owners.append(group)
    result: list[GuardLine | GuardGroup] = []
    for line, group in zip(lines, owners, strict=True):
        if line.others:
            result += _split(line, groups)
        elif group is None or len(group.lines) < MIN_LINES:
            result.append(line)
        elif line is group.lines[0]:
            result.append(group)
    return result


def _split(line: GuardLine, groups: dict[str, GuardGroup]) -> Iterator[GuardLine]:
    """Have each large group supply the addresses of its own objects among the line's `others`."""
    by_group: dict[GuardGroup | None, list[str]] = {}
    inspected = {group: set(group.inspected) for group in set(groups.values())}
    for code in line.others:
        name = next(iter(_VARIABLE.findall(code)), "")
        group = groups.get(name)
        is_known = group and len(group.lines) >= MIN_LINES and name in inspected[group]
        is_known = is_known and (code == name or f"{name}._storage" in inspected[group])  # type: ignore[index]
        by_group.setdefault(group if is_known else None, []).append(code)
    for group, others in by_group.items():
        if group is None:
            yield line._replace(others=tuple(others))
            continue
        name = f"o{len(group.lines)}_{group.root}"
        group.lines.append(GuardLine(f"{name} = frozenset(map(id, [{listed(others)}]))", "", False))
        group.variables.append(name)
        yield GuardLine(f"{name}.isdisjoint({line.code})", line.failure, True)


class MemoizedGuards:
    """`check(root, False)` gives a list of the variables that others need, or else its miss.
    With True, that list is paired with one of the inspected objects.
    """

    check: Callable[[object, bool], Any]

    def __init__(self) -> None:
        self._fingerprint: Fingerprint | None = None
        self._hits = self._passes = 0
        self._wait = FIRST_WAIT

    def run(self, root: object) -> Any:
        if self._fingerprint and (found := self._fingerprint.results(root)) is not None:
            self._hits += 1
            return found
        if self._passes >= self._wait and type(found := self.check(root, True)) is tuple:
            fingerprint = Fingerprint(root, found[1], found[0])
            self._wait = FIRST_WAIT if self._hits >= MIN_HITS else 2 * self._wait
            self._hits = self._passes = 0
            # Another thread may have changed something while it was taken.
            found = self.check(root, False)
            self._fingerprint = fingerprint if type(found) is list else None
            return found
        found = self.check(root, False)
        self._passes += type(found) is list
        return found
