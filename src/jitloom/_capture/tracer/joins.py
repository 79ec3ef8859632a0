"""Where two paths meet: one state in place of two, with new variables where they differ."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from jitloom._capture.program.instructions import Array, Move, Moves
from jitloom._capture.program.numbers import (
    BindingTime,
    Number,
    array_type,
    hint_of,
    is_number,
    is_same,
)
from jitloom._capture.tracer import growing
from jitloom._capture.tracer.forms import Side, rebuilt
from jitloom._capture.tracer.overlays import Overlay
from jitloom._capture.tracer.recorder import opaque_history
from jitloom._capture.tracer.sides import (
    Carried,
    JoinedArray,
    Path,
    State,
    changed_handles,
    entry,
    form_in_union,
    is_reordered,
    options_of,
    relevant,
    translated,
)
from jitloom._capture.tracer.values import LOST, MISSING, Scope, Union, is_constant
from jitloom._engine.ir.capture import Uncapturable
from jitloom._engine.tensor.base import TensorBase
from jitloom._engine.tensor.context import CONTEXT
from jitloom._engine.tensor.tape import STOPPED, GradNode, Tracked

if TYPE_CHECKING:
    from jitloom._capture.tracer.trace import Trace

_IRRELEVANT = object()
"""In place of a value, on a path on which nobody will look at it."""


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
        self._made: dict[tuple[int, int], tuple[Any, Any, Any]] = {}
        """By the identities of two objects: what joins them, and they themselves."""

    def run(self) -> Any:
        """Set the joined state, and return the joined value."""
        first, second = self.sides
        places = [place for place, _ in (first.changes | second.changes).values()]
        value = self.value(first.value, second.value, ())
        others = [(p, self._place(p)) for p in places if not isinstance(p, TensorBase | GradNode)]
        handles = [(h, self._in_place(h)) for h in changed_handles(places, self.sides)]
        for side, moves in zip(self.sides, self.moves, strict=True):
            if moves:
                side.block.append(Moves(moves))
        for place, state in others:
            self.trace.journal.set(place, state)
        for handle, tracked in handles:
            writes = [side.state(handle).writes for side in self.sides]
            self.trace.touch_handle(handle)
            self.trace.front_end.overwrite(handle, *tracked)
            self.trace.front_end.count_writes(handle, writes)
        return value

    def value(self, a: Any, b: Any, path: Path) -> Any:
        if is_same(a, b) or (b is _IRRELEVANT and self.carried is None):
            return a
        if a is _IRRELEVANT and self.carried is None:
            return b
        is_alike = len({side.form(each) for side, each in self._relevant(a, b)}) == 1
        if not is_alike and (lists := growing.as_stacks(self.sides, a, b)):
            made = self.value(*lists, path)
            self._entangle(made, a, b)
            return made
        if not is_alike or Union in (type(a), type(b)):
            return self._union(a, b, path)
        like = b if a is _IRRELEVANT else a
        if is_number(like):
            return self._number(a, b, path)
        if (id(a), id(b)) not in self._made:
            made = self._handle(a, b) if isinstance(like, TensorBase) else self._parts(a, b, path)
            self._made[id(a), id(b)] = made, a, b
        made = self._made[id(a), id(b)][0]
        if self.carried is not None and not is_constant(made):
            self.carried.paths.setdefault(id(made), (made, set()))[1].add(path)
        return made

    def _relevant(self, a: Any, b: Any) -> list[tuple[Side, Any]]:
        pairs = zip(self.sides, (a, b), strict=True)
        return [(side, each) for side, each in pairs if each is not _IRRELEVANT]

    def _entangle(self, made: Any, a: Any, b: Any) -> None:
        for side, original in self._relevant(a, b):
            self.trace.doubts.entangle(made, original, side.spoiled)

    def _number(self, a: Any, b: Any, path: Path | None) -> Any:
        if self.condition is not None and type(a) is bool and type(b) is bool:
            return self.condition if a else self.recorder.calculate("not", self.condition)
        binding_times = [x.binding_time for x in (a, b, self.condition) if type(x) is Number]
        binding_time = BindingTime.VARYING if self.condition is None else max(binding_times)
        hints = [hint_of(each) for _, each in self._relevant(a, b)]
        number = self.recorder.number(self._hint(hints, binding_time), binding_time)
        self._move(number, a, b)
        if self.carried is not None and path is not None:
            self.carried.numbers[path] = number
        return number

    def _hint(self, hints: list[Any], binding_time: BindingTime) -> Any:
        if self.condition is not None and binding_time is not BindingTime.VARYING:
            return hints[0 if self.condition.hint else -1]  # the true one, so it can be pinned
        if self.carried is not None and abs(hints[-1]) > 1:
            return hints[-1]  # a loop's later hints agree with each other
        return max(hints)  # sizes of 0 and 1 fix shapes

    def _move(self, target: Array | Number, a: Any, b: Any) -> None:
        if a is not _IRRELEVANT:
            self.moves[0].append(Move(target, a))
        if b is not _IRRELEVANT and self.carried is None:
            self.moves[1].append(Move(target, b))

    def _parts(self, a: Any, b: Any, path: Path) -> Any:
        side, like = self._relevant(a, b)[0]
        keys = side.parts(like)
        if keys is None:
            is_old = self.trace.outside.source_of(like) or is_constant(like)
            return like if is_old or b is _IRRELEVANT else LOST
        absent = dict.fromkeys(keys, _IRRELEVANT)
        first = absent if a is _IRRELEVANT else keys
        second = absent if b is _IRRELEVANT else self.sides[1].parts(b) or {}
        parts = {key: self.value(first[key], second[key], (*path, key)) for key in keys}
        made = self.trace.born(rebuilt(like, parts))
        if not isinstance(like, tuple | slice):
            self._entangle(made, a, b)
        return made

    def _paired(self, a: Any, b: Any) -> tuple[list[list[Any]], list[dict[int, int]]]:
        """The options of both sides in pairs of one form, and each side's codes for the pairs."""
        pairs: dict[Hashable, list[Any]] = {}
        tables: list[dict[int, int]] = [{}, {}]
        for side, given in self._relevant(a, b):
            n = 0 if side is self.sides[0] else 1
            for code, option in options_of(given).items():
                form = form_in_union(side, option, is_carried=self.carried is not None)
                while form in pairs and not _has_room(pairs[form][n], option):
                    form = form, "again"
                pairs.setdefault(form, [_IRRELEVANT] * 2)[n] = LOST if form is LOST else option
                tables[n][code] = list(pairs).index(form)
        return list(pairs.values()), tables

    def _union(self, a: Any, b: Any, path: Path) -> Any:
        pairs, tables = self._paired(a, b)
        options = {n: self.value(x, y, (*path, n)) for n, (x, y) in enumerate(pairs)}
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

    def _handle(self, a: Any, b: Any) -> TensorBase:
        first = None if a is _IRRELEVANT else self.sides[0].tracked(a)
        second = None if b is _IRRELEVANT else self.sides[1].tracked(b)
        joined = self._array(first, second)
        assert joined.record is not None
        made: TensorBase = self.trace.born(
            self.trace.front_end.handle._of(joined.value, joined.record)
        )
        if self.carried is not None:
            self.carried.arrays[id(made._storage)] = joined
        structures = [side.state(source).structure for side, source in self._relevant(a, b)]
        self.trace.front_end.take_form(made, structures)
        self._join_origins(made, a, b)
        for side, source in self._relevant(a, b):
            terms = None if self.condition is None else ((self.condition, side is self.sides[0]),)
            self.trace.aliases.link(made, source, terms, is_real=self._is_real(side, source))
            if any(each is not source for each in self.trace.front_end.related(source)):
                self.trace.aliases.keep(source)
        return made

    def _join_origins(self, made: TensorBase, a: Any, b: Any) -> None:
        origins = self.trace.origins
        b = b if self.carried is None else _IRRELEVANT  # it comes by the back edge
        codes: list[Any] = [x if x is _IRRELEVANT else origins.of(x) for x in (a, b)]
        origin = self.recorder.number(0, BindingTime.VARYING)
        self._move(origin, *codes)
        origins.joined(made, origin, [each for each in codes if each is not _IRRELEVANT])

    def _is_real(self, side: Side, handle: TensorBase) -> bool:
        """A loop's handles are not, if they stem from a round that was only tried."""
        if self.carried is None:
            return True
        is_from_the_round = (self.trace.journal.birth(handle) or 0) > self.sides[1].start
        is_from_an_earlier_join = side is self.sides[0] and id(handle) in self.carried.paths
        return not (is_from_the_round or is_from_an_earlier_join)

    def _in_place(self, handle: TensorBase) -> Tracked:
        a, b = [side.tracked(handle) for side in self.sides]
        if self.sides[0].form(handle) != self.sides[1].form(handle):
            raise Uncapturable("an array is given another dtype or rank in place, on one path")
        joined = self._array(a, b, keeps_record=a[1] is b[1])
        if self.carried is not None:
            self.carried.arrays[id(handle._storage)] = joined
        return joined.value, joined.record or a[1]

    def _array(
        self, a: Tracked | None, b: Tracked | None, *, keeps_record: bool = False
    ) -> JoinedArray:
        """None stands for an array that is irrelevant."""
        given = [each for each in (a, b) if each is not None]
        like = given[0][0].type
        extents = [self._extent(a, b, axis) for axis in range(len(like.shape))]
        shape = [
            size if new is None else new for size, new in zip(like.shape, extents, strict=True)
        ]
        value, array = self.recorder.placeholder(array_type(shape, like.dtype))
        first, second = self.sides
        self._move(array, _edge(first, a, keeps_record), _edge(second, b, keeps_record))
        if keeps_record:
            return JoinedArray(value, array, None, extents)
        history = opaque_history(*[record for _, record in given])
        record = history if history.parents else STOPPED
        stops = [self.recorder.may_be_stopped(each) for _, each in given]
        array.may_be_stopped = any(stops) and not record.stopped
        self.recorder.joined(record, value, array, is_carried=self.carried is not None)
        return JoinedArray(value, array, record, extents)

    def _extent(self, a: Tracked | None, b: Tracked | None, axis: int) -> Any:
        """A new number, or None if the extent needs none."""
        first, second = [_IRRELEVANT if x is None else x[0].type.shape[axis] for x in (a, b)]
        if a is None or b is None:
            is_fixed = Number not in (type(first), type(second))
        else:
            is_fixed = is_same(first, second)
        return None if is_fixed else self._number(first, second, None)

    def _place(self, place: Any) -> Any:
        """The joined state of a container, a scope, an object or a flag."""
        a, b = [side.state(place) for side in self.sides]
        if isinstance(a, list):
            return self._list(place, a, b)
        if isinstance(a, set):
            if a != b:
                self.trace.doubts.spoil(place, "a set that depends on data")
            return a
        if place is CONTEXT:
            if a != b:
                raise Uncapturable("it changes a flag on one path only")
            return a
        if type(place) is Scope:
            return self._entries(place, *relevant(place, a, b, self.carried))
        state = self._entries(place, a, b)
        may_lack_keys = any(map(_may_be_missing, state.values()))
        if may_lack_keys and type(place) is Overlay:
            raise Uncapturable(f"it sets something in {place.owner.source.description} on one path")
        if may_lack_keys or is_reordered(place, a, b):
            self.trace.doubts.spoil(place, "a dict or an object whose keys depend on data")
        return state

    def _list(self, place: Any, a: list[Any], b: list[Any]) -> list[Any]:
        if len(a) != len(b) or growing.are_stacked_differently(a, b):
            a, b = growing.contents_as_stacks(self.sides, place, a, b) or (a, b)
        if len(a) != len(b):
            self.trace.doubts.spoil(place, "a list whose length depends on data")
            return a
        return [self.value(a[n], b[n], (id(place), n)) for n in range(len(a))]

    def _entries(self, place: Any, a: State, b: State) -> State:
        return {
            key: self.value(entry(place, a, key), entry(place, b, key), (id(place), key))
            for key in a | b
        }


def _has_room(present: Any, option: Any) -> bool:
    return present is _IRRELEVANT or is_same(present, option)


def _may_be_missing(value: Any) -> bool:
    return type(value) is Union and any(each is MISSING for each in value.options.values())


def _edge(side: Side, tracked: Tracked | None, without_history: bool) -> Any:
    if tracked is None:
        return _IRRELEVANT
    value, record = tracked
    with side.trace.recorder.writing(side.block):
        return side.trace.recorder.edge(value, STOPPED if without_history else record)
