"""Phi insertion: merge the states of two arms, and close a loop's back edge.

A phi is a new variable, which a `Move` at the end of each predecessor block assigns.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from jitloom._capture.program.instructions import Array, Move, Moves
from jitloom._capture.program.numbers import (
    BindingTime,
    Number,
    array_type,
    hint_of,
    is_number,
    is_same,
)
from jitloom._capture.tracer import branch_state
from jitloom._capture.tracer.branch_state import Arm
from jitloom._capture.tracer.guarded_dict import PendingWrites
from jitloom._capture.tracer.recorder import opaque_grad_fn
from jitloom._capture.tracer.side_effects import with_attributes
from jitloom._capture.tracer.trace import Trace
from jitloom._capture.tracer.values import (
    MISSING,
    NOT_CARRIED,
    RESULT,
    STATUS,
    Scope,
    Stacked,
    Status,
    Union,
    is_constant,
)
from jitloom._engine.ir.capture import GraphBreak
from jitloom._engine.runtime.value import Value
from jitloom._engine.tensor.base import TensorBase
from jitloom._engine.tensor.context import CONTEXT
from jitloom._engine.tensor.tape import STOPPED, GradNode, Tracked

_IRRELEVANT = object()
"""Stands for a value that is dead in one arm."""


Path: TypeAlias = tuple[Hashable, ...]
"""The access path to a value, from the container or scope that holds it."""

State: TypeAlias = dict[Any, Any]
"""The entries of a dict, a scope or an object."""


class TensorPhi(NamedTuple):
    value: Value
    array: Array
    grad_fn: GradNode | None
    """None if both arms have the same one, which then needs no phi."""
    extents: list[Number | None]
    """A phi for each extent, or None where both arms agree."""


@dataclass
class LoopCarried:
    """The phis at a loop's header, and where each is stored."""

    scope: Scope
    """The scope of the frame that the loop is in."""
    numbers: dict[Path, Number] = field(default_factory=dict)
    arrays: dict[int, TensorPhi] = field(default_factory=dict)
    """By the identity of a storage."""
    paths: dict[int, tuple[Any, set[Path]]] = field(default_factory=dict)
    """By the identity of a new tensor or container: itself, and the paths to it."""


class Merge:
    """Merges two states, with a phi for each difference.

    With a `condition`, they are the arms of a branch. With `carried`, they are the states before
    and after an iteration, and only the first gets moves: the back edge supplies the others.
    """

    def __init__(
        self, first: Arm, second: Arm, condition: Number | None, carried: LoopCarried | None = None
    ) -> None:
        self.trace: Trace = first.trace
        self.recorder = self.trace.recorder
        self.arms = first, second
        self.condition, self.carried = condition, carried
        self.moves: tuple[list[Move], list[Move]] = [], []
        self._made: dict[tuple[int, int], tuple[Any, Any, Any]] = {}
        """By the `id`s of two objects: their merged object, and the two, to keep the `id`s valid.
        """

    def run(self) -> Any:
        """Set the merged state, and return the merged value."""
        first, second = self.arms
        places = [place for place, _ in (first.changes | second.changes).values()]
        value = self.value(first.value, second.value, ())
        others = [(p, self._place(p)) for p in places if not isinstance(p, TensorBase | GradNode)]
        tensors = [(h, self._in_place(h)) for h in _mutated_tensors(places, self.arms)]
        for arm, moves in zip(self.arms, self.moves, strict=True):
            if moves:
                arm.block.append(Moves(moves))
        for place, state in others:
            self.trace.effects.set(place, state)
        for tensor, tracked in tensors:
            writes = [arm.state(tensor) for arm in self.arms]
            self.trace.will_mutate_tensor(tensor)
            self.trace.front_end.overwrite(tensor, *tracked)
            self.trace.front_end.count_writes(tensor, writes)
        return value

    def value(self, a: Any, b: Any, path: Path) -> Any:
        if is_same(a, b) or (b is _IRRELEVANT and self.carried is None):
            return a
        if a is _IRRELEVANT and self.carried is None:
            return b
        is_alike = len({arm.signature(each) for arm, each in self._relevant(a, b)}) == 1
        if not is_alike and (lists := branch_state.as_stacks(self.arms, a, b)):
            made = self.value(*lists, path)
            self._may_alias(made, a, b)
            return made
        if not is_alike or Union in (type(a), type(b)):
            return self._union(a, b, path)
        like = b if a is _IRRELEVANT else a
        if is_number(like):
            return self._number(a, b, path)
        if (id(a), id(b)) not in self._made:
            made = self._tensor(a, b) if isinstance(like, TensorBase) else self._parts(a, b, path)
            self._made[id(a), id(b)] = made, a, b
        made = self._made[id(a), id(b)][0]
        if self.carried is not None and not is_constant(made):
            self.carried.paths.setdefault(id(made), (made, set()))[1].add(path)
        return made

    def _relevant(self, a: Any, b: Any) -> list[tuple[Arm, Any]]:
        pairs = zip(self.arms, (a, b), strict=True)
        return [(arm, each) for arm, each in pairs if each is not _IRRELEVANT]

    def _may_alias(self, made: Any, a: Any, b: Any) -> None:
        for arm, original in self._relevant(a, b):
            self.trace.poison.may_alias(made, original, arm.poisoned)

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
            return hints[0 if self.condition.hint else -1]  # the true one, so it can be specialized
        if self.carried is not None and abs(hints[-1]) > 1:
            return hints[-1]  # a loop's later hints agree with each other
        return max(hints)  # sizes of 0 and 1 fix shapes

    def _move(self, target: Array | Number, a: Any, b: Any) -> None:
        if a is not _IRRELEVANT:
            self.moves[0].append(Move(target, a))
        if b is not _IRRELEVANT and self.carried is None:
            self.moves[1].append(Move(target, b))

    def _parts(self, a: Any, b: Any, path: Path) -> Any:
        arm, like = self._relevant(a, b)[0]
        keys = arm.parts(like)
        if keys is None:
            is_old = self.trace.env.source_of(like) or is_constant(like)
            return like if is_old or b is _IRRELEVANT else NOT_CARRIED
        absent = dict.fromkeys(keys, _IRRELEVANT)
        first = absent if a is _IRRELEVANT else keys
        second = absent if b is _IRRELEVANT else self.arms[1].parts(b) or {}
        parts = {key: self.value(first[key], second[key], (*path, key)) for key in keys}
        made = self.trace.track_new(_rebuilt(like, parts))
        if not isinstance(like, tuple | slice):
            self._may_alias(made, a, b)
        return made

    def _paired(self, a: Any, b: Any) -> tuple[list[list[Any]], list[dict[int, int]]]:
        """Pair the options of both arms by signature, and give each arm's selector table."""
        pairs: dict[Hashable, list[Any]] = {}
        tables: list[dict[int, int]] = [{}, {}]
        for arm, given in self._relevant(a, b):
            n = 0 if arm is self.arms[0] else 1
            for code, option in _options_of(given).items():
                signature = _option_signature(arm, option, is_carried=self.carried is not None)
                while signature in pairs and not _has_room(pairs[signature][n], option):
                    signature = signature, "again"
                pair = pairs.setdefault(signature, [_IRRELEVANT] * 2)
                pair[n] = NOT_CARRIED if signature is NOT_CARRIED else option
                tables[n][code] = list(pairs).index(signature)
        return list(pairs.values()), tables

    def _union(self, a: Any, b: Any, path: Path) -> Any:
        pairs, tables = self._paired(a, b)
        options = {n: self.value(x, y, (*path, n)) for n, (x, y) in enumerate(pairs)}
        if len(options) == 1:
            return options[0]
        codes = [_translated(*each) for each in zip(self.arms, (a, b), tables, strict=True)]
        if self.condition is not None and all(map(is_same, codes, (0, 1))):
            selector = self.recorder.calculate("not", self.condition)
        else:
            selector = self._number(codes[0], codes[1], (*path, "selector"))
        return Union(selector, options)

    def _tensor(self, a: Any, b: Any) -> TensorBase:
        first = None if a is _IRRELEVANT else self.arms[0].tracked(a)
        second = None if b is _IRRELEVANT else self.arms[1].tracked(b)
        merged = self._array(first, second)
        assert merged.grad_fn is not None
        made = self.trace.front_end.tensor_class._of(merged.value, merged.grad_fn)
        self.trace.track_new(made)
        if self.carried is not None:
            self.carried.arrays[id(made._storage)] = merged
        view_infos = [arm.state(source).view_info for arm, source in self._relevant(a, b)]
        self.trace.front_end.merge_view_info(made, view_infos)
        self._merge_origins(made, a, b)
        for arm, source in self._relevant(a, b):
            condition = None if self.condition is None else ((self.condition, arm is self.arms[0]),)
            self.trace.aliases.link(made, source, condition, is_real=self._is_real(arm, source))
            if any(each is not source for each in self.trace.front_end.aliases_of(source)):
                self.trace.aliases.keep(source)
        return made

    def _merge_origins(self, made: TensorBase, a: Any, b: Any) -> None:
        origins = self.trace.origins
        b = b if self.carried is None else _IRRELEVANT  # it comes by the back edge
        codes: list[Any] = [x if x is _IRRELEVANT else origins.of(x) for x in (a, b)]
        origin = self.recorder.number(0, BindingTime.VARYING)
        self._move(origin, *codes)
        origins.add_phi(made, origin, [each for each in codes if each is not _IRRELEVANT])

    def _is_real(self, arm: Arm, tensor: TensorBase) -> bool:
        """False for a tensor from a trial iteration, which the program does not contain."""
        if self.carried is None:
            return True
        is_from_the_iteration = (self.trace.effects.created_at(tensor) or 0) > self.arms[1].start
        is_from_an_earlier_merge = arm is self.arms[0] and id(tensor) in self.carried.paths
        return not (is_from_the_iteration or is_from_an_earlier_merge)

    def _in_place(self, tensor: TensorBase) -> Tracked:
        a, b = [arm.tracked(tensor) for arm in self.arms]
        if self.arms[0].signature(tensor) != self.arms[1].signature(tensor):
            raise GraphBreak("a tensor is given another dtype or rank in place, in one branch")
        merged = self._array(a, b, keeps_grad_fn=a[1] is b[1])
        if self.carried is not None:
            self.carried.arrays[id(tensor._storage)] = merged
        return merged.value, merged.grad_fn or a[1]

    def _array(
        self, a: Tracked | None, b: Tracked | None, *, keeps_grad_fn: bool = False
    ) -> TensorPhi:
        """A phi for two tensors. None stands for one that is dead."""
        given = [each for each in (a, b) if each is not None]
        like = given[0][0].type
        extents = [self._extent(a, b, axis) for axis in range(len(like.shape))]
        shape = [old if new is None else new for old, new in zip(like.shape, extents, strict=True)]
        value, array = self.recorder.placeholder(array_type(shape, like.dtype))
        first, second = self.arms
        self._move(array, _edge(first, a, keeps_grad_fn), _edge(second, b, keeps_grad_fn))
        if keeps_grad_fn:
            return TensorPhi(value, array, None, extents)
        node = opaque_grad_fn(*[grad_fn for _, grad_fn in given])
        grad_fn = node if node.parents else STOPPED
        stops = [self.recorder.may_be_stopped(each) for _, each in given]
        array.may_be_stopped = any(stops) and not grad_fn.stopped
        self.recorder.add_phi(grad_fn, value, array, is_carried=self.carried is not None)
        return TensorPhi(value, array, grad_fn, extents)

    def _extent(self, a: Tracked | None, b: Tracked | None, axis: int) -> Any:
        """A phi for an extent, or None if it needs none."""
        first, second = [_IRRELEVANT if x is None else x[0].type.shape[axis] for x in (a, b)]
        if a is None or b is None:
            is_fixed = Number not in (type(first), type(second))
        else:
            is_fixed = is_same(first, second)
        return None if is_fixed else self._number(first, second, None)

    def _place(self, place: Any) -> Any:
        """The merged state of a container, a scope, an object or a flag."""
        a, b = [arm.state(place) for arm in self.arms]
        if isinstance(a, list):
            return self._list(place, a, b)
        if isinstance(a, set):
            if a != b:
                self.trace.poison.mark(place, "a set that depends on data")
            return a
        if place is CONTEXT:
            if a != b:
                raise GraphBreak("it changes a flag in one branch only")
            return a
        if type(place) is Scope:
            return self._entries(place, *_relevant(place, a, b, self.carried))
        state = self._entries(place, a, b)
        may_lack_keys = any(map(_may_be_missing, state.values()))
        if may_lack_keys and type(place) is PendingWrites:
            raise GraphBreak(f"it sets something in {place.owner.source.description} in one branch")
        if may_lack_keys or _is_reordered(place, a, b):
            self.trace.poison.mark(place, "a dict or an object whose keys depend on data")
        return state

    def _list(self, place: Any, a: list[Any], b: list[Any]) -> list[Any]:
        if len(a) != len(b) or branch_state.are_stacked_differently(a, b):
            a, b = branch_state.contents_as_stacks(self.arms, place, a, b) or (a, b)
        if len(a) != len(b):
            self.trace.poison.mark(place, "a list whose length depends on data")
            return a
        return [self.value(a[n], b[n], (id(place), n)) for n in range(len(a))]

    def _entries(self, place: Any, a: State, b: State) -> State:
        return {
            key: self.value(_entry(place, a, key), _entry(place, b, key), (id(place), key))
            for key in a | b
        }


def _has_room(present: Any, option: Any) -> bool:
    return present is _IRRELEVANT or is_same(present, option)


def _may_be_missing(value: Any) -> bool:
    return type(value) is Union and any(each is MISSING for each in value.options.values())


def _edge(arm: Arm, tracked: Tracked | None, without_grad_fn: bool) -> Any:
    if tracked is None:
        return _IRRELEVANT
    value, grad_fn = tracked
    with arm.trace.recorder.emitting_to(arm.block):
        return arm.trace.recorder.edge(value, STOPPED if without_grad_fn else grad_fn)


def _rebuilt(like: Any, parts: dict[Any, Any]) -> Any:
    """The inverse of `Arm.parts`."""
    kind = type(like)
    if issubclass(kind, tuple):
        return tuple.__new__(kind, parts.values())
    if kind is slice:
        return slice(*parts.values())
    if kind is Stacked:
        return Stacked(parts[0], like.are_numbers, like.first)
    if kind in (list, dict, OrderedDict):
        return list(parts.values()) if kind is list else kind(parts)
    return with_attributes(object.__new__(kind), parts)


def _entry(place: Any, state: State, key: Any) -> Any:
    if key in state:
        return state[key]
    return place.owner.original(key) if type(place) is PendingWrites else MISSING


def _is_reordered(place: Any, a: State, b: State) -> bool:
    """Whether a loop over a dict would meet the keys that both states have in different orders."""
    if type(place) in (Scope, PendingWrites) or not isinstance(place, dict):
        return False
    positions = {key: n for n, key in enumerate(b)}
    order = [positions[key] for key in a if key in positions]
    return order != sorted(order)


def _relevant(scope: Scope, a: State, b: State, carried: LoopCarried | None) -> tuple[State, State]:
    """The two states of a scope, with what is dead in one arm copied from the other."""
    if carried is not None:  # only an iteration that ends normally leads to another
        return (a, b | _outcome(a)) if scope is carried.scope else (a, b)
    if not scope.outlives_return:
        a = b | _outcome(a) if a[STATUS] is Status.RETURN else a
        b = a | _outcome(b) if b[STATUS] is Status.RETURN else b
    if a[RESULT] is MISSING or b[RESULT] is MISSING:
        result = {RESULT: b[RESULT] if a[RESULT] is MISSING else a[RESULT]}
        return a | result, b | result
    return a, b


def _outcome(state: State) -> State:
    return {STATUS: state[STATUS], RESULT: state[RESULT]}


def _options_of(value: Any) -> dict[int, Any]:
    return value.options if type(value) is Union else {0: value}


def _option_signature(arm: Arm, option: Any, *, is_carried: bool) -> Hashable:
    """An atomic object that each iteration creates anew cannot be loop-carried."""
    signature = arm.signature(option)
    is_opaque = signature == id(option) and not arm.trace.is_constant(option)
    is_new = is_opaque and arm.trace.env.source_of(option) is None
    return NOT_CARRIED if option is NOT_CARRIED or (is_carried and is_new) else signature


def _translated(arm: Arm, value: Any, table: dict[int, int]) -> Any:
    """The selector of `value`, renumbered by `table` for another union."""
    if type(value) is not Union:
        return value if value is _IRRELEVANT else table[0]
    with arm.trace.recorder.emitting_to(arm.block):
        codes = [table.get(code, 0) for code in range(max(table) + 1)]
        return arm.trace.recorder.calculate("choose", value.selector, *codes)


def _mutated_tensors(places: list[Any], arms: tuple[Arm, Arm]) -> list[TensorBase]:
    """One tensor for each storage whose value or grad_fn either arm has changed."""
    trace = arms[0].trace
    found: dict[int, TensorBase] = {}
    for tensor in places:
        if not isinstance(tensor, TensorBase):
            continue
        before = trace.effects.state_of(tensor)
        states = [arm.state(tensor) for arm in arms]
        if any(x.storage is not before.storage for x in states):
            raise GraphBreak("a tensor is given other storage in one branch")
        if any(x.grad_fn is before.grad_fn and x.is_stopped != before.is_stopped for x in states):
            raise GraphBreak("it stops the gradient of an older tensor in one branch")
        is_changed = any(x.differs_from(before) for x in states)
        # Of several that share a storage, one that has a grad_fn represents it.
        is_best = id(before.storage) not in found or not all(x.is_stopped for x in states)
        if is_changed and is_best and not trace.front_end.is_view(tensor):
            found[id(before.storage)] = tensor
    return list(found.values())


class _MissingPhiError(Exception):
    """The loop's header has no phi for something that the iteration has changed."""


def close_back_edge(head: Arm, end: Arm, carried: LoopCarried) -> bool:
    """Emit the back edge's moves into the block of `end`. False if the header lacks a phi."""
    try:
        _BackEdge(head, end, carried).run()
    except _MissingPhiError:
        return False
    return True


def _require(condition: object) -> None:
    if not condition:
        raise _MissingPhiError


class _BackEdge:
    def __init__(self, head: Arm, end: Arm, carried: LoopCarried) -> None:
        self.head, self.end, self.carried = head, end, carried
        self.trace = head.trace
        self.moves: list[Move] = []
        self.parents: list[tuple[GradNode, GradNode]] = []
        """Each loop-carried grad_fn, with the parent that it gains if the back edge closes."""
        self.replaced: dict[int, Any] = {}
        """By the `id` of a merged object, what the iteration leaves in its place."""
        self.visited: dict[int, set[Path]] = defaultdict(set)

    def run(self) -> None:
        places = [place for place, _ in self.end.changes.values()]
        self._places([p for p in places if type(p) is Scope])
        self._places([p for p in places if not isinstance(p, TensorBase | GradNode | Scope)])
        for tensor in _mutated_tensors(places, (self.head, self.end)):
            if id(tensor) not in self.replaced:
                self._array(tensor, tensor)
        for key in self.replaced:  # everywhere, or the head would keep aliases that have parted
            _require(self.visited[key] == self.carried.paths[key][1])
        self.end.block.append(Moves(self.moves))
        for grad_fn, parent in self.parents:
            grad_fn.parents = [*grad_fn.parents, parent]

    def _places(self, places: list[Any]) -> None:
        for place in places:
            if id(place) in self.replaced or self.trace.poison.is_poisoned(place):
                continue
            a, b = self.head.state(place), self.end.state(place)
            if place is CONTEXT or isinstance(a, set):
                _require(a == b)
                continue
            if isinstance(a, list):
                _require(len(a) == len(b))
                a, b = dict(enumerate(a)), dict(enumerate(b))
            elif type(place) is Scope:
                a, b = _relevant(place, a, b, self.carried)
            _require(not _is_reordered(place, a, b))
            for key in {**a, **b}:
                self._value(_entry(place, a, key), _entry(place, b, key), (id(place), key))

    def _value(self, a: Any, b: Any, path: Path) -> None:
        """`a` is the header's value at `path`, and `b` the value at the end of the iteration."""
        if is_same(a, b) or a is NOT_CARRIED:
            return
        if type(a) is Union:
            self._union(a, b, path)
            return
        _require(self.head.signature(a) == self.end.signature(b))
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
            if (origin := origins.of_phi(a)) is not None:
                code = origins.carried(origin, b, self.end.start)
                calculate = self.trace.recorder.calculate
                with self.trace.recorder.emitting_to(self.end.block):
                    is_older = calculate("le", code, self.end.start)  # or else it is UNKNOWN
                    self.moves.append(Move(origin, calculate("mul", code, is_older)))
            return
        _require(self.trace.poison.is_poisoned(a) or not self.trace.poison.is_poisoned(b))
        old, new = self.head.parts(a) or {}, self.end.parts(b) or {}
        for key in old:
            self._value(old[key], new[key], (*path, key))

    def _union(self, a: Union, b: Any, path: Path) -> None:
        _require(self.carried.numbers.get((*path, "selector")) is a.selector)
        codes = {_option_signature(self.head, x, is_carried=True): n for n, x in a.options.items()}
        table: dict[int, int] = {}
        taken: dict[int, Any] = {}
        for code, option in _options_of(b).items():
            signature = _option_signature(self.end, option, is_carried=True)
            _require(signature in codes)
            table[code] = n = codes[signature]
            if n in taken:
                _require(signature is NOT_CARRIED or is_same(taken[n], option))
            else:
                taken[n] = option
                self._value(a.options[n], option, (*path, n))
        self.moves.append(Move(a.selector, _translated(self.end, b, table)))

    def _array(self, a: TensorBase, b: TensorBase) -> None:
        _require(id(a._storage) in self.carried.arrays)
        _require(self.head.signature(a) == self.end.signature(b))
        value, array, grad_fn, extents = self.carried.arrays[id(a._storage)]
        (old, old_grad_fn), (new, new_grad_fn) = self.head.tracked(a), self.end.tracked(b)
        _require(old is value)
        if grad_fn is None:
            _require(new_grad_fn is old_grad_fn)
            new_grad_fn = STOPPED
        else:
            _require(old_grad_fn is grad_fn and (new_grad_fn.stopped or not grad_fn.stopped))
            may_be_stopped = self.trace.recorder.may_be_stopped
            _require(may_be_stopped(grad_fn) or not may_be_stopped(new_grad_fn))
            if not new_grad_fn.stopped:
                self.parents.append((grad_fn, new_grad_fn))
        for extent, before, after in zip(extents, old.type.shape, new.type.shape, strict=True):
            if extent is None:
                _require(is_same(before, after))
            else:
                self.moves.append(Move(extent, after))
        with self.trace.recorder.emitting_to(self.end.block):
            self.moves.append(Move(array, self.trace.recorder.edge(new, new_grad_fn)))
