"""Remembers what a stretch of code changes, so that another path can start from the same state."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from types import MemberDescriptorType
from typing import Any, NamedTuple, TypeAlias, TypeVar
from weakref import ref

from jitloom._capture.front_end import FrontEnd, Writes
from jitloom._engine.ir.capture import Uncapturable
from jitloom._engine.runtime.value import Value
from jitloom._engine.tensor.base import TensorBase
from jitloom._engine.tensor.context import CONTEXT, modes
from jitloom._engine.tensor.storage import Backing, Storage
from jitloom._engine.tensor.tape import GradNode

T = TypeVar("T")

Changes: TypeAlias = dict[int, tuple[Any, Any]]
"""By the identity of a place: the place, and a state of it."""


class HandleState(NamedTuple):
    cell: Storage
    backing: Backing | None
    value: Value
    version: int
    record: GradNode
    is_stopped: bool
    structure: dict[str, Any]

    @property
    def writes(self) -> Writes:
        return Writes(self.version, self.structure)

    def differs_from(self, other: HandleState) -> bool:
        return self.value is not other.value or self.record is not other.record


def slots_of(obj: object) -> dict[str, Any]:
    found = {}
    for kind in type(obj).__mro__:
        for name, member in vars(kind).items():
            if type(member) is MemberDescriptorType and not name.startswith("__"):
                with suppress(AttributeError):
                    found[name] = member.__get__(obj)
    return found


class Region:
    """A stretch of code, with the state that each older place had before the stretch changed it."""

    def __init__(self, start: int, is_path: bool) -> None:
        self.start = start
        self.is_path = is_path
        self.before: Changes = {}


class Journal:
    """A place is a list, a dict, a set, a handle, or an object with slots."""

    def __init__(self, front_end: FrontEnd) -> None:
        self.front_end = front_end
        self._regions: list[Region] = []
        self._tick = count(1).__next__
        self._births: dict[int, tuple[Any, int]] = {}
        """Whatever is not listed is older than every region. Handles are held weakly."""

    def born(self, obj: T, *, is_old: bool = False) -> T:
        held = ref(obj) if isinstance(obj, TensorBase) else obj
        self._births[id(obj)] = held, 0 if is_old else self._tick()
        return obj

    def birth(self, obj: Any) -> int | None:
        held, tick = self._births.get(id(obj), (None, None))
        if isinstance(obj, TensorBase) and isinstance(held, ref):  # an identity may be used again
            held = held()
        return tick if held is obj else None

    def is_younger(self, obj: Any, region: Region) -> bool:
        return (self.birth(obj) or 0) > region.start

    def is_older_than_branch(self, obj: Any) -> bool:
        paths = [region for region in self._regions if region.is_path]
        return bool(paths) and not self.is_younger(obj, paths[-1])

    def touch(self, place: Any) -> None:
        """Call this before `place` is changed."""
        if self._regions:
            self._keep(self._regions[-1], place, None)

    def _keep(self, region: Region, place: Any, state: Any) -> None:
        if id(place) not in region.before and not self.is_younger(place, region):
            region.before[id(place)] = place, self.state_of(place) if state is None else state

    @contextmanager
    def region(self, *, is_path: bool = False) -> Iterator[Region]:
        """What the block changes is undone, unless it calls `commit` last."""
        region = Region(self._tick(), is_path)
        self._regions.append(region)
        try:
            yield region
        finally:
            self._regions.pop()
            for place, state in region.before.values():
                self._restore(place, state)

    def commit(self, region: Region) -> None:
        if len(self._regions) > 1:
            for place, state in region.before.values():
                self._keep(self._regions[-2], place, state)
        region.before = {}

    def changes(self, region: Region) -> Changes:
        return {key: (place, self.state_of(place)) for key, (place, _) in region.before.items()}

    def apply(self, changes: Changes) -> None:
        for place, state in changes.values():
            self.set(place, state)

    def set(self, place: Any, state: Any) -> None:
        self.touch(place)
        self._restore(place, state)

    def state_of(self, place: Any) -> Any:
        if isinstance(place, TensorBase):
            if not hasattr(place._storage, "version"):  # a complex one keeps its state in its parts
                raise Uncapturable("it works on an array of a kind that is not supported")
            cell, record, own = place._storage, place._grad_fn, vars(place)
            structure = {name: own[name] for name in self.front_end.structure if name in own}
            return HandleState(
                cell, cell.backing, cell.stored, cell.version, record, record.stopped, structure
            )
        if place is CONTEXT:
            return modes()
        if isinstance(place, dict):
            return dict(_standard_base(place).items(place))
        if isinstance(place, list | set):
            return _standard_base(place).copy(place)
        return slots_of(place)

    def _restore(self, place: Any, state: Any) -> None:
        if isinstance(place, TensorBase):
            place._storage, place._grad_fn = state.cell, state.record
            state.cell.backing, state.cell.version = state.backing, state.version
            state.cell.stored = state.value
            state.record.stopped = state.is_stopped
            for name in self.front_end.structure - {"_alias_set"}:  # a path's views outlive it
                vars(place).pop(name, None)
            vars(place).update(state.structure)
        elif isinstance(place, list):
            list.__setitem__(place, slice(None), state)
        elif isinstance(place, dict | set):
            _standard_base(place).clear(place)
            _standard_base(place).update(place, state)
        elif place is CONTEXT:
            vars(CONTEXT).update(state)
        else:
            for name in slots_of(place).keys() - state.keys():
                object.__delattr__(place, name)
            for name, value in state.items():
                object.__setattr__(place, name, value)


def _standard_base(container: object) -> Any:
    """Its class without the methods that a subclass has overridden."""
    return next(kind for kind in (OrderedDict, dict, list, set) if isinstance(container, kind))
