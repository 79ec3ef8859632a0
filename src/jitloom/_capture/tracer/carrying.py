"""The way from the end of a loop's round back to its head."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from jitloom._capture.program.instructions import Move, Moves
from jitloom._capture.program.numbers import is_number, is_same
from jitloom._capture.tracer.forms import Side
from jitloom._capture.tracer.sides import (
    Carried,
    Path,
    changed_handles,
    entry,
    form_in_union,
    is_reordered,
    options_of,
    relevant,
    translated,
)
from jitloom._capture.tracer.values import LOST, Scope, Union
from jitloom._engine.tensor.base import TensorBase
from jitloom._engine.tensor.context import CONTEXT
from jitloom._engine.tensor.tape import STOPPED, GradNode


class _TooNarrowError(Exception):
    """The state at the head has no variable for something that the round has changed."""


def carry(head: Side, end: Side, carried: Carried) -> bool:
    """Write the moves that lead from `end` to `head` into the end's block, if there are such."""
    try:
        _BackEdge(head, end, carried).run()
    except _TooNarrowError:
        return False
    return True


def _require(condition: object) -> None:
    if not condition:
        raise _TooNarrowError


class _BackEdge:
    def __init__(self, head: Side, end: Side, carried: Carried) -> None:
        self.head, self.end, self.carried = head, end, carried
        self.trace = head.trace
        self.moves: list[Move] = []
        self.parents: list[tuple[GradNode, GradNode]] = []
        """Each carried record, with the parent that it gains if the way back is found."""
        self.replaced: dict[int, Any] = {}
        """By the identity of an object that a join has made, what the round leaves in its place."""
        self.visited: dict[int, set[Path]] = defaultdict(set)

    def run(self) -> None:
        places = [place for place, _ in self.end.changes.values()]
        self._places([p for p in places if type(p) is Scope])
        self._places([p for p in places if not isinstance(p, TensorBase | GradNode | Scope)])
        for handle in changed_handles(places, (self.head, self.end)):
            if id(handle) not in self.replaced:
                self._array(handle, handle)
        for key in self.replaced:  # everywhere, or the head would keep aliases that have parted
            _require(self.visited[key] == self.carried.paths[key][1])
        self.end.block.append(Moves(self.moves))
        for record, parent in self.parents:
            record.parents = [*record.parents, parent]

    def _places(self, places: list[Any]) -> None:
        for place in places:
            if id(place) in self.replaced or self.trace.doubts.is_spoiled(place):
                continue
            a, b = self.head.state(place), self.end.state(place)
            if place is CONTEXT or isinstance(a, set):
                _require(a == b)
                continue
            if isinstance(a, list):
                _require(len(a) == len(b))
                a, b = dict(enumerate(a)), dict(enumerate(b))
            elif type(place) is Scope:
                a, b = relevant(place, a, b, self.carried)
            _require(not is_reordered(place, a, b))
            for key in {**a, **b}:
                self._value(entry(place, a, key), entry(place, b, key), (id(place), key))

    def _value(self, a: Any, b: Any, path: Path) -> None:
        """`a` is what the head has at `path`, and `b` what the round leaves there."""
        if is_same(a, b) or a is LOST:
            return
        if type(a) is Union:
            self._union(a, b, path)
            return
        _require(self.head.form(a) == self.end.form(b))
        if is_number(a):
            _require(self.carried.numbers.get(path) is a)
            self.moves.append(Move(a, b))
        else:
            self._object(a, b, path)

    def _object(self, a: Any, b: Any, path: Path) -> None:
        _require(id(a) in self.carried.paths)
        self.visited[id(a)].add(path)
        if id(a) in self.replaced:
            _require(self.replaced[id(a)] is b)
            return
        self.replaced[id(a)] = b
        if isinstance(a, TensorBase):
            self._array(a, b)
            origins = self.trace.origins
            if (origin := origins.of_join(a)) is not None:
                with self.trace.recorder.writing(self.end.block):
                    self.moves.append(Move(origin, origins.carried(origin, b, self.end.start)))
            return
        _require(self.trace.doubts.is_spoiled(a) or not self.trace.doubts.is_spoiled(b))
        old, new = self.head.parts(a) or {}, self.end.parts(b) or {}
        for key in old:
            self._value(old[key], new[key], (*path, key))

    def _union(self, a: Union, b: Any, path: Path) -> None:
        _require(self.carried.numbers.get((*path, "selector")) is a.selector)
        codes = {form_in_union(self.head, x, is_carried=True): n for n, x in a.options.items()}
        table: dict[int, int] = {}
        taken: dict[int, Any] = {}
        for code, option in options_of(b).items():
            form = form_in_union(self.end, option, is_carried=True)
            _require(form in codes)
            table[code] = n = codes[form]
            if n in taken:
                _require(form is LOST or is_same(taken[n], option))
            else:
                taken[n] = option
                self._value(a.options[n], option, (*path, n))
        self.moves.append(Move(a.selector, translated(self.end, b, table)))

    def _array(self, a: TensorBase, b: TensorBase) -> None:
        _require(id(a._storage) in self.carried.arrays and self.head.form(a) == self.end.form(b))
        value, array, record, extents = self.carried.arrays[id(a._storage)]
        (old, old_record), (new, new_record) = self.head.tracked(a), self.end.tracked(b)
        _require(old is value)
        if record is None:
            _require(new_record is old_record)
            new_record = STOPPED
        else:
            _require(old_record is record and (new_record.stopped or not record.stopped))
            may_be_stopped = self.trace.recorder.may_be_stopped
            _require(may_be_stopped(record) or not may_be_stopped(new_record))
            if not new_record.stopped:
                self.parents.append((record, new_record))
        for extent, before, after in zip(extents, old.type.shape, new.type.shape, strict=True):
            if extent is None:
                _require(is_same(before, after))
            else:
                self.moves.append(Move(extent, after))
        with self.trace.recorder.writing(self.end.block):
            self.moves.append(Move(array, self.trace.recorder.edge(new, new_record)))
