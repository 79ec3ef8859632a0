"""The state at the end of a branch's arm, and which values of two arms can be merged.

Lists of different lengths merge as a tensor list: one tensor, stacked along axis 0.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple, TypeAlias

from jitloom._capture.program.instructions import Array, Block
from jitloom._capture.program.numbers import Host, Number, is_number
from jitloom._capture.tracer.guarded_dict import PendingWrites
from jitloom._capture.tracer.poison import Poisoned
from jitloom._capture.tracer.side_effects import Changes, TensorState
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
    is_engine_class,
    is_internal,
    is_written_in_python,
    stacked_in,
)
from jitloom._engine.ir.capture import GraphBreak
from jitloom._engine.ir.dtypes import DType
from jitloom._engine.ops import creation, manipulation
from jitloom._engine.runtime.value import WEAK_TYPES, Value
from jitloom._engine.tensor.base import TensorBase, apply
from jitloom._engine.tensor.tape import STOPPED, GradNode, Tracked

_STATEFUL_MODULES = "collections.", "functools.", "_thread."
"""The modules whose classes keep state that a copy of their attributes would not carry on."""


class _Slot(NamedTuple):
    name: str


@dataclass
class Arm:
    """One arm of a branch, or one iteration: its instructions, final state and value."""

    trace: Trace
    block: Block
    changes: Changes = field(default_factory=dict)
    value: Any = None
    start: int = 0
    """When it began, by the clock of `SideEffects`."""
    poisoned: Poisoned = field(default_factory=dict)

    def state(self, place: Any) -> Any:
        found = self.changes.get(id(place))
        return self.trace.effects.state_of(place) if found is None else found[1]

    def tracked(self, tensor: TensorBase) -> Tracked:
        if not self.trace.front_end.is_view(tensor):
            state = self.state(tensor)
            return state.value, state.grad_fn
        with self.trace.effects.transaction(), self.trace.recorder.emitting_to(self.block):
            self.trace.effects.apply(self.changes)
            self.trace.will_mutate_tensor(tensor)
            return tensor._tracked()

    def parts(self, value: Any) -> dict[Any, Any] | None:
        """The components of `value` by position, key or name; None if it is atomic."""
        kind = type(value)
        if issubclass(kind, tuple):
            return dict(enumerate(value))
        if kind is slice:
            return dict(enumerate((value.start, value.stop, value.step)))
        if kind is Stacked:
            return {0: value.tensor}
        if self.trace.env.source_of(value) is not None:
            return None
        if kind in (list, dict, OrderedDict):
            state = self.state(value)
            return dict(enumerate(state)) if kind is list else state
        if self.trace.is_constant(value) or not is_plain_object(kind):
            return None
        attributes = self.state(vars(value)) if hasattr(value, "__dict__") else {}
        slots = {_Slot(name): part for name, part in self.state(value).items()}
        return attributes | slots

    def signature(self, value: Any) -> Any:
        """Equal for values that can be merged."""
        if isinstance(value, TensorBase):
            state, front_end = self.state(value), self.trace.front_end
            type = state.value.type
            return TensorBase, type.dtype, len(type.shape), front_end.signature(state.view_info)
        if value.__class__ is Stacked:
            return Stacked, value.are_numbers, *map(id, value.first)
        if is_number(value):
            return value.__class__
        if (parts := self.parts(value)) is not None:
            return value.__class__, *map(_key_signature, parts)
        return (str, value) if isinstance(value, str) else id(value)


def _key_signature(key: Any) -> Hashable:
    return id(key) if isinstance(key, TensorBase) else key


def is_plain_object(kind: type) -> bool:
    """Whether its instances are nothing but their attributes, and belong to the user."""
    if kind is object or is_internal(kind) or issubclass(kind, TensorBase):
        return False
    return all(
        is_written_in_python(base)
        and not is_engine_class(base)
        and not f"{base.__module__}.".startswith(_STATEFUL_MODULES)
        for base in kind.__mro__[:-1]
    )


def rebuilt(like: Any, parts: dict[Any, Any]) -> Any:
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
    made = object.__new__(kind)
    for key, value in parts.items():
        if type(key) is _Slot:
            object.__setattr__(made, key.name, value)
        else:
            vars(made)[key] = value
    return made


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


def entry(place: Any, state: State, key: Any) -> Any:
    if key in state:
        return state[key]
    return place.owner.original(key) if type(place) is PendingWrites else MISSING


def is_reordered(place: Any, a: State, b: State) -> bool:
    """Whether a loop over a dict would meet the keys that both states have in different orders."""
    if type(place) in (Scope, PendingWrites) or not isinstance(place, dict):
        return False
    positions = {key: n for n, key in enumerate(b)}
    order = [positions[key] for key in a if key in positions]
    return order != sorted(order)


def relevant(scope: Scope, a: State, b: State, carried: LoopCarried | None) -> tuple[State, State]:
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


def options_of(value: Any) -> dict[int, Any]:
    return value.options if type(value) is Union else {0: value}


def option_signature(arm: Arm, option: Any, *, is_carried: bool) -> Hashable:
    """An atomic object that each iteration creates anew cannot be loop-carried."""
    signature = arm.signature(option)
    is_opaque = signature == id(option) and not arm.trace.is_constant(option)
    is_new = is_opaque and arm.trace.env.source_of(option) is None
    return NOT_CARRIED if option is NOT_CARRIED or (is_carried and is_new) else signature


def translated(arm: Arm, value: Any, table: dict[int, int]) -> Host:
    """The selector of `value`, renumbered by `table` for another union."""
    if type(value) is not Union:
        return table[0]
    with arm.trace.recorder.emitting_to(arm.block):
        codes = [table.get(code, 0) for code in range(max(table) + 1)]
        code: Host = arm.trace.recorder.calculate("choose", value.selector, *codes)
    return code


def mutated_tensors(places: list[Any], arms: tuple[Arm, Arm]) -> list[TensorBase]:
    """One tensor for each storage whose value or grad_fn either arm has changed."""
    trace = arms[0].trace
    found: dict[int, TensorBase] = {}
    for tensor in places:
        if not isinstance(tensor, TensorBase):
            continue
        before: TensorState = trace.effects.state_of(tensor)
        states: list[TensorState] = [arm.state(tensor) for arm in arms]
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


class _Kind(NamedTuple):
    """The type of an item."""

    shape: tuple[Any, ...]
    dtype: DType
    is_number: bool

    def may_equal(self, other: _Kind) -> bool:
        """Symbolic extents are compared later, when the items are concatenated."""
        if (len(self.shape), self.dtype, self.is_number) != (len(other.shape), *other[1:]):
            return False
        pairs = zip(self.shape, other.shape, strict=True)
        return all(a == b for a, b in pairs if type(a) is int and type(b) is int)


def are_stacked_differently(a: list[Any], b: list[Any]) -> bool:
    starts = [(stacked := stacked_in(x)) and list(map(id, stacked.first)) for x in (a, b)]
    return starts[0] != starts[1]


def as_stacks(arms: tuple[Arm, Arm], a: Any, b: Any) -> tuple[list[Any], list[Any]] | None:
    """Two lists of different lengths as tensor lists, if their items have one type."""
    if type(a) is not list or type(b) is not list:
        return None
    if any(arm.trace.env.source_of(x) for arm, x in zip(arms, (a, b), strict=True)):
        return None
    return contents_as_stacks(arms, a, arms[0].state(a), arms[1].state(b))


def contents_as_stacks(
    arms: tuple[Arm, Arm], place: Any, a: list[Any], b: list[Any]
) -> tuple[list[Any], list[Any]] | None:
    """`as_stacks` for the two states `a` and `b` of the list `place`."""
    trace = arms[0].trace
    kinds = [_kind(arm, item) for arm, items in zip(arms, (a, b), strict=True) for item in items]
    if trace.env.source_of(place) or not kinds or kinds[0] is None:
        return None
    if not all(kind is not None and kind.may_equal(kinds[0]) for kind in kinds):
        return None
    shape, dtype, are_numbers = kinds[0]
    starts = [stacked.first if (stacked := stacked_in(x)) else x for x in (a, b)]
    common = takewhile(lambda pair: pair[0] is pair[1], zip(*starts, strict=False))
    first = () if are_numbers else tuple([item for item, _ in common])
    stacks = []
    for arm, items in zip(arms, (a, b), strict=True):
        with trace.effects.transaction(), trace.recorder.emitting_to(arm.block):
            trace.effects.apply(arm.changes)
            stacked = stacked_in(items)
            if not are_numbers:
                trace.aliases.listed += (stacked.first if stacked else items)[len(first) :]
            if stacked is not None:
                items = [Stacked(stacked.tensor, are_numbers, first)]
            else:
                rows = [_row(trace, item, dtype) for item in items]
                whole = _concatenated(trace, rows) if rows else _full(trace, 0, (0, *shape), dtype)
                items = [Stacked(trace.track_new(whole), are_numbers, first)]
        stacks.append(trace.track_new(items))
    return stacks[0], stacks[1]


def appended(trace: Trace, stacked: Stacked, item: Any) -> Stacked:
    arm = Arm(trace, trace.recorder.block)
    own, kind = _kind(arm, stacked), _kind(arm, item)
    assert own is not None
    if kind is None or not kind.may_equal(own):
        raise GraphBreak("a list whose length depends on data gets items of several kinds")
    whole = _concatenated(trace, [stacked.tensor, _row(trace, item, own.dtype)])
    trace.aliases.listed += [] if stacked.are_numbers else [item]
    return Stacked(trace.track_new(whole), stacked.are_numbers, stacked.first)


def _kind(arm: Arm, item: Any) -> _Kind | None:
    if is_number(item):
        return _Kind((), WEAK_TYPES[item.__class__].dtype, is_number=True)
    if type(item) is Stacked:
        whole = arm.state(item.tensor).value.type
        return _Kind(whole.shape[1:], whole.dtype, item.are_numbers)
    if isinstance(item, TensorBase):
        own = arm.state(item).value.type
        return _Kind(own.shape, own.dtype, is_number=False)
    return None


def _apply(trace: Trace, op: Any, *operands: Any, **attributes: Any) -> TensorBase:
    made: TensorBase = apply(trace.front_end.tensor_class, op, operands, tuple(attributes.items()))
    return made


def _full(trace: Trace, number: Any, shape: tuple[Any, ...], dtype: DType) -> TensorBase:
    made = _apply(trace, creation.full, number, shape=shape, dtype=dtype)
    made._grad_fn = STOPPED
    return made


def _row(trace: Trace, item: Any, dtype: DType) -> TensorBase:
    if is_number(item):
        return _full(trace, item, (1,), dtype)
    trace.will_mutate_tensor(item)
    trace.aliases.freeze(item)
    return _apply(trace, manipulation.stack, item, axis=0)


def _concatenated(trace: Trace, rows: list[TensorBase]) -> TensorBase:
    return _apply(trace, manipulation.concat, *rows, axis=0)
