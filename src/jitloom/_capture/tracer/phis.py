"""Where two paths meet: one state in place of two, with new variables where they differ.

The way from the end of a loop's round back to its head.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

from jitloom._capture.program.instructions import Array, Move, Moves
from jitloom._capture.program.numbers import (
    BindingTime,
    Number,
    array_type,
    hint_of,
    is_number,
    is_same,
)
from jitloom._capture.tracer import tensor_lists
from jitloom._capture.tracer.branch_state import (
    Carried,
    JoinedArray,
    Path,
    Side,
    State,
    changed_handles,
    entry,
    form_in_union,
    is_reordered,
    options_of,
    rebuilt,
    relevant,
    translated,
)
from jitloom._capture.tracer.guarded_dict import Overlay
from jitloom._capture.tracer.recorder import opaque_history
from jitloom._capture.tracer.trace import Trace
from jitloom._capture.tracer.values import LOST, MISSING, Scope, Union, is_constant
from jitloom._engine.ir.capture import Uncapturable
from jitloom._engine.tensor.base import TensorBase
from jitloom._engine.tensor.context import CONTEXT
from jitloom._engine.tensor.tape import STOPPED, GradNode, Tracked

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
        if not is_alike and (lists := tensor_lists.as_stacks(self.sides, a, b)):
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
        if len(a) != len(b) or tensor_lists.are_stacked_differently(a, b):
            a, b = tensor_lists.contents_as_stacks(self.sides, place, a, b) or (a, b)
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
                code, calculate = (
                    origins.carried(origin, b, self.end.start),
                    self.trace.recorder.calculate,
                )
                with self.trace.recorder.writing(self.end.block):
                    is_older = calculate("le", code, self.end.start)  # or else it is UNKNOWN
                    self.moves.append(Move(origin, calculate("mul", code, is_older)))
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
