"""One capture, with all of its state."""

from __future__ import annotations

import sysconfig
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import CodeType
from typing import Any

from jitloom._engine.handles.generator import Generator
from jitloom._engine.handles.handle import Handle
from jitloom._engine.handles.records import STOPPED
from jitloom._engine.ir.capture import Uncapturable
from jitloom._engine.runtime.sites import Site
from jitloom.static._front_end import FrontEnd
from jitloom.static._tracing.aliases import Aliases
from jitloom.static._tracing.control import branch
from jitloom.static._tracing.journal import Journal
from jitloom.static._tracing.outside import Outside
from jitloom.static._tracing.overlays import OutsideDict
from jitloom.static._tracing.policy import Experience, Policy
from jitloom.static._tracing.recorder import Recorder
from jitloom.static._tracing.values import is_constant, is_engine_object

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class Trace:
    def __init__(self, front_end: FrontEnd, experience: Experience, policy: Policy) -> None:
        self.front_end = front_end
        self.frames: list[Any] = []
        """The interpreter's, outermost first."""
        self.recorder = Recorder(self.where, self._site, policy.guess, policy.is_for_saving)
        self.journal = Journal(front_end)
        self.recorder.draw, self.recorder.touch = self._draw, self.journal.touch
        self.outside = Outside(self.recorder, self.journal, experience, policy)
        self.aliases = Aliases()
        self.class_attributes: dict[tuple[type, str, type | None], Any] = {}
        self.cells: set[tuple[int, str]] = set()
        self._spoiled: dict[int, tuple[Any, str]] = {}
        self._entangled: dict[int, list[Any]] = {}
        self._frozen: dict[int, Handle] = {}

    def _user_frame(self) -> Any:
        own = (
            frame
            for frame in reversed(self.frames)
            if not frame.is_library and not _is_standard(frame.code)
        )
        return next(own, self.frames[0] if self.frames else None)

    def where(self) -> str:
        frame = self._user_frame()
        return "the call" if frame is None else f"{frame.code.co_filename}:{frame.line}"

    def _site(self) -> Site | None:
        frame = self._user_frame()
        return frame and _site_of(frame.code, frame.line)

    def _draw(self, generator: Generator, count: Any) -> tuple[Any, Any]:
        own = self.outside.namespace(self.outside.take_root(generator, "the random stream"))
        key, _ = own.original("key", is_changing=True), own.original("offset", is_changing=True)
        offset = own["offset"]
        own["offset"] = self.recorder.calculate("add", offset, count)
        return key, offset

    # What is new, and what changes

    def born(self, value: Any) -> Any:
        """Note the objects in `value` that have not been seen before."""
        stack = [value]
        while stack:
            each = stack.pop()
            if isinstance(each, tuple):
                stack.extend(each)
            elif not is_constant(each) and self.journal.birth(each) is None:
                self.journal.born(each)
                if isinstance(each, Handle):
                    stack += [*self.front_end.related(each), vars(each)]
                elif type(each) in (list, dict):
                    stack += each.values() if type(each) is dict else each
                elif type(each).__dictoffset__ and not is_engine_object(each):
                    self.journal.born(object.__getattribute__(each, "__dict__"))
        return value

    def touch(self, place: Any) -> None:
        """Call this before a container or an object's attributes are changed."""
        self.check(place)
        self.journal.touch(place.writes if type(place) is OutsideDict else place)
        for other in self._entangled.get(id(place), ())[1:]:
            self.spoil(other, "an object that may or may not be one that was changed", None)

    def touch_handle(self, handle: Handle) -> list[Handle]:
        handles = [handle, *self.front_end.related(handle)]
        for each in handles:
            self.journal.touch(each)
        return handles

    @contextmanager
    def changing(self, handles: Iterable[Handle]) -> Iterator[None]:
        """Around code that may change these handles in place."""
        touched = [each for handle in handles for each in self.touch_handle(handle)]
        watched = {
            id(each): (each, each._stored)
            for each in touched
            if self.aliases.has_links(each) or id(each) in self._frozen
        }
        yield
        for handle, before in watched.values():
            if handle._stored is not before:
                self._tell_aliases(handle)

    def _tell_aliases(self, handle: Handle) -> None:
        if id(handle) in self._frozen:
            raise Uncapturable("it changes an array that is in a list whose length depends on data")
        for other, terms in self.aliases.others(handle):
            if terms is None:
                self._give(other, self.recorder.unknown(other._stored.type))
                continue
            condition: Any = True
            for number, outcome in terms:
                term = number if outcome else self.recorder.calculate("not", number)
                condition = self.recorder.calculate("both", condition, term)
            branch(self, condition, self._copier(other, handle), lambda: None)

    def _copier(self, target: Handle, source: Handle) -> Callable[[], None]:
        return lambda: self._give(target, *source._tracked())

    def _give(self, handle: Handle, value: Any, record: Any = STOPPED) -> None:
        self.touch_handle(handle)
        if self.front_end.is_view(handle):
            handle._rebind(value, record)
        else:
            self.front_end.overwrite(handle, value, record)

    def freeze(self, handle: Handle) -> None:
        self._frozen[id(handle)] = handle

    def entangle(self, joined: Any, sources: list[Any]) -> None:
        """`joined` is a copy of whichever of `sources` the path had, so none may change alone."""
        for source in sources:
            for a, b in ((joined, source), (source, joined)):
                place = a if isinstance(a, list | dict) else getattr(a, "__dict__", a)
                self._entangled.setdefault(id(place), [place]).append(b)

    def spoil(self, place: Any, what: str, state: Any) -> Any:
        """From now on, nothing may look into `place`. Returns `state`."""
        if self.outside.source_of(place) is not None:
            raise Uncapturable(f"it makes {self.outside.source_of(place).description} {what}")  # type: ignore[union-attr]
        self._spoiled[id(place)] = place, what
        if hasattr(place, "__dict__"):
            self._spoiled[id(vars(place))] = vars(place), what
        return state

    @contextmanager
    def tentatively(self) -> Iterator[None]:
        """If the block is given up, what it has spoiled is whole again."""
        spoiled = dict(self._spoiled)
        try:
            yield
        except Uncapturable:
            self._spoiled = spoiled
            raise

    def check_resumable(self, value: Any) -> None:
        """For an object whose state cannot be put back, such as an iterator."""
        if self.journal.is_older_than_branch(value):
            raise Uncapturable(f"a {type(value).__name__} would move on along one path only")

    def is_spoiled(self, value: Any) -> bool:
        return id(value) in self._spoiled

    def check(self, value: Any) -> Any:
        if id(value) in self._spoiled:
            raise Uncapturable(f"it uses {self._spoiled[id(value)][1]}")
        return value


def _is_standard(code: CodeType) -> bool:
    name = code.co_filename
    return name.startswith(("<frozen ", _STANDARD_LIBRARY)) and "-packages" not in name


@lru_cache(maxsize=4096)
def _site_of(code: CodeType, line: int) -> Site | None:
    for start, _, own in code.co_lines():
        if own == line:
            return code, start
    inner = (_site_of(each, line) for each in code.co_consts if isinstance(each, CodeType))
    return next(filter(None, inner), None)
