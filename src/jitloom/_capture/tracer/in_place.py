"""A change in place must reach every handle that, on the path taken, is the same array."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from jitloom._capture.tracer.aliases import Terms
from jitloom._capture.tracer.control import branch
from jitloom._engine.ir.capture import Uncapturable
from jitloom._engine.runtime.value import Value
from jitloom._engine.tensor.base import TensorBase
from jitloom._engine.tensor.tape import STOPPED, GradNode

if TYPE_CHECKING:
    from jitloom._capture.tracer.trace import Trace


class InPlace:
    def __init__(self, trace: Trace) -> None:
        self._trace, self._front_end, self._aliases = trace, trace.front_end, trace.aliases
        self._frozen: dict[int, TensorBase] = {}
        self.listed: list[TensorBase] = []
        """The arrays of which a list whose length depends on data would give out a copy."""
        self._up_to_date: set[int] = set()
        """While a change is being passed on, the handles that it has come through."""

    def freeze(self, handle: TensorBase) -> None:
        """For an item of a list whose length depends on data, which holds only a copy of it."""
        self._frozen[id(handle)] = handle

    @contextmanager
    def changing(self, handles: Iterable[TensorBase]) -> Iterator[None]:
        """Around code that may change these handles, and so those that share their elements."""
        families = [self._trace.touch_handle(handle) for handle in handles]
        watched = [
            {id(each): (each, each._stored) for each in family}.values()
            for family in families
            if any(self._aliases.has_links(each) or id(each) in self._frozen for each in family)
        ]
        is_partly_stopped = self._trace.recorder.is_partly_stopped
        undecided = [x for family in families for x in family if is_partly_stopped(x._grad_fn)]
        yield
        # Where gradients come unasked, a stopped array stays so whatever it is assigned.
        for each in undecided if self._front_end.tracks_by_default else ():
            if not self._trace.recorder.may_be_stopped(each._grad_fn):
                raise Uncapturable("it assigns to an array that is stopped on some paths only")
        changed: dict[int, TensorBase] = {}
        for family in watched:
            written = {id(each) for each, before in family if each._stored is not before}
            for each, _ in family:  # a view's own value is not renewed until it is read
                if id(each) in written or (written and self._front_end.is_view(each)):
                    changed[id(each)] = each
        for handle in changed.values():
            self._pass_on(handle)

    def check_written_through(self, handle: TensorBase) -> None:
        """A write to a row reaches its parent, but not a write to what stands for the row."""
        front_end, journal = self._front_end, self._trace.journal
        for other, _ in (
            self._aliases.others(handle) if front_end.has_written_through(handle) else ()
        ):
            if [*front_end.related(other)]:
                raise Uncapturable("it writes to an array that may or may not be a row of another")
            journal.touch(other)
            front_end.count_writes(other, [journal.state_of(x).writes for x in (other, handle)])

    def _pass_on(self, handle: TensorBase) -> None:
        if id(handle) in self._frozen:
            raise Uncapturable("it changes an array that is in a list whose length depends on data")
        if id(handle) in self._up_to_date:
            return
        self.check_written_through(handle)
        others = self._aliases.others(handle)
        waiting = [(other, terms) for other, terms in others if id(other) not in self._up_to_date]
        before = self._up_to_date
        self._up_to_date = before | {id(handle), *[id(other) for other, _ in others]}
        try:
            for other, terms in waiting:
                self._tell(other, terms, handle)
        finally:
            self._up_to_date = before

    def _tell(self, other: TensorBase, terms: Terms, changed: TensorBase) -> None:
        recorder = self._trace.recorder
        if terms is None:
            self._give(other, recorder.unknown(other._stored.type), STOPPED)
            return
        are_one: Any = True
        for number, outcome in terms:
            term = number if outcome else recorder.calculate("not", number)
            are_one = recorder.calculate("both", are_one, term)
        branch(self._trace, are_one, partial(self._copy, other, changed), lambda: None)

    def _copy(self, target: TensorBase, source: TensorBase) -> None:
        self._give(target, *source._tracked())

    def _give(self, handle: TensorBase, value: Value, record: GradNode) -> None:
        with self.changing([handle]):
            if self._front_end.is_view(handle):
                handle._rebind(value, record)
            else:
                self._front_end.overwrite(handle, value, record)
