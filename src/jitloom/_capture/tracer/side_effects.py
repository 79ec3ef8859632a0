"""An undo log of mutations, so that both arms of a branch can start from the same state."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from types import MemberDescriptorType
from typing import Any, TypeAlias, TypeVar
from weakref import ref

from jitloom._capture.front_end import FrontEnd, TensorState
from jitloom._capture.tracer.values import lookup
from jitloom._engine.ir.capture import GraphBreak
from jitloom._engine.tensor.aliasing import instance_dict
from jitloom._engine.tensor.base import TensorBase
from jitloom._engine.tensor.context import CONTEXT, modes

T = TypeVar("T")

CONTAINERS = tuple, list, OrderedDict, dict, set, frozenset

Changes: TypeAlias = dict[int, tuple[Any, Any]]
"""By the `id` of a place: the place, and a snapshot of it."""


def slots_of(obj: object) -> dict[str, Any]:
    found = {}
    for kind in type(obj).__mro__:
        for name, member in vars(kind).items():
            if type(member) is MemberDescriptorType and not name.startswith("__"):
                with suppress(AttributeError):
                    found[name] = member.__get__(obj)
    return found


def with_attributes(made: Any, attributes: dict[str, Any]) -> Any:
    """Fill in its slots and its `__dict__`, running no code of its class."""
    for name, value in attributes.items():
        if type(lookup(type(made), name)) is MemberDescriptorType:
            object.__setattr__(made, name, value)
        else:
            instance_dict(made)[name] = value
    return made


class Transaction:
    """A span of interpretation, with the earlier state of each older place that it has mutated."""

    def __init__(self, start: int, is_arm: bool) -> None:
        self.start = start
        self.is_arm = is_arm
        self.before: Changes = {}


class SideEffects:
    """Tracks creation and mutation of places: lists, dicts, sets, tensors, objects with slots."""

    def __init__(self, front_end: FrontEnd) -> None:
        self.front_end = front_end
        self._transactions: list[Transaction] = []
        self._tick = count(1).__next__
        self._created_at: dict[int, tuple[Any, int]] = {}
        """What is not listed is older than every transaction. Tensors are held weakly."""

    def register(self, obj: T, *, is_old: bool = False) -> T:
        held = ref(obj) if isinstance(obj, TensorBase) else obj
        self._created_at[id(obj)] = held, 0 if is_old else self._tick()
        return obj

    def created_at(self, obj: Any) -> int | None:
        held, tick = self._created_at.get(id(obj), (None, None))
        if isinstance(obj, TensorBase) and isinstance(held, ref):  # an identity may be used again
            held = held()
        return tick if held is obj else None

    def is_younger(self, obj: Any, transaction: Transaction) -> bool:
        return (self.created_at(obj) or 0) > transaction.start

    def is_older_than_branch(self, obj: Any) -> bool:
        paths = [transaction for transaction in self._transactions if transaction.is_arm]
        return bool(paths) and not self.is_younger(obj, paths[-1])

    def will_mutate(self, place: Any) -> None:
        """Call this before `place` is changed."""
        if self._transactions:
            self._keep(self._transactions[-1], place, None)

    def _keep(self, transaction: Transaction, place: Any, state: Any) -> None:
        if id(place) not in transaction.before and not self.is_younger(place, transaction):
            transaction.before[id(place)] = place, self.state_of(place) if state is None else state

    @contextmanager
    def transaction(self, *, is_arm: bool = False) -> Iterator[Transaction]:
        """Roll back what the block mutates, unless it ends by calling `commit`."""
        transaction = Transaction(self._tick(), is_arm)
        self._transactions.append(transaction)
        try:
            yield transaction
        finally:
            self._transactions.pop()
            for place, state in transaction.before.values():
                self._restore(place, state)

    def commit(self, transaction: Transaction) -> None:
        if len(self._transactions) > 1:
            for place, state in transaction.before.values():
                self._keep(self._transactions[-2], place, state)
        transaction.before = {}

    def changes(self, transaction: Transaction) -> Changes:
        places = [place for place, _ in transaction.before.values()]
        return {id(place): (place, self.state_of(place)) for place in places}

    def apply(self, changes: Changes) -> None:
        for place, state in changes.values():
            self.set(place, state)

    def set(self, place: Any, state: Any) -> None:
        self.will_mutate(place)
        self._restore(place, state)

    def state_of(self, place: Any) -> Any:
        if isinstance(place, TensorBase):
            if not hasattr(place._storage, "version"):  # a complex one keeps its state in its parts
                raise GraphBreak("it works on a tensor of a kind that is not supported")
            storage, grad_fn, own = place._storage, place._grad_fn, instance_dict(place)
            view_info = {name: own[name] for name in self.front_end.view_info if name in own}
            contents = storage.backing, storage.stored, storage.version
            return TensorState(storage, *contents, grad_fn, grad_fn.stopped, view_info)
        if place is CONTEXT:
            return modes()
        if isinstance(place, dict):
            return dict(builtin_base(place).items(place))
        if isinstance(place, list | set):
            return builtin_base(place).copy(place)
        return slots_of(place)

    def _restore(self, place: Any, state: Any) -> None:
        if isinstance(place, TensorBase):
            place._storage, place._grad_fn = state.storage, state.grad_fn
            state.storage.backing, state.storage.version = state.backing, state.version
            state.storage.stored = state.value
            state.grad_fn.stopped = state.is_stopped
            for name in self.front_end.view_info - {"_alias_set"}:  # a path's views outlive it
                instance_dict(place).pop(name, None)
            instance_dict(place).update(state.view_info)
        elif isinstance(place, list):
            list.__setitem__(place, slice(None), state)
        elif isinstance(place, dict | set):
            builtin_base(place).clear(place)
            builtin_base(place).update(place, state)
        elif place is CONTEXT:
            vars(CONTEXT).update(state)
        else:
            for name in slots_of(place).keys() - state.keys():
                object.__delattr__(place, name)
            for name, value in state.items():
                object.__setattr__(place, name, value)


def builtin_base(container: object) -> Any:
    """Its class without the methods that a subclass has overridden."""
    return next(kind for kind in CONTAINERS if isinstance(container, kind))
