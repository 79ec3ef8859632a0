"""Where two paths meet: one state in place of two, with new variables where they differ."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

from jitloom._engine.handles.handle import Handle
from jitloom._engine.handles.mode import GRAD, PRECISION
from jitloom._engine.handles.records import STOPPED, Record, Tracked
from jitloom._engine.ir.capture import Uncapturable
from jitloom._engine.runtime.value import Value
from jitloom.static._program.instructions import Array, Move, Moves
from jitloom.static._program.numbers import Host, Nature, Number, hint_of, is_number, is_same
from jitloom.static._program.shapes import array_type
from jitloom.static._tracing import growing
from jitloom.static._tracing.forms import Side, entry, options_of, rebuilt
from jitloom.static._tracing.journal import HandleState
from jitloom.static._tracing.overlays import Overlay
from jitloom.static._tracing.recorder import opaque_history
from jitloom.static._tracing.values import (
    LOST,
    MISSING,
    RESULT,
    STATUS,
    Scope,
    Status,
    Union,
    is_constant,
)

if TYPE_CHECKING:
    from jitloom.static._tracing.trace import Trace

Path: TypeAlias = tuple[Hashable, ...]
"""Leads to a value from the place that holds it."""

_IRRELEVANT = object()
"""In place of a value, on a path on which nobody will look at it."""


@dataclass
class Carried:
    """The variables that the joins at the head of a loop have made, and where each was put."""

    scope: Scope
    """Of the frame that the loop is in."""
    numbers: dict[Path, Number] = field(default_factory=dict)
    arrays: dict[int, tuple[Value, Array, Record | None, list[Number | None]]] = field(
        default_factory=dict
    )
    """By the identity of a cell. The record is None if the history is not carried."""
    paths: dict[int, tuple[Any, set[Path]]] = field(default_factory=dict)
    """By the identity of a new handle or container."""


class Join:
    """With a `condition`, of the two sides of a branch. With `carried`, at the head of a loop,
    of the state before a round and the state after it; only the first then gets moves.
    """

    def __init__(
        self, first: Side, second: Side, condition: Number | None, carried: Carried | None = None
    ) -> None:
        self.trace: Trace = first.trace
        self.recorder = self.trace.recorder
        self.sides = first, second
        self.condition, self.carried = condition, carried
        self.moves: tuple[list[Move], list[Move]] = [], []
        self._made: dict[tuple[int, int], tuple[Any, ...]] = {}

    def run(self) -> Any:
        """Set the joined state, and return the joined value."""
        first, second = self.sides
        places = [place for place, _ in (first.changes | second.changes).values()]
        value = self.value(first.value, second.value, ())
        others = [(p, self._place(p)) for p in places if not isinstance(p, Handle | Record)]
        handles = [(h, self._in_place(h)) for h in owners_among(self.trace, places, self.sides)]
        for side, moves in zip(self.sides, self.moves, strict=True):
            side.block += [Moves(moves)] if moves else []
        for place, state in others:
            self.trace.journal.set(place, state)
        for handle, tracked in handles:
            self.trace.touch_handle(handle)
            self.trace.front_end.overwrite(handle, *tracked)
        return value

    def value(self, a: Any, b: Any, path: Path) -> Any:
        if is_same(a, b) or (b is _IRRELEVANT and self.carried is None):
            return a
        if a is _IRRELEVANT and self.carried is None:
            return b
        forms = [s.form(x) for s, x in zip(self.sides, (a, b), strict=True) if x is not _IRRELEVANT]
        if len(set(forms)) > 1 and (lists := growing.as_stacks(self.sides, a, b)):
            return self.value(*lists, path)
        if Union in (type(a), type(b)) or len(set(forms)) > 1:
            return self._union(a, b, path)
        like = b if a is _IRRELEVANT else a
        if is_number(like):
            return self._number(a, b, path)
        if (id(a), id(b)) not in self._made:
            made = self._handle(a, b) if isinstance(like, Handle) else self._parts(a, b, path)
            self._made[id(a), id(b)] = made, a, b
        made = self._made[id(a), id(b)][0]
        if self.carried is not None and not is_constant(made):
            self.carried.paths.setdefault(id(made), (made, set()))[1].add(path)
        return made

    def _number(self, a: Any, b: Any, path: Path | None) -> Any:
        if self.condition is not None and type(a) is bool and type(b) is bool:
            return self.condition if a else self.recorder.calculate("not", self.condition)
        hints = [hint_of(each) for each in (a, b) if each is not _IRRELEVANT]
        natures = [x.nature for x in (a, b, self.condition) if type(x) is Number]
        nature = Nature.VARYING if self.condition is None else max(natures)
        if self.condition is not None and nature is not Nature.VARYING:
            hint = hints[0 if self.condition.hint else -1]  # the true one, so it can be pinned
        else:  # sizes of 0 and 1 fix shapes, and a loop's later hints agree with each other
            hint = hints[-1] if self.carried is not None and abs(hints[-1]) > 1 else max(hints)
        number = self.recorder.number(hint, nature)
        self._move(number, a, b)
        if self.carried is not None and path is not None:
            self.carried.numbers[path] = number
        return number

    def _move(self, target: Array | Number, *sources: Any) -> None:
        for moves, source in zip(self.moves, sources[: 1 if self.carried else 2], strict=False):
            if source is not _IRRELEVANT:
                moves.append(Move(target, source))

    def _parts(self, a: Any, b: Any, path: Path) -> Any:
        like, side = (b, self.sides[1]) if a is _IRRELEVANT else (a, self.sides[0])
        keys = side.parts(like)
        if keys is None:
            is_old = self.trace.outside.source_of(like) or is_constant(like)
            return like if is_old or b is _IRRELEVANT else LOST
        found: list[Any] = [
            defaultdict(lambda: _IRRELEVANT) if x is _IRRELEVANT else s.parts(x)
            for s, x in zip(self.sides, (a, b), strict=True)
        ]
        first, second = found
        parts = {key: self.value(first[key], second[key], (*path, key)) for key in keys}
        made = self.trace.born(rebuilt(like, parts))
        if not isinstance(like, tuple | slice):
            self.trace.entangle(made, [each for each in (a, b) if each is not _IRRELEVANT])
        return made

    def _union(self, a: Any, b: Any, path: Path) -> Any:
        pairs: dict[Hashable, list[Any]] = {}
        tables: list[dict[int, int]] = [{}, {}]
        for n, (side, given) in enumerate(zip(self.sides, (a, b), strict=True)):
            for code, option in options_of(given).items() if given is not _IRRELEVANT else ():
                form = form_in_union(side, option, is_carried=self.carried is not None)
                while pairs.setdefault(form, [_IRRELEVANT] * 2)[n] is not _IRRELEVANT:
                    if is_same(pairs[form][n], option):
                        break
                    form = form, "again"
                pairs[form][n] = LOST if form is LOST else option
                tables[n][code] = list(pairs).index(form)
        options = {n: self.value(x, y, (*path, n)) for n, (x, y) in enumerate(pairs.values())}
        if len(options) == 1:
            return options[0]
        codes = [self._code(*each) for each in zip(self.sides, (a, b), tables, strict=True)]
        if self.condition is not None and all(map(is_same, codes, (0, 1))):
            selector = self.recorder.calculate("not", self.condition)
        else:
            selector = self._number(codes[0], codes[1], (*path, "selector"))
        return Union(selector, options)

    def _code(self, side: Side, value: Any, table: dict[int, int]) -> Any:
        return _IRRELEVANT if value is _IRRELEVANT else translated(side, value, table)

    def _handle(self, a: Any, b: Any) -> Handle:
        given = [(s, x) for s, x in zip(self.sides, (a, b), strict=True) if x is not _IRRELEVANT]
        tracked = [s.tracked(x) for s, x in given]
        value, record, carried = self._array(
            _IRRELEVANT if a is _IRRELEVANT else tracked[0],
            _IRRELEVANT if b is _IRRELEVANT else tracked[-1],
        )
        made = self.trace.born(self.trace.front_end.handle._of(value, record))
        if self.carried is not None:
            self.carried.arrays[id(made._cell)] = carried
        for side, source in given:
            terms = None if self.condition is None else ((self.condition, side is self.sides[0]),)
            self.trace.aliases.link(made, source, terms, is_real=self._is_real(side, source))
        return made  # type: ignore[no-any-return]

    def _is_real(self, side: Side, handle: Handle) -> bool:
        if self.carried is None:
            return True
        is_from_the_round = (self.trace.journal.birth(handle) or 0) > self.sides[1].start
        return not is_from_the_round and not (side is self.sides[0] and self._is_made_here(handle))

    def _is_made_here(self, handle: Handle) -> bool:
        return self.carried is not None and id(handle) in self.carried.paths

    def _in_place(self, handle: Handle) -> Tracked:
        a, b = [side.tracked(handle) for side in self.sides]
        if self.sides[0].form(handle) != self.sides[1].form(handle):
            raise Uncapturable("an array is given another dtype or rank in place, on one path")
        value, record, carried = self._array(a, b, keeps_record=a[1] is b[1])
        if self.carried is not None:
            self.carried.arrays[id(handle._cell)] = carried
        return value, record

    def _array(self, a: Any, b: Any, *, keeps_record: bool = False) -> tuple[Value, Record, Any]:
        given = [each for each in (a, b) if each is not _IRRELEVANT]
        shape, extents = [], []
        for axis in range(len(given[0][0].type.shape)):
            sizes = [x if x is _IRRELEVANT else x[0].type.shape[axis] for x in (a, b)]
            known = [size for size in sizes if size is not _IRRELEVANT]
            is_fixed = is_same(known[0], known[-1]) and (len(known) == 2 or is_constant(known[0]))
            extents.append(None if is_fixed else self._number(sizes[0], sizes[1], None))
            shape.append(known[0] if is_fixed else extents[-1])
        value, array = self.recorder.placeholder(array_type(shape, given[0][0].type.dtype))
        sources = []
        for side, each in zip(self.sides, (a, b), strict=True):
            if each is not _IRRELEVANT:
                with self.recorder.writing(side.block):
                    each = self.recorder.edge(each[0], STOPPED if keeps_record else each[1])
            sources.append(each)
        self._move(array, *sources)
        if keeps_record:
            return value, a[1], (value, array, None, extents)
        history = opaque_history(*[record for _, record in given])
        record = history if history.parents else STOPPED
        self.recorder.joined(record, value, array, is_carried=self.carried is not None)
        return value, record, (value, array, record, extents)

    def _place(self, place: Any) -> Any:
        a, b = [side.state(place) for side in self.sides]
        if place is GRAD or place is PRECISION:
            if a != b:
                raise Uncapturable("it changes a flag on one path only")
            return a
        if isinstance(a, list):
            if len(a) != len(b) or growing.is_half_stacked(a, b):
                a, b = growing.contents_as_stacks(self.sides, place, a, b) or (a, b)
            if len(a) != len(b):
                return self.trace.spoil(place, "a list whose length depends on data", a)
            pairs = enumerate(zip(a, b, strict=True))
            return [self.value(x, y, (id(place), n)) for n, (x, y) in pairs]
        if isinstance(a, set):
            return a if a == b else self.trace.spoil(place, "a set that depends on data", a)
        if type(place) is Scope:
            a, b = relevant(place, a, b, self.carried)
        state = {
            key: self.value(entry(place, a, key), entry(place, b, key), (id(place), key))
            for key in {**a, **b}
        }
        may_lack = any(
            x is MISSING for v in state.values() if type(v) is Union for x in v.options.values()
        )
        if may_lack and type(place) is Overlay:
            raise Uncapturable(f"it sets something in {place.owner.source.description} on one path")
        if may_lack and type(place) is not Scope:
            self.trace.spoil(place, "a dict or an object whose keys depend on data", a)
        return state


def relevant(
    scope: Scope, a: dict[str, Any], b: dict[str, Any], carried: Carried | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Two states of a scope, made alike in whatever one of the paths has no more use for."""
    if carried is not None:  # only a round that ends normally leads to another
        return (a, b | {k: a[k] for k in (STATUS, RESULT)}) if scope is carried.scope else (a, b)

    def borrowing(own: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
        if own[STATUS] is Status.RETURN and not scope.outlives_return:
            return other | {key: own[key] for key in (STATUS, RESULT)}
        return own

    a = borrowing(a, b)
    b = borrowing(b, a)
    if a[RESULT] is MISSING or b[RESULT] is MISSING:
        result = {RESULT: b[RESULT] if a[RESULT] is MISSING else a[RESULT]}
        return a | result, b | result
    return a, b


def form_in_union(side: Side, option: Any, *, is_carried: bool) -> Hashable:
    """A loop cannot carry an object that each round makes anew and that has no parts to join."""
    form = side.form(option)
    is_opaque = form == id(option) and not is_constant(option, side.trace.front_end.constants)
    is_new = is_opaque and side.trace.outside.source_of(option) is None
    return LOST if option is LOST or (is_carried and is_new) else form


def translated(side: Side, value: Any, table: dict[int, int]) -> Host:
    """The code of the option that `value` holds, by another union's numbering."""
    if type(value) is not Union:
        return table[0]
    with side.trace.recorder.writing(side.block):
        codes = [table.get(code, 0) for code in range(max(table) + 1)]
        code: Host = side.trace.recorder.calculate("choose", value.selector, *codes)
    return code


def owners_among(trace: Trace, places: list[Any], sides: tuple[Side, Side]) -> list[Handle]:
    """One handle for each cell whose value or history is not the same on both sides."""
    found: dict[int, Handle] = {}
    for handle in places:
        if not isinstance(handle, Handle):
            continue
        own: HandleState = trace.journal.state_of(handle)
        a, b = [side.state(handle) for side in sides]
        if a.cell is not own.cell or b.cell is not own.cell:
            raise Uncapturable("an array is given other storage on one path")
        if any(x.record is own.record and x.is_stopped != own.is_stopped for x in (a, b)):
            raise Uncapturable("it stops the gradient of an older array on one path")
        is_changed = any(x.value is not own.value or x.record is not own.record for x in (a, b))
        is_best = id(own.cell) not in found or not (a.is_stopped and b.is_stopped)
        if is_changed and is_best and not trace.front_end.is_view(handle):
            found[id(own.cell)] = handle
    return list(found.values())
